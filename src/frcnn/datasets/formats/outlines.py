"""The upright box around a polygon, a mask or a rotated box."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pycocotools import mask as masks

from frcnn.datasets.formats.labels import Corners, to_corners
from frcnn.datasets.formats.text import number

_PACKED_RUNS = re.compile(r"(?:[P-o]{0,6}[0-O])++")  # each run ends in a character without the continuation bit


def around(points: Sequence[float]) -> Corners:
    """The box around x, y, x, y, ..."""
    if not points or len(points) % 2 or not all(map(math.isfinite, points)):
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_pairs(points: Iterable[Sequence[object]]) -> Corners:
    """The box around (x, y), (x, y), ..."""
    return around([number(value) for x, y in points for value in (x, y)])


def around_rotated(corners: Corners, degrees: float) -> Corners:
    """The box around one that is turned about its centre."""
    x1, y1, x2, y2 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin, (x2 - x1) * sin + (y2 - y1) * cos
    return to_corners(((x1 + x2) / 2, (y1 + y2) / 2, width, height), "cxcywh")


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Corners:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    width, height = 2 * math.hypot(radius_x * cos, radius_y * sin), 2 * math.hypot(radius_x * sin, radius_y * cos)
    return to_corners((x, y, width, height), "cxcywh")


def is_upright(points: Sequence[float]) -> bool:
    """Whether x, y, x, y, ... are the corners of an upright box."""
    return len(set(points[0::2])) <= 2 and len(set(points[1::2])) <= 2


def around_segmentation(outline: object) -> Corners:
    return _around_mask(outline) if isinstance(outline, dict) else around([number(each) for each in _flat(outline)])


def _flat(nested: object) -> list[object]:
    return [value for item in nested for value in _flat(item)] if isinstance(nested, list) else [nested]


def _around_mask(mask: dict[str, Any]) -> Corners:
    """The box around a run-length mask. pycocotools trusts its input, so that is checked first."""
    try:
        (height, width), counts = map(int, mask["size"]), mask["counts"]
        is_packed = isinstance(counts, str)
        if not counts or min(height, width) < 1 or height * width >= 2**32:
            raise ValueError
        if is_packed and not _PACKED_RUNS.fullmatch(counts):
            raise ValueError
        runs = {"size": [height, width], "counts": counts}
        return to_corners(masks.toBbox(runs if is_packed else masks.frPyObjects(runs, height, width)).tolist(), "xywh")
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError("there is no bbox, and the segmentation is no run-length mask") from None
