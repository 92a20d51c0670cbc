"""Finds the run that `ckpt_path=last`, `best` or `auto` means, and the checkpoint of `weights=best` or `last`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from frcnn import shell, terminal
from frcnn.config.dotted import Config, lookup, updated, within
from frcnn.config.job import Job
from frcnn.config.keys import DATA_PATH_KEYS, PATH_KEYS, flatten
from frcnn.config.settings import FindsRun, TrainSettings
from frcnn.errors import UserError
from frcnn.files import newest
from frcnn.runs import identity
from frcnn.runs.checkpoint import BEST, CHECKPOINTS, LAST, RunState, checkpoint_in, peek_state, read_newest
from frcnn.runs.identity import Difference

FOLDS = "review-folds"  # the runs in it saw only a part of the data, so `best` and `last` never mean them
_DEPTH = 4  # of folders searched below runs_dir

Training = TypeVar("Training", bound=TrainSettings)


@dataclass(frozen=True)
class Search:
    """The newest run that agrees with what was wanted or, if there is none, the nearest one."""

    found: Path | None = None
    nearest: Path | None = None
    differences: tuple[Difference, ...] = ()


def newest_save(run_dir: Path) -> Path | None:
    """best.ckpt is written first, so a full disk or a kill can leave a run with no other."""
    files = (run_dir / "checkpoints" / name for name in CHECKPOINTS)
    return next(map(newest, filter(Path.is_file, files)), None)


def runs_by_age(runs_dir: Path) -> tuple[Path, ...]:
    """The most recently saved comes first."""
    return tuple(sorted(runs_below(runs_dir, newest_save), key=_saved_at, reverse=True))


def search(runs_dir: Path, wanted: Config | Job[TrainSettings]) -> Search:
    """`wanted` is some keys that the run must agree with, or the whole job that started it."""
    nearest = Search()
    for run_dir in runs_by_age(runs_dir):
        if not wanted:
            return Search(found=run_dir)
        requested = _peek_at_request(run_dir)
        if requested is None:
            terminal.warn(f"{shell.short_path(run_dir)} is passed over: none of its checkpoints can be read.")
            continue
        differences = _differences(requested, wanted)
        if not differences:
            return Search(found=run_dir)
        if nearest.nearest is None or len(differences) < len(nearest.differences):
            nearest = Search(nearest=run_dir, differences=tuple(differences))
    return nearest


def _differences(requested: Config, wanted: Config | Job[TrainSettings]) -> list[Difference]:
    if isinstance(wanted, Job):
        return identity.differences(wanted, requested)
    return [(key, lookup(requested, key), value) for key, value in wanted.items() if lookup(requested, key) != value]


def find_run(settings: FindsRun, wanted: Config) -> Path:
    """`run_dir` if given, else the most recently saved run that agrees with `wanted`."""
    asked = f"ckpt_path={settings.ckpt_path}"
    if settings.run_dir is not None:
        run_dir = Path(settings.run_dir)
        if newest_save(run_dir) is None:
            last = checkpoint_in(run_dir, LAST)
            there = f"{last} does not exist" if run_dir.is_dir() else f"{run_dir.absolute()} is not a folder"
            raise UserError(
                f"{asked} finds no checkpoint in run_dir: {there}.\n"
                "Check run_dir. In training, ckpt_path=auto starts the run there if it has saved nothing yet."
            )
        return run_dir
    runs_dir = Path(settings.runs_dir).absolute()
    result = search(runs_dir, wanted)
    if result.found is not None:
        return result.found
    if result.nearest is None:
        raise UserError(
            f"{asked} finds no saved run under {runs_dir}.\n"
            "Give runs_dir=FOLDER, run_dir=FOLDER or ckpt_path=FILE if it lies elsewhere; `frcnn train` starts one."
        )
    differences = "".join(
        f"  {as_typed(key, has)}, not {shell.literal(value)}\n" for key, has, value in result.differences
    )
    raise UserError(
        f"{asked} finds no run under {runs_dir} that agrees with the command line.\n"
        f"The nearest, {shell.short_path(result.nearest)}, has\n{differences}"
        f"To use that run all the same, add {shell.argument('run_dir', result.nearest)}"
    )


def find_checkpoint(settings: FindsRun, wanted: Config | None = None) -> Path:
    """The file that `ckpt_path` names, for a command that only reads it."""
    asked = settings.ckpt_path
    if asked is None:
        raise UserError("no checkpoint is given.\nAdd ckpt_path=best for the latest run's best one, or ckpt_path=FILE.")
    if asked == "auto":
        raise UserError("ckpt_path=auto is for training only.\nUse ckpt_path=best, ckpt_path=last or ckpt_path=FILE.")
    if asked not in ("last", "best"):
        return existing_checkpoint(Path(asked))
    run_dir = find_run(settings, wanted or {})
    return best_of(run_dir) if asked == "best" else read_last(run_dir)[0]


def newest_checkpoint(key: str, alias: str, runs_dir: Path, runs: Sequence[Path] | None = None) -> Path:
    """The "best" or "last" of the first of `runs`, by default the most recent in `runs_dir`. Errors name the `key`."""
    runs = runs_by_age(runs_dir) if runs is None else runs
    if not runs:
        raise UserError(
            f"{key}={alias} finds no saved run under {runs_dir.absolute()}.\n"
            f"Give runs_dir=FOLDER or {key}=FILE if it lies elsewhere; `frcnn train` without it starts one."
        )
    return best_of(runs[0], key) if alias == "best" else read_last(runs[0])[0]


def with_found_weights(job: Job[Training]) -> Job[Training]:
    """The job with a file in place of `weights=best` or `last`. A run that goes on keeps the one that it began with."""
    alias, runs_dir = job.settings.weights, Path(job.settings.runs_dir)
    if alias not in ("best", "last"):
        return job
    assert alias is not None
    if (file := _stored_weights(job)) is None:
        runs = runs_by_age(runs_dir) if job.earlier_runs is None else job.earlier_runs
        if "model" in job.typed:  # if none fits, loading the newest says why
            runs = tuple(run for run in runs if _has_typed_model(_peek_at_request(run) or {}, job)) or runs
        file = str(newest_checkpoint("weights", alias, runs_dir, runs))
    return replace(job, settings=job.settings.updated({"weights": file, "weights_alias": alias}))


def _stored_weights(job: Job[TrainSettings]) -> str | None:
    """Those of the run that the job resumes or, in a sweep that resumes, of the sweep's other jobs."""
    settings = job.settings
    if settings.ckpt_path is None:
        return None
    if settings.ckpt_path not in ("auto", "last", "best"):
        state = peek_state(Path(settings.ckpt_path))
        named = state and with_moved_paths(state.requested, state.started_in)
    else:
        named = _peek_at_request(Path(settings.run_dir)) if settings.run_dir else None
    requests = [named] if named else map(_peek_at_request, runs_by_age(Path(settings.runs_dir)))
    for requested in filter(None, requests):
        if requested.get("weights_alias") == settings.weights and (named or _is_same_command(requested, job)):
            return requested["weights"]
    return None


