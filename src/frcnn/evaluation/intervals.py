"""How far AP would move on other pictures of the same kind, by the bootstrap over pictures.

Shapes: R resamples, I images, C classes, D one class's detections, T IoU thresholds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.curves import COCO_RECALLS
from frcnn.evaluation.matching import UNMATCHED, match, overlaps
from frcnn.evaluation.results import Results, group_rows

FIGURES = ("AP", "AP50")
_IOUS = np.linspace(0.5, 0.95, 10).tolist()
_CELLS_AT_ONCE = 2_000_000  # resamples × detections; this bounds the memory
_UNSEEN_OBJECTS = 0.5  # of each class, on average: Jeffreys' prior for a share

Interval = dict[str, float | None]  # value, low and high; None where there are too few objects or pictures
SEED_NOISE = "An interval covers the choice of pictures, and leaves out the noise of training's seed."


class _Matches(NamedTuple):
    """One class under COCO's rules, its detections best first."""

    objects: np.ndarray  # (objects,) the image of each
    images: np.ndarray  # (D,)
    hits: np.ndarray  # (T, D)
    ignored: np.ndarray  # (T, D) on a crowd or difficult box


def ap_interval(by_class: np.ndarray, catalog: Catalog) -> Interval:
    """The 95% interval of one figure of `resampled_ap`.

    Plain percentiles are too high and too narrow on small splits. So they are corrected for AP's upward bias, and each
    class gets a random share of an object, missed for the low end and found for the high one: else a class whose three
    objects were all found would count as certain.
    """
    value, resamples = _class_means(by_class)
    if value is None or len(catalog) < 2:
        return {"value": value, "low": None, "high": None}
    unseen = np.random.default_rng(0).gamma(_UNSEEN_OBJECTS, size=by_class.shape)
    share = unseen / (unseen + catalog.class_counts())
    shift = 2 * max(0.0, resamples.mean() - value)  # the resamples carry the bias twice
    low = np.quantile(_class_means(by_class * (1 - share))[1], 0.025) - shift
    high = np.quantile(_class_means(by_class * (1 - share) + share)[1], 0.975) - shift
    return {"value": value, "low": _rounded(np.clip(low, 0, value)), "high": _rounded(np.clip(high, value, 1))}


def difference_interval(differences: np.ndarray, images: int) -> Interval:
    """The 95% interval of the difference of two models' figures, whose biases cancel: Student's, on the resamples."""
    value, resamples = _class_means(differences)
    if value is None or images < 2:
        return {"value": value, "low": None, "high": None}
    student = 1.96 + 2.4 / (images - 1) + 3 / (images - 1) ** 2  # within 1% of the quantile from 6 images on
    margin = student * resamples.std() * np.sqrt(images / (images - 1))
    return {"value": value, "low": _rounded(max(-1, value - margin)), "high": _rounded(min(1, value + margin))}


def _class_means(by_class: np.ndarray) -> tuple[float | None, np.ndarray]:
    """On the pictures as they are, and on each resample that has an object."""
    classes = np.isfinite(by_class).sum(axis=1)
    means = np.nansum(by_class, axis=1)[classes > 0] / classes[classes > 0]
    return (_rounded(means[0]) if classes[0] else None), means[1:]


def _rounded(figure: float) -> float:
    return round(float(figure), 12)  # as in metrics.json


def resampled_ap(
    catalog: Catalog, models: Sequence[Results], *, max_detections: int, resamples: int = 1000
) -> list[dict[str, np.ndarray]]:
    """For each model, (1 + R, C) values of each figure: on the pictures as they are, then on resamples.

    All models get the same resamples, so that their difference is paired. NaN where a class has no object.
    """
    matches = [_matches(catalog, results, max_detections) for results in models]
    longest = max([len(catalog), *(len(each.images) for by_class in matches for each in by_class)])
    at_once = max(1, _CELLS_AT_ONCE // longest)
    figures = np.zeros((len(models), 1 + resamples, len(catalog.classes), len(FIGURES)))
    random = np.random.default_rng(0)
    for start in range(0, 1 + resamples, at_once):
        rows = min(at_once, 1 + resamples - start)
        weights = random.multinomial(len(catalog), np.full(len(catalog), 1 / len(catalog)), rows).astype(np.int32)
        if start == 0:
            weights[0] = 1
        for model, by_class in enumerate(matches):
            for label, each in enumerate(by_class):
                by_iou = _weighted_ap(each, weights)
                figures[model, start : start + rows, label] = np.column_stack([by_iou.mean(axis=1), by_iou[:, 0]])
    return [{name: each[:, :, place] for place, name in enumerate(FIGURES)} for each in figures]


def _matches(catalog: Catalog, results: Results, max_detections: int) -> list[_Matches]:
    results = results.select(np.lexsort((catalog.image_ids[results.images], -results.scores)))  # ties as in COCO
    taken = np.full((len(_IOUS), len(results)), UNMATCHED)
    within_cap = np.zeros(len(results), bool)
    for image, preds in results.rows_by_image().items():
        for rows in group_rows(results.labels[preds]).values():
            within_cap[preds[rows[:max_detections]]] = True
        preds, gts = preds[within_cap[preds]], catalog.rows(image)
        ignored = catalog.ignored[gts]
        ious = overlaps(results.boxes[preds], catalog.boxes[gts], ignored)
        ious = ious * (results.labels[preds, None] == catalog.labels[gts])
        found = match(ious, _IOUS, ignored=ignored, crowd=ignored)
        taken[:, preds] = np.where(found == UNMATCHED, UNMATCHED, gts.start + found)

    on_object = np.append(~catalog.ignored, False)[taken]  # UNMATCHED reads the last entry
    on_ignored = np.append(catalog.ignored, False)[taken]
    box_images, by_class = catalog.box_images(), []
    for label in range(len(catalog.classes)):
        rows = np.flatnonzero(within_cap & (results.labels == label))
        objects = box_images[(catalog.labels == label) & ~catalog.ignored]
        by_class.append(_Matches(objects, results.images[rows], on_object[:, rows], on_ignored[:, rows]))
    return by_class


def _weighted_ap(matches: _Matches, weights: np.ndarray) -> np.ndarray:
    """(R, T) COCO's AP when each image counts as often as its row of the (R, I) weights says."""
    objects = weights[:, matches.objects].sum(axis=1, keepdims=True)
    counts = weights[:, matches.images]
    ranks = counts.cumsum(axis=1)
    ap = np.zeros((len(weights), len(_IOUS)))
    for column, (hits, ignored) in enumerate(zip(matches.hits, matches.ignored, strict=True)):
        if hits.any():  # only at a hit does the curve have a corner
            counted = ranks - (counts * ignored).cumsum(axis=1) if ignored.any() else ranks
            found = counts[:, hits].cumsum(axis=1)
            precision = found / np.maximum(1, counted[:, hits])
            heights = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            levels_reached = np.searchsorted(COCO_RECALLS, found / np.maximum(1, objects), side="right")
            ap[:, column] = (heights * np.diff(levels_reached, prepend=0)).sum(axis=1) / len(COCO_RECALLS)
    return np.where(objects > 0, ap, np.nan)
