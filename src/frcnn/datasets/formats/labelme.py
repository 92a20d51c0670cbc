"""The JSON of LabelMe and X-AnyLabeling: a file for each image, with a list of shapes in pixels."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from frcnn.datasets.formats.documents import read_json
from frcnn.datasets.formats.labels import Labels
from frcnn.datasets.formats.outlines import around, around_ellipse, is_upright
from frcnn.datasets.formats.pictures import Picture, Shape, class_name, collect, each_shape, recorded_size
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import flag, number

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[Any]
    image_path: Any = None
    image_height: Any = None
    image_width: Any = None


def recognises(file: Path, start: str) -> bool:
    return bool(re.search(r'"imageData"\s*:|"shapes"\s*:\s*\[', start)) and bool(
        re.search(r'"(imagePath|imageData|points)"', start)
    )


def read(reading: Reading) -> Labels:
    return collect(reading, _pictures)


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    document = read_json(file, reading.decoder, _Document, "LabelMe's JSON")
    size = recorded_size(document.image_height, document.image_width)
    yield Picture(str(document.image_path or ""), size, each_shape(document.shapes, _shapes, "shape number"))


def _shapes(shape: dict[str, Any]) -> Iterator[Shape]:
    name, kind = class_name(shape["label"]), shape.get("shape_type") or "polygon"
    points = [number(value) for x, y in shape["points"] for value in (x, y)]
    if name == "_background_":
        return
    if kind in _WITHOUT_AREA:
        corners = None
    elif kind == "circle":  # its centre, and a point on it
        radius = math.dist(points[:2], points[2:])
        corners = around_ellipse(points[0], points[1], radius, radius)
    elif kind == "mask":  # the first and the last pixel of the box that holds it
        x1, y1, x2, y2 = around(points)
        corners = x1, y1, x2 + 1, y2 + 1
    else:
        corners = around(points)
    is_part = kind in ("polygon", "mask") and shape.get("group_id") is not None
    yield Shape(
        None if name == "__ignore__" else name,
        corners,
        ignored=flag(shape.get("difficult")),
        rotated=kind in ("rotation", "oriented_rectangle") and not is_upright(points),
        group=str(shape["group_id"]) if is_part else None,
    )
