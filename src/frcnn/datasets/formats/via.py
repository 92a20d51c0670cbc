"""The VGG Image Annotator, versions 1 and 2: a project or its exported regions as JSON or CSV, in pixels."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from frcnn import shell
from frcnn.datasets.formats.documents import csv_rows, json_value, read_json
from frcnn.datasets.formats.labels import Corners, Labels, to_corners
from frcnn.datasets.formats.outlines import around_ellipse, around_pairs
from frcnn.datasets.formats.pictures import Picture, Shape, class_name, collect, each_shape, placed
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, LabelError, number, quoted

_Region = dict[str, Any]
_USUAL_FIELDS = ("class", "label", "category", "class_name", "name", "type")
_PROJECT_IMAGES = "_via_img_metadata"


def recognises(file: Path, start: str) -> bool:
    return any(
        sign in start.lower() for sign in (f'"{_PROJECT_IMAGES}"', '"shape_attributes"', "region_shape_attributes")
    )


def read(reading: Reading) -> Labels:
    return collect(reading, _pictures)


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    images = _from_csv if file.suffix.lower() == ".csv" else _from_json
    field = reading.conventions.class_field or _class_field(file, images(file, reading))

    def shapes(region: _Region) -> Iterator[Shape]:
        corners = _corners(region["shape_attributes"])
        attributes = region.get("region_attributes") or {}
        for name in _values(attributes.get(field)) or [None] if field and corners else ["object"]:
            if name is None:
                raise ValueError(f"its attribute {quoted(field)}, which gives the class, is missing or empty")
            yield Shape(class_name(name), corners)

    for name, regions in images(file, reading):
        yield Picture(name, shapes=each_shape(regions, shapes, "region number"))


def _from_json(file: Path, reading: Reading) -> Iterator[tuple[str, list[_Region]]]:
    entries = read_json(file, reading.decoder, dict[str, msgspec.Raw], "VIA's JSON", MAX_DATASET_FILE_BYTES)
    if _PROJECT_IMAGES in entries:
        entries = msgspec.json.decode(entries[_PROJECT_IMAGES], type=dict[str, msgspec.Raw])
    for key, raw in entries.items():
        with placed(f"the entry {quoted(key)}"):
            entry = json_value(raw, file, reading.decoder)
            regions = entry.get("regions") or []
            yield str(entry["filename"]), list(regions.values() if isinstance(regions, dict) else regions)


def _from_csv(file: Path, reading: Reading) -> Iterator[tuple[str, list[_Region]]]:
    rows = csv_rows(file, reading.decoder)
    headers = ([cell.lower().lstrip("#") for cell in cells] for _, cells in rows)
    header = next((names for names in headers if "region_shape_attributes" in names), [])
    for line, cells in rows:
        with placed(f"line {line}"):
            row = dict(zip(header, cells, strict=False))
            shape, attributes = _cell(row["region_shape_attributes"]), _cell(row["region_attributes"])
            yield row["filename"], [{"shape_attributes": shape, "region_attributes": attributes}] if shape else []


def _cell(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"the cell {quoted(text)} is not JSON") from None


def _class_field(file: Path, images: Iterator[tuple[str, list[_Region]]]) -> str | None:
    """Users make up their attributes. None if they use none, as for a single class."""
    examples: dict[str, object] = {}
    for name, regions in images:
        with placed(name):
            for attributes in (region.get("region_attributes") or {} for region in regions):
                examples |= {key: _values(value)[0] for key, value in attributes.items() if _values(value)}
    fields = [key for key in examples if key.lower() in _USUAL_FIELDS] or list(examples)
    if len(fields) > 1:
        choices = (f"{shell.join(shell.override('data.class_field', key))} ({quoted(examples[key])})" for key in fields)
        raise LabelError(file, "several region attributes could be the class", f"Choose with {' or '.join(choices)}.")
    return fields[0] if fields else None


def _values(attribute: object) -> list[object]:
    """A checkbox attribute marks each of its options true or false."""
    if isinstance(attribute, dict):
        return [option for option, is_set in attribute.items() if is_set]
    return [] if attribute is None or not str(attribute).strip() else [attribute]


def _corners(shape: dict[str, Any]) -> Corners | None:
    kind = shape["name"]
    if kind == "rect":
        return to_corners([number(shape[key]) for key in ("x", "y", "width", "height")], "xywh")
    if kind in ("polygon", "polyline"):  # outlines are often drawn with the polyline tool
        return around_pairs(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
    if kind in ("circle", "ellipse"):
        keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
        x, y, radius_x, radius_y = (number(shape[key]) for key in keys)
        return around_ellipse(x, y, radius_x, radius_y, math.degrees(number(shape.get("theta", 0))))
    if kind != "point":
        raise ValueError(f"{quoted(kind)} is not a shape of VIA")
    return None
