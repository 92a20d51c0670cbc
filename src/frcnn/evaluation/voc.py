"""The PASCAL VOC protocol, by the devkit's rules."""

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.curves import VOC07_RECALLS, area_under_curve, precision_at
from frcnn.evaluation.matching import UNMATCHED, overlaps
from frcnn.evaluation.results import Results


def voc_figures(catalog: Catalog, results: Results, min_iou: float = 0.5) -> dict[str, np.ndarray]:
    """11-point and all-point AP for each class; NaN where a class has no object to find.

    Unlike in COCO, a detection has one candidate: the box of its class that it overlaps most. If that box is
    difficult the detection does not count, and if it is taken the detection is false.
    """
    results = results.best_first()
    candidates = _candidates(catalog, results, min_iou)
    hits = np.zeros(len(results), bool)
    hits[np.unique(candidates, return_index=True)[1]] = True
    hits &= candidates != UNMATCHED
    counted = ~np.isin(candidates, np.flatnonzero(catalog.ignored))

    eleven_point, all_point = np.full((2, len(catalog.classes)), np.nan)
    for label, objects in enumerate(catalog.class_counts()):
        if objects:
            class_hits = hits[counted & (results.labels == label)]
            eleven_point[label] = precision_at(VOC07_RECALLS, class_hits, objects).mean()
            all_point[label] = area_under_curve(class_hits, objects)
    return {"VOC07_AP": eleven_point, "VOC_AP": all_point}


def _candidates(catalog: Catalog, results: Results, min_iou: float) -> np.ndarray:
    candidates = np.full(len(results), UNMATCHED)
    for image, preds in results.rows_by_image().items():
        gts = catalog.rows(image)
        ious = overlaps(results.boxes[preds], catalog.boxes[gts])
        if ious.size:
            ious = ious * (results.labels[preds, None] == catalog.labels[gts])
            candidates[preds] = np.where(ious.max(axis=1) >= min_iou, gts.start + ious.argmax(axis=1), UNMATCHED)
    return candidates
