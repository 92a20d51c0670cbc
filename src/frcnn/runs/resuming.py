"""Where a job starts: anew, in a saved run's own folder, or in a fork of it."""

from dataclasses import replace
from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.dotted import lookup, updated
from frcnn.config.job import Job
from frcnn.config.keys import LENGTH_KEYS
from frcnn.config.settings import TrainSettings
from frcnn.errors import UserError
from frcnn.runs import finding
from frcnn.runs.changes import overrides_on_resume, refuse_fixed, untrusted_code
from frcnn.runs.checkpoint import LAST, Checkpoint, RunState, read_checkpoint
from frcnn.runs.description import announce
from frcnn.runs.folder import refuse_if_occupied
from frcnn.runs.identity import differences, identity_keys
from frcnn.runs.plan import Plan

_RESOLVED_FOR_THE_MACHINE = ("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "data.num_workers")
_KEYS_SHOWN = 4


def choose_run(job: Job[TrainSettings]) -> Plan:
    settings = job.settings
    asked, run_dir = settings.ckpt_path, Path(settings.run_dir) if settings.run_dir else None
    if asked == "best":
        file = finding.best_of(finding.find_run(settings, identity_keys(job, job.overrides)))
        announce(file, settings)
        return _resumed(job, file, read_checkpoint(file), run_dir=None, is_own=False)
    if asked is not None and asked not in ("last", "auto"):
        file = finding.existing_checkpoint(Path(asked))
        own = _folder_of(file)
        if own is not None and (run_dir is None or run_dir.resolve() == own.resolve()):
            return _resumed(job, *finding.read_last(own), run_dir=own, is_own=True)
        if run_dir is not None:
            refuse_if_occupied(run_dir)
        return _resumed(job, file, read_checkpoint(file), run_dir=run_dir, is_own=False)
    if asked is None and run_dir is not None:
        refuse_if_occupied(run_dir)
    if asked is not None and (own := _saved_run(job)) is not None:
        return _resumed(job, *finding.read_last(own), run_dir=own, is_own=True)
    return Plan(settings=settings, requested=settings.plain, started=job.started)


def _saved_run(job: Job[TrainSettings]) -> Path | None:
    settings = job.settings
    if settings.ckpt_path == "last" and job.swept is None:
        return finding.find_run(settings, identity_keys(job, job.overrides))
    if settings.run_dir is not None:
        run_dir = Path(settings.run_dir)
        if finding.newest_save(run_dir) is not None:
            return run_dir
        if any(finding.last_of(run_dir).parent.glob("*.ckpt")):
            refuse_if_occupied(run_dir)
        return None
    runs_dir = Path(settings.runs_dir)
    if settings.ckpt_path == "last":
        return finding.search(runs_dir, identity_keys(job, job.overrides)).found
    result = finding.search(runs_dir, job)
    if result.nearest is not None and job.swept is None:
        has = " ".join(finding.shown(key, value) for key, value, _ in result.differences[:_KEYS_SHOWN])
        has += " ..." * (len(result.differences) > _KEYS_SHOWN)
        terminal.say(
            f"No saved run is this command's, so a new one starts. The nearest, {shell.short_path(result.nearest)}, "
            f"has {has}"
        )
    return result.found


def _folder_of(file: Path) -> Path | None:
    """The run whose last.ckpt this is."""
    file = file.absolute()
    return file.parents[1] if file.name == LAST and file.parent.name == "checkpoints" else None


def _resumed(
    job: Job[TrainSettings], file: Path, checkpoint: Checkpoint, *, run_dir: Path | None, is_own: bool
) -> Plan:
    state = RunState.of(checkpoint)
    if not checkpoint.get("optimizer_states") or state.cursor is None:
        raise UserError(
            f"{file} holds weights, but not the state of a run.\n"
            f"Start a new run from it: {shell.join(shell.override('weights', file))} in place of ckpt_path."
        )
    requested, config = (finding.followed(each, state.started_in) for each in (state.requested, state.config))
    changes = overrides_on_resume(job, requested, config)
    refuse_fixed(changes, requested, file)
    again = {key: lookup(requested, key) for key in _RESOLVED_FOR_THE_MACHINE}
    if changes.keys() & LENGTH_KEYS:  # the steps that an earlier budget chose go with it
        again["trainer.max_steps"] = lookup(requested, "trainer.max_steps")
    chosen = sorted({*requested["chosen"], *changes})
    if job.settings.ckpt_path == "auto" and differences(job, requested):  # it is this command's run now
        chosen = job.settings.chosen
    now = {key: job.settings.plain[key] for key in ("ckpt_path", "runs_dir", "overwrite", "started_in")} | changes
    now |= untrusted_code(job, updated(config, now), file)
    return Plan(
        settings=TrainSettings(updated(config, again | now | {"run_dir": run_dir and str(run_dir)})),
        requested=updated(requested, now | {"chosen": chosen}),
        started=job.started,
        resume_from=file.absolute(),
        saved=replace(state, requested=requested),
        is_own=is_own,
        changes=changes,
    )
