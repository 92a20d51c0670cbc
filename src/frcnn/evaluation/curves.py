"""Precision against recall, and the three ways to turn that curve into one figure."""

import numpy as np

COCO_RECALLS = np.linspace(0, 1, 101)
VOC07_RECALLS = np.arange(11) / 10


def precision_recall(hits: np.ndarray, objects: int) -> tuple[np.ndarray, np.ndarray]:
    """After each detection, best first: the best precision from there on, and the recall."""
    found = np.cumsum(hits)
    precision = found / np.arange(1, len(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1], found / objects


def precision_at(recalls: np.ndarray, hits: np.ndarray, objects: int) -> np.ndarray:
    """The curve's height at each of `recalls`; 0 where it is never reached."""
    precision, recall = precision_recall(hits, objects)
    return np.append(precision, 0.0)[np.searchsorted(recall, recalls)]


def area_under_curve(hits: np.ndarray, objects: int) -> float:
    precision, _ = precision_recall(hits, objects)
    return float(precision[hits].sum() / objects)
