"""Which anchors or proposals learn from which object. Both stages share this, a whole batch at a time.

Shapes: N images, A candidates (anchors or proposals), G objects (padded), S samples.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from frcnn.model.padding import Truth

BACKGROUND, UNUSED = -1, -2  # a match is one of these, or an object's index
# Overlaps are computed this many at a time: bounded memory, and on a CPU within the cache.
_CHUNK = {"cpu": 2**19}
_GPU_CHUNK = 2**25


@dataclass(frozen=True, kw_only=True)
class Matcher:
    background_iou: float
    object_iou: float
    keep_best: bool  # an object's best candidates count as objects however low their overlap

    def __call__(self, candidates: Tensor, truth: Truth) -> Tensor:
        """(N or 1, A, 4) -> (N, A) matches"""
        shape = (len(truth.boxes), candidates.shape[1])
        best = candidates.new_zeros(shape)
        matches = torch.zeros(shape, dtype=torch.int64, device=candidates.device)
        is_best = torch.zeros(shape, dtype=torch.bool, device=candidates.device)
        areas = _areas(candidates)[:, None]
        for first, boxes, shared in _intersections(truth.boxes, candidates):
            iou = shared.div_((_areas(boxes)[:, :, None] + areas).sub_(shared).clamp_(min=1e-12))
            for offset, (value, index) in enumerate(_maxima(iou)):
                matches = torch.where(value > best, index + (first + offset), matches)
                best = torch.maximum(best, value)
            if self.keep_best:
                is_best |= (iou >= iou.amax(2, keepdim=True).clamp_(min=1e-12)).any(1)

        is_background = best < self.background_iou
        for _, _, shared in _intersections(truth.ignore, candidates):
            is_background &= shared.amax(1) <= 0.5 * areas[:, 0]
        return torch.where((best >= self.object_iou) | is_best, matches, torch.where(is_background, BACKGROUND, UNUSED))


@dataclass(frozen=True, kw_only=True)
class Sampler:
    count: int
    object_fraction: float

    def __call__(self, matches: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Draw at random: (N, S) indices and their matches, which are UNUSED where candidates ran out."""
        lots = torch.rand(matches.shape, device=matches.device, generator=generator)
        most_objects = min(int(self.count * self.object_fraction), matches.shape[1])
        object_lots, objects = torch.where(matches >= 0, lots + 1, -1).topk(most_objects)
        lots = torch.where(matches == BACKGROUND, lots, -1)
        lots.scatter_reduce_(1, objects, object_lots, "amax")
        lots, drawn = lots.topk(min(self.count, matches.shape[1]))
        return drawn, torch.where(lots >= 0, matches.gather(1, drawn), UNUSED)


def _maxima(iou: Tensor) -> Iterator[tuple[Tensor, Tensor | int]]:
    """The best object of each candidate. A CPU is far quicker taking few objects one by one than reducing over them."""
    if iou.device.type == "cpu" and iou.shape[2] > 2048:
        return ((row, 0) for row in iou.unbind(1))
    value, index = iou.max(1)
    return iter([(value, index)])


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _intersections(boxes: Tensor, candidates: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each chunk of `boxes`: its first index, the chunk, and (N, chunk, A) areas shared with the candidates."""
    step = max(1, _CHUNK.get(boxes.device.type, _GPU_CHUNK) // (len(boxes) * candidates.shape[1]))
    x1, y1, x2, y2 = candidates.permute(2, 0, 1).contiguous()[:, :, None]
    for first in range(0, boxes.shape[1], step):
        chunk = boxes[:, first : first + step]
        left, top, right, bottom = chunk[..., None].unbind(2)
        width = torch.minimum(x2, right).sub_(torch.maximum(x1, left)).clamp_(min=0)
        yield first, chunk, width.mul_(torch.minimum(y2, bottom).sub_(torch.maximum(y1, top)).clamp_(min=0))
