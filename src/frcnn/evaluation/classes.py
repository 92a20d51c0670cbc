"""Scoring a model on data whose classes differ from its own, in order, ids or number: names decide."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from frcnn import shell, terminal
from frcnn.errors import UserError
from frcnn.evaluation.results import Results

_ABSENT = -1


def class_places(model_classes: Sequence[str], data_classes: Sequence[str]) -> np.ndarray:
    """For each of the model's classes, its place among the data's. Says which classes have no partner."""
    places = {name: place for place, name in enumerate(data_classes)}
    unknown = [name for name in data_classes if name not in model_classes]
    absent = [name for name in model_classes if name not in places]
    renaming = shell.join(shell.override("data.classes", dict(zip(unknown[:1], absent[:1], strict=False))))
    if len(absent) == len(model_classes):
        raise UserError(
            f"the data has none of the model's classes: it has {_some(unknown)}, and the model knows {_some(absent)}.\n"
            f"Classes are matched by name. Where two names mean the same, rename the data's, as in {renaming}"
        )
    if unknown:
        terminal.warn(
            f"the model does not know {_some(unknown)}; objects of such a class score 0 and lower the means. "
            "data.classes selects or renames classes."
        )
    if absent:
        terminal.say(f"The data has no class {_some(absent)}; detections of such a class are left out.")
    return np.array([places.get(name, _ABSENT) for name in model_classes])


def relabelled(results: Results, places: np.ndarray) -> Results:
    labels = places[results.labels]
    return dataclasses.replace(results, labels=labels).select(labels != _ABSENT)


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
