"""The VGG Image Annotator, versions 1 and 2: a project or its exported regions as JSON or CSV, in pixels."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from frcnn.datasets.formats.geometry import Corners, around_ellipse, around_pairs, to_corners
from frcnn.datasets.formats.labels import (
    LabelledImage,
    Labels,
    LeftOut,
    Parsed,
    Reading,
    Shape,
    class_field,
    class_name,
    collect,
    each_shape,
    errors_at,
    without_area,
)
from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, csv_rows, json_value, number, numbers, quoted, read_json

_Region = dict[str, Any]
_Entries = Iterator[tuple[str, list[_Region], int] | LeftOut]  # an image, its regions, and the first one's number
_PROJECT_IMAGES = "_via_img_metadata"
_SIGNS = (f'"{_PROJECT_IMAGES}"', '"shape_attributes"', "region_shape_attributes")


def recognises(file: Path, start: str) -> bool:
    return any(sign in start.lower() for sign in _SIGNS)


def read(reading: Reading) -> Labels:
    return collect(reading, _images, row_by_row=reading.file.suffix.lower() == ".csv")


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage | LeftOut]:
    entries, place = (_from_csv, "line") if file.suffix.lower() == ".csv" else (_from_json, "region number")
    field = class_field(_attributes(entries(file, reading)), file, reading)

    def shapes(region: _Region) -> Iterator[Parsed]:
        names = _values((region.get("region_attributes") or {}).get(field)) if field else ["object"]
        if region["shape_attributes"]["name"] == "point":
            yield without_area("point", names[0] if names else "")
        elif not names:
            raise ValueError(f"its attribute {quoted(field)}, which gives the class, is missing or empty")
        else:
            yield from (Shape(class_name(name), _corners(region["shape_attributes"])) for name in names)

    for entry in entries(file, reading):
        if isinstance(entry, LeftOut):
            yield entry
        else:
            name, regions, first = entry
            yield LabelledImage(name, shapes=each_shape(regions, shapes, place, first))


def _from_json(file: Path, reading: Reading) -> _Entries:
    entries = read_json(file, reading.decoder, dict[str, msgspec.Raw], "VIA's JSON", MAX_DATASET_FILE_BYTES)
    if _PROJECT_IMAGES in entries:
        entries = msgspec.json.decode(entries[_PROJECT_IMAGES], type=dict[str, msgspec.Raw])
    for key, raw in entries.items():
        with errors_at(f"the entry {quoted(key)}"):
            entry = json_value(raw)
            regions = entry["regions"] or []
            yield str(entry["filename"]), list(regions.values() if isinstance(regions, dict) else regions), 1


def _from_csv(file: Path, reading: Reading) -> _Entries:
    header: list[str] = []
    for line, cells in csv_rows(reading.decoder.read(file, MAX_DATASET_FILE_BYTES)):
        if "region_shape_attributes" in (names := [cell.lower().lstrip("#") for cell in cells]):
            header = names
        elif not header:
            yield LeftOut(f"line {line}, {quoted(' '.join(cells).strip())} above the header")
        else:
            with errors_at(f"line {line}"):
                row = dict(zip(header, cells, strict=False))
                shape, attributes = json_value(row["region_shape_attributes"]), json_value(row["region_attributes"])
                regions = [{"shape_attributes": shape, "region_attributes": attributes}] if shape else []
                yield row["filename"], regions, line


def _attributes(entries: _Entries) -> dict[str, object]:
    """A value of each."""
    examples: dict[str, object] = {}
    for name, regions, _ in (entry for entry in entries if not isinstance(entry, LeftOut)):
        with errors_at(name):
            for attributes in (region.get("region_attributes") or {} for region in regions):
                examples |= {key: _values(value)[0] for key, value in attributes.items() if _values(value)}
    return examples


def _values(attribute: object) -> list[object]:
    """A checkbox attribute marks each of its options true or false."""
    if isinstance(attribute, dict):
        return [option for option, is_set in attribute.items() if is_set]
    return [] if attribute is None or not str(attribute).strip() else [attribute]


def _corners(shape: dict[str, Any]) -> Corners:
    kind = shape["name"]
    if kind == "rect":
        return to_corners(numbers(shape[key] for key in ("x", "y", "width", "height")), "xywh")
    if kind in ("polygon", "polyline"):  # outlines are often drawn with the polyline tool
        return around_pairs(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
    if kind in ("circle", "ellipse"):
        keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
        x, y, radius_x, radius_y = numbers(shape[key] for key in keys)
        return around_ellipse(x, y, radius_x, radius_y, math.degrees(number(shape.get("theta", 0))))
    raise ValueError(f"{quoted(kind)} is not a shape of VIA")
