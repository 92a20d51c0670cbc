"""The content of metrics.json."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from frcnn.data.object_sizes import needed_detections
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.holdout import scene_numbers
from frcnn.evaluation.analysis import Analysis, analyse
from frcnn.evaluation.intervals import ap_interval, resampled_ap, rounded
from frcnn.evaluation.protocols import COCO_MAX_DETECTIONS, coco_figures, voc_figures
from frcnn.evaluation.results import Results
from frcnn.evaluation.thresholds import (
    Threshold,
    by_label,
    default_threshold,
    figures_at,
    lower_threshold,
    threshold_for,
)

Metrics = dict[str, Any]

_MEAN_NAMES = {"VOC07_AP": "VOC07_mAP", "VOC_AP": "VOC_mAP"}
_CLASS_FIGURES = ("AP", "AP50", "AP75", "VOC07_AP", "VOC_AP")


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


def with_details(
    metrics: Metrics,
    catalog: Catalog,
    results: Results,
    *,
    threshold: Threshold | None = None,
    wanted: Mapping[str, float | None] | None = None,
) -> Metrics:
    """`score`'s figures with AP's interval and the figures at a threshold, by default these images' own.

    `wanted` is a least recall or precision, by that name, to find the threshold for.
    """
    scenes = scene_numbers(catalog)
    (resampled,) = resampled_ap(catalog, [results], max_detections=metrics["max_detections"], scenes=scenes)
    analysis = analyse(catalog, results)
    threshold = default_threshold(analysis) if threshold is None else threshold
    overall, by_class = figures_at(analysis, threshold)
    added = {
        "interval": {name: ap_interval(values, catalog, len(np.unique(scenes))) for name, values in resampled.items()},
        "threshold": threshold,
        **overall,
        "best_threshold": analysis.best_threshold(),
        "silenced": _silenced_classes(analysis, threshold),
        "images_at_cap": int(_is_at_cap(analysis, results, threshold, metrics["max_detections"]).sum()),
    }
    if goals := {figure: least for figure, least in (wanted or {}).items() if least is not None}:
        added["wanted"] = {figure: threshold_for(analysis, figure, least) for figure, least in goals.items()}
    per_class = {
        name: row | by_class[label] | {"best_threshold": analysis.f1_curve(label).best_threshold()}
        for label, (name, row) in enumerate(metrics["per_class"].items())
    }
    return {name: value for name, value in metrics.items() if name != "per_class"} | added | {"per_class": per_class}


def objects_by_image(catalog: Catalog) -> np.ndarray:
    return np.bincount(catalog.box_images()[~catalog.ignored], minlength=len(catalog))


def is_crowded(catalog: Catalog, cap: int) -> bool:
    return bool(objects_by_image(catalog).max(initial=0) > cap)


def cap_for_results(catalog: Catalog, results: Results, usual: int = COCO_MAX_DETECTIONS) -> int:
    """By default COCO's, so that its standard figures come out. If an image has more objects, one that cuts nothing."""
    if not is_crowded(catalog, usual):
        return usual
    return max(needed_detections(catalog), int(results.ranks().max(initial=0)) + 1)


def _silenced_classes(analysis: Analysis, threshold: Threshold) -> dict[str, float]:
    """The classes that are found only below this threshold, each with one that finds it."""
    classes, silenced = analysis.catalog.classes, {}
    for label, own in enumerate(by_label(threshold, classes).tolist()):
        curve = analysis.f1_curve(label)
        if not curve.recall[curve.scores >= own].any() and (lower := lower_threshold(curve, own)) is not None:
            silenced[classes[label]] = lower
    return silenced


def _is_at_cap(analysis: Analysis, results: Results, threshold: Threshold, cap: int) -> np.ndarray:
    """For each image, whether the cap costs it objects or confident detections. Filling it with weak ones is usual."""
    catalog = analysis.catalog
    is_confident = results.scores >= by_label(threshold, catalog.classes)[results.labels]

    def count(rows: np.ndarray) -> np.ndarray:
        return np.bincount(results.images[rows], minlength=len(catalog))

    cut_by_model = (count(is_confident) == cap) & (analysis.mistakes_by_image()[1] > 0)
    cut_by_scoring = count(is_confident & (results.ranks() >= cap)) > 0
    return cut_by_model | cut_by_scoring | (objects_by_image(catalog) > cap)


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    return rounded(defined.mean()) if len(defined) else None
