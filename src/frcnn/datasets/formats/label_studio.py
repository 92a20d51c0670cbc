"""Label Studio's JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from frcnn.datasets.findings import Kind
from frcnn.datasets.formats.documents import json_items
from frcnn.datasets.formats.labels import Corners, Labels
from frcnn.datasets.formats.outlines import around_ellipse, around_pairs
from frcnn.datasets.formats.pictures import Picture, Shape, class_name, collect, each_shape, placed, recorded_size
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import number
from frcnn.datasets.images import IMAGE_SUFFIXES

_Region = dict[str, Any]
_GEOMETRY = {"x", "points", "rle"}


def recognises(file: Path, start: str) -> bool:
    has_tasks = re.search(r'"(annotations|completions)"\s*:\s*\[', start) and re.search(r'"(result|data)"\s*:', start)
    has_regions = re.search(r'"((rectangle|polygon|ellipse)labels|original_width)"', start)
    return start.lstrip().startswith("[") and bool(has_tasks or has_regions)


def read(reading: Reading) -> Labels:
    return collect(reading, _pictures, unit="fractions")


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    """A task that nobody has finished is left out: its image may show objects."""
    named = set()
    for position, task in enumerate(json_items(file, reading.decoder, "Label Studio's JSON"), 1):
        with placed(f"task number {position}"):
            name = _image_name(task["data"] if isinstance(task.get("data"), dict) else task)
            versions = _annotations(task)
            if versions and (len(versions) > 1 or name in named):
                reading.findings.add(Kind.SEVERAL_ANNOTATIONS, name, f"in {file}")
            if versions and name not in named:
                named.add(name)
                regions = versions[-1]
                first = regions[0] if regions else {}
                size = recorded_size(first.get("original_height"), first.get("original_width"))
                yield Picture(name, size, each_shape(regions, _shapes, "region number"))


def _image_name(data: dict[str, Any]) -> str:
    """From an upload's path, the address of a local file, or a signed URL."""
    texts = (unquote(value) if "?d=" in value else value for value in data.values() if isinstance(value, str))
    names = [text.partition("?d=")[2] or text.partition("?")[0] for text in texts]
    images = [name for name in names if Path(name).suffix.lower() in IMAGE_SUFFIXES]
    if "image" in data and isinstance(data["image"], str):
        return _image_name({"": data["image"]}) if images else data["image"]
    if not images:
        raise ValueError("its data names no image")
    return images[0]


def _annotations(task: dict[str, Any]) -> list[list[_Region]]:
    """The regions of each finished annotation, the best last. A model's predictions are none."""
    annotations = task.get("annotations", task.get("completions"))
    if not isinstance(task.get("data"), dict):  # JSON-MIN has the regions under the name of their control
        values = (each for value in task.values() if isinstance(value, list) for each in value)
        regions = [each for each in values if isinstance(each, dict) and _GEOMETRY & each.keys()]
        return [regions] if regions or task.get("annotation_id") else []
    done = [each for each in annotations or () if not each.get("was_cancelled") and not each.get("skipped")]
    done.sort(key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at"))))
    return [_regions(each["result"]) for each in done]


def _regions(results: list[dict[str, Any]]) -> list[_Region]:
    """Results with one id are one region: a shape may have its class in another."""
    regions: dict[object, _Region] = {}
    for position, result in enumerate(results):
        key = str(result["id"]) if result.get("id") else position
        regions.setdefault(key, {}).update(result | result.get("value", {}))
    shaped = [region for region in regions.values() if _GEOMETRY & region.keys()]
    if len({(str(region.get("to_name")), str(region.get("item_index"))) for region in shaped}) > 1:
        raise ValueError("it has regions on several images, which is not read; export the project as COCO")
    return shaped


def _shapes(region: _Region) -> Iterator[Shape]:
    if "rle" in region:
        raise ValueError("it is a brush mask, which is not read; export the project as COCO")
    names = [name for key, value in region.items() if key.endswith("labels") for name in value or ()]
    if not names and region.get("type") in ("rectangle", "polygon", "ellipse", "keypoint"):
        names = [region["from_name"]]  # a control without labels draws one class
    degrees = number(region.get("rotation") or 0)
    for name in dict.fromkeys(map(class_name, names or [None])):
        yield Shape(name, _corners(region, degrees), rotated="height" in region and degrees % 180 > 0)


def _corners(region: _Region, degrees: float) -> Corners | None:
    """In fractions. Shapes are turned in pixels, so the image's proportions matter."""
    ratio = number(region["original_width"]) / (number(region["original_height"]) or math.nan) if degrees else 1
    if "points" in region:
        x1, y1, x2, y2 = around_pairs(region["points"])
        return x1 / 100, y1 / 100, x2 / 100, y2 / 100
    x, y = number(region["x"]) * ratio, number(region["y"])
    if "radiusX" in region:
        x1, y1, x2, y2 = around_ellipse(x, y, number(region["radiusX"]) * ratio, number(region["radiusY"]), degrees)
    elif "height" in region:  # turned clockwise about its top left corner
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        offsets = [(a, b) for a in (0, number(region["width"]) * ratio) for b in (0, number(region["height"]))]
        x1, y1, x2, y2 = around_pairs((x + a * cos - b * sin, y + a * sin + b * cos) for a, b in offsets)
    else:
        return None
    ratio = ratio or math.nan
    return x1 / ratio / 100, y1 / 100, x2 / ratio / 100, y2 / 100
