"""What each detection got right or wrong at IoU 0.5, and what that costs. Shapes: D detections, B boxes, C classes."""

import itertools
import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.matching import UNMATCHED, match, pairs_with_labels
from frcnn.evaluation.protocols import COCO_RECALLS, precision_at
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


class Curve(NamedTuple):
    """Each distinct score, falling, with the figures of the detections that reach it."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    def best_threshold(self) -> float | None:
        """The one with the best F1; None if nothing is found at any."""
        return self.threshold_at(int(self.f1.argmax())) if self.f1.any() else None

    def threshold_at(self, row: int) -> float:
        """A round number in the middle of the range of thresholds that give this row's figures."""
        high, low = np.append(self.scores, 0.0)[row : row + 2].tolist()
        roundings = (round((high + low) / 2, digits) for digits in range(2, 10))
        return next((value for value in roundings if low < value <= high), high)


@dataclass(frozen=True, eq=False)
class Analysis:
    catalog: Catalog
    results: Results  # best first, without those on crowd and difficult boxes
    verdicts: np.ndarray  # (D,)
    targets: np.ndarray  # (D,) the row of the true box that each detection is about; UNMATCHED for background
    ious: np.ndarray  # (D,) with that box

    @property
    def hits(self) -> np.ndarray:
        return self.verdicts == Verdict.CORRECT

    @property
    def objects(self) -> np.ndarray:
        """(C,) how many objects there are to find."""
        return self.catalog.class_counts()

    def select(self, rows: np.ndarray) -> "Analysis":
        return Analysis(
            self.catalog, self.results.select(rows), self.verdicts[rows], self.targets[rows], self.ious[rows]
        )

    def above(self, threshold: float | np.ndarray) -> "Analysis":
        """The detections that reach one threshold, or the (C,) one of their class.

        An object is then found, or taken for one other class, or neither, as in the confusion matrix. So any further
        detection on it is a duplicate, whatever its class.
        """
        # Matching goes best first within a class, so those that stay keep their objects.
        rows = self.results.scores >= np.broadcast_to(threshold, len(self.catalog.classes))[self.results.labels]
        kept = self.select(rows)
        verdicts = np.where(kept.verdicts == Verdict.WRONG_CLASS, Verdict.DUPLICATE, kept.verdicts)
        verdicts[kept.near_misses(Verdict.WRONG_CLASS)] = Verdict.WRONG_CLASS
        return replace(kept, verdicts=verdicts)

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

    def mistakes_by_image(self) -> tuple[np.ndarray, np.ndarray]:
        """For each image, its false detections and its unfound objects."""
        false = np.bincount(self.results.images[~self.hits], minlength=len(self.catalog))
        return false, np.bincount(self.catalog.box_images()[self.unfound()], minlength=len(self.catalog))

    def f1_curve(self, label: int | None = None) -> Curve:
        """Of one class, or of all together."""
        rows = slice(None) if label is None else self.results.labels == label
        scores = self.results.scores[rows]
        objects = max(1, self.objects.sum() if label is None else self.objects[label])
        last = np.flatnonzero(np.diff(scores, append=-np.inf))
        found = np.cumsum(self.hits[rows])[last]
        return Curve(scores[last], found / (last + 1), found / objects, 2 * found / (last + 1 + objects))

    def best_threshold(self) -> float:
        """The score threshold with the best F1 over all classes."""
        threshold = self.f1_curve().best_threshold()
        return DEFAULT_THRESHOLD if threshold is None else threshold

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
    results = results.best_first(catalog)
    pairs = pairs_with_labels(catalog, results, _NEAR_OBJECT)
    is_own, is_on = results.labels[pairs.preds] == catalog.labels[pairs.gts], pairs.ious >= _ON_OBJECT
    taken = match(pairs.select(is_own & is_on), len(results), ignored=catalog.ignored, crowd=catalog.ignored)
    is_object = ~catalog.ignored[pairs.gts]
    rules = {  # the last that holds decides
        Verdict.POOR_LOCATION: is_own & is_object,
        Verdict.WRONG_CLASS: ~is_own & is_on & is_object,
        Verdict.DUPLICATE: is_own & is_on & is_object,
        Verdict.CORRECT: taken[pairs.preds] == pairs.gts,
    }
    verdicts, targets = np.full(len(results), Verdict.BACKGROUND), np.full(len(results), UNMATCHED)
    ious = np.zeros(len(results))
    for verdict, holds in rules.items():
        best = pairs.select(holds).closest()
        verdicts[best.preds], targets[best.preds], ious[best.preds] = verdict, best.gts, best.ious
    is_counted = ~np.isin(targets, np.flatnonzero(catalog.ignored))
    return Analysis(catalog, results, verdicts, targets, ious).select(is_counted)
