"""The commands as Python functions. They take the command line's keys, dotted or nested, and never exit.

A fault of the input raises UserError, and one of the machine RunError.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import nn

from frcnn.commands import check as checking
from frcnn.commands import compare as comparing
from frcnn.commands import eval as evaluating
from frcnn.commands import export as exporting
from frcnn.commands import review as reviewing
from frcnn.commands import runs as listing
from frcnn.commands import select as selecting
from frcnn.commands import train as training
from frcnn.config.composing import compose_job, merged
from frcnn.data.transforms import Transform
from frcnn.errors import Interrupted, explained
from frcnn.evaluation.metrics import Metrics
from frcnn.inference.pipeline import copied
from frcnn.training.module import DetectorModule
from frcnn.training.parts import Parts
from frcnn.training.summary import Run

Settings = Mapping[str, Any] | None


@contextmanager
def _python_errors() -> Iterator[None]:
    """A call raises where the command line would exit."""
    try:
        yield
    except OSError as error:
        raise explained(error) from error
    except Interrupted as stop:  # Python and notebooks know only the plain class
        raise KeyboardInterrupt(str(stop)) from None


@_python_errors()
def train(
    settings: Settings = None,
    *,
    callbacks: Callback | Sequence[Callback] = (),
    logger: Logger | Sequence[Logger] | bool | None = None,
    transforms: Transform | Sequence[Transform] = (),
    backbone: nn.Module | None = None,
    module: Callable[..., DetectorModule] | None = None,
) -> Run:
    """`frcnn train`. An interrupt saves the run, and then goes on as a KeyboardInterrupt.

    >>> run = frcnn.train({"data.root": "my/data", "trainer.max_epochs": 3})
    >>> run.metrics["AP50"], run.detector()("photo.jpg")

    `callbacks` are added to the run's own. `logger` takes the place of TensorBoard. `transforms` follow the built-in
    augmentation. A copy of `backbone` is trained. `module` is a subclass of DetectorModule.
    """
    loggers = None if logger is True else logger
    parts = Parts.checked(module=module, backbone=backbone, transforms=transforms, callbacks=callbacks, loggers=loggers)
    job = compose_job("train", merged(settings, parts.as_settings()))
    return training.run(job, replace(parts, only_own_loggers=loggers is not None and "logger" not in job.typed))


@_python_errors()
def evaluate(settings: Settings = None, *, backbone: nn.Module | None = None) -> Metrics:
    """`frcnn eval`. Returns the content of metrics.json."""
    return evaluating.run(compose_job("eval", settings), backbone)


@_python_errors()
def list_runs(settings: Settings = None) -> list[dict[str, Any]]:
    """`frcnn runs`. Returns the table's rows, by column."""
    return listing.run(compose_job("runs", settings))


@_python_errors()
def compare(settings: Settings = None, *, backbone: nn.Module | None = None) -> dict[str, Any]:
    """`frcnn compare`. Returns the content of compare.json. `backbone` is for both models."""
    return comparing.run(compose_job("compare", settings), backbone)


@_python_errors()
def review(settings: Settings = None, *, backbone: nn.Module | None = None) -> reviewing.Review:
    """`frcnn review`. `backbone` is that of the checkpoint, or the one that each fold trains a copy of."""
    parts = Parts(backbone=copied(backbone))
    trains = merged(settings).get("folds") is not None
    return reviewing.run(compose_job("review", merged(settings, parts.as_settings() if trains else None)), parts)


@_python_errors()
def check(settings: Settings = None) -> dict[str, Any]:
    """`frcnn check`. Returns the content of check.json; a UserError if training cannot go ahead."""
    return checking.run(compose_job("check", settings))


@_python_errors()
def select(settings: Settings = None, *, backbone: nn.Module | None = None) -> selecting.Selection:
    """`frcnn select`. `backbone` is that of the checkpoint."""
    return selecting.run(compose_job("select", settings), backbone)


@_python_errors()
def export(settings: Settings = None, *, backbone: nn.Module | None = None) -> Path:
    """`frcnn export`. Returns the file."""
    return exporting.run(compose_job("export", settings), backbone)
