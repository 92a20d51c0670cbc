"""Where a job starts: anew, in a saved run's folder, or in a fork of it. A change is shown and applied, or refused."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from frcnn import shell, terminal
from frcnn.config.dotted import Config, listed, lookup, updated, within
from frcnn.config.job import Job
from frcnn.config.keys import CODE_KEYS, DATA_PATH_KEYS, LENGTH_KEYS, flatten, is_identity, kind_of
from frcnn.config.settings import Kind, TrainSettings
from frcnn.errors import UserError
from frcnn.runs import finding, trust
from frcnn.runs.checkpoint import LAST, Checkpoint, RunState, read_checkpoint
from frcnn.runs.description import announce
from frcnn.runs.finding import as_typed
from frcnn.runs.folder import refuse_if_occupied
from frcnn.runs.identity import differences, identity_keys, replaced_length
from frcnn.runs.presets import check_preset

_RESOLVED_FOR_THE_MACHINE = (
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision"),
    "data.num_workers",
)
_KEYS_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A job once its run is chosen: all that the ranks have to agree on before they train."""

    settings: TrainSettings
    requested: Config  # the settings before anything was derived, by which later commands recognise the run
    started: float  # the job's `time.time()`
    resume_from: Path | None = None  # the checkpoint to go on from
    saved: RunState | None = None  # its state; the tensors are left to Lightning
    is_own: bool = False  # the run goes on in that checkpoint's folder; otherwise it forks
    changes: Config = field(default_factory=dict)  # from the saved run's settings

    @property
    def run_dir(self) -> Path:
        assert self.settings.run_dir is not None, "the folder has not been made yet"
        return Path(self.settings.run_dir)

    @property
    def is_finished(self) -> bool:
        if self.saved is None or not self.saved.finished:
            return False
        return not self.changes.keys() & LENGTH_KEYS or self.is_past_end

    @property
    def is_past_end(self) -> bool:
        """Whether the checkpoint has trained for longer than is now asked for."""
        if self.saved is None:
            return False
        trainer = self.settings.trainer
        limits = [(self.saved.step, trainer.max_steps), (self.saved.epoch, trainer.max_epochs)]
        return any(isinstance(limit, int) and begun > limit for begun, limit in limits)

    def as_message(self) -> Config:
        """For the other ranks of a cluster. Of the saved state, they need only how far it got."""
        saved = self.saved and {name: getattr(self.saved, name) for name in ("step", "cursor", "finished")}
        file = self.resume_from and str(self.resume_from)
        return vars(self) | {"settings": self.settings.plain, "resume_from": file, "saved": saved}

    @classmethod
    def from_message(cls, message: Config) -> "Plan":
        file, saved = message["resume_from"], message["saved"]
        objects: Config = {
            "settings": TrainSettings(message["settings"]),
            "resume_from": file and Path(file),
            "saved": saved and RunState(config={}, **saved),
        }
        return cls(**message | objects)


def resume_command(run_dir: Path, **overrides: object) -> str:
    return shell.command("train", ckpt_path="last", run_dir=run_dir, **overrides)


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
    if "weights_alias" in settings.plain:
        announce(Path(str(settings.weights)), settings, key="weights")
    check_preset(job)
    return Plan(settings=settings, requested=settings.plain, started=job.started)


def outdated_defaults(job: Job[TrainSettings], requested: Config) -> list[str]:
    """The settings that a run keeps although its command would give others today; a group stands for its keys."""
    saved, today = flatten(requested), flatten(job.settings.plain)
    keys = [key for key in identity_keys(job, saved, length=True) if today.get(key, saved[key]) != saved[key]]
    keys = [key for key in keys if key not in requested.get("recipe", ())]
    groups = [key for key in keys if within(key, "choices")]
    sections = [key.removeprefix("choices.").replace("/", ".") for key in groups]
    return [
        as_typed(key, saved[key]) for key in groups + [key for key in keys if not within(key, "choices", *sections)]
    ]


def describe_change(key: str, before: Config, changes: Config) -> str:
    return f"{as_typed(key, changes[key])} (was {shell.literal(lookup(before, key))})"


def check_data(state: RunState, classes: tuple[str, ...], fingerprints: dict[str, str], checkpoint: Path) -> None:
    """Refuse other classes than the checkpoint's; report other labels."""
    if list(classes) != state.classes:
        added, gone = sorted({*classes} - {*state.classes}), sorted({*state.classes} - {*classes})
        how = "; ".join(f"{word}: {', '.join(names)}" for word, names in (("new", added), ("gone", gone)) if names)
        raise UserError(
            f"the data's classes are not those of {shell.short_path(checkpoint)} ({how or 'their order differs'}).\n"
            f"Start a new run from its weights, with {_from_weights(checkpoint)}."
        )
    saved = state.data_fingerprint
    if changed := [split for split in fingerprints if split in saved and saved[split] != fingerprints[split]]:
        terminal.warn(
            f"the labels or file names of {' and '.join(changed)} have changed since the checkpoint was saved."
        )


