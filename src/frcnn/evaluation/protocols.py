"""AP by the COCO protocol, equal to pycocotools', and by the PASCAL VOC devkit's.

Shapes: D detections, C classes, T IoU thresholds.
"""

from typing import NamedTuple

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.matching import UNMATCHED, Pairs, match, pairs_with_labels, to_xywh
from frcnn.evaluation.results import Results

COCO_MAX_DETECTIONS = 100
COCO_IOUS = np.linspace(0.5, 0.95, 10)
COCO_RECALLS = np.linspace(0, 1, 101)
_VOC07_RECALLS = np.arange(11) / 10
_ANY_AREA = (0, 1e10)
_AREAS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


class ClassMatches(NamedTuple):
    """One class under COCO's rules, its detections best first."""

    objects: np.ndarray  # the image of each object to find
    images: np.ndarray  # (D,)
    ranks: np.ndarray  # (D,) from 0, within the image
    hits: np.ndarray  # (T, D)
    ignored: np.ndarray  # (T, D) neither right nor wrong: on a crowd or difficult box, or of another size

    def ap(self) -> np.ndarray:
        """(T,) NaN if there is no object."""
        if not len(self.objects):
            return np.full(len(COCO_IOUS), np.nan)
        counted = (hits[~ignored] for hits, ignored in zip(self.hits, self.ignored, strict=True))
        return np.array([precision_at(COCO_RECALLS, hits, len(self.objects)).mean() for hits in counted])

    def recall(self, cap: int) -> float:
        return self.hits[:, self.ranks < cap].sum(axis=1).mean() / len(self.objects) if len(self.objects) else np.nan


def coco_figures(catalog: Catalog, results: Results, max_detections: int) -> dict[str, np.ndarray]:
    """(C,) values of each figure; NaN where a class has no object to find."""
    results, pairs = _coco_pairs(catalog, results, max_detections)
    overall = _match_classes(catalog, results, pairs, _ANY_AREA)
    by_size = {size: _match_classes(catalog, results, pairs, area) for size, area in _AREAS.items()}
    ap = np.array([each.ap() for each in overall]).reshape(-1, len(COCO_IOUS))
    caps = (1, 10, COCO_MAX_DETECTIONS, max_detections)
    figures = {
        **{"AP": ap.mean(axis=1), "AP50": ap[:, 0], "AP75": ap[:, 5]},
        **{f"AP_{size}": [each.ap().mean() for each in classes] for size, classes in by_size.items()},
        **{f"AR{cap}": [each.recall(cap) for each in overall] for cap in caps},
        **{f"AR_{size}": [each.recall(max_detections) for each in classes] for size, classes in by_size.items()},
    }
    return {name: np.array(values) for name, values in figures.items()}


def coco_matches(catalog: Catalog, results: Results, max_detections: int) -> list[ClassMatches]:
    """For objects of any size."""
    return _match_classes(catalog, *_coco_pairs(catalog, results, max_detections), _ANY_AREA)


def _coco_pairs(catalog: Catalog, results: Results, max_detections: int) -> tuple[Results, Pairs]:
    results = results.capped(max_detections).best_first(catalog)
    pairs = pairs_with_labels(catalog, results, COCO_IOUS[0])
    return results, pairs.select(results.labels[pairs.preds] == catalog.labels[pairs.gts])


def _match_classes(catalog: Catalog, results: Results, pairs: Pairs, area: tuple[float, float]) -> list[ClassMatches]:
    def is_outside(areas: np.ndarray) -> np.ndarray:
        return (areas < area[0]) | (areas > area[1])

    gt_ignored = catalog.ignored | is_outside(catalog.areas)
    pred_outside = is_outside(to_xywh(results.boxes)[:, 2:].prod(axis=1))
    hits, ignored = np.zeros((2, len(COCO_IOUS), len(results)), bool)
    for row, iou in enumerate(COCO_IOUS):
        taken = match(pairs.select(pairs.ious >= iou), len(results), ignored=gt_ignored, crowd=catalog.ignored)
        hits[row] = np.append(~gt_ignored, False)[taken]  # UNMATCHED reads the last entry
        ignored[row] = np.where(taken == UNMATCHED, pred_outside, ~hits[row])

    ranks, box_images, by_class = results.ranks(), catalog.box_images(), []
    for label in range(len(catalog.classes)):
        rows, objects = np.flatnonzero(results.labels == label), box_images[(catalog.labels == label) & ~gt_ignored]
        by_class.append(ClassMatches(objects, results.images[rows], ranks[rows], hits[:, rows], ignored[:, rows]))
    return by_class


def voc_figures(catalog: Catalog, results: Results, min_iou: float = 0.5) -> dict[str, np.ndarray]:
    """(C,) 11-point and all-point AP; NaN where a class has no object to find.

    Unlike in COCO, a detection has one candidate: the box of its class that it overlaps most. If that box is
    difficult the detection does not count, and if it is taken the detection is false.
    """
    results = results.best_first()
    pairs = pairs_with_labels(catalog, results, min_iou, crowds=False)
    preds, gts, _ = pairs.select(results.labels[pairs.preds] == catalog.labels[pairs.gts]).closest()
    hits, counted = np.zeros(len(results), bool), np.ones(len(results), bool)
    hits[preds[np.unique(gts, return_index=True)[1]]] = True
    counted[preds] = ~catalog.ignored[gts]

    eleven_point, all_point = np.full((2, len(catalog.classes)), np.nan)
    for label, objects in enumerate(catalog.class_counts()):
        if objects:
            class_hits = hits[counted & (results.labels == label)]
            eleven_point[label] = precision_at(_VOC07_RECALLS, class_hits, objects).mean()
            all_point[label] = _precision_envelope(class_hits)[class_hits].sum() / objects
    return {"VOC07_AP": eleven_point, "VOC_AP": all_point}


def precision_at(recalls: np.ndarray, hits: np.ndarray, objects: int) -> np.ndarray:
    """The precision-recall curve's height at each of `recalls`; 0 where it is never reached."""
    return np.append(_precision_envelope(hits), 0.0)[np.searchsorted(np.cumsum(hits) / objects, recalls)]


def _precision_envelope(hits: np.ndarray) -> np.ndarray:
    """After each detection, best first: the best precision from there on."""
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]
