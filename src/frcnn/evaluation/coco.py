"""The COCO protocol, by pycocotools. Shapes: T IoU thresholds, R recall levels, A area ranges, M caps."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.matching import UNMATCHED, match, to_xywh
from frcnn.evaluation.results import Results

COCO_MAX_DETECTIONS = 100
_SIZES = {"small": 1, "medium": 2, "large": 3}  # positions in COCOeval's area ranges


class _QuickEval(COCOeval):
    """COCOeval, with the same matches found without its Python loop over every pair of boxes."""

    def evaluateImg(self, imgId: int, catId: int, aRng: list[float], maxDet: int) -> dict[str, Any]:
        gts = self._gts[imgId, catId]
        preds = sorted(self._dts[imgId, catId], key=lambda pred: -pred["score"])[:maxDet]
        low, high = aRng
        crowd = np.array([gt["iscrowd"] for gt in gts], bool)
        ignored = crowd | np.array([not low <= gt["area"] <= high for gt in gts], bool)
        pred_ignored = np.array([not low <= pred["area"] <= high for pred in preds], bool)
        found = np.zeros((len(self.params.iouThrs), len(preds)), bool)
        if gts and preds:
            matches = match(self.ious[imgId, catId], self.params.iouThrs.tolist(), ignored=ignored, crowd=crowd)
            found = matches != UNMATCHED
            pred_ignored = np.where(found, ignored[matches], pred_ignored)
        return {
            "dtScores": [pred["score"] for pred in preds],
            "dtMatches": found,
            "dtIgnore": pred_ignored | np.zeros_like(found),
            "gtIgnore": ignored,
        }


def coco_figures(catalog: Catalog, results: Results, max_detections: int) -> dict[str, np.ndarray]:
    """Each figure for each class; NaN where a class has no object to find."""
    recall_caps = {f"AR{cap}": min(cap, max_detections) for cap in (1, 10, COCO_MAX_DETECTIONS, max_detections)}
    caps = sorted(set(recall_caps.values()))
    # Equal scores are ranked by image id, so images are numbered in that order.
    numbers = np.argsort(np.argsort(catalog.image_ids, kind="stable"))
    gt_images, pred_images = numbers[catalog.box_images()], numbers[results.images]
    pred_areas = to_xywh(results.boxes)[:, 2:].prod(axis=1)

    per_class = []
    for label in range(len(catalog.classes)):  # one at a time: only images that hold the class cost time and memory
        gts, preds = catalog.labels == label, results.labels == label
        precision, recall = _evaluate(
            _annotations(gt_images[gts], catalog.boxes[gts], area=catalog.areas[gts], iscrowd=catalog.ignored[gts]),
            _annotations(pred_images[preds], results.boxes[preds], area=pred_areas[preds], score=results.scores[preds]),
            caps,
        )
        per_class.append(
            [precision[:, :, 0, -1].mean(), precision[0, :, 0, -1].mean(), precision[5, :, 0, -1].mean()]
            + [precision[:, :, area, -1].mean() for area in _SIZES.values()]
            + [recall[:, 0, caps.index(cap)].mean() for cap in recall_caps.values()]
            + [recall[:, area, -1].mean() for area in _SIZES.values()]
        )
    names = ["AP", "AP50", "AP75", *(f"AP_{size}" for size in _SIZES), *recall_caps, *(f"AR_{size}" for size in _SIZES)]
    values = np.array(per_class).reshape(-1, len(names))
    return dict(zip(names, np.where(values < 0, np.nan, values).T, strict=True))


def _annotations(images: np.ndarray, boxes: np.ndarray, **fields: np.ndarray) -> list[dict[str, Any]]:
    columns = {"image_id": images, "bbox": to_xywh(boxes), **fields}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), id=number, category_id=0) for number, row in enumerate(rows, 1)]


def _evaluate(gts: list[dict[str, Any]], preds: list[dict[str, Any]], caps: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """One class's precision (T, R, A, M) and recall (T, A, M); -1 where undefined."""
    images = [{"id": image} for image in {box["image_id"] for box in gts + preds}]

    def indexed(annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        dataset: Any = {"images": images, "categories": [{"id": 0}], "annotations": annotations}
        coco.dataset = dataset
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools narrates each step
        evaluation = _QuickEval(indexed(gts), indexed(preds), "bbox")
        evaluation.params.maxDets = caps
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0], evaluation.eval["recall"][:, 0]
