"""The report's curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from frcnn.evaluation.analysis import Analysis
from frcnn.evaluation.protocols import COCO_RECALLS, precision_at
from frcnn.reporting import pages
from frcnn.reporting.drawing import class_colour

_MOST_COLOURS = 10  # more lines than this cannot be told apart
_MOST_POINTS = 400
_INK = "#1c2127"


def training(history: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Charts of loss and of AP against the step, by what they show; only those for which there are values."""
    panels = {"loss": {"loss": "training", "val_loss": "validation"}, "validation AP": {"AP50": "AP50", "AP": "AP"}}
    drawn = {}
    for panel, lines in panels.items():
        axes = pages.chart("step", panel)
        for place, (key, label) in enumerate(lines.items()):
            if points := [(entry["step"], entry[key]) for entry in history if entry.get(key) is not None]:
                marker = "o" if len(points) <= 50 else ""
                axes.plot(*zip(*points, strict=True), label=label, color=class_colour(place), marker=marker, ms=4)
        if axes.lines:
            axes.set_ylim(0, None if panel == "loss" else 1.02)
            axes.set_xlim(left=0)
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
            axes.legend(frameon=False)
            drawn[panel] = pages.chart_uri(axes)
    return drawn


def precision_recall(analysis: Analysis) -> tuple[str, list[tuple[str, str]]]:
    """Every class's curve at IoU 0.5 and their mean, with the legend as names and colours."""
    axes = pages.chart("recall", "precision")
    axes.set(xlim=(0, 1.01), ylim=(0, 1.02))
    curves = {label: _class_curve(analysis, label) for label in np.flatnonzero(analysis.objects).tolist()}
    legend = []
    for place, (label, curve) in enumerate(curves.items()):
        if len(curves) <= _MOST_COLOURS:
            axes.plot(COCO_RECALLS, curve, color=class_colour(place))
            legend.append((analysis.catalog.classes[label], class_colour(place)))
        else:
            axes.plot(COCO_RECALLS, curve, color="#c9d3de", linewidth=0.5)
    if len(curves) > 1:
        axes.plot(COCO_RECALLS, np.mean(list(curves.values()), axis=0), color=_INK, linewidth=2.5)
        legend.append((f"mean of {len(curves)} classes", _INK))
    return pages.chart_uri(axes), legend


def sparkline(analysis: Analysis, label: int) -> str:
    """One class's curve as the points of an SVG polygon in a 100 × 100 box."""
    heights = _class_curve(analysis, label)[::2]
    return " ".join(["0,100", *(f"{2 * x},{100 - 100 * y:.0f}" for x, y in enumerate(heights)), "100,100"])


def thresholds(analysis: Analysis, chosen: float) -> str:
    axes = pages.chart("score threshold", "")
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    scores, *curves = analysis.f1_curve()
    rows = np.unique(np.linspace(0, len(scores) - 1, min(len(scores), _MOST_POINTS)).round().astype(int))
    rows = np.union1d(rows, np.searchsorted(-scores, -np.linspace(0, 1, _MOST_POINTS)))
    rows = rows[rows < len(scores)]
    colours = {"precision": class_colour(0), "recall": class_colour(1), "F1": _INK}
    for (label, colour), curve in zip(colours.items(), curves, strict=True):
        # Each value holds down to the next score, and the last one down to 0.
        x, y = np.append(scores[rows], 0.0)[: 2 * len(rows)], np.append(curve[rows], curve[-1:])
        axes.step(x, y, where="post", label=label, color=colour)
    axes.axvline(chosen, color=_INK, linestyle=":")
    axes.legend(frameon=False)
    return pages.chart_uri(axes)


def _class_curve(analysis: Analysis, label: int) -> np.ndarray:
    return precision_at(COCO_RECALLS, analysis.hits[analysis.results.labels == label], analysis.objects[label])
