"""Lets `frcnn train` start from files of faster-rcnn.pytorch, and from their imports."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from frcnn import shell, terminal
from frcnn.config.dotted import Config, updated, within
from frcnn.config.job import Job
from frcnn.config.keys import flatten
from frcnn.config.settings import TrainSettings
from frcnn.errors import UserError
from frcnn.legacy.convert import imported_checkpoint
from frcnn.legacy.source import is_source, parse_source
from frcnn.model.tensor_file import read_tensor_file
from frcnn.runs import trust
from frcnn.runs.checkpoint import as_checkpoint, is_checkpoint, write_checkpoint


@contextmanager
def with_imports(job: Job[TrainSettings]) -> Iterator[Job[TrainSettings]]:
    """The job as training can carry it out. Any other job passes unchanged."""
    asked, weights = job.settings.ckpt_path, job.settings.weights
    if weights and Path(weights).is_file():
        job = _with_model_of(Path(weights), job)
    if not (asked and asked.endswith(".pth") and Path(asked).is_file()):
        yield job
        return
    with tempfile.TemporaryDirectory(prefix="frcnn-import-") as folder:
        yield _with_converted(Path(asked), job, Path(folder))


def _with_converted(file: Path, job: Job[TrainSettings], folder: Path) -> Job[TrainSettings]:
    content = read_tensor_file(file)
    if not is_source(content):
        return job
    keys = {key: value for key, value in job.overrides.items() if not within(key, "choices")}
    converted = folder / file.with_suffix(".ckpt").name
    write_checkpoint(imported_checkpoint(parse_source(content, file), keys), converted)
    return replace(job, settings=job.settings.updated({"ckpt_path": str(converted)}))


def _with_model_of(file: Path, job: Job[TrainSettings]) -> Job[TrainSettings]:
    """Imported weights have the names and shapes of our own C4 and VGG models, but work only with their conventions."""
    content: Any = read_tensor_file(file)
    if is_source(content):
        raise UserError(
            f"weights={file} was written by faster-rcnn.pytorch.\nConvert it, and give the result as weights:\n"
            f"  {shell.command('import', source=file, out=file.with_suffix('.ckpt'))}"
        )
    config = job.settings.plain
    saved: Config = as_checkpoint(content, file)["frcnn"]["config"]["model"] if is_checkpoint(content) else {}
    if "branch" not in saved:
        if "branch" in config["model"]:
            raise UserError(
                f"model={config['model']['name']} takes only weights that come from faster-rcnn.pytorch, "
                f"and {file} does not.\nChoose the model that these weights were trained with."
            )
        return job
    chosen = any(within(key, "choices.model", "choices.experiment") for key in job.overrides)
    if chosen and config["model"]["name"] != saved["name"] and _design(config["model"]) != _design(saved):
        raise UserError(
            f"weights={file} comes from faster-rcnn.pytorch and does not fit model={config['model']['name']}.\n"
            f"Use model={saved['name']}."
        )
    own = {key: value for key, value in job.overrides.items() if within(key, "model")}
    config = updated(config | {"model": saved}, own | {"choices.model": saved["name"]})
    trust.substitutes(config, job.settings.plain, file)  # refuses a backbone that only the file names
    terminal.say(f"The weights come from faster-rcnn.pytorch, so the model is theirs: model={saved['name']}.")
    config["chosen"] = [*config["chosen"], "choices.model", *flatten(saved, "model.")]
    return replace(job, settings=TrainSettings(config))


def _design(model: Config) -> tuple[str, bool]:
    return str(model["backbone"]).partition(".")[0], bool(model["fpn"])
