"""Supervisely: `ann/NAME.json` for each `img/NAME`. Its coordinates are pixel indices, so a box includes both ends."""

import base64
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from frcnn.datasets.formats.geometry import Corners, around_pairs, around_rotated, to_corners
from frcnn.datasets.formats.labels import (
    LabelledImage,
    Labels,
    Parsed,
    Reading,
    Shape,
    class_name,
    collect,
    each_shape,
    recorded_size,
    without_area,
)
from frcnn.datasets.formats.text import number, numbers, quoted, read_json

_PNG_HEADER = 4096  # bytes that hold all before the pixels


class _Document(msgspec.Struct):
    objects: list[Any]
    size: dict[str, Any] = {}


def recognises(file: Path, start: str) -> bool:
    keys = (r'"objects"\s*:\s*\[', r'"classTitle"|"objects"\s*:\s*\[\s*\]', r'"classTitle"|"tags"')
    return all(re.search(key, start) for key in keys) and '"framesCount"' not in start


def read(reading: Reading) -> Labels:
    return collect(reading, _images)


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    document = read_json(file, reading.decoder, _Document, "Supervisely's JSON")
    size = recorded_size(document.size.get("height"), document.size.get("width"))
    yield LabelledImage(size=size, shapes=each_shape(document.objects, _shapes))


def _shapes(figure: dict[str, Any]) -> Iterator[Parsed]:
    name, kind = class_name(figure["classTitle"]), figure.get("geometryType")  # old exports have none
    if kind in ("point", "line", "graph"):
        yield without_area(kind, name)
    elif figure.get("bitmap"):  # cropped to the object, with its top left corner at `origin`
        origin, size = numbers(figure["bitmap"]["origin"]), _bitmap_size(figure["bitmap"]["data"])
        yield Shape(name, to_corners((*origin, *size), "xywh"))
    elif kind == "oriented_bbox":
        degrees = math.degrees(number(figure["angle"]))
        yield Shape(name, around_rotated(_around_pixels(figure["points"]), degrees), rotated=degrees % 180 > 0)
    elif kind in (None, "rectangle", "polygon"):
        yield Shape(name, _around_pixels(figure["points"]["exterior"]))
    else:
        raise ValueError(f"its geometryType {quoted(kind)} is not read; convert the class to rectangles")


def _around_pixels(points: list[Any]) -> Corners:
    x1, y1, x2, y2 = around_pairs(points)
    return x1, y1, x2 + 1, y2 + 1


def _bitmap_size(text: str) -> tuple[int, int]:
    """Of a PNG in Base64, which is usually compressed once more."""
    data = base64.b64decode(text)
    with suppress(zlib.error):
        data = zlib.decompressobj().decompress(data, _PNG_HEADER)
    try:
        return Image.open(io.BytesIO(data), formats=["PNG"]).size
    except (OSError, Image.DecompressionBombError):
        raise ValueError("its bitmap is damaged") from None
