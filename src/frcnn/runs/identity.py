"""What makes a command's run the same as a saved one. The kinds of key are in config/settings.py."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from frcnn.config.dotted import Config, listed, lookup, updated, within
from frcnn.config.job import Job
from frcnn.config.keys import DATA_PATH_KEYS, LENGTH_KEYS, PATH_KEYS, flatten, is_identity
from frcnn.config.settings import TrainSettings
from frcnn.runs.presets import model_from_weights

NOTES = ("choices", "chosen", "recipe", "started_in", "weights_alias")  # a checkpoint's, and not for the user to set

Difference = tuple[str, Any, Any]  # a key, a saved run's value, and the wanted value


def as_requested(job: Job[TrainSettings]) -> Job[TrainSettings]:
    """The job with its settings as a checkpoint holds them under "requested": in one spelling, and nothing derived."""
    config = job.settings.plain | {"choices": job.choices, "started_in": str(Path.cwd())}
    if model := model_from_weights(job):
        config = updated(config, {"model": model, "choices.model": model["name"]})
    config["run_dir"] = job.settings.run_dir or (job.folder and str(job.folder))
    typed = replace(job, settings=TrainSettings(config)).overrides
    config = normalised(config, typed)
    config["chosen"] = _chosen(config, [*typed, *map(job.as_key, job.from_own_files or ())])
    return replace(job, settings=TrainSettings(config))


def without_notes(settings: TrainSettings) -> TrainSettings:
    """Without what `as_requested` has noted about the command."""
    return TrainSettings({key: value for key, value in settings.plain.items() if key not in NOTES})


def chosen_sections(settings: TrainSettings) -> list[str]:
    """The user's keys, and the sections that the user's groups fill. Choosing a dataset says nothing about training."""
    return [key.removeprefix("choices.").replace("/", ".") for key in settings.chosen if key != "choices.data"]


def identity_keys(job: Job[TrainSettings], keys: Config, *, length: bool = False) -> Config:
    """Those of `keys` by which the job recognises a run."""
    swept = [job.as_key(name) for name in job.swept or ()]
    return {
        key: value
        for key, value in keys.items()
        if is_identity(key) or (length and key in LENGTH_KEYS) or within(key, *swept)
    }


def differences(job: Job[TrainSettings], requested: Config) -> list[Difference]:
    """Why a saved run is not the one that this command started. Keys that both left to a default do not count."""
    asked, saved = flatten(job.settings.plain), flatten(requested)
    differing = {
        key: (key, saved.get(key), asked.get(key))
        for key in identity_keys(job, saved | asked, length=True)
        if saved.get(key) != asked.get(key)
    }
    if all(within(key, "choices") for key in differing):
        return []
    ours, theirs = job.settings.chosen, TrainSettings(requested).chosen
    # A group that this command types would have kept a recipe out of its section.
    ours = ours + [key for key in requested.get("recipe", ()) if within(key, *chosen_sections(job.settings))]
    # What the run chose may only have happened to become the default. The user's own files may set it to that, unseen.
    if job.from_own_files is None:
        left_out = identity_keys(job, {key: saved.get(key) for key in theirs if key not in ours}, length=True)
        differing |= {key: (key, value, "its default") for key, value in left_out.items() if key not in differing}
    return [difference for key, difference in differing.items() if key in ours or key in theirs]


def normalised(config: Config, typed: Config) -> Config:
    """One spelling for equal requests: absolute paths, and a typed length in place of the default one."""
    flat = flatten(config)
    changes = {key: _absolute(key, flat[key], flat) for key in PATH_KEYS if key in flat}
    changes |= {key: None for key in LENGTH_KEYS if flat.get(key) == -1}  # Lightning's "no limit"
    changes |= replaced_length({key: value for key, value in typed.items() if key not in changes})
    trainer = TrainSettings(updated(config, changes)).trainer
    if trainer.max_epochs == "auto" and (trainer.max_steps, trainer.budget) != (None, None):
        changes["trainer.max_epochs"] = None
    if isinstance(trainer.devices, str) and trainer.devices != "auto":  # Lightning's "0,1" and "2"
        numbers = [int(number) for number in re.findall(r"-?\d+", trainer.devices)]
        changes["trainer.devices"] = numbers if "," in trainer.devices else numbers[0]
    return updated(config, changes)


def replaced_length(typed: Config) -> Config:
    """Typing one of the keys of a run's length lifts the others."""
    if all(typed.get(key) is None for key in LENGTH_KEYS):
        return {}
    return {key: None for key in LENGTH_KEYS if key not in typed}


def _chosen(config: Config, keys: Iterable[str]) -> list[str]:
    """`keys`, and what follows from them or from the working directory."""
    paths = [key for key in PATH_KEYS if isinstance(lookup(config, key), str | list)]
    chosen = {*keys, *paths}
    return sorted(chosen.union(LENGTH_KEYS) if chosen.intersection(LENGTH_KEYS) else chosen)


def _absolute(key: str, value: Any, flat: Config) -> Any:
    if isinstance(value, list):
        return [_absolute(key, item, flat) for item in value]
    if not isinstance(value, str) or (key, value) == ("weights", "coco"):
        return value
    if key in DATA_PATH_KEYS and key != "data.root" and not Path(value).is_absolute():
        # It may be a split's name or lie under the root, and then it moves with the root.
        roots = listed(flat.get("data.root"))
        is_name = bool(roots) and len(Path(value).parts) == 1 and not Path(value).is_file()
        if (
            not Path(value).exists()
            or any(Path(root, value).exists() for root in roots)
            or (is_name and key != "data.images")
        ):
            return value
    return os.path.abspath(value)  # noqa: PTH100 (a symlink stays: what it points to may change between jobs)
