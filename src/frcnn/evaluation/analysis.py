"""What each detection got right or wrong at IoU 0.5, and what that costs. Shapes: D detections, B boxes, C classes."""

import itertools
import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from frcnn.data.catalog import Catalog
from frcnn.evaluation.curves import COCO_RECALLS, precision_at
from frcnn.evaluation.matching import UNMATCHED, match, overlaps
from frcnn.evaluation.results import Results, group_rows

DEFAULT_THRESHOLD = 0.5  # where no validation has found a better one
_ON_OBJECT = 0.5  # IoU
_NEAR_OBJECT = 0.1


class Verdict(IntEnum):
    CORRECT = 0
    WRONG_CLASS = 1
    POOR_LOCATION = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISSED = 5  # said of an object, never of a detection


MISTAKES = tuple(Verdict)[1:]


@dataclass(frozen=True, eq=False)
class Analysis:
    catalog: Catalog
    results: Results  # best first, without those on crowd and difficult boxes
    verdicts: np.ndarray  # (D,)
    targets: np.ndarray  # (D,) the row of the true box that each detection is about; UNMATCHED for background

    @property
    def hits(self) -> np.ndarray:
        return self.verdicts == Verdict.CORRECT

    @property
    def objects(self) -> np.ndarray:
        """(C,) how many objects there are to find."""
        return self.catalog.class_counts()

    def above(self, threshold: float) -> "Analysis":
        # Matching goes best first, so the verdicts of those that stay do not change.
        kept = self.results.scores >= threshold
        return Analysis(self.catalog, self.results.select(kept), self.verdicts[kept], self.targets[kept])

    def unfound(self) -> np.ndarray:
        """(B,) the objects that have no correct detection."""
        unfound = ~self.catalog.ignored
        unfound[self.targets[self.hits]] = False
        return unfound

    def near_misses(self, *verdicts: Verdict) -> np.ndarray:
        """For each unfound object, the best detection with one of these verdicts that is about it."""
        rows = np.flatnonzero(np.isin(self.verdicts, verdicts))
        rows = rows[self.unfound()[self.targets[rows]]]
        return rows[np.unique(self.targets[rows], return_index=True)[1]]

    def missed(self) -> np.ndarray:
        """(B,) the objects that no detection came near."""
        missed = self.unfound()
        missed[self.targets[self.near_misses(Verdict.WRONG_CLASS, Verdict.POOR_LOCATION)]] = False
        return missed

    def f1_curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct score, falling, with the precision, recall and F1 of the detections that reach it."""
        last = np.flatnonzero(np.diff(self.results.scores, append=-np.inf))
        found, objects = np.cumsum(self.hits)[last], max(1, self.objects.sum())
        return self.results.scores[last], found / (last + 1), found / objects, 2 * found / (last + 1 + objects)

    def best_threshold(self) -> float:
        """A round number in the middle of the range of thresholds that gives the best F1."""
        if not self.hits.any():
            return DEFAULT_THRESHOLD
        scores, _, _, f1 = self.f1_curve()
        high, low = np.append(scores, 0.0)[f1.argmax() :][:2].tolist()
        roundings = (round((high + low) / 2, digits) for digits in range(2, 10))
        return next((value for value in roundings if low < value <= high), high)

    def confusion(self) -> np.ndarray:
        """(C + 1, C + 1) counts of true class by detected class; the last row and column stand for nothing."""
        nothing = len(self.catalog.classes)
        paired = np.append(np.flatnonzero(self.hits), self.near_misses(Verdict.WRONG_CLASS))
        truth = np.full(len(self.results), nothing)
        truth[paired] = self.catalog.labels[self.targets[paired]]
        counts = np.zeros((nothing + 1, nothing + 1), np.int64)
        np.add.at(counts, (truth, self.results.labels), 1)
        counts[:nothing, nothing] = self.objects - counts[:nothing].sum(axis=1)
        return counts

    def lost_ap(self) -> dict[Verdict, float]:
        """Split 1 − AP50 among the kinds of mistake.

        What mending one kind gains depends on which were mended before it. Each share is that gain averaged over
        all orders (the Shapley value), so the shares add up.
        """
        kinds = len(MISTAKES)
        subsets = [frozenset(some) for size in range(kinds + 1) for some in itertools.combinations(MISTAKES, size)]
        ap = {mended: self._ap_after(mended) for mended in subsets}
        return {
            kind: sum(
                (ap[before | {kind}] - ap[before]) / (kinds * math.comb(kinds - 1, len(before)))
                for before in subsets
                if kind not in before
            )
            for kind in MISTAKES
        }

    def _ap_after(self, mended: frozenset[Verdict]) -> float:
        """AP50 when near misses of these kinds become correct, and the other mistakes of these kinds vanish."""
        hits, labels, objects = self.hits, self.results.labels.copy(), self.objects
        kept = ~np.isin(self.verdicts, list(mended))
        rows = self.near_misses(Verdict.WRONG_CLASS, Verdict.POOR_LOCATION)
        rows = rows[~kept[rows]]
        hits[rows], kept[rows], labels[rows] = True, True, self.catalog.labels[self.targets[rows]]
        present = np.flatnonzero(objects).tolist()
        if Verdict.MISSED in mended:
            objects = objects - np.bincount(self.catalog.labels[self.missed()], minlength=len(objects))
        hits, by_class = hits[kept], group_rows(labels[kept])
        aps = [
            precision_at(COCO_RECALLS, hits[by_class.get(label, [])], objects[label]).mean() if objects[label] else 1.0
            for label in present
        ]
        return float(np.mean(aps)) if aps else 0.0


def analyse(catalog: Catalog, results: Results) -> Analysis:
    results = results.select(np.lexsort((catalog.image_ids[results.images], -results.scores)))  # ties as in COCO
    verdicts = np.full(len(results), Verdict.BACKGROUND)
    targets = np.full(len(results), UNMATCHED)
    for image, preds in results.rows_by_image().items():
        gts = catalog.rows(image)
        if gts.start == gts.stop:
            continue
        ignored = catalog.ignored[gts]
        ious = overlaps(results.boxes[preds], catalog.boxes[gts], ignored)
        same_class = results.labels[preds, None] == catalog.labels[gts]
        taken = match(ious * same_class, [_ON_OBJECT], ignored=ignored, crowd=ignored)[0]
        own, other = ious * (same_class & ~ignored), ious * (~same_class & ~ignored)
        rules = [  # the first that holds decides
            (taken != UNMATCHED, Verdict.CORRECT, taken),
            (own.max(axis=1) >= _ON_OBJECT, Verdict.DUPLICATE, own.argmax(axis=1)),
            (other.max(axis=1) >= _ON_OBJECT, Verdict.WRONG_CLASS, other.argmax(axis=1)),
            (own.max(axis=1) >= _NEAR_OBJECT, Verdict.POOR_LOCATION, own.argmax(axis=1)),
        ]
        for holds, verdict, target in reversed(rules):
            verdicts[preds[holds]], targets[preds[holds]] = verdict, gts.start + target[holds]
    counted = ~np.isin(targets, np.flatnonzero(catalog.ignored))
    return Analysis(catalog, results.select(counted), verdicts[counted], targets[counted])


def best_threshold(catalog: Catalog, results: Results) -> float:
    """The score threshold with the best F1 over all classes."""
    return analyse(catalog, results).best_threshold()
