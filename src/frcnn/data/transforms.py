"""Resizing and augmentation of (3, H, W) uint8 images with their (B, 4) boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from frcnn.model.structures import Size

_LEAST_VISIBLE = 0.4  # of an object's area, for a cropped object to stay one


@dataclass(frozen=True)
class Resize:
    """Scales the short side to `min_size`, or less if the long side would pass `max_size`."""

    min_size: int
    max_size: int

    def size_for(self, height: int, width: int) -> Size:
        scale = min(self.min_size / min(height, width), self.max_size / max(height, width))
        return max(1, int(height * scale)), max(1, int(width * scale))

    def __call__(self, image: Tensor) -> Tensor:
        return F.resize(image, list(self.size_for(*image.shape[1:])), antialias=True)


@dataclass(frozen=True, kw_only=True)
class View:
    """One random look at an image: scale it to `scaled`, then see it through a window."""

    scaled: Size
    window: Size
    corner: tuple[int, int]  # the window's top and left in the scaled image; negative leaves a margin
    mirrored: bool
    upside_down: bool
    colour: tuple[float, float, float]  # factors of brightness, contrast and saturation

    def image(self, image: Tensor) -> Tensor:
        image = F.resize(image, list(self.scaled), antialias=True)
        top, left = self.corner
        seen = image[:, max(top, 0) : top + self.window[0], max(left, 0) : left + self.window[1]]
        if self.colour != (1, 1, 1):
            seen = _recoloured(seen, *self.colour)
        if seen.shape[1:] != self.window:
            margins = (max(-left, 0), max(-top, 0))
            rest = (self.window[1] - seen.shape[2] - margins[0], self.window[0] - seen.shape[1] - margins[1])
            seen = F.pad(seen, [*margins, *rest], fill=114)
        return seen.flip([axis for axis, wanted in ((1, self.upside_down), (2, self.mirrored)) if wanted])

    def boxes(self, boxes: np.ndarray, original: Size) -> tuple[np.ndarray, np.ndarray]:
        """The boxes as far as the window shows them, and whether it shows enough of each."""
        height, width = self.window
        whole = boxes * np.tile(np.divide(self.scaled, original)[::-1], 2) - np.tile(self.corner[::-1], 2)
        seen = whole.clip(0, [width, height, width, height])
        enough = (seen[:, 2:] - seen[:, :2]).prod(1) > _LEAST_VISIBLE * (whole[:, 2:] - whole[:, :2]).prod(1)
        if self.mirrored:
            seen[:, [0, 2]] = width - seen[:, [2, 0]]
        if self.upside_down:
            seen[:, [1, 3]] = height - seen[:, [3, 1]]
        return seen, enough


@dataclass(frozen=True, kw_only=True)
class Augment:
    flip: float  # chance of mirroring left and right
    vertical_flip: float
    min_sizes: Sequence[int]  # multi-scale training: short sides to draw from
    zoom: float  # objects grow or shrink by up to this factor, in a window of the usual size
    shift: float  # the window moves by up to this share of its size
    colour: float  # brightness, contrast and saturation change by up to this share

    def draw(self, original: Size, resize: Resize, random: np.random.Generator) -> View:
        if self.min_sizes:
            resize = replace(resize, min_size=int(random.choice(self.min_sizes)))
        height, width = resize.size_for(*original)
        zoom = self.zoom ** random.uniform(-1, 1)
        scaled = math.ceil(height * zoom), math.ceil(width * zoom)

        def start(side: int, window: int) -> int:
            position = random.uniform() * (side - window) + random.uniform(-1, 1) * self.shift * window
            return min(max(round(position), 1 - window), side - 1)

        brightness, contrast, saturation = 1 + random.uniform(-1, 1, 3) * self.colour
        return View(
            scaled=scaled,
            window=(height, width),
            corner=(start(scaled[0], height), start(scaled[1], width)),
            mirrored=random.uniform() < self.flip,
            upside_down=random.uniform() < self.vertical_flip,
            colour=(brightness, contrast, saturation),
        )


def _recoloured(image: Tensor, brightness: float, contrast: float, saturation: float) -> Tensor:
    """All three changes as one affine map of each pixel, in a third of the time that they take one by one."""
    grey = np.array([0.299, 0.587, 0.114])
    matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * grey)
    # NumPy's exact integer sum, so that the result does not depend on the number of threads
    level = brightness * (1 - contrast) * float(image[:, ::4, ::4].numpy().mean())
    red, green, blue = image.contiguous().float()
    planes = [(red * r).add_(green * g).add_(blue * b) for r, g, b in matrix.tolist()]
    return torch.stack(planes).add_(level + 0.5).clamp_(0, 255).byte()
