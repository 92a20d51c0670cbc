"""A Faster R-CNN trainer that runs anywhere and never loses work. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from frcnn.errors import RunError, UserError

if TYPE_CHECKING:
    from frcnn.api import check, compare, evaluate, export, list_runs, review, select, train
    from frcnn.commands.review import Review
    from frcnn.commands.select import Selection
    from frcnn.datasets.annotations import Annotations
    from frcnn.inference.detector import Detector
    from frcnn.inference.prediction import Prediction
    from frcnn.training.datamodule import DetectionDataModule
    from frcnn.training.module import DetectorModule
    from frcnn.training.summary import Run

__all__ = [
    "Annotations",
    "DetectionDataModule",
    "Detector",
    "DetectorModule",
    "Prediction",
    "Review",
    "Run",
    "RunError",
    "Selection",
    "UserError",
    "check",
    "compare",
    "evaluate",
    "export",
    "list_runs",
    "review",
    "select",
    "train",
]

_HOMES = {
    **dict.fromkeys(("train", "evaluate", "check", "export", "list_runs", "compare", "review", "select"), "api"),
    "Detector": "inference.detector",
    "Prediction": "inference.prediction",
    "Annotations": "datasets.annotations",
    "DetectionDataModule": "training.datamodule",
    "DetectorModule": "training.module",
    "Review": "commands.review",
    "Selection": "commands.select",
    "Run": "training.summary",
}

# Python binds a package to its parent on its first import only. With that behind it, `export` can be the function.
importlib.import_module("frcnn.export")
del globals()["export"]


def __getattr__(name: str) -> Any:
    """Import torch only when the API is used, so that the command line starts at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'frcnn' has no attribute '{name}'")
    return getattr(importlib.import_module(f"frcnn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
