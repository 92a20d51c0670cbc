"""The user's transforms, called as torchvision's detection recipes call them."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from frcnn.config.code import described, entries, instantiate
from frcnn.config.dotted import Config
from frcnn.errors import UserError, first_line
from frcnn.model.assembly import SeededDraws
from frcnn.model.structures import Target

Transform = Callable[[Any, dict[str, Any]], tuple[Any, dict[str, Any]]]

_IGNORED = -1  # the label of a crowd or difficult region
_ROUNDING = 1e-3


def listed(transforms: Transform | Sequence[Transform]) -> list[Transform]:
    found = list(transforms) if isinstance(transforms, Sequence) else [transforms]
    if wrong := [each for each in found if isinstance(each, type) or not callable(each)]:
        raise UserError(f"{wrong[0]!r} is not a transform.\nGive an object, such as v2.RandomGrayscale(p=0.2).")
    return found


def as_setting(transforms: Sequence[Transform]) -> Config:
    return {"data.transforms": [described(each) for each in transforms]} if transforms else {}


def from_setting(value: Any) -> list[Transform]:
    return listed([instantiate("data.transforms", entry, object) for entry in entries(value).values()])  # type: ignore[misc]


def transformed(
    image: Tensor, target: Target, transforms: Sequence[Transform], *, seed: int, file: Path
) -> tuple[Tensor, Target]:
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
        image = _pixels(picture)
        return image, _target(objects, *image.shape[1:])
    except Exception as error:  # the user's code may raise anything
        raise UserError(
            f"data.transforms: {type(transform).__name__} fails on {file}: {first_line(error)}\n"
            'A transform takes and returns a uint8 image and {"boxes": ..., "labels": ...}: see docs/extending.md.'
        ) from error


def _pixels(picture: Any) -> Tensor:
    image = F.to_image(picture).as_subclass(Tensor)
    if image.is_floating_point():
        if image.min() < -_ROUNDING or image.max() > 1 + _ROUNDING:
            raise ValueError("its floats are not from 0 to 1. Leave out Normalize: the model does that itself.")
        image = image.mul(255).round().clamp(0, 255).byte()
    return F.to_dtype(image, torch.uint8, scale=True).expand(3, -1, -1).contiguous()


def _target(objects: dict[str, Any], height: int, width: int) -> Target:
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
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), SeededDraws(seed):
            torch.default_generator.manual_seed(seed + 1)  # for the rarer draws that SeededDraws leaves to it
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
