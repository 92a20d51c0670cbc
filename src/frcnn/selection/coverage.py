"""Choosing the images that best cover the others, by greedy facility location, and none that is a near copy.

Each choice most raises the sum, over all images, of the likeness to the closest labelled or chosen one.
Shapes: I images.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from frcnn.selection.copies import are_copies
from frcnn.selection.descriptions import Descriptions
from frcnn.terminal import Bar

_SAMPLE, _CHOICES_A_SAMPLE = 4096, 512  # choosing within samples keeps the time linear
_ROWS_AT_ONCE = 256
_SUSPECTS = 8  # the closest images, by each measure, that a choice must not be a copy of
_LEAST_LIKENESS = (0.6, 0.9)  # of a copy: in its features, or else in its outline


class Choice(NamedTuple):
    rows: list[int]  # in the order of choosing
    covers: list[int]  # for each, the images that are closer to it than to any other chosen or labelled one
    copies_of_labelled: int
    copies_of_chosen: int


def choose(descriptions: Descriptions, is_labelled: np.ndarray, areas: np.ndarray, count: int) -> Choice:
    """Fewer than `count` if only copies are left. Of an image's copies, it takes the one with the largest area."""
    coverage = _Coverage(descriptions, torch.from_numpy(is_labelled), torch.from_numpy(areas))
    coverage.extend(torch.from_numpy(np.flatnonzero(is_labelled)))
    is_new = coverage.is_open.clone()
    chosen: list[int] = []
    while len(chosen) < count and coverage.is_open.any():
        rows = coverage.choose_from_sample(min(count - len(chosen), _CHOICES_A_SAMPLE))
        coverage.extend(torch.tensor(rows, dtype=torch.long))
        chosen += rows
    coverage.closest[chosen] = torch.tensor(chosen, dtype=torch.long)
    covers = torch.bincount(coverage.closest[is_new], minlength=len(is_new))[chosen]
    new, left = int(is_new.sum()), int(coverage.is_open.sum())
    return Choice(chosen, covers.tolist(), int((~is_labelled).sum()) - new, new - left - len(chosen))


class _Coverage:
    def __init__(self, descriptions: Descriptions, is_labelled: Tensor, areas: Tensor) -> None:
        self._thumbnails, self._areas = descriptions.thumbnails, areas
        self._usual = self._thumbnails[:: 1 + len(is_labelled) // _SAMPLE].mean(axis=0, dtype=np.float32)
        features = torch.from_numpy(descriptions.features.astype(np.float32))
        features -= features.mean(0)
        # Features find a copy that was trimmed or mirrored, and outlines find one among the frames of a fixed camera.
        self._measures = F.normalize(features, out=features), _outlines(self._thumbnails)
        self._likeness = torch.full((len(self._measures), len(is_labelled)), -1.0)  # to the closest, by each measure
        self._taken = torch.zeros(0, dtype=torch.long)  # the labelled and the chosen
        self._random = torch.Generator().manual_seed(0)
        self.closest = torch.zeros(len(is_labelled), dtype=torch.long)
        self.is_open = ~is_labelled  # it may still be chosen

    def extend(self, taken: Tensor) -> None:
        """Count these as labelled from now on, and rule out their copies."""
        if not len(taken):
            return
        self._taken = torch.cat([self._taken, taken])
        rows, suspects = torch.arange(len(self.is_open)), []
        for measure, (vectors, best) in enumerate(zip(self._measures, self._likeness, strict=True)):
            likeness, closest = _closest(vectors, taken)
            is_closer = likeness > best
            best[is_closer] = likeness[is_closer]
            if measure == 0:
                self.closest[is_closer] = closest[is_closer]
            is_suspect = is_closer & self.is_open & (likeness > _LEAST_LIKENESS[measure])
            suspects.append(torch.stack([rows, closest], 1)[is_suspect])
        pairs = torch.cat(suspects).unique(dim=0)
        with Bar("Looking for near copies", total=len(pairs), unit="pairs") as bar:
            for some in (pairs[batch] for batch in _batches(len(pairs))):
                self.is_open[some[self._are_copies(some), 0]] = False
                bar.advance(len(some))

    def choose_from_sample(self, count: int) -> list[int]:
        """It stops early at a copy of its own choices, since `extend` rules out many of those faster."""
        rows = torch.nonzero(self.is_open)[:, 0]
        rows = rows[torch.randperm(len(rows), generator=self._random)[:_SAMPLE]].sort().values
        vectors, covered = self._measures[0][rows], self._likeness[0, rows].clamp(min=0)
        gains = (vectors @ vectors.T).sub_(covered[:, None]).clamp_(min=0)  # what the row's image has of the column's
        totals = gains.sum(0, dtype=torch.float64)
        chosen: list[int] = []
        while len(chosen) < count and totals.max() > -torch.inf:
            best = int(totals.argmax())
            totals[best] = -torch.inf
            if not self.is_open[rows[best]]:
                continue
            row = self._largest_copy(int(rows[best]))
            self.is_open[rows[best]] = self.is_open[row] = False
            if len(self._copies_among(row, torch.cat([self._taken, torch.tensor(chosen, dtype=torch.long)]))):
                if chosen:
                    break
                continue
            chosen.append(row)
            helped = torch.nonzero(gains[:, best])[:, 0]
            met = gains[helped].clamp_(max=gains[helped, best, None])
            gains[helped] -= met
            totals -= met.sum(0, dtype=torch.float64)
        return chosen

    def _largest_copy(self, row: int) -> int:
        copies = self._copies_among(row, torch.nonzero(self.is_open & (self._areas > self._areas[row]))[:, 0])
        return int(copies[self._areas[copies].argmax()]) if len(copies) else row

    def _copies_among(self, row: int, among: Tensor) -> Tensor:
        if not len(among):
            return among
        places = [
            (vectors @ vectors[row])[among].topk(min(_SUSPECTS, len(among))).indices for vectors in self._measures
        ]
        suspects = among[torch.cat(places).unique()]
        return suspects[self._are_copies(torch.cartesian_prod(torch.tensor([row]), suspects))]

    def _are_copies(self, pairs: Tensor) -> Tensor:
        ones, others = self._thumbnails[pairs.numpy().T]
        return torch.from_numpy(are_copies(ones, others, self._usual))


def _closest(vectors: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """(I,) each image's likeness to the closest of `among`, and which that is."""
    others, likeness, places = vectors[among].T, torch.empty(len(vectors)), torch.empty(len(vectors), dtype=torch.long)
    for rows in _batches(len(vectors)):
        likeness[rows], places[rows] = (vectors[rows] @ others).max(1)
    return likeness, among[places]


def _outlines(thumbnails: np.ndarray) -> Tensor:
    """(I, 145) unit vectors of 12×12 grey pixels, less their mean. A constant makes blank images alike."""
    outlines = torch.full((len(thumbnails), 145), 50.0)
    for rows in _batches(len(thumbnails)):
        grey = F.avg_pool2d(torch.from_numpy(thumbnails[rows]).float().mean(3), 4).flatten(1)
        outlines[rows, :-1] = grey - grey.mean(1, keepdim=True)
    return F.normalize(outlines, out=outlines)


def _batches(length: int) -> Iterator[slice]:
    """Results go into one array: a list of small ones would pin the memory that the work between them has freed."""
    return (slice(start, start + _ROWS_AT_ONCE) for start in range(0, length, _ROWS_AT_ONCE))
