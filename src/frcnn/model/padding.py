"""A batch as a few padded tensors: just large enough or, for the static step, of one of a few shapes.

Shapes: N images, P plain pictures, Q pieces an image, G objects, K ignored regions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from frcnn.model.structures import Piece, Size, Target

_LEAST_OBJECTS = 32
_STEP_PAST_BUCKETS = 128  # pixels, for images that the user's transforms have enlarged


class Images(NamedTuple):
    pixels: Tensor  # (N, 3, H, W) of values 0 to 255, each image at the top left
    extents: Tensor  # (N, 2) each one's height and width
    sizes: list[Size]  # the same on the host, without the blank images that fill up

    @classmethod
    def of(cls, images: Sequence[Tensor], canvas: Size, blanks: int = 0) -> Self:
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        padded = [F.pad(image, (0, canvas[1] - image.shape[2], 0, canvas[0] - image.shape[1])) for image in images]
        pixels = torch.stack([*padded, *(torch.zeros_like(padded[0]) for _ in range(blanks))])
        if torch.jit.is_tracing():  # `torch.tensor` would fix the size in an exported graph
            return cls(pixels, torch.stack([torch.stack([*map(torch.as_tensor, size)]) for size in sizes]), sizes)
        return cls(pixels, _sent(sizes + [(1, 1)] * blanks, pixels.device), sizes)

    def unpadded(self, index: int) -> Tensor:
        height, width = self.sizes[index]
        return self.pixels[index, :, :height, :width]


class Pieces(NamedTuple):
    """Each image's `Piece`s, filled up with pieces of no region."""

    pictures: Images
    sources: Tensor  # (N, Q) each piece's picture
    matrices: Tensor  # (N, Q, 2, 3)
    regions: Tensor  # (N, Q, 4)

    @classmethod
    def of(cls, pieces: Sequence[Sequence[Piece]], buckets: "Buckets | None" = None) -> Self:
        pictures = [piece.picture for image in pieces for piece in image]
        if buckets is None:
            padded = Images.of(pictures, canvas_for(pictures))
        else:
            padded = Images.of(pictures, buckets.canvas_for(pictures), blanks=-len(pictures) % len(pieces))
        counts = [len(image) for image in pieces]
        ends = zip(accumulate(counts), counts, strict=True)
        sources = [[min(end - count + slot, end - 1) for slot in range(max(counts))] for end, count in ends]
        matrices = _stacked([torch.stack([piece.matrix for piece in image]) for image in pieces], max(counts))
        regions = _stacked([torch.stack([piece.region for piece in image]) for image in pieces], max(counts))
        return cls(padded, _sent(sources, matrices.device), matrices, regions)

    @classmethod
    def whole(cls, pictures: Images, *, with_mirrored: bool = False) -> Self:
        """For images that are the pictures themselves, perhaps followed by their mirror images."""
        height, width = pictures.extents.float().unbind(1)
        zero, one = torch.zeros_like(width), torch.ones_like(width)
        views = [[1 / width, zero, zero], *([[-1 / width, zero, one]] if with_mirrored else [])]
        matrices = torch.cat([torch.stack([*across, zero, 1 / height, zero], 1) for across in views])
        regions = torch.stack([zero, zero, width, height], 1).repeat(len(views), 1)
        sources = torch.arange(len(pictures.sizes), device=width.device).repeat(len(views))
        return cls(pictures, sources[:, None], matrices.reshape(-1, 1, 2, 3), regions[:, None])


class Truth(NamedTuple):
    """A batch's targets, padded with boxes of no area, which match nothing."""

    boxes: Tensor  # (N, G, 4)
    labels: Tensor  # (N, G)
    ignore: Tensor  # (N, K, 4)

    @classmethod
    def of(cls, targets: Sequence[Target], *, static: bool = False) -> Self:
        """`static` doubles the slots until everything fits, with half as many for ignored regions as for objects."""
        boxes, labels, ignore = zip(*targets, strict=True)
        objects, ignored = max(1, *map(len, boxes)), max(map(len, ignore))
        if static:
            objects = 1 << (max(_LEAST_OBJECTS, objects, 2 * ignored) - 1).bit_length()
            ignored = objects // 2
        return cls(_stacked(boxes, objects), _stacked(labels, objects), _stacked(ignore, ignored))


class StaticInputs(NamedTuple):
    images: Images
    truth: Truth
    pieces: Pieces | None


@dataclass(frozen=True)
class Buckets:
    """The few shapes of the static step, for a model's input size. Images of one usual shape get no extra padding."""

    min_size: int
    max_size: int
    multiple: int

    def padded(
        self, images: Sequence[Tensor], targets: Sequence[Target], pieces: Sequence[Sequence[Piece]] = ()
    ) -> StaticInputs:
        return StaticInputs(
            Images.of(images, self.canvas_for(images)),
            Truth.of(targets, static=True),
            Pieces.of(pieces, self) if any(pieces) else None,
        )

    def canvas_for(self, images: Sequence[Tensor]) -> Size:
        height, width = canvas_for(images, self.multiple)
        return self._side_for(height), self._side_for(width)

    def _side_for(self, side: int) -> int:
        usual = self.min_size // 2, self.min_size, min(self.min_size * 4 // 3, self.max_size), self.max_size
        buckets = [_rounded_up(each, self.multiple) for each in usual]
        larger = _rounded_up(side, math.lcm(_STEP_PAST_BUCKETS, self.multiple))
        return min((bucket for bucket in buckets if bucket >= side), default=larger)


def canvas_for(images: Sequence[Tensor], multiple: int = 1) -> Size:
    """The smallest that holds each image."""
    height, width = (_rounded_up(max(image.shape[axis] for image in images), multiple) for axis in (1, 2))
    return height, width


def inside(extents: Tensor, height: int, width: int) -> Tensor:
    """(N, 2) heights and widths -> (N, 1, height, width), true where there is no padding."""
    rows = torch.arange(height, device=extents.device) < extents[:, :1]
    columns = torch.arange(width, device=extents.device) < extents[:, 1:]
    return rows[:, None, :, None] & columns[:, None, None]


def _rounded_up(side: int, multiple: int) -> int:
    return (side + multiple - 1) // multiple * multiple


def _stacked(tensors: Sequence[Tensor], length: int) -> Tensor:
    """Each filled up with zeros along its first axis."""
    return torch.stack([F.pad(each, [0, 0] * (each.ndim - 1) + [0, length - len(each)]) for each in tensors])


def _sent(numbers: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """`torch.tensor(numbers, device=device)` would wait for the device."""
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)
