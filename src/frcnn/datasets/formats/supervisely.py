"""Supervisely: `ann/NAME.json` for each `img/NAME`. Its coordinates are pixel indices, so a box includes both ends."""

import base64
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from frcnn.datasets.formats.documents import read_json
from frcnn.datasets.formats.labels import Corners, Labels, to_corners
from frcnn.datasets.formats.outlines import around_pairs
from frcnn.datasets.formats.pictures import Picture, Shape, class_name, collect, each_shape, recorded_size
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import number, quoted

_WITHOUT_AREA = ("point", "line", "graph")
_PNG_HEADER = 4096  # bytes that hold all before the pixels


class _Document(msgspec.Struct):
    objects: list[Any]
    size: dict[str, Any] = {}


def recognises(file: Path, start: str) -> bool:
    return bool(re.search(r'"objects"\s*:\s*\[', start)) and '"classTitle"' in start and '"framesCount"' not in start


def read(reading: Reading) -> Labels:
    return collect(reading, _pictures)


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    document = read_json(file, reading.decoder, _Document, "Supervisely's JSON")
    size = recorded_size(document.size.get("height"), document.size.get("width"))
    yield Picture(size=size, shapes=each_shape(document.objects, _shapes))


def _shapes(figure: dict[str, Any]) -> Iterator[Shape]:
    yield Shape(class_name(figure["classTitle"]), _corners(figure))


def _corners(figure: dict[str, Any]) -> Corners | None:
    kind = figure.get("geometryType")  # old exports have none
    if kind in _WITHOUT_AREA:
        return None
    if figure.get("bitmap"):  # cropped to the object, with its top left corner at `origin`
        left, top = map(number, figure["bitmap"]["origin"])
        return to_corners((left, top, *_bitmap_size(figure["bitmap"]["data"])), "xywh")
    if kind not in (None, "rectangle", "polygon"):
        raise ValueError(f"its geometryType {quoted(kind)} is not read; convert the class to rectangles")
    x1, y1, x2, y2 = around_pairs(figure["points"]["exterior"])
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