def _saved_run(job: Job[TrainSettings]) -> Path | None:
    settings = job.settings
    if settings.ckpt_path == "last" and job.swept is None:
        return finding.find_run(settings, identity_keys(job, job.overrides))
    if settings.run_dir is not None:
        run_dir = Path(settings.run_dir)
        if finding.newest_save(run_dir) is not None:
            return run_dir
        if any(run_dir.glob("checkpoints/*.ckpt")):
            refuse_if_occupied(run_dir)
        return None
    runs_dir = Path(settings.runs_dir)
    if settings.ckpt_path == "last":
        return finding.search(runs_dir, identity_keys(job, job.overrides)).found
    result = finding.search(runs_dir, job)
    if result.nearest is not None and job.swept is None:
        has = " ".join(as_typed(key, value) for key, value, _ in result.differences[:_KEYS_SHOWN])
        has += " ..." if len(result.differences) > _KEYS_SHOWN else ""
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
            f"Start a new run from it: {shell.argument('weights', file)} in place of ckpt_path."
        )
    requested, config = (finding.with_moved_paths(each, state.started_in) for each in (state.requested, state.config))
    changes = _overrides_on_resume(job, requested, config)
    _refuse_fixed(changes, requested, file)
    underived = {key: lookup(requested, key) for key in _RESOLVED_FOR_THE_MACHINE}
    if changes.keys() & LENGTH_KEYS:  # the steps that an earlier budget chose go with it
        underived["trainer.max_steps"] = lookup(requested, "trainer.max_steps")
    chosen = sorted({*requested["chosen"], *changes})
    if job.settings.ckpt_path == "auto" and differences(job, requested):  # it is this command's run now
        chosen = job.settings.chosen
    current = {key: job.settings.plain[key] for key in ("ckpt_path", "runs_dir", "overwrite", "started_in")} | changes
    current |= trust.substitutes(updated(config, current), job.settings.plain, file)
    return Plan(
        settings=TrainSettings(updated(config, underived | current | {"run_dir": run_dir and str(run_dir)})),
        requested=updated(requested, current | {"chosen": chosen}),
        started=job.started,
        resume_from=file.absolute(),
        saved=replace(state, requested=requested),
        is_own=is_own,
        changes=changes,
    )


def _overrides_on_resume(job: Job[TrainSettings], requested: Config, config: Config) -> Config:
    """The keys to lay over a saved run's settings: `requested` as it was asked for, `config` as derived from that."""
    if job.settings.ckpt_path == "auto":
        asked = _asked_by_auto(job, requested)
    else:
        asked = {**job.overrides, **replaced_length(job.overrides)}
        asked = _other_groups(job.settings.plain, job.overrides, requested) | asked
    changes = {
        key: value
        for key, value in asked.items()
        if value != lookup(requested, key) and kind_of(key) is not Kind.COMMAND
        if not (is_identity(key) and value == lookup(config, key))
    }
    return {**_moved_with_root(requested, changes), **changes}


def _refuse_fixed(changes: Config, requested: Config, checkpoint: Path) -> None:
    fixed = [key for key in changes if kind_of(key) is Kind.FIXED]
    # The user's own backbone may be named in another way. Its weights will show whether it is the same.
    fixed = [key for key in fixed if not (isinstance(changes[key], dict) and isinstance(lookup(requested, key), dict))]
    if fixed:
        groups = [key for key in fixed if within(key, "choices")]  # these explain the other keys
        listed = "".join(f"  {describe_change(key, requested, changes)}\n" for key in groups or fixed)
        raise UserError(
            f"these cannot change when a run goes on from {shell.short_path(checkpoint)}:\n{listed}"
            f"Leave them out; or start a new run from its weights, with {_from_weights(checkpoint)}."
        )


def _asked_by_auto(job: Job[TrainSettings], requested: Config) -> Config:
    """This command's placement, and the keys by which it differs from the run's own. Newer defaults are not applied."""
    settings = flatten(job.settings.plain)
    differing = {key: settings[key] for key, _, _ in differences(job, requested) if key in settings}
    if "choices.experiment" in differing:
        return {key: value for key, value in settings.items() if not within(key, "choices")}
    placement = {key: settings.get(key) for key in (*settings, *CODE_KEYS) if kind_of(key) is Kind.PLACEMENT}
    if placement["trainer.precision"] == "auto" and "trainer.precision" not in (*job.typed, *requested["chosen"]):
        del placement["trainer.precision"]  # the default was 32-true once
    return placement | _other_groups(job.settings.plain, differing, requested) | differing


def _other_groups(config: Config, given: Config, requested: Config) -> Config:
    """The keys of each given group, unless the run has that option already (and then keeps its own overrides)."""
    keys: Config = {}
    for choice, option in given.items():
        if within(choice, "choices") and option != lookup(requested, choice):
            section = choice.removeprefix("choices.").replace("/", ".")
            keys |= {
                key: value
                for key, value in flatten(config).items()
                if within(key, section) and not (section == "data" and within(key, "data.augment"))
            }
    return keys


def _moved_with_root(requested: Config, changes: Config) -> Config:
    roots = list(zip(listed(lookup(requested, "data.root")), listed(changes.get("data.root")), strict=False))

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        for old, new in roots:
            if value and Path(value).is_relative_to(old):
                return str(new / Path(value).relative_to(old))
        return value

    paths = {key: lookup(requested, key) for key in DATA_PATH_KEYS}
    return {key: moved(value) for key, value in paths.items() if moved(value) != value}


def _from_weights(checkpoint: Path) -> str:
    return f"{shell.argument('weights', checkpoint)} in place of ckpt_path and run_dir"
