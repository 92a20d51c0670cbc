"""Overlaps and COCO's greedy matching. Shapes: D detections, best first; G true boxes; T IoU thresholds."""

from collections.abc import Sequence

import numpy as np
from pycocotools import mask

UNMATCHED = -1


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def overlaps(pred_boxes: np.ndarray, gt_boxes: np.ndarray, crowd: np.ndarray | None = None) -> np.ndarray:
    """(D, G) IoU; against a crowd region, the share of the detection that lies inside it."""
    if not len(pred_boxes) or not len(gt_boxes):
        return np.zeros((len(pred_boxes), len(gt_boxes)))
    flags = [0] * len(gt_boxes) if crowd is None else crowd.tolist()
    return mask.iou(to_xywh(pred_boxes), to_xywh(gt_boxes), flags)


def match(ious: np.ndarray, thresholds: Sequence[float], *, ignored: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """(T, D) the true box that each detection takes, or UNMATCHED.

    Each takes the free box that it overlaps most, an ignored one only if there is no other. A crowd stays free.
    Only pairs that reach a threshold are visited, so the time grows with D + G and not with D × G.
    """
    matches = np.full((len(thresholds), len(ious)), UNMATCHED)
    preds, gts = np.nonzero(ious >= min(thresholds))
    order = np.lexsort((-gts, -ious[preds, gts], ignored[gts], preds))
    preds, gts = preds[order], gts[order]
    pairs = list(zip(preds.tolist(), gts.tolist(), ious[preds, gts].tolist(), crowd[gts].tolist(), strict=True))
    for row, threshold in zip(matches, thresholds, strict=True):
        taken: set[int] = set()
        served = UNMATCHED
        for pred, gt, iou, stays_free in pairs:
            if pred != served and iou >= threshold and (stays_free or gt not in taken):
                row[pred], served = gt, pred
                taken.add(gt)
    return matches
