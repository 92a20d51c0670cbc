"""What a checkpoint is: the line that a command says about it, its warnings, and the head of a report."""

from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.dotted import Config, lookup, within
from frcnn.config.keys import DATA_PATH_KEYS, LENGTH_KEYS, is_identity
from frcnn.config.settings import FindsRun
from frcnn.runs.checkpoint import RunState, outline_state
from frcnn.runs.finding import as_typed, find_checkpoint
from frcnn.runs.listing import UNTRAINED_AP50, SavedRun, data_places, saved_runs

_CLASSES_NAMED = 6
_CLEAR_GAIN, _CLEAR_SHARE = 0.03, 0.1  # of AP: a smaller lead is what another seed gives
_FEWEST_STEPS = 20  # below which a model is all but untrained
_ALWAYS_STATED = ("seed", "data.batch_size", "optim.lr", "model.min_size", "model.max_size", *LENGTH_KEYS)


def announced_checkpoint(settings: FindsRun, wanted: Config | None = None) -> Path:
    """The file that `ckpt_path` names, after saying what it is."""
    file = find_checkpoint(settings, wanted)
    announce(file, settings)
    return file


def announce(file: Path, settings: FindsRun, *, key: str = "ckpt_path") -> None:
    """Says which data, classes and score it has, and warns if it is unlikely to be the model that the user wants."""
    if (state := outline_state(file)) is None:
        return  # an .onnx file; or a damaged one, which loading explains
    name = shell.short_path(file)
    terminal.say(f"Model: {name}\n  {_origin(state)}\n  {_classes(state.classes)}\n  {_score(state)}")

    is_untrained = _is_untrained(state)
    is_scored = bool(_latest_validation(state))
    asked = settings.plain["weights_alias" if key == "weights" else key]
    is_found = asked in ("best", "last") and (key == "weights" or settings.run_dir is None)
    better = _clearly_better(state, Path(settings.runs_dir)) if is_untrained or (is_found and is_scored) else None
    warnings = [f"{name} is all but untrained."] if is_untrained else []
    if better is not None:
        if is_found:
            warnings.append(f"{key}={asked} means the newest run, not the best one.")
        path = shell.argument(key, better.best)
        warnings.append(f"Another checkpoint has AP {better.scores['AP']:.3f} on the same data. To use it: {path}")
    elif is_untrained:
        warnings.append("`frcnn runs` lists the runs with their scores.")
    if warnings:
        terminal.warn(" ".join(warnings))


def about(state: RunState) -> dict[str, str]:
    """For a page: the model, and the settings that it was trained with."""
    config, requested = state.config, state.requested
    chosen = [
        key for key in requested.get("chosen", ()) if is_identity(key) and not within(key, "choices", *DATA_PATH_KEYS)
    ]
    values = dict(requested.get("choices", {})) | {key: lookup(config, key) for key in (*_ALWAYS_STATED, *chosen)}
    settings = " ".join(as_typed(key, value) for key, value in values.items() if value not in (None, "default"))
    return {"Model": _origin(state), "Trained with": settings}


def _origin(state: RunState) -> str:
    model = lookup(state.config, "model.name")
    if not state.data_fingerprint:
        return f"{model}, not trained by frcnn"
    places = ", ".join(map(shell.short_path, data_places(state.config)))
    steps = terminal.plural(state.step, "step")
    return f"{model}, trained for {steps} on {places or 'the demo'}"


def _classes(classes: list[str]) -> str:
    return f"{terminal.plural(len(classes), 'class')}: {terminal.first_few([*map(str, classes)], _CLASSES_NAMED)}"


def _latest_validation(state: RunState) -> Config:
    entry = (state.history or [{}])[-1]
    return entry if entry.get("AP") is not None else {}


def _score(state: RunState) -> str:
    if not (entry := _latest_validation(state)):
        return "no validation score"
    when = "" if entry["step"] == state.step else f" at step {entry['step']:,}"
    return f"validation AP {entry['AP']:.3f}, AP50 {entry['AP50']:.3f}{when}"


def _is_untrained(state: RunState) -> bool:
    entry = _latest_validation(state)
    if entry and entry["step"] == state.step:
        return entry["AP50"] < UNTRAINED_AP50
    is_from_scratch = bool(state.data_fingerprint) and lookup(state.config, "weights") is None
    return is_from_scratch and state.step < _FEWEST_STEPS


def _clearly_better(state: RunState, runs_dir: Path) -> SavedRun | None:
    validation, own = state.data_fingerprint.get("val"), _latest_validation(state).get("AP", 0.0)
    peers = [
        run
        for run in saved_runs(runs_dir)
        if run.scores.get("AP", 0.0) >= own + max(_CLEAR_GAIN, _CLEAR_SHARE * own)
        and validation is not None
        and run.validation == validation
        and lookup(run.requested, "trainer.limit_val_batches")
        in (None, lookup(state.config, "trainer.limit_val_batches"))
        and run.best.is_file()
    ]
    return max(peers, key=lambda run: run.scores["AP"], default=None)
