"""Create ML's JSON: a list of images, with each box's centre and size in pixels. labelImg writes a list for each."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from frcnn.datasets.formats.geometry import to_corners
from frcnn.datasets.formats.labels import (
    LabelledImage,
    Labels,
    Reading,
    Shape,
    class_name,
    collect,
    each_shape,
    errors_at,
)
from frcnn.datasets.formats.text import json_items, numbers


def recognises(file: Path, start: str) -> bool:
    keys = (r'"image(filename)?"\s*:\s*"', r'"annotations?"\s*:\s*\[', r'"coordinates"|"annotations?"\s*:\s*\[\s*\]')
    return start.lstrip().startswith("[") and all(re.search(key, start) for key in keys)


def read(reading: Reading) -> Labels:
    return collect(reading, _images, Labels(box_format=reading.conventions.box_format or "cxcywh"))


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    def shapes(annotation: dict[str, Any]) -> Iterator[Shape]:
        box = numbers(annotation["coordinates"][key] for key in ("x", "y", "width", "height"))
        yield Shape(class_name(annotation["label"]), to_corners(box, reading.conventions.box_format or "cxcywh"))

    for position, image in enumerate(json_items(file, reading.decoder, "Create ML's JSON"), 1):
        with errors_at(f"image number {position}"):
            name = image.get("imagefilename") or image["image"]
            annotations = image["annotation"] if "annotation" in image else image["annotations"]
            yield LabelledImage(str(name), shapes=each_shape(list(annotations or ()), shapes, "annotation number"))
