"""COCO JSON. msgspec steps over the polygons, which are most of a large file, without building them."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from frcnn.data.findings import Findings, Kind
from frcnn.data.formats.labels import Id, Labels, LabelsBuilder, around, to_corners
from frcnn.data.formats.text import (
    MAX_DATASET_FILE_BYTES,
    LabelError,
    decode,
    flag,
    marked_encoding,
    number,
    quoted,
    read_bytes,
)

_NOTHING = msgspec.Raw(b"null")
_NON_FINITE = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")|-?Infinity|NaN')
_BACKGROUND_NAMES = {"background", "bg"}


class _Image(msgspec.Struct, gc=False):
    id: Any = None
    file_name: Any = None
    filename: Any = None
    coco_url: Any = None
    width: Any = None
    height: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = 0
    ignore: Any = 0
    attributes: Any = None
    segmentation: msgspec.Raw = _NOTHING


class _Category(msgspec.Struct):
    id: Any = None
    name: Any = None
    supercategory: Any = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] | None = None
    annotations: list[msgspec.Raw] | None = None


def read_coco(file: Path, findings: Findings, box_format: str | None = None) -> Labels:
    document = _parse(file)
    builder = LabelsBuilder("pixels", box_format or "xywh")
    try:
        classes = _read_categories(document.categories or [], builder)
        images = _read_images(document.images, builder)
    except ValueError as error:
        raise LabelError(file, str(error)) from None

    orphans: Counter[str] = Counter()
    rotated: Counter[int] = Counter()
    used_ids: dict[int, Any] = {}
    decoder = msgspec.json.Decoder(_Annotation)
    for position, raw in enumerate(document.annotations or [], 1):
        try:
            annotation = decoder.decode(raw)
            image, label = images.get(annotation.image_id), classes.get(annotation.category_id)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise LabelError(file, f"annotation number {position}: {error}") from None
        if image is None:
            orphans[quoted(annotation.image_id)] += 1
            continue
        try:
            if label is None and document.categories:
                raise ValueError(f"the category_id {quoted(annotation.category_id)} is not among the categories")
            if label is None:
                label = classes.add(annotation.category_id, builder.add_class(str(_id(annotation.category_id))))
            corners = _corners(annotation, builder.labels.box_format)
            if annotation.attributes and (turned := _turned(corners, annotation.attributes)):
                corners, rotated[image] = turned, rotated[image] + 1
            area = annotation.area if type(annotation.area) is float else number(annotation.area)
            ignored = bool(annotation.iscrowd) and flag(annotation.iscrowd)
            builder.add_box(image, label, corners, area, ignored or _is_difficult(annotation))
            used_ids.setdefault(label, annotation.category_id)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            builder.labels.faults.setdefault(image, f"annotation number {position}: {error}")

    labels = builder.build()
    for label, class_id in used_ids.items():  # of several ids with one name, outputs carry one that is in use
        labels.class_ids[label] = classes.as_declared(class_id)
    for image_id, count in orphans.items():
        findings.add(Kind.ORPHAN_ANNOTATION, file, f"image_id {image_id}", boxes=count)
    for image, count in rotated.items():
        findings.add(Kind.ROTATED_BOX, labels.names[image], boxes=count)
    if document.annotations and orphans.total() == len(document.annotations):
        raise LabelError(file, f"no annotation's image_id (such as {next(iter(orphans))}) is the id of an image")
    return labels


def _parse(file: Path) -> _Document:
    data = read_bytes(file, MAX_DATASET_FILE_BYTES)
    try:
        if not marked_encoding(data):
            try:
                return msgspec.json.decode(data, type=_Document)
            except msgspec.ValidationError:
                raise
            except (msgspec.DecodeError, UnicodeError):
                pass
        return _parse_leniently(decode(data, file))
    except msgspec.ValidationError as error:
        remedy = 'A COCO file is one object with the lists "images", "annotations" and "categories".'
        raise LabelError(file, f"it is not COCO JSON ({error})", remedy) from None
    except json.JSONDecodeError as error:
        raise LabelError(file, f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise LabelError(file, f"malformed JSON: {error}") from None
    except RecursionError:
        raise LabelError(file, "it is nested too deeply; the limit is about 1,000 levels") from None


def _parse_leniently(text: str) -> _Document:
    """Takes the NaN and Infinity that Python writes into JSON, and finds the line of a real fault."""
    if "NaN" in text or "Infinity" in text:
        text = _NON_FINITE.sub(lambda match: match.group(1) or "null", text)
    try:
        return msgspec.json.decode(text, type=_Document)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        json.loads(text, object_hook=lambda _: None)
        raise


class _IdTable:
    """Indices by id, where 7, 7.0 and "7" are one id. An id that stands for two things fails when it is used."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._indices: dict[Id, int] = {}
        self._spellings: dict[Id, Id] = {}
        self._clashes: dict[Id, str] = {}

    def add(self, value: object, index: int) -> int:
        declared = _id(value)
        self._indices[declared] = index
        self._spellings.setdefault(_canonical(declared), declared)
        return index

    def clash(self, value: Id, one: str, other: str) -> None:
        self._clashes[value] = f"the {self._what} id {quoted(value)} stands for both {one!r} and {other!r}"

    def as_declared(self, value: object) -> Id:
        declared = _id(value)
        return declared if declared in self._indices else self._spellings.get(_canonical(declared), declared)

    def holder(self, declared: Id) -> int | None:
        return self._indices.get(declared)

    def get(self, value: object) -> int | None:
        declared = value if type(value) is int and value in self._indices else self.as_declared(value)
        if declared in self._clashes:
            raise ValueError(self._clashes[declared])
        return self._indices.get(declared)


