"""The JSON of LabelMe and X-AnyLabeling: a file for each image, with a list of shapes in pixels."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from frcnn.datasets.formats.geometry import Corners, around, around_ellipse, is_upright
from frcnn.datasets.formats.labels import (
    LabelledImage,
    Labels,
    LeftOut,
    Parsed,
    Reading,
    Shape,
    class_name,
    collect,
    each_shape,
    recorded_size,
    without_area,
)
from frcnn.datasets.formats.text import flag, numbers, quoted, read_json

_ROTATED = ("rotation", "oriented_rectangle")
_OUTLINES = ("rectangle", "polygon", "quadrilateral", "cuboid", *_ROTATED)


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[Any]
    image_path: Any = None
    image_height: Any = None
    image_width: Any = None


def recognises(file: Path, start: str) -> bool:
    keys = (r'"imageData"\s*:|"shapes"\s*:\s*\[', r'"(imagePath|imageData|points)"')
    return all(re.search(key, start) for key in keys)


def read(reading: Reading) -> Labels:
    return collect(reading, _images)


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    document = read_json(file, reading.decoder, _Document, "LabelMe's JSON")
    size = recorded_size(document.image_height, document.image_width)
    yield LabelledImage(str(document.image_path or ""), size, each_shape(document.shapes, _shapes, "shape number"))


def _shapes(shape: dict[str, Any]) -> Iterator[Parsed]:
    name, kind = class_name(shape["label"]), shape.get("shape_type") or "polygon"
    points = numbers(value for x, y in shape["points"] for value in (x, y))
    if name == "_background_":
        yield LeftOut(f"{kind} of {name!r}")
    elif kind in ("point", "points", "line", "linestrip"):
        yield without_area(kind, name)
    else:
        is_part = kind in ("polygon", "mask") and shape.get("group_id") is not None
        yield Shape(
            None if name == "__ignore__" else name,
            _corners(kind, points),
            ignored=flag(shape.get("difficult")) or flag((shape.get("flags") or {}).get("difficult")),
            rotated=kind in _ROTATED and not is_upright(points),
            group=str(shape["group_id"]) if is_part else None,
        )


def _corners(kind: str, points: list[float]) -> Corners:
    if kind == "circle":  # its centre, and a point on it
        radius = math.dist(points[:2], points[2:])
        return around_ellipse(points[0], points[1], radius, radius)
    if kind == "mask":  # the first and the last pixel of the box that holds it
        x1, y1, x2, y2 = around(points)
        return x1, y1, x2 + 1, y2 + 1
    if kind in _OUTLINES:
        return around(points)
    raise ValueError(f"its shape_type {quoted(kind)} is not read; draw it as a rectangle or a polygon")
