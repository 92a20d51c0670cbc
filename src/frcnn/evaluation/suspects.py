"""Labels that a model disagrees with, the most suspect first. Shapes: D detections, B boxes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.analysis import Analysis, Verdict, analyse
from frcnn.evaluation.matching import UNMATCHED, overlapping_pairs
from frcnn.evaluation.results import Results, group_rows
from frcnn.evaluation.thresholds import by_label, default_threshold

_LEAST_SUSPICION = 0.1
_SAME_PLACE = 0.5  # IoU
_WELL_PLACED, _BADLY_PLACED = 0.7, 0.4  # IoU; between the two, suspicion grows
_BETTER_BOX = 0.85  # less than 1, since what looks like a better box is often an overlapping neighbour
_SEEN = 0.3  # the score from which the model has noticed something
_LABELS_ON_NOTHING = 0.05  # the share that is assumed before looking

Box = tuple[float, ...]


class Kind(StrEnum):
    MISSING = "missing"  # an object without a label
    WRONG_CLASS = "wrong_class"
    BAD_BOX = "bad_box"
    SPURIOUS = "spurious"  # a label on nothing


@dataclass(frozen=True, kw_only=True)
class Suspect:
    """What the labels say at one place, and what the model would put there. None is nothing."""

    source: Path
    kind: Kind
    score: float  # from 0 to 1; it ranks, and is not a probability
    box: Box  # the label's, or the suggestion's where there is no label
    label: str | None
    suggestion: str | None
    suggested_box: Box | None

    def as_json(self) -> dict[str, Any]:
        def rounded(box: Box | None) -> list[float] | None:
            return None if box is None else [round(value, 2) for value in box]

        boxes = {"box": rounded(self.box), "suggested_box": rounded(self.suggested_box)}
        return vars(self) | {"source": str(self.source), "kind": str(self.kind), "score": round(self.score, 4)} | boxes


def find_suspects(catalog: Catalog, results: Results) -> list[Suspect]:
    """At most one for each label, and one for each object without a label."""
    analysis = analyse(catalog, results)
    found = analysis.results
    agreeing = _best_about(analysis, Verdict.CORRECT)
    other_class = _best_about(analysis, Verdict.WRONG_CLASS)
    nearby = _best_about(analysis, Verdict.POOR_LOCATION)
    scores, ious = np.append(found.scores, 0.0), np.append(analysis.ious, 0.0)  # UNMATCHED reads the last entry

    # Near a label that has a good detection of its own, a second one is a neighbour and not a better box.
    support = np.maximum(scores[agreeing], scores[other_class])
    nearby = np.where(scores[nearby] > 2 * support, nearby, UNMATCHED)
    placing = np.where(nearby == UNMATCHED, agreeing, nearby)
    misplacement = np.clip((_WELL_PLACED - ious[placing]) / (_WELL_PLACED - _BADLY_PLACED), 0, 1)
    # A model errs less about what a labelled object is than about whether one is there, so a small lead weighs more.
    lead = scores[other_class] - scores[agreeing]
    suspicions = {
        Kind.WRONG_CLASS: np.cbrt(lead) * (lead >= _LEAST_SUSPICION),
        Kind.BAD_BOX: _BETTER_BOX * scores[placing] * misplacement,
        Kind.SPURIOUS: _unseen(catalog, np.maximum(support, scores[nearby])),
    }

    suspects, box_images = [], catalog.box_images()
    strongest = np.max(list(suspicions.values()), axis=0)
    for row in np.flatnonzero((strongest >= _LEAST_SUSPICION) & ~catalog.ignored).tolist():
        kind = max(suspicions, key=lambda kind: suspicions[kind][row])
        label, box = catalog.classes[catalog.labels[row]], tuple(catalog.boxes[row].tolist())
        suggestion, suggested_box = None, None
        if kind is Kind.WRONG_CLASS:
            suggestion, suggested_box = catalog.classes[found.labels[other_class[row]]], box
        elif kind is Kind.BAD_BOX:
            suggestion, suggested_box = label, tuple(found.boxes[placing[row]].tolist())
        suspects.append(
            Suspect(
                source=catalog.path(box_images[row]),
                kind=kind,
                score=float(strongest[row]),
                box=box,
                label=label,
                suggestion=suggestion,
                suggested_box=suggested_box,
            )
        )
    return sorted(suspects + _unlabelled(analysis, explained=nearby), key=lambda suspect: -suspect.score)


def _best_about(analysis: Analysis, verdict: Verdict) -> np.ndarray:
    """(B,) for each label, its best detection with this verdict, or UNMATCHED."""
    rows = np.flatnonzero(analysis.verdicts == verdict)
    labels, firsts = np.unique(analysis.targets[rows], return_index=True)
    best = np.full(len(analysis.catalog.boxes), UNMATCHED)
    best[labels] = rows[firsts]
    return best


def _unseen(catalog: Catalog, scores: np.ndarray) -> np.ndarray:
    """(B,) the suspicion of labels at which the model sees little. It means less in a class that it often misses."""
    unseen = np.clip(1 - scores / _SEEN, 0, 1) * ~catalog.ignored
    missed = np.bincount(catalog.labels, unseen, minlength=len(catalog.classes))
    miss_rate = (missed / np.maximum(1, catalog.class_counts()))[catalog.labels]
    return unseen * _LABELS_ON_NOTHING / (_LABELS_ON_NOTHING + miss_rate)


def _unlabelled(analysis: Analysis, explained: np.ndarray) -> list[Suspect]:
    """The detections that are on no label and are the best at their place."""
    catalog, found = analysis.catalog, analysis.results
    is_free = np.isin(analysis.verdicts, (Verdict.BACKGROUND, Verdict.POOR_LOCATION))
    is_free[explained[explained != UNMATCHED]] = False
    thresholds = by_label(default_threshold(analysis), catalog.classes)[found.labels]
    suspicions = found.scores * np.sqrt(_labelled_share(analysis, found.scores >= thresholds))
    is_likely = found.scores >= np.maximum(_LEAST_SUSPICION, thresholds / 2)
    likely = np.flatnonzero(is_likely)
    groups = (likely[rows] for rows in group_rows(found.images[likely]).values())
    by_image = [(rows[is_free[rows]], rows) for rows in groups]
    own, rivals, _ = overlapping_pairs(found.boxes, found.boxes, by_image, _SAME_PLACE)
    is_free[own[rivals < own]] = False
    return [
        Suspect(
            source=catalog.path(found.images[row]),
            kind=Kind.MISSING,
            score=float(suspicions[row]),
            box=tuple(found.boxes[row].tolist()),
            label=None,
            suggestion=catalog.classes[found.labels[row]],
            suggested_box=tuple(found.boxes[row].tolist()),
        )
        for row in np.flatnonzero(is_free & is_likely).tolist()
    ]


def _labelled_share(analysis: Analysis, confident: np.ndarray) -> np.ndarray:
    """(D,) how often confident detections of about this size have a label, against those of any size; at most 1.

    Where small objects in the distance are left out as a rule, one more of them says little.
    """
    hits, boxes = analysis.hits & confident, analysis.results.boxes
    if not hits.any():
        return np.ones(len(boxes))
    sizes = np.log2(np.maximum(1, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))).astype(int)

    def alike(rows: np.ndarray) -> np.ndarray:
        return np.convolve(np.bincount(sizes, rows), [1, 1, 1])[sizes + 1]

    usual = hits.sum() / confident.sum()
    return np.minimum(1, (alike(hits) + usual) / (alike(confident) + 1) / usual)


def corrected(catalog: Catalog, suspects: Sequence[Suspect]) -> Catalog:
    """The catalog with the suggestions that are about its images applied."""
    by_image = defaultdict(list)
    for suspect in suspects:
        by_image[suspect.source].append(suspect)
    columns = (map(tuple, catalog.boxes.tolist()), *(each.tolist() for each in (catalog.labels, catalog.areas)))
    old = list(zip(*columns, catalog.ignored.tolist(), strict=True))
    new: list[Any] = []
    offsets = [0]
    for index in range(len(catalog)):
        rows: list[Any] = old[catalog.rows(index)]
        places = defaultdict(list)  # a label may be there twice
        for place, (box, label, *_) in enumerate(rows):
            places[box, catalog.classes[label]].append(place)
        for suspect in by_image.get(catalog.path(index), ()):
            if suspect.label is None:
                rows.append(_suggested_row(suspect, catalog))
            elif same := places[suspect.box, suspect.label]:
                rows[same.pop(0)] = _suggested_row(suspect, catalog)
        new += filter(None, rows)
        offsets.append(len(new))
    return replace(
        catalog,
        offsets=np.array(offsets),
        boxes=np.array([row[0] for row in new], float).reshape(-1, 4),
        labels=np.array([row[1] for row in new], int),
        areas=np.array([row[2] for row in new], float),
        ignored=np.array([row[3] for row in new], bool),
    )


def _suggested_row(suspect: Suspect, catalog: Catalog) -> tuple[Box, int, float, bool] | None:
    if suspect.suggestion is None or suspect.suggested_box is None:
        return None
    x1, y1, x2, y2 = box = tuple(round(value, 2) for value in suspect.suggested_box)
    return box, catalog.classes.index(suspect.suggestion), round((x2 - x1) * (y2 - y1), 4), False
