"""COCO JSON. msgspec steps over the polygons, which are most of a large file, without building them."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec

from frcnn.data.findings import Findings, Kind
from frcnn.data.formats.ids import IdTable, as_id
from frcnn.data.formats.labels import Corners, Labels, LabelsBuilder, to_corners
from frcnn.data.formats.outlines import around_rotated, around_segmentation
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
_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)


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


class _Tidy(msgspec.Struct, gc=False):
    """An annotation that needs no interpreting, as nearly all are. Reading it takes a third of the time."""

    image_id: int | str
    category_id: int | str
    bbox: Corners
    area: float = math.nan
    iscrowd: Literal[0, 1] = 0
    ignore: Literal[0] = 0
    attributes: None = None


def read_coco(file: Path, findings: Findings, box_format: str | None = None) -> Labels:
    document = _parse(file)
    annotations = document.annotations or []
    try:
        reader = _AnnotationReader(document, LabelsBuilder("pixels", box_format or "xywh"))
        labels = reader.read(annotations)
    except ValueError as error:
        raise LabelError(file, str(error)) from None
    if annotations and reader.orphans.total() == len(annotations):
        example = next(iter(reader.orphans))
        raise LabelError(file, f"no annotation's image_id (such as {example}) is the id of an image")
    for image_id, count in reader.orphans.items():
        findings.add(Kind.ORPHAN_ANNOTATION, file, f"image_id {image_id}", boxes=count)
    return labels


class _AnnotationReader:
    def __init__(self, document: _Document, builder: LabelsBuilder) -> None:
        self.builder, self.has_categories = builder, bool(document.categories)
        self.classes = _read_categories(document.categories or [], builder)
        self.images = _read_images(document.images, builder)
        self.orphans: Counter[str] = Counter()
        self._used_ids: dict[int, object] = {}

    def read(self, annotations: list[msgspec.Raw]) -> Labels:
        images, classes, box_format = self.images.sound(), self.classes.sound(), self.builder.labels.box_format
        decode_tidy, decode_any = msgspec.json.Decoder(_Tidy).decode, msgspec.json.Decoder(_Annotation).decode
        for position, raw in enumerate(annotations, 1):
            try:
                tidy = decode_tidy(raw)
                image, label = images[tidy.image_id], classes[tidy.category_id]
                if any(tidy.bbox):
                    self.builder.add_box(image, label, to_corners(tidy.bbox, box_format), tidy.area, tidy.iscrowd == 1)
                    self._used_ids.setdefault(label, tidy.category_id)
                    continue
            except (KeyError, *_UNREADABLE):
                pass
            try:
                self._interpret(decode_any(raw), position)
            except _UNREADABLE as error:
                raise ValueError(f"annotation number {position}: {error}") from None
        labels = self.builder.build()
        for label, class_id in self._used_ids.items():  # of several ids with one name, outputs carry one in use
            labels.class_ids[label] = self.classes.as_declared(class_id)
        return labels

    def _interpret(self, annotation: _Annotation, position: int) -> None:
        image, label = self.images.get(annotation.image_id), self.classes.get(annotation.category_id)
        if image is None:
            self.orphans[quoted(annotation.image_id)] += 1
            return
        labels = self.builder.labels
        try:
            if label is None and self.has_categories:
                raise ValueError(f"the category_id {quoted(annotation.category_id)} is not among the categories")
            if label is None:
                label = self.classes.add(annotation.category_id, self.builder.add_class(str(annotation.category_id)))
            attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
            corners, degrees = _corners(annotation, labels.box_format), attributes.get("rotation")
            if isinstance(degrees, int | float) and number(degrees) % 180 > 0:
                corners = around_rotated(corners, degrees)
                labels.rotated[image] += 1
            # Converters from VOC keep its `difficult` as `ignore`, and CVAT as an attribute.
            ignored = any(map(flag, (annotation.iscrowd, annotation.ignore, attributes.get("difficult"))))
            self.builder.add_box(image, label, corners, number(annotation.area), ignored)
            self._used_ids.setdefault(label, annotation.category_id)
        except _UNREADABLE as error:
            labels.faults.setdefault(image, f"annotation number {position}: {error}")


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


def _read_categories(categories: list[_Category], builder: LabelsBuilder) -> IdTable:
    table = IdTable("category")
    for category in categories:
        class_id = as_id(category.id)
        name = ("" if category.name is None else str(category.name).strip()) or str(class_id)
        known = table.holder(class_id)
        if known is not None and builder.labels.classes[known] != name:
            table.clash(class_id, builder.labels.classes[known], name)
        table.add(class_id, builder.add_class(name, class_id))
        if class_id in (0, "0"):
            groups_others = any(other.supercategory == name for other in categories if other is not category)
            builder.labels.category_zero = name
            builder.labels.zero_is_placeholder = groups_others or name.strip("_").lower() in _BACKGROUND_NAMES
    return table


def _read_images(images: list[_Image], builder: LabelsBuilder) -> IdTable:
    table = IdTable("image")
    for position, image in enumerate(images, 1):
        try:
            image_id, size = as_id(image.id), (number(image.height), number(image.width))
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


def _corners(annotation: _Annotation, box_format: str) -> Corners:
    box = annotation.bbox or []
    parts = re.split(r"[,\s]+", box.strip("[]() ")) if isinstance(box, str) else box
    if not isinstance(parts, list) or len(parts) not in (0, 4):
        raise ValueError(f"the bbox {quoted(box)} is not a list of four numbers")
    numbers = [number(part) for part in parts]
    outline = None if any(numbers) else msgspec.json.decode(annotation.segmentation)
    return to_corners(numbers, box_format) if numbers and not outline else around_segmentation(outline)
