"""Overlaps and COCO's greedy matching, in time and memory that grow with the boxes and not with their pairs.

Shapes: D detections, best first; G true boxes; P overlapping pairs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pycocotools import mask

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.results import Results, group_rows

UNMATCHED = -1
_PAIRS_AT_ONCE = 20_000


class Pairs(NamedTuple):
    """Detections and the true boxes that they overlap. Each field is (P,)."""

    preds: np.ndarray
    gts: np.ndarray
    ious: np.ndarray

    def select(self, rows: np.ndarray) -> "Pairs":
        return Pairs(*(column[rows] for column in self))

    def closest(self) -> "Pairs":
        """For each detection the box that it overlaps most; the first of equals."""
        ordered = self.select(np.lexsort((self.gts, -self.ious, self.preds)))
        return ordered.select(np.unique(ordered.preds, return_index=True)[1])


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def overlaps(pred_boxes: np.ndarray, gt_boxes: np.ndarray, crowd: np.ndarray | None = None) -> np.ndarray:
    """(D, G) IoU; against a crowd region, the share of the detection that lies inside it."""
    if not len(pred_boxes) or not len(gt_boxes):
        return np.zeros((len(pred_boxes), len(gt_boxes)))
    flags = [0] * len(gt_boxes) if crowd is None else crowd.tolist()
    return mask.iou(to_xywh(pred_boxes), to_xywh(gt_boxes), flags)


def pairs_with_labels(catalog: Catalog, results: Results, least_iou: float, *, crowds: bool = True) -> Pairs:
    """Of any classes. With `crowds`, crowd and difficult boxes are measured as crowd regions."""
    by_image = [(preds, np.r_[catalog.rows(image)]) for image, preds in group_rows(results.images).items()]
    return overlapping_pairs(results.boxes, catalog.boxes, by_image, least_iou, catalog.ignored & crowds)


def overlapping_pairs(
    pred_boxes: np.ndarray,
    gt_boxes: np.ndarray,
    by_image: list[tuple[np.ndarray, np.ndarray]],
    least_iou: float,
    crowd: np.ndarray | None = None,
) -> Pairs:
    """`by_image` has each image's rows in the two arrays of boxes."""

    def search(preds: np.ndarray, gts: np.ndarray) -> Iterator[Pairs]:
        """A k-d tree: halve the detections, and give each half only the boxes that it can touch."""
        boxes, others = pred_boxes[preds], gt_boxes[gts]
        if len(preds) == 1 or len(preds) * len(gts) <= _PAIRS_AT_ONCE:
            ious = overlaps(boxes, others, None if crowd is None else crowd[gts])
            rows, columns = np.nonzero(ious >= least_iou)
            yield Pairs(preds[rows], gts[columns], ious[rows, columns])
            return
        widest = np.ptp(boxes, axis=0).argmax()
        for half in np.array_split(np.argsort(boxes[:, widest]), 2):
            low, high = boxes[half, :2].min(axis=0), boxes[half, 2:].max(axis=0)
            yield from search(preds[half], gts[((others[:, :2] < high) & (others[:, 2:] > low)).all(axis=1)])

    nothing = Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    found = [pairs for preds, gts in by_image for pairs in search(preds, gts)]
    return Pairs(*map(np.concatenate, zip(nothing, *found, strict=True)))


def match(pairs: Pairs, detections: int, *, ignored: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """(D,) the true box that each detection takes, or UNMATCHED.

    Each takes the free box that it overlaps most, an ignored one only if there is no other. A crowd stays free.
    """
    preds, gts, _ = pairs.select(np.lexsort((-pairs.gts, -pairs.ious, ignored[pairs.gts], pairs.preds)))
    chosen: dict[int, int] = {}
    taken: set[int] = set()
    for pred, gt, stays_free in zip(preds.tolist(), gts.tolist(), crowd[gts].tolist(), strict=True):
        if pred not in chosen and (stays_free or gt not in taken):
            chosen[pred] = gt
            taken.add(gt)
    matches = np.full(detections, UNMATCHED)
    matches[list(chosen)] = list(chosen.values())
    return matches
