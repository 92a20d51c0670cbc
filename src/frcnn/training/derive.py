"""Input size, anchors and run length from the training labels. The hardware has no say."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from frcnn.data.catalog import Catalog

_SMALL_OBJECT_PIXELS = 24  # what all but the smallest tenth of the objects should measure at least
_SHORT_SIDES = (256, 640)
_IMAGES_SEEN = 3000
_EPOCHS = (12, 60)


def derive_settings(config: Mapping[str, Any], train: Catalog) -> dict[str, Any]:
    """A value for each key that is `auto`, by dotted name."""
    model, derived = config["model"], dict[str, Any]()
    boxes = train.boxes[~train.ignored]
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
    image_sizes = train.sizes[train.box_images()[~train.ignored]]

    min_size, max_size = model["min_size"], model["max_size"]
    if min_size == "auto":
        min_size = derived["model.min_size"] = _short_side(sides / image_sizes.min(1), train.sizes)
    if max_size == "auto":
        elongation = np.quantile(train.sizes.max(1) / train.sizes.min(1), 0.9)
        max_size = derived["model.max_size"] = _multiple_of_32(min_size * max(elongation, 4 / 3))
    if model["anchor_sizes"] == "auto":
        scales = np.minimum(min_size / image_sizes.min(1), max_size / image_sizes.max(1))
        derived["model.anchor_sizes"] = _anchor_sizes(sides * scales, len(model["strides"]) + bool(model["fpn"]))
    if config["trainer"]["max_epochs"] == "auto":
        derived["trainer.max_epochs"] = int(np.clip(round(_IMAGES_SEEN / len(train)), *_EPOCHS))
    return derived


def _short_side(relative_sides: np.ndarray, image_sizes: np.ndarray) -> int:
    wanted = _SMALL_OBJECT_PIXELS / np.quantile(relative_sides, 0.1) if len(relative_sides) else 0
    return _multiple_of_32(np.clip(wanted, *_SHORT_SIDES))


def _anchor_sizes(sides: np.ndarray, levels: int) -> list[list[int]]:
    low, high = np.quantile(sides, [0.02, 0.98]) if len(sides) else (32, 256)
    sizes = np.geomspace(max(4, min(low, 32)), max(high, 256), 2 * levels)
    return [[round(size) for size in level] for level in sizes.reshape(levels, 2).tolist()]


def _multiple_of_32(pixels: float) -> int:
    return 32 * math.ceil(pixels / 32)
