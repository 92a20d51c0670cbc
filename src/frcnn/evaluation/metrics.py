"""The content of metrics.json, and its summary for the terminal."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from frcnn import shell, terminal
from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.analysis import analyse
from frcnn.evaluation.coco import coco_figures
from frcnn.evaluation.intervals import SEED_NOISE, Interval, ap_interval, resampled_ap
from frcnn.evaluation.results import Results
from frcnn.evaluation.thresholds import FEWEST_OBJECTS, Threshold, figures_at, threshold_for
from frcnn.evaluation.voc import voc_figures

Metrics = dict[str, Any]

_MEAN_NAMES = {"VOC07_AP": "VOC07_mAP", "VOC_AP": "VOC_mAP"}
_CLASS_FIGURES = ("AP", "AP50", "AP75", "VOC07_AP", "VOC_AP")
_AT_THRESHOLD = ("precision", "recall", "count_error")
_WORTH_DETECTING = 0.1  # AP50


def score(catalog: Catalog, results: Results, *, max_detections: int) -> Metrics:
    """COCO's figures, and VOC's for VOC data, overall and by class: fractions, or None where undefined."""
    figures = coco_figures(catalog, results, max_detections)
    if catalog.is_voc:
        figures |= voc_figures(catalog, results)
    objects = catalog.class_counts()
    return {
        **{_MEAN_NAMES.get(name, name): _mean(by_class) for name, by_class in figures.items()},
        "images": len(catalog),
        "objects": int(objects.sum()),
        "detections": len(results),
        "max_detections": max_detections,
        "per_class": {
            name: {"objects": int(objects[label])}
            | {figure: _mean(figures[figure][[label]]) for figure in _CLASS_FIGURES if figure in figures}
            for label, name in enumerate(catalog.classes)
        },
    }


def completed(
    metrics: Metrics,
    catalog: Catalog,
    results: Results,
    *,
    threshold: Threshold | None = None,
    wanted: Mapping[str, float] | None = None,
) -> Metrics:
    """`score`'s figures with AP's interval and the figures at a threshold, by default the best one on these images.

    `wanted` is a least recall or precision, by that name, to find the threshold for.
    """
    (resampled,) = resampled_ap(catalog, [results], max_detections=metrics["max_detections"])
    analysis = analyse(catalog, results)
    threshold = analysis.best_threshold() if threshold is None else threshold
    overall, by_class = figures_at(analysis, threshold)
    added = {
        "interval": {name: ap_interval(by_label, catalog) for name, by_label in resampled.items()},
        "threshold": threshold,
        **overall,
        "best_threshold": analysis.best_threshold(),
    }
    if wanted:
        added["wanted"] = {figure: threshold_for(analysis, figure, least) for figure, least in wanted.items()}
    per_class = {
        name: row | by_class[label] | {"best_threshold": analysis.f1_curve(label).best_threshold()}
        for label, (name, row) in enumerate(metrics["per_class"].items())
    }
    return {name: value for name, value in metrics.items() if name != "per_class"} | added | {"per_class": per_class}


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    # Rounded because pycocotools adds an epsilon to its divisor, which would keep perfect detections below 1.
    return round(float(defined.mean()), 12) if len(defined) else None


def shown(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.3f}"


def shown_interval(interval: Interval, *, signed: bool = False) -> str:
    sign = "+" if signed else ""
    value, low, high = (interval[part] for part in ("value", "low", "high"))
    if value is None:
        return "n/a"
    return f"{value:{sign}.3f}" + ("" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})")


def summary(metrics: Metrics) -> str:
    """The overall figures, a table by class and, where the figures say nothing, the likely reason."""
    lines = [
        "  ".join(f"{name} {shown(value)}" for name, value in metrics.items() if name.startswith(prefix))
        for prefix in ("AP", "AR", "VOC")
    ]
    classes = metrics["per_class"]
    columns = [figure for figure in _CLASS_FIGURES if _MEAN_NAMES.get(figure, figure) in metrics]
    columns += [figure for figure in (*_AT_THRESHOLD, "best_threshold") if figure in metrics]
    rows = [[name, row["objects"], *(shown(row[figure]) for figure in columns)] for name, row in classes.items()]
    lines.append(terminal.table(["class", "objects", *columns], rows))
    if "threshold" in metrics and metrics["objects"]:
        lines += [_interval_line(metrics), _threshold_line(metrics), *wanted_lines(metrics)]
    if undetected := undetected_classes(metrics):
        lines.append(f"warning: {undetected}")
    return "\n".join(filter(None, [*lines, hint(metrics)]))


def _interval_line(metrics: Metrics) -> str:
    if metrics["interval"]["AP"]["low"] is None:
        return ""
    intervals = ", ".join(f"{name} {shown_interval(interval)}" for name, interval in metrics["interval"].items())
    return f"With 95% intervals, from {metrics['images']:,} images: {intervals}. {SEED_NOISE}"


def _threshold_line(metrics: Metrics) -> str:
    best = metrics["best_threshold"]
    return (
        f"At threshold {shell.literal(metrics['threshold'])}: precision {shown(metrics['precision'])}, "
        f"recall {shown(metrics['recall'])}; a picture's count is off by {metrics['count_error']:.2f} on average. "
        + (
            "That threshold has the best F1 here."
            if best == metrics["threshold"]
            else f"The best F1 here is at {best}."
        )
    )


def wanted_lines(metrics: Metrics) -> list[str]:
    lines = []
    for figure, found in metrics.get("wanted", {}).items():
        goal = f"a {figure} of {found['at_least']}"
        point = (
            f"threshold={found['threshold']}: precision {shown(found['precision'])}, recall {shown(found['recall'])}."
        )
        if found["reached"]:
            lines.append(f"For {goal} on these images, use {point}")
        else:
            lines.append(f"No threshold gives {goal}." + (f" The closest is {point}" if found["threshold"] else ""))
    return lines


def undetected_classes(metrics: Metrics) -> str:
    """A warning about the classes that the model can find, but only below the threshold; empty if there are none."""
    rows = {
        name: row
        for name, row in metrics["per_class"].items()
        if row.get("kept") == 0 and (row["AP50"] or 0) >= _WORTH_DETECTING and row["best_threshold"] is not None
    }
    if not rows:
        return ""
    names = ", ".join(f"{name} (AP50 {shown(row['AP50'])})" for name, row in rows.items())
    lower = shell.join(shell.override("threshold", {name: row["best_threshold"] for name, row in rows.items()}))
    if any(row["objects"] < FEWEST_OBJECTS for row in rows.values()):
        note = f"With under {FEWEST_OBJECTS} objects in a class, that is a rough guess."
    else:
        note = "threshold=per_class uses each class's best in validation."
    return (
        f"at this threshold nothing is detected of {names}. "
        f"The best F1 on these images is with {lower} in predict, eval or export. {note}"
    )


def hint(metrics: Metrics) -> str:
    if not metrics["objects"]:
        return "These images have no labelled objects, so there is nothing to score. `frcnn check` audits the labels."
    if not metrics["detections"]:
        return (
            "There are no detections, so AP is 0. That is usual very early in training: train for longer, "
            "or lower model.score_floor. `frcnn check` audits the labels."
        )
    return ""