def _id(value: object) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int | str) and not isinstance(value, bool):
        return value
    raise ValueError("an id is missing" if value is None else f"{quoted(value)} is not an id")


def _canonical(value: Id) -> Id:
    if isinstance(value, int):
        return value
    return int(value.partition(".")[0]) if re.fullmatch(r"\s*-?\d{1,30}(\.0+)?\s*", value) else value.strip()


def _read_categories(categories: list[_Category], builder: LabelsBuilder) -> _IdTable:
    table = _IdTable("category")
    for category in categories:
        class_id = _id(category.id)
        name = ("" if category.name is None else str(category.name).strip()) or str(class_id)
        known = table.holder(class_id)
        if known is not None and builder.labels.classes[known] != name:
            table.clash(class_id, builder.labels.classes[known], name)
        table.add(class_id, builder.add_class(name, class_id))
        groups_others = any(other.supercategory == category.name for other in categories if class_id == 0)
        if groups_others or (class_id == 0 and name.strip("_").lower() in _BACKGROUND_NAMES):
            builder.labels.placeholder = name
    return table


def _read_images(images: list[_Image], builder: LabelsBuilder) -> _IdTable:
    table = _IdTable("image")
    for position, image in enumerate(images, 1):
        try:
            image_id, size = _id(image.id), (number(image.height), number(image.width))
        except ValueError as error:
            raise ValueError(f"image number {position}: {error}") from None
        name = str(image.file_name or image.filename or image.coco_url or image_id)
        known = table.holder(image_id)
        if known is not None and builder.labels.names[known] == name:
            continue
        if known is not None:
            table.clash(image_id, builder.labels.names[known], name)
        table.add(image_id, builder.add_image(name, size, image_id))
    return table


def _corners(annotation: _Annotation, box_format: str) -> tuple[float, float, float, float]:
    box = annotation.bbox
    if type(box) is list and len(box) == 4:
        a, b, c, d = box
        if not (type(a) is type(b) is type(c) is type(d) is float):
            box = [number(value) for value in box]
        if any(box):
            return to_corners(box, box_format)
    elif isinstance(box, str) and len(parts := re.split(r"[,\s]+", box.strip("[]() "))) == 4:
        return to_corners([number(value) for value in parts], box_format)
    elif box:
        raise ValueError(f"the bbox {quoted(box)} is not a list of four numbers")
    outline = msgspec.json.decode(annotation.segmentation)
    if not outline:
        return (0, 0, 0, 0) if box else around([])
    return _around_mask(outline) if isinstance(outline, dict) else around([number(each) for each in _flat(outline)])


def _flat(nested: object) -> list[object]:
    return [value for item in nested for value in _flat(item)] if isinstance(nested, list) else [nested]


def _around_mask(mask: dict[str, Any]) -> tuple[float, float, float, float]:
    """The box around a run-length mask, whose runs go down the columns and start with background."""
    try:
        height, counts = int(mask["size"][0]), mask["counts"]
        ends = np.cumsum(_unpack_runs(counts) if isinstance(counts, str) else counts, dtype=np.int64)
        first, last = ends[0:-1:2], ends[1::2] - 1
        first, last = first[last >= first], last[last >= first]
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise ValueError("there is no bbox, and the segmentation is no run-length mask") from None
    if not len(first) or height < 1:
        return 0, 0, 0, 0
    wraps = (first // height != last // height).any()
    top, bottom = (0, height) if wraps else ((first % height).min(), (last % height).max() + 1)
    return first[0] // height, top, last[-1] // height + 1, bottom


def _unpack_runs(text: str) -> list[int]:
    """COCO's packing: signed groups of five bits, and from the fourth run on, the difference to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for group in (ord(character) - 48 for character in text):
        value, shift = value | (group & 31) << shift, shift + 5
        if not group & 32:
            runs.append(value - (1 << shift if group & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def _is_difficult(annotation: _Annotation) -> bool:
    """Converters from VOC keep its `difficult` as `ignore`, and CVAT as an attribute."""
    attributes = annotation.attributes
    return (bool(annotation.ignore) and flag(annotation.ignore)) or (
        isinstance(attributes, dict) and flag(attributes.get("difficult"))
    )


def _turned(corners: tuple[float, ...], attributes: object) -> tuple[float, float, float, float] | None:
    """CVAT stores a rotated box as the unrotated one and an angle in degrees."""
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    if not isinstance(degrees, int | float) or not degrees % 180:
        return None
    x1, y1, x2, y2 = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = (x2 - x1) * cos + (y2 - y1) * sin, (x2 - x1) * sin + (y2 - y1) * cos
    return to_corners(((x1 + x2) / 2, (y1 + y2) / 2, width, height), "cxcywh")
