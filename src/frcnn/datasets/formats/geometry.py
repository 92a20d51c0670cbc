"""The corners of a box, and of the upright box around a polygon, an ellipse or a rotated box."""

import math
from collections.abc import Iterable, Sequence

from frcnn.datasets.formats.text import numbers

Corners = tuple[float, float, float, float]


def to_corners(box: Sequence[float], box_format: str) -> Corners:
    a, b, c, d = box
    if box_format == "xywh":
        return a, b, a + c, b + d
    if box_format == "cxcywh":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    return a, b, c, d


def around(points: Sequence[float]) -> Corners:
    """The box around x, y, x, y, ..."""
    if not points or len(points) % 2 or not all(map(math.isfinite, points)):
        return math.nan, math.nan, math.nan, math.nan
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_pairs(points: Iterable[Sequence[object]]) -> Corners:
    """The box around (x, y), (x, y), ..."""
    return around(numbers(value for x, y in points for value in (x, y)))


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
