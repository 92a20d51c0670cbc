"""Choosing a score threshold, for all classes or for each, and what it then gives at IoU 0.5."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frcnn.errors import UserError
from frcnn.evaluation.analysis import Analysis, Curve
from frcnn.evaluation.results import group_rows

Threshold = float | dict[str, float]  # for all classes, or for each by its name
AskedThreshold = float | str | Mapping[Any, Any] | None  # as a user gives it

PER_CLASS = "per_class"
_FEWEST_OBJECTS = 10  # with fewer, validation says little about a class
_LEARNT_F1, _LEAST_PRECISION = 0.25, 1 / 3  # what a lower threshold must give a class
_SILENCED = 0.75  # a class's F1 at the common threshold, as a share of what a lower one gives
_ABOVE_FALSE, _LOWEST_SHARE = 1.5, 0.25  # an untested class's threshold: to its best false score, and to the common one


def chosen_threshold(
    asked: AskedThreshold, classes: Sequence[str], *, default: Threshold, per_class: dict[str, float] | None
) -> Threshold:
    """`default` serves where nothing is asked for, and for the classes that a mapping leaves out."""
    if asked is None:
        return default
    if isinstance(asked, str) and asked == PER_CLASS:
        if per_class is None:
            raise UserError(
                "this model has no threshold for each class: it was not validated, or an earlier version trained it.\n"
                "Give a mapping, as in 'threshold={cat:0.3,dog:0.6}'. `frcnn eval` shows the best one of each class."
            )
        return dict(per_class)
    if not isinstance(asked, Mapping):
        return _fraction("threshold", asked)
    given = {str(name): value for name, value in asked.items()}  # YAML and Hydra read a name such as 7 as a number
    if unknown := [name for name in given if name not in classes]:
        close = difflib.get_close_matches(unknown[0], classes, n=20, cutoff=0)
        raise UserError(f"threshold names {unknown[0]!r}, which is not a class.\nUse {', '.join(map(repr, close))}.")
    thresholds = dict(zip(classes, by_label(default, classes).tolist(), strict=True))
    return thresholds | {name: _fraction(f"the threshold of {name!r}", value) for name, value in given.items()}


def _fraction(what: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number <= 1:
        raise UserError(f"{what} must be from 0 to 1, not {value}.\nGive a number, a mapping by class, or {PER_CLASS}.")
    return number


def by_label(threshold: Threshold, classes: Sequence[str]) -> np.ndarray:
    """The threshold of each of these classes. One that a mapping lacks is one that the model never detects."""
    if isinstance(threshold, dict):
        return np.array([threshold.get(name, 1.0) for name in classes])
    return np.full(len(classes), threshold)


def default_threshold(analysis: Analysis) -> Threshold:
    """The one with the best F1 over all classes; a mapping if that would silence a class, which gets a lower one.

    Frequent classes decide the common threshold, and a model gives lower scores to rare ones.
    """
    common, lower = analysis.best_threshold(), {}
    has_learnt = analysis.f1_curve().f1.max(initial=0) >= _LEARNT_F1
    for label, (name, objects) in enumerate(zip(analysis.catalog.classes, analysis.objects, strict=True)):
        curve = analysis.f1_curve(label)
        own = lower_threshold(curve, common)
        if own is None and has_learnt and objects < _FEWEST_OBJECTS and not (curve.scores >= common).any():
            # Validation cannot tell whether the class was learnt, but it does show where its false boxes begin.
            own = round(float(max(_ABOVE_FALSE * curve.scores.max(initial=0), _LOWEST_SHARE * common)), 3)
        if own is not None and own < common:
            lower[name] = own
    return dict.fromkeys(analysis.catalog.classes, common) | lower if lower else common


def lower_threshold(curve: Curve, threshold: float) -> float | None:
    """The lower threshold that a class needs; None if `threshold` serves it, or if a lower one would flood."""
    kept = int((curve.scores >= threshold).sum())
    usable = curve.f1 * (curve.precision >= _LEAST_PRECISION) * (curve.scores < threshold)
    best = usable.max(initial=0)
    if best < _LEARNT_F1 or (kept and curve.f1[kept - 1] >= _SILENCED * best):
        return None
    return curve.threshold_at(int(usable.argmax()))


def class_thresholds(analysis: Analysis) -> dict[str, float]:
    """The threshold with the best F1 for each class, or its default one for a class with too few objects."""
    classes = analysis.catalog.classes
    thresholds = dict(zip(classes, by_label(default_threshold(analysis), classes).tolist(), strict=True))
    for label in np.flatnonzero(analysis.objects >= _FEWEST_OBJECTS).tolist():
        if (own := analysis.f1_curve(label).best_threshold()) is not None:
            thresholds[classes[label]] = own
    return thresholds


def figures_at(analysis: Analysis, threshold: Threshold) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Precision, recall and the mean absolute error of each image's count: overall, and for each class."""
    catalog = analysis.catalog
    kept = analysis.above(by_label(threshold, catalog.classes))
    object_images, object_labels = catalog.box_images()[~catalog.ignored], catalog.labels[~catalog.ignored]
    hits = kept.hits

    def figures(preds: np.ndarray, gts: np.ndarray) -> dict[str, Any]:
        counted = np.bincount(kept.results.images[preds], minlength=len(catalog))
        there = np.bincount(object_images[gts], minlength=len(catalog))
        found = int(hits[preds].sum())
        return {
            "kept": len(preds),
            "precision": found / len(preds) if len(preds) else None,
            "recall": found / len(gts) if len(gts) else None,
            "count_error": float(np.abs(counted - there).mean()),
        }

    preds, gts, nothing = group_rows(kept.results.labels), group_rows(object_labels), np.zeros(0, int)
    by_class = [figures(preds.get(label, nothing), gts.get(label, nothing)) for label in range(len(catalog.classes))]
    return figures(np.arange(len(hits)), np.arange(len(object_labels))), by_class


def threshold_for(analysis: Analysis, figure: str, at_least: float) -> dict[str, Any]:
    """The common threshold at which `figure`, recall or precision, reaches `at_least` and the other is at its best.

    Where none does, it is the one that comes closest.
    """
    curve = analysis.f1_curve()
    if not curve.f1.any():
        return {"at_least": at_least, "reached": False, "threshold": None, "precision": None, "recall": None}
    wanted, other = (curve.recall, curve.precision) if figure == "recall" else (curve.precision, curve.recall)
    row = int(np.lexsort((wanted, other, np.minimum(wanted, at_least)))[-1])
    return {
        "at_least": at_least,
        "reached": bool(wanted[row] >= at_least),
        "threshold": curve.threshold_at(row),
        "precision": float(curve.precision[row]),
        "recall": float(curve.recall[row]),
    }
