"""Resizing and augmentation of (3, H, W) uint8 images with their (B, 4) boxes: ours, and then the user's own."""

import math
import random as python_random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from frcnn.config.code import described, entries, instantiate
from frcnn.config.dotted import Config
from frcnn.errors import UserError, first_line
from frcnn.model.assembly import SeededDraws
from frcnn.model.structures import Size, Target

_MARGIN = 114  # the grey where a window shows no picture
LEAST_VISIBLE = 0.4  # of an object's area, for a cropped object to stay one
Transform = Callable[[Any, dict[str, Any]], tuple[Any, dict[str, Any]]]

_IGNORED = -1  # the label of a crowd or difficult region
_ROUNDING = 1e-3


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
    angle: float = 0.0  # radians by which the window is turned about its centre

    def image(self, image: Tensor) -> Tensor:
        image = F.resize(image, list(self.scaled), antialias=True)
        if self.angle:
            return self._turned(_recoloured(image, *self.colour))
        top, left = self.corner
        seen = image[:, max(top, 0) : top + self.window[0], max(left, 0) : left + self.window[1]]
        if self.colour != (1, 1, 1):
            seen = _recoloured(seen, *self.colour)
        if seen.shape[1:] != self.window:
            margins = (max(-left, 0), max(-top, 0))
            rest = (self.window[1] - seen.shape[2] - margins[0], self.window[0] - seen.shape[1] - margins[1])
            seen = F.pad(seen, [*margins, *rest], fill=_MARGIN)
        return seen.flip([axis for axis, wanted in ((1, self.upside_down), (2, self.mirrored)) if wanted])

    def boxes(
        self, boxes: np.ndarray, original: Size, shares: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The boxes as far as the window shows them, and whether it shows enough of each.

        `shares` are the parts of their objects that the boxes still cover, after an earlier cut.
        """
        height, width = self.window
        whole = boxes * np.tile(np.divide(self.scaled, original)[::-1], 2) - np.tile(self.corner[::-1], 2)
        if self.angle:
            # The box of the turned ellipse inside a box: that of its turned corners is too loose for most objects.
            middle, turn = np.array([width, height]) / 2, self._turn()
            centres = ((whole[:, :2] + whole[:, 2:]) / 2 - middle) @ turn + middle
            halves = np.sqrt(((whole[:, 2:] - whole[:, :2]) / 2) ** 2 @ turn**2)
            whole = np.concatenate([centres - halves, centres + halves], 1)
        seen = whole.clip(0, [width, height, width, height])
        enough = shares * (seen[:, 2:] - seen[:, :2]).prod(1) > LEAST_VISIBLE * (whole[:, 2:] - whole[:, :2]).prod(1)
        if self.mirrored:
            seen[:, [0, 2]] = width - seen[:, [2, 0]]
        if self.upside_down:
            seen[:, [1, 3]] = height - seen[:, [3, 1]]
        return seen, enough

    def matrix(self) -> np.ndarray:
        """(2, 3) from the window's x, y, 1 to shares of the picture's width and height."""
        middle = np.array(self.window[::-1]) / 2
        linear = self._turn() * [-1 if self.mirrored else 1, -1 if self.upside_down else 1]
        return np.column_stack([linear, middle - linear @ middle + self.corner[::-1]]) / np.c_[list(self.scaled[::-1])]

    def _turn(self) -> np.ndarray:
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        return np.array([[cos, -sin], [sin, cos]])

    def _turned(self, scaled: Tensor) -> Tensor:
        to_pixels = self.matrix() * np.c_[list(self.scaled[::-1])]
        turned = F.to_pil_image(scaled).transform(
            self.window[::-1],
            Image.Transform.AFFINE,
            to_pixels.ravel().tolist(),
            Image.Resampling.BILINEAR,
            fillcolor=(_MARGIN,) * 3,
        )
        return F.pil_to_tensor(turned)


@dataclass(frozen=True, kw_only=True)
class Augment:
    flip: float  # chance of mirroring left and right
    vertical_flip: float
    min_sizes: Sequence[int]  # multi-scale training: short sides to draw from
    zoom: float  # objects grow or shrink by up to this factor, in a window of the usual size
    shift: float  # the window moves by up to this share of its size
    colour: float  # brightness, contrast and saturation change by up to this share
    rotation: float = 0.0  # the picture turns by up to this many degrees either way
    mosaic: float = 0.0  # chance of an image made of four pictures

    def draw(self, original: Size, resize: Resize, random: np.random.Generator, quarter: Size | None = None) -> View:
        """A view in a window of the usual size, or in a `quarter` of a mosaic."""
        if self.min_sizes:
            resize = replace(resize, min_size=int(random.choice(self.min_sizes)))
        height, width = resize.size_for(*original)
        zoom = self.zoom ** random.uniform(-1, 1) * (1 if quarter is None else 2 ** random.uniform(-1, 0))
        scaled = math.ceil(height * zoom), math.ceil(width * zoom)
        height, width = quarter or (height, width)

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
            angle=math.radians(self.rotation) * random.uniform(-1, 1),
        )

    def quarters(self, window: Size, random: np.random.Generator) -> list[tuple[int, int, int, int]]:
        """A mosaic's four boxes in random order; or none, if this image is not to be one."""
        if random.uniform() >= self.mosaic or min(window) < 2:
            return []
        height, width = window
        y, x = (min(max(round(side * random.uniform(0.3, 0.7)), 1), side - 1) for side in window)
        boxes = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        return [boxes[index] for index in random.permutation(4)]


def _recoloured(image: Tensor, brightness: float, contrast: float, saturation: float) -> Tensor:
    """All three changes as one affine map of each pixel, in a third of the time that they take one by one."""
    grey = np.array([0.299, 0.587, 0.114])
    matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * grey)
    # NumPy's exact integer sum, so that the result does not depend on the number of threads
    level = brightness * (1 - contrast) * float(image[:, ::4, ::4].numpy().mean())
    red, green, blue = image.contiguous().float()
    planes = [(red * r).add_(green * g).add_(blue * b) for r, g, b in matrix.tolist()]
    return torch.stack(planes).add_(level + 0.5).clamp_(0, 255).byte()


