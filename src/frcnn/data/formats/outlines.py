"""The upright box around a polygon, a mask or a rotated box."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from frcnn.data.formats.labels import Corners, to_corners
from frcnn.data.formats.text import number


def around(points: Sequence[float]) -> Corners:
    """The box around x, y, x, y, ..."""
    if not points or len(points) % 2 or not all(map(math.isfinite, points)):
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_rotated(corners: Corners, degrees: float) -> Corners:
    """CVAT stores a rotated box as the unrotated one and an angle."""
    x1, y1, x2, y2 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin, (x2 - x1) * sin + (y2 - y1) * cos
    return to_corners(((x1 + x2) / 2, (y1 + y2) / 2, width, height), "cxcywh")


def around_segmentation(outline: object) -> Corners:
    return _around_mask(outline) if isinstance(outline, dict) else around([number(each) for each in _flat(outline)])


def _flat(nested: object) -> list[object]:
    return [value for item in nested for value in _flat(item)] if isinstance(nested, list) else [nested]


def _around_mask(mask: dict[str, Any]) -> Corners:
    """The box around a run-length mask, whose runs go down the columns and start with background."""
    try:
        height, counts = int(mask["size"][0]), mask["counts"]
        ends = np.cumsum(_unpack_runs(counts) if isinstance(counts, str) else counts, dtype=np.int64)
        first, last = ends[0:-1:2], ends[1::2] - 1
        first, last = first[last >= first], last[last >= first]
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise ValueError("there is no bbox, and the segmentation is no run-length mask") from None
    if not len(first) or height < 1:
        return 0, 0, 0, 0
    wraps = (first // height != last // height).any()
    top, bottom = (0, height) if wraps else ((first % height).min(), (last % height).max() + 1)
    return first[0] // height, top, last[-1] // height + 1, bottom


def _unpack_runs(text: str) -> list[int]:
    """COCO's packing: signed groups of five bits, and from the fourth run on, the difference to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for group in (ord(character) - 48 for character in text):
        value, shift = value | (group & 31) << shift, shift + 5
        if not group & 32:
            runs.append(value - (1 << shift if group & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