def _is_same_command(requested: Config, job: Job[TrainSettings]) -> bool:
    """Apart from the keys that a sweep varies."""
    if not _has_typed_model(requested, job):
        return False
    job = identity.as_requested(replace(job, settings=job.settings.updated({"weights": requested["weights"]})))
    wanted = job if job.settings.ckpt_path == "auto" else identity.identity_keys(job, job.overrides)
    swept = [job.as_key(name) for name in job.swept or ()]
    return all(within(key, *swept) for key, _, _ in _differences(requested, wanted))


def _has_typed_model(requested: Config, job: Job[TrainSettings]) -> bool:
    return "model" not in job.typed or lookup(requested, "choices.model") == job.choices["model"]


def existing_checkpoint(file: Path) -> Path:
    if file.is_dir():
        run_dir = file.parent if file.name == "checkpoints" else file
        remedy = f"ckpt_path=last {shell.argument('run_dir', run_dir)}" if newest_save(run_dir) else None
        raise UserError(f"ckpt_path={file} is a folder.\nUse {remedy or 'the path of a .ckpt file, last or best'}.")
    if not file.is_file():
        raise UserError(f"ckpt_path: {file.absolute()} does not exist.\nGive a checkpoint file, or last or best.")
    return file


def best_of(run_dir: Path, key: str = "ckpt_path") -> Path:
    best = checkpoint_in(run_dir, BEST)
    if not best.is_file():
        another = "run_dir=FOLDER" if key == "ckpt_path" else f"{key}=FILE"
        raise UserError(
            f"{shell.short_path(run_dir)} has no {BEST}, because it has not been validated.\n"
            f"Use {key}=last, or choose another run with {another}."
        )
    return best


def read_last(run_dir: Path) -> tuple[Path, dict[str, Any]]:
    last = run_dir / "checkpoints" / LAST
    file = newest_save(run_dir) or last
    if file.is_file() and not last.is_file():
        terminal.warn(f"{last} is missing; falling back to {file.name}.")
    return read_newest(file)


def as_typed(key: str, value: Any) -> str:
    return shell.override(key.removeprefix("choices."), value)


def current_config(state: RunState) -> Config:
    """What it was trained with, and its paths as they are now."""
    return with_moved_paths(state.config, state.started_in)


def with_moved_paths(config: Config, started_in: str | None) -> Config:
    """The paths that have moved along with the working directory point to their new place."""

    def follow(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [follow(key, item) for item in value]
        if not (started_in and isinstance(value, str) and Path(value).is_relative_to(started_in)):
            return value
        here = Path(value).relative_to(started_in)
        has_moved = not Path(value).exists() and (here.exists() or key not in DATA_PATH_KEYS)  # weights may be gone
        return str(here.absolute()) if has_moved else value

    return updated(config, {key: follow(key, value) for key, value in flatten(config).items() if key in PATH_KEYS})


def runs_below(folder: Path, is_run: Callable[[Path], object], depth: int = _DEPTH) -> Iterator[Path]:
    try:
        if is_run(folder):
            yield folder
        if depth:
            for entry in list(os.scandir(folder)):
                if entry.is_dir() and entry.name not in ("checkpoints", "tensorboard", FOLDS):
                    yield from runs_below(Path(entry), is_run, depth - 1)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return


def _saved_at(run_dir: Path) -> tuple[int, str]:
    return (newest_save(run_dir) or run_dir).stat().st_mtime_ns, run_dir.name


def _peek_at_request(run_dir: Path) -> Config | None:
    for name in CHECKPOINTS:
        if state := peek_state(checkpoint_in(run_dir, name)):
            return with_moved_paths(state.requested, state.started_in)
    return None