def listed_transforms(transforms: Transform | Sequence[Transform]) -> list[Transform]:
    found = list(transforms) if isinstance(transforms, Sequence) else [transforms]
    if wrong := [each for each in found if isinstance(each, type) or not callable(each)]:
        raise UserError(f"{wrong[0]!r} is not a transform.\nGive an object, such as v2.RandomGrayscale(p=0.2).")
    return found


def transforms_as_setting(transforms: Sequence[Transform]) -> Config:
    return {"data.transforms": [described(each) for each in transforms]} if transforms else {}


def transforms_from_setting(value: Any) -> list[Transform]:
    made: list[Any] = [instantiate("data.transforms", entry, object) for entry in entries(value).values()]
    return listed_transforms(made)


def transformed(
    image: Tensor, target: Target, transforms: Sequence[Transform], *, seed: int, file: Path
) -> tuple[Tensor, Target]:
    """Calls the user's transforms as torchvision's detection recipes do."""
    boxes = torch.cat([target.boxes, target.ignore])
    labels = torch.cat([target.labels, target.labels.new_full((len(target.ignore),), _IGNORED)])
    size = image.shape[1], image.shape[2]
    objects = {"boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size), "labels": labels}
    picture = tv_tensors.Image(image.clone())  # the image may be the cache's own
    transform: Any = None
    try:
        with _seeded(seed):
            for transform in transforms:
                picture, objects = transform(picture, objects)
        image = _checked_pixels(picture)
        return image, _checked_target(objects, *image.shape[1:])
    except Exception as error:  # the user's code may raise anything
        raise UserError(
            f"data.transforms: {type(transform).__name__} fails on {file}: {first_line(error)}\n"
            'A transform takes and returns a uint8 image and {"boxes": ..., "labels": ...}: see docs/extending.md.'
        ) from error


def _checked_pixels(picture: Any) -> Tensor:
    image = F.to_image(picture).as_subclass(Tensor)
    if image.is_floating_point():
        if image.min() < -_ROUNDING or image.max() > 1 + _ROUNDING:
            raise ValueError("its floats are not from 0 to 1. Leave out Normalize: the model does that itself.")
        image = image.mul(255).round().clamp(0, 255).byte()
    return F.to_dtype(image, torch.uint8, scale=True).expand(3, -1, -1).contiguous()


def _checked_target(objects: dict[str, Any], height: int, width: int) -> Target:
    boxes, labels = objects["boxes"], objects["labels"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = F.convert_bounding_box_format(boxes, new_format=tv_tensors.BoundingBoxFormat.XYXY)
    boxes = boxes.as_subclass(Tensor).float().clamp(min=0).minimum(torch.tensor([width, height, width, height]))
    visible = (boxes[:, 2:] > boxes[:, :2]).all(1)
    kept = visible & (labels != _IGNORED)
    return Target(boxes[kept], labels[kept].long(), boxes[visible & ~kept])


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """All three global generators that a transform may draw from."""
    of_python, of_numpy = python_random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), SeededDraws(seed):
            torch.default_generator.manual_seed(seed + 1)  # for the rarer draws that SeededDraws leaves to it
            python_random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        python_random.setstate(of_python)
        np.random.set_state(of_numpy)
