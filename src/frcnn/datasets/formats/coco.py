"""COCO JSON. msgspec steps over the polygons, which are most of a large file, without building them."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec

from frcnn.datasets.findings import Kind
from frcnn.datasets.formats.documents import read_json
from frcnn.datasets.formats.ids import IdTable, as_id
from frcnn.datasets.formats.labels import Corners, Labels, LabelsBuilder, to_corners
from frcnn.datasets.formats.outlines import around_rotated, around_segmentation
from frcnn.datasets.formats.reading import DRAWN_UPRIGHT, Evidence, Reading, Verdict
from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, LabelError, flag, number, quoted
from frcnn.datasets.vocabulary import role_of
from frcnn.terminal import plural

_NOTHING = msgspec.Raw(b"null")
_BACKGROUND_NAMES = {"background", "bg"}
_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_USUAL_NAME = re.compile(r"instances|coco|annotation|^labels\.|^result\.", re.I)
_LONG = 1 << 18  # characters; a longer start may not be the whole file
_SHAPE = 'COCO JSON, which is one object with the lists "images", "annotations" and "categories"'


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
    info: Any = None


class _Tidy(msgspec.Struct, gc=False):
    """An annotation that needs no interpreting, as nearly all are. Reading it takes a third of the time."""

    image_id: int | str
    category_id: int | str
    bbox: Corners
    area: float = math.nan
    iscrowd: Literal[0, 1] = 0
    ignore: Literal[0] = 0
    attributes: None = None


def recognises(file: Path, start: str) -> bool:
    if file.name.lower().startswith(_OTHER_TASKS) and any(file.parent.glob("[Ii]nstances_*.json")):
        return False
    if re.search(r"^instances_|\.coco\.json$", file.name, re.I):
        return True
    keys = set(_KEY.findall(start)) if start.lstrip().startswith("{") else set()
    if "images" in keys and len(keys) > 1:
        return True
    if len(start) >= _LONG:
        return bool(keys - {"categories"}) or (bool(keys) and bool(_USUAL_NAME.search(file.name)))
    # A damaged file must be reported, not passed over as something else.
    named_so = bool(_USUAL_NAME.search(file.name) or role_of(file.name))
    return ("images" in keys or named_so) and (bool(keys & {"images", "annotations"}) or not _is_json(start))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (RecursionError, ValueError):
        return False
    return True


def settle(evidence: Evidence) -> Verdict | None:
    crowds, masks = evidence["crowds"], evidence["CVAT's masks"]
    if masks and masks == crowds:
        reason = f"CVAT marks every mask as a crowd, so {plural(masks, 'such mask')} will be read as single objects"
        return Verdict("iscrowd", "object", reason, otherwise="crowd")
    if crowds:
        reason = f"{plural(crowds, 'annotation')} with iscrowd=1 will not be trained on; some tools mark all masks so"
        return Verdict("iscrowd", "crowd", reason, otherwise="object")
    return None


def read(reading: Reading) -> Labels:
    file, conventions = reading.file, reading.conventions
    document = read_json(file, reading.decoder, _Document, _SHAPE, MAX_DATASET_FILE_BYTES)
    annotations = document.annotations or []
    try:
        builder = LabelsBuilder("pixels", conventions.box_format or "xywh")
        reader = _AnnotationReader(document, builder, has_crowds=conventions.iscrowd != "object")
        labels = reader.read(annotations)
    except ValueError as error:
        raise LabelError(file, str(error)) from None
    if annotations and reader.orphans.total() == len(annotations):
        example = next(iter(reader.orphans))
        raise LabelError(file, f"no annotation's image_id (such as {example}) is the id of an image")
    for image_id, count in reader.orphans.items():
        reading.findings.add(Kind.ORPHAN_ANNOTATION, file, f"image_id {image_id}", boxes=count)
    if conventions.iscrowd is None and (reader.cvat_masks or reader.crowds > len(annotations) / 2):
        reading.evidence.update({"crowds": reader.crowds, "CVAT's masks": reader.cvat_masks})
    # Its boxes are drawn in a browser, but its sizes are read from the files without their orientation.
    if isinstance(document.info, dict) and document.info.get("contributor") == "Label Studio":
        reading.evidence[DRAWN_UPRIGHT] = 1
    return labels


class _AnnotationReader:
    def __init__(self, document: _Document, builder: LabelsBuilder, *, has_crowds: bool) -> None:
        self.builder, self.has_categories = builder, bool(document.categories)
        self.classes = _read_categories(document.categories or [], builder)
        self.images = _read_images(document.images, builder)
        self.has_crowds, self.crowds, self.cvat_masks = has_crowds, 0, 0
        self.orphans: Counter[str] = Counter()
        self._used_ids: dict[int, object] = {}

    def read(self, annotations: list[msgspec.Raw]) -> Labels:
        images, classes, box_format = self.images.sound(), self.classes.sound(), self.builder.labels.box_format
        decode_tidy, decode_any = msgspec.json.Decoder(_Tidy).decode, msgspec.json.Decoder(_Annotation).decode
        for position, raw in enumerate(annotations, 1):
            try:
                tidy = decode_tidy(raw)
                image, label = images[tidy.image_id], classes[tidy.category_id]
                if any(tidy.bbox) and not tidy.iscrowd:
                    self.builder.add_box(image, label, to_corners(tidy.bbox, box_format), tidy.area)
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
            is_crowd = self.has_crowds and flag(annotation.iscrowd)
            self.crowds += is_crowd
            self.cvat_masks += is_crowd and "occluded" in attributes and bytes(annotation.segmentation)[:1] == b"{"
            # Converters from VOC keep its `difficult` as `ignore`, and CVAT as an attribute.
            ignored = is_crowd or flag(annotation.ignore) or flag(attributes.get("difficult"))
            self.builder.add_box(image, label, corners, number(annotation.area), ignored)
            self._used_ids.setdefault(label, annotation.category_id)
        except _UNREADABLE as error:
            labels.faults.setdefault(image, f"annotation number {position}: {error}")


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
