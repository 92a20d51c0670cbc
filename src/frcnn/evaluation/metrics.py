"""The content of metrics.json, and its summary for the terminal."""

from typing import Any

import numpy as np

from frcnn import console
from frcnn.data.catalog import Catalog
from frcnn.evaluation.coco import coco_figures
from frcnn.evaluation.results import Results
from frcnn.evaluation.voc import voc_figures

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


def _mean(values: np.ndarray) -> float | None:
    defined = values[~np.isnan(values)]
    # Rounded because pycocotools adds an epsilon to its divisor, which would keep perfect detections below 1.
    return round(float(defined.mean()), 12) if len(defined) else None


def shown(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.3f}"


def summary(metrics: Metrics) -> str:
    """The overall figures, a table by class and, where the figures say nothing, the likely reason."""
    lines = [
        "  ".join(f"{name} {shown(value)}" for name, value in metrics.items() if name.startswith(prefix))
        for prefix in ("AP", "AR", "VOC")
    ]
    classes = metrics["per_class"]
    columns = [figure for figure in _CLASS_FIGURES if _MEAN_NAMES.get(figure, figure) in metrics]
    rows = [[name, row["objects"], *(shown(row[figure]) for figure in columns)] for name, row in classes.items()]
    lines += [console.table(["class", "objects", *columns], rows), hint(metrics)]
    return "\n".join(filter(None, lines))


def hint(metrics: Metrics) -> str:
    if not metrics["objects"]:
        return "These images have no labelled objects, so there is nothing to score. `frcnn check` audits the labels."
    if not metrics["detections"]:
        return (
            "There are no detections, so AP is 0. That is usual very early in training: train for longer, "
            "or lower model.score_floor. `frcnn check` audits the labels."
        )
    return ""
