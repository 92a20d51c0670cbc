"""Two models on the same images: the content of compare.json."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.holdout import scene_numbers
from frcnn.evaluation.analysis import Analysis, analyse
from frcnn.evaluation.intervals import FIGURES, Interval, ap_interval, difference_interval, resampled_ap, rounded
from frcnn.evaluation.results import Results

Comparison = dict[str, Any]

_IMAGES_LISTED = 8


class ComparedModel(NamedTuple):
    name: str
    results: Results
    classes: Sequence[str] | None = None  # those that the model knows; of a results file, its detections tell

    def unknown_classes(self, catalog: Catalog) -> np.ndarray:
        """(C,) the classes that have objects, and that this model never had."""
        detected = [catalog.classes[label] for label in np.unique(self.results.labels)]
        known = detected if self.classes is None else self.classes
        return np.array([name not in known for name in catalog.classes], bool) & (catalog.class_counts() > 0)

    def at_best_threshold(self, catalog: Catalog) -> tuple[Analysis, float]:
        """Each model gets its own, because the scores of two models do not mean the same."""
        analysis = analyse(catalog, self.results)
        threshold = analysis.best_threshold()
        return analysis.above(threshold), threshold


def compare(catalog: Catalog, first: ComparedModel, second: ComparedModel, *, max_detections: int) -> Comparison:
    """Differences are B, the second, less A."""
    scenes, models = scene_numbers(catalog), [first.results, second.results]
    a, b = resampled = resampled_ap(catalog, models, max_detections=max_detections, scenes=scenes)
    scene_count = len(np.unique(scenes))
    box_images, objects = catalog.box_images(), catalog.class_counts()
    sides, mistakes, is_shared = {}, [], objects > 0
    for side, model, figures in zip("AB", (first, second), resampled, strict=True):
        kept, threshold = model.at_best_threshold(catalog)
        unknown = model.unknown_classes(catalog)
        sides[side] = {
            "name": model.name,
            "threshold": threshold,
            "unknown_classes": [catalog.classes[label] for label in np.flatnonzero(unknown)],
            **{name: ap_interval(figures[name], catalog, scene_count) for name in FIGURES},
        }
        mistakes.append(sum(kept.mistakes_by_image()))
        is_shared &= ~unknown

    def difference(name: str, labels: np.ndarray | list[int], count: int = scene_count) -> Interval:
        return difference_interval(b[name][:, labels] - a[name][:, labels], count)

    def of_class(label: int, name: str) -> dict[str, Any]:
        values = {
            side: rounded(each[name][0, label]) if objects[label] else None for side, each in (("A", a), ("B", b))
        }
        showing = np.unique(scenes[box_images[(catalog.labels == label) & ~catalog.ignored]])
        return values | difference(name, [label], len(showing))

    return {
        **sides,
        "difference": {name: difference(name, objects > 0) for name in FIGURES},
        "shared_classes": {"count": int(is_shared.sum())} | {name: difference(name, is_shared) for name in FIGURES},
        "images": len(catalog),
        "scenes": scene_count,
        "objects": int(objects.sum()),
        "max_detections": max_detections,
        "per_class": {
            name: {"objects": int(objects[label])} | {figure: of_class(label, figure) for figure in FIGURES}
            for label, name in enumerate(catalog.classes)
        },
        "most_changed": _most_changed(catalog, *mistakes),
    }


def _most_changed(catalog: Catalog, a: Any, b: Any) -> list[dict[str, Any]]:
    """The images whose number of false detections and unfound objects differs most."""
    return [
        {"index": index, "source": str(catalog.path(index)), "mistakes": {"A": int(a[index]), "B": int(b[index])}}
        for index in np.argsort(-np.abs(b - a), kind="stable")[:_IMAGES_LISTED].tolist()
        if a[index] != b[index]
    ]


def better_side(difference: Interval) -> str | None:
    """None where the difference may be noise."""
    low, high = difference["low"], difference["high"]
    if low is None or high is None or low <= 0 <= high:
        return None
    return "B" if low > 0 else "A"
