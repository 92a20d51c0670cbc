"""Two models on the same pictures: the content of compare.json, and its summary for the terminal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from frcnn import terminal
from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.analysis import Analysis, analyse
from frcnn.evaluation.intervals import FIGURES, SEED_NOISE, Interval, ap_interval, difference_interval, resampled_ap
from frcnn.evaluation.metrics import shown, shown_interval
from frcnn.evaluation.results import Results

Comparison = dict[str, Any]

_PICTURES_LISTED = 8
_FEW_PICTURES = 20


class Contender(NamedTuple):
    name: str
    results: Results


def at_best_threshold(catalog: Catalog, contender: Contender) -> tuple[Analysis, float]:
    """Each model gets its own, because the scores of two models do not mean the same."""
    analysis = analyse(catalog, contender.results)
    threshold = analysis.best_threshold()
    return analysis.above(threshold), threshold


def compare(catalog: Catalog, first: Contender, second: Contender, *, max_detections: int) -> Comparison:
    """Differences are B, the second, less A."""
    resampled = resampled_ap(catalog, [first.results, second.results], max_detections=max_detections)
    a, b = resampled
    sides, mistakes = {}, []
    for side, contender, figures in zip("AB", (first, second), resampled, strict=True):
        kept, threshold = at_best_threshold(catalog, contender)
        sides[side] = {"name": contender.name, "threshold": threshold}
        sides[side] |= {name: ap_interval(figures[name], catalog) for name in FIGURES}
        mistakes.append(sum(kept.mistakes_by_image()))

    def of_class(label: int, name: str) -> dict[str, Any]:
        values = {side: each[name][0, label] for side, each in zip("AB", resampled, strict=True)}
        values = {side: None if np.isnan(value) else round(float(value), 12) for side, value in values.items()}
        pictures = len(np.unique(box_images[(catalog.labels == label) & ~catalog.ignored]))
        return values | difference_interval(b[name][:, [label]] - a[name][:, [label]], pictures)

    box_images, objects = catalog.box_images(), catalog.class_counts()
    return {
        **sides,
        "difference": {name: difference_interval(b[name] - a[name], len(catalog)) for name in FIGURES},
        "images": len(catalog),
        "objects": int(objects.sum()),
        "max_detections": max_detections,
        "per_class": {
            name: {"objects": int(objects[label])} | {figure: of_class(label, figure) for figure in FIGURES}
            for label, name in enumerate(catalog.classes)
        },
        "most_changed": _most_changed(catalog, mistakes),
    }


def _most_changed(catalog: Catalog, mistakes: Sequence[Any]) -> list[dict[str, Any]]:
    """The pictures whose number of false detections and unfound objects differs most."""
    a, b = mistakes
    return [
        {"index": index, "source": str(catalog.path(index)), "mistakes": {"A": int(a[index]), "B": int(b[index])}}
        for index in np.argsort(-np.abs(b - a), kind="stable")[:_PICTURES_LISTED].tolist()
        if a[index] != b[index]
    ]


def better_side(difference: Interval) -> str | None:
    """None where the difference may be noise."""
    low, high = difference["low"], difference["high"]
    if low is None or high is None or low <= 0 <= high:
        return None
    return "B" if low > 0 else "A"


def verdict(comparison: Comparison) -> str:
    difference = comparison["difference"]["AP"]
    if difference["low"] is None:
        return "There are too few pictures or objects to tell the two apart."
    side = better_side(difference)
    text = f"{side} has the higher AP, by more than noise." if side else "The difference in AP may be noise."
    if comparison["images"] < _FEW_PICTURES:
        text += f" With only {comparison['images']} pictures the intervals are rough."
    return text


def summary(comparison: Comparison) -> str:
    rows = [
        [name, *(shown(comparison[side][name]["value"]) for side in "AB"), shown_interval(difference, signed=True)]
        for name, difference in comparison["difference"].items()
    ]
    return "\n".join(
        [
            *(f"{side}: {comparison[side]['name']}" for side in "AB"),
            terminal.table(["", "A", "B", "B less A (95% interval)"], rows),
            f"{verdict(comparison)} {SEED_NOISE}",
        ]
    )
