"""How far AP would move on other images of the same kind, by the bootstrap over scenes.

Shapes: R resamples, I images, C classes, D one class's detections, T IoU thresholds.
"""

from collections.abc import Sequence

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.protocols import COCO_IOUS, COCO_RECALLS, ClassMatches, coco_matches
from frcnn.evaluation.results import Results

FIGURES = ("AP", "AP50")
_CELLS_AT_ONCE = 2_000_000  # resamples × detections; this bounds the memory
_UNSEEN_OBJECTS = 0.5  # of each class, on average: Jeffreys' prior for a share

Interval = dict[str, float | None]  # value, low and high; None where there are too few objects or images


def ap_interval(by_class: np.ndarray, catalog: Catalog, scenes: int) -> Interval:
    """The 95% interval of one figure of `resampled_ap`.

    Plain percentiles are too high and too narrow on small splits. So they are corrected for AP's upward bias, and each
    class gets a random share of an object, missed for the low end and found for the high one: else a class whose three
    objects were all found would count as certain.
    """
    value, resamples = _class_means(by_class)
    if value is None or scenes < 2:
        return {"value": value, "low": None, "high": None}
    unseen = np.random.default_rng(0).gamma(_UNSEEN_OBJECTS, size=by_class.shape)
    share = unseen / (unseen + catalog.class_counts())
    shift = 2 * max(0.0, resamples.mean() - value)  # the resamples carry the bias twice
    low = np.quantile(_class_means(by_class * (1 - share))[1], 0.025) - shift
    high = np.quantile(_class_means(by_class * (1 - share) + share)[1], 0.975) - shift
    return {"value": value, "low": rounded(np.clip(low, 0, value)), "high": rounded(np.clip(high, value, 1))}


def difference_interval(differences: np.ndarray, scenes: int) -> Interval:
    """The 95% interval of the difference of two models' figures, whose biases cancel: Student's, on the resamples."""
    value, resamples = _class_means(differences)
    if value is None or scenes < 2:
        return {"value": value, "low": None, "high": None}
    margin = student_quantile(scenes) * resamples.std() * np.sqrt(scenes / (scenes - 1))
    return {"value": value, "low": rounded(max(-1, value - margin)), "high": rounded(min(1, value + margin))}


def student_quantile(samples: int) -> float:
    """The standard errors in half of a 95% interval; within 1% of Student's from 6 samples on."""
    return 1.96 + 2.4 / (samples - 1) + 3 / (samples - 1) ** 2


def _class_means(by_class: np.ndarray) -> tuple[float | None, np.ndarray]:
    """On the images as they are, and on each resample that has an object."""
    classes = np.isfinite(by_class).sum(axis=1)
    means = np.nansum(by_class, axis=1)[classes > 0] / classes[classes > 0]
    return (rounded(means[0]) if classes[0] else None), means[1:]


def rounded(figure: float) -> float:
    return round(float(figure), 12)  # so that the order of a sum makes no difference


def resampled_ap(
    catalog: Catalog,
    models: Sequence[Results],
    *,
    max_detections: int,
    scenes: np.ndarray | None = None,
    resamples: int | None = None,
) -> list[dict[str, np.ndarray]]:
    """For each model, (1 + R, C) values of each figure: on the images as they are, then on resamples.

    All models get the same resamples, so that their difference is paired. NaN where a class has no object.
    Images with the same number in the (I,) `scenes` are drawn together, since a video's frames are not independent.
    """
    numbers, scenes = np.unique(np.arange(len(catalog)) if scenes is None else scenes, return_inverse=True)
    if resamples is None:  # with many objects the interval is narrow, and each resample is slow
        resamples = int(np.clip(5_000_000 // max(1, len(catalog.boxes)), 200, 1000))
    matches = [coco_matches(catalog, results, max_detections) for results in models]
    longest = max([len(catalog), *(len(each.images) for by_class in matches for each in by_class)])
    at_once = max(1, _CELLS_AT_ONCE // longest)
    figures = np.zeros((len(models), 1 + resamples, len(catalog.classes), len(FIGURES)))
    random = np.random.default_rng(0)
    for start in range(0, 1 + resamples, at_once):
        rows = min(at_once, 1 + resamples - start)
        draws = random.multinomial(len(numbers), np.full(len(numbers), 1 / len(numbers)), rows)
        weights = draws[:, scenes].astype(np.int32)
        if start == 0:
            weights[0] = 1
        for model, by_class in enumerate(matches):
            for label, each in enumerate(by_class):
                by_iou = _weighted_ap(each, weights)
                figures[model, start : start + rows, label] = np.column_stack([by_iou.mean(axis=1), by_iou[:, 0]])
    return [{name: each[:, :, place] for place, name in enumerate(FIGURES)} for each in figures]


def _weighted_ap(matches: ClassMatches, weights: np.ndarray) -> np.ndarray:
    """(R, T) COCO's AP when each image counts as often as its row of the (R, I) weights says."""
    objects = weights[:, matches.objects].sum(axis=1, keepdims=True)
    counts = weights[:, matches.images]
    ranks = counts.cumsum(axis=1)
    ap = np.zeros((len(weights), len(COCO_IOUS)))
    for column, (hits, ignored) in enumerate(zip(matches.hits, matches.ignored, strict=True)):
        if hits.any():  # only at a hit does the curve have a corner
            counted = ranks - (counts * ignored).cumsum(axis=1) if ignored.any() else ranks
            found = counts[:, hits].cumsum(axis=1)
            precision = found / np.maximum(1, counted[:, hits])
            heights = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            levels_reached = np.searchsorted(COCO_RECALLS, found / np.maximum(1, objects), side="right")
            ap[:, column] = (heights * np.diff(levels_reached, prepend=0)).sum(axis=1) / len(COCO_RECALLS)
    return np.where(objects > 0, ap, np.nan)
