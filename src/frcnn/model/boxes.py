"""Box arithmetic: offsets between boxes, clipping and scaling. Boxes are (..., 4) x1, y1, x2, y2."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from frcnn.model.structures import Size

_MAX_LOG_GROWTH = math.log(1000 / 16)


def full_precision(tensor: Tensor) -> Tensor:
    """Sixteen bits cannot place a box to the pixel, so autocast's outputs are widened before box arithmetic."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


@dataclass(frozen=True)
class BoxCoder:
    """Boxes as shifts of the centre and logarithms of growth, relative to reference boxes."""

    shift_weight: float = 1.0
    growth_weight: float = 1.0

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        centre, size = centres_and_sizes(boxes)
        reference_centre, reference_size = centres_and_sizes(references)
        shift = self.shift_weight * (centre - reference_centre) / reference_size
        return torch.cat([shift, self.growth_weight * (size / reference_size).log()], -1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        reference_centre, reference_size = centres_and_sizes(references)
        centre = deltas[..., :2] / self.shift_weight * reference_size + reference_centre
        half = 0.5 * (deltas[..., 2:] / self.growth_weight).clamp(max=_MAX_LOG_GROWTH).exp() * reference_size
        return torch.cat([centre - half, centre + half], -1)

    def clip(self, boxes: Tensor, size: tuple[Any, Any]) -> Tensor:
        """The height and the width are numbers, or tensors that broadcast over the boxes."""
        height, width = size
        if not isinstance(height, Tensor):
            return clip_boxes_to_image(boxes, size)
        return boxes.clamp(min=0).minimum(torch.stack([width, height, width, height], -1).to(boxes.dtype))

    def rescale(self, boxes: Tensor, size: Size, new_size: Size) -> Tensor:
        x1, y1, x2, y2 = boxes.unbind(-1)
        y_scale, x_scale = new_size[0] / size[0], new_size[1] / size[1]
        return clip_boxes_to_image(torch.stack([x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale], -1), new_size)


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * size, size


def paired_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Each box's overlap with the one at its place in `others`."""
    shared = torch.minimum(boxes[..., 2:], others[..., 2:]) - torch.maximum(boxes[..., :2], others[..., :2])
    shared = _area(shared.clamp(min=0))
    return shared / (sum(_area(each[..., 2:] - each[..., :2]) for each in (boxes, others)) - shared).clamp(min=1e-9)


def _area(sizes: Tensor) -> Tensor:
    """Not `prod`, whose CUDA kernel is compiled at run time, which fails in some installations."""
    return sizes[..., 0] * sizes[..., 1]


def jittered(boxes: Tensor, spread: float, generator: torch.Generator | None = None) -> Tensor:
    """Each side moved at random by about this share of the box's size, but never past the opposite one."""
    sizes = centres_and_sizes(boxes)[1]
    noise = torch.empty_like(boxes).normal_(generator=generator)
    return boxes + torch.cat([sizes, sizes], -1) * (spread * noise).clamp(-0.4, 0.4)


def mirror(boxes: Tensor, width: Tensor) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], -1)


def has_sides(boxes: Tensor, at_least: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] >= at_least).all(-1)
