"""COCO JSON. msgspec steps over the polygons, which are most of a large file, without building them."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec
from pycocotools import mask as masks

from frcnn.datasets.findings import Kind
from frcnn.datasets.formats.geometry import Corners, around, around_rotated, to_corners
from frcnn.datasets.formats.labels import (
    DRAWN_UPRIGHT,
    Evidence,
    Id,
    Labels,
    Reading,
    Verdict,
    errors_at,
    errors_in,
    recorded_size,
)
from frcnn.datasets.formats.text import (
    MAX_DATASET_FILE_BYTES,
    LabelError,
    flag,
    is_number,
    number,
    numbers,
    quoted,
    read_json,
)
from frcnn.datasets.vocabulary import role_of
from frcnn.terminal import plural

_NOTHING = msgspec.Raw(b"null")
_BACKGROUND_NAMES = {"background", "bg"}
_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_USUAL_NAME = re.compile(r"instances|coco|annotation|^labels\.|^result\.", re.I)
_PACKED_RUNS = re.compile(r"(?:[P-o]{0,6}[0-O])++")  # each run ends in a character without the continuation bit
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
    bbox_mode: Any = None  # detectron2's: 0 is two corners, 1 a corner and a size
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
    bbox_mode: Literal[1] = 1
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
    crowds = evidence["crowds"]
    if crowds and crowds == evidence["CVAT's masks"]:
        reason = f"CVAT marks every mask as a crowd, so {plural(crowds, 'such mask')} will be read as single objects"
        return Verdict("iscrowd", "object", reason, otherwise="crowd")
    if crowds:
        reason = f"{plural(crowds, 'annotation')} with iscrowd=1 will not be trained on; some tools mark all masks so"
        return Verdict("iscrowd", "crowd", reason, otherwise="object")
    return None


def read(reading: Reading) -> Labels:
    file, conventions = reading.file, reading.conventions
    document = read_json(file, reading.decoder, _Document, _SHAPE, MAX_DATASET_FILE_BYTES)
    annotations = document.annotations or []
    labels = Labels(box_format=conventions.box_format or "xywh")
    with errors_in(file):
        reader = _AnnotationReader(document, labels, has_crowds=conventions.iscrowd != "object")
        reader.read(annotations)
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
    return labels.finish()


class _Ids:
    """Indices by id, where 7, 7.0 and "7" are one id. An id that stands for two things fails when it is used."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.indices: dict[Id, int] = {}
        self._spellings: dict[Id, Id] = {}
        self._clashes: dict[Id, str] = {}

    def add(self, declared: Id, index: int, names: list[str]) -> None:
        if (known := self.indices.get(declared, index)) != index:
            both = f"both {names[known]!r} and {names[index]!r}"
            self._clashes[declared] = f"the {self._what} id {quoted(declared)} stands for {both}"
        self.indices[declared] = index
        self._spellings.setdefault(_canonical(declared), declared)

    def sound(self) -> dict[Id, int]:
        """The ids that need no second look."""
        return {key: index for key, index in self.indices.items() if key not in self._clashes}

    def as_declared(self, value: object) -> Id:
        declared = _as_id(value)
        if declared not in self.indices:
            declared = self._spellings.get(_canonical(declared), declared)
        if declared in self._clashes:
            raise ValueError(self._clashes[declared])
        return declared


def _as_id(value: object) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int | str) and not isinstance(value, bool):
        return value
    raise ValueError("an id is missing" if value is None else f"{quoted(value)} is not an id")


def _canonical(value: Id) -> Id:
    if isinstance(value, int):
        return value
    return int(value.partition(".")[0]) if re.fullmatch(r"\s*-?\d{1,30}(\.0+)?\s*", value) else value.strip()


class _AnnotationReader:
    """In place of `collect`, as annotations come in any order and by the million. Each is a box, fault or orphan."""

    def __init__(self, document: _Document, labels: Labels, *, has_crowds: bool) -> None:
        self.labels, self.has_categories = labels, bool(document.categories)
        self.classes = _read_categories(document.categories or [], labels)
        self.images = _read_images(document.images, labels)
        self.has_crowds, self.crowds, self.cvat_masks = has_crowds, 0, 0
        self.orphans: Counter[str] = Counter()

    def read(self, annotations: list[msgspec.Raw]) -> None:
        labels, images, classes = self.labels, self.images.sound(), self.classes.sound()
        decode_tidy, decode_any = msgspec.json.Decoder(_Tidy).decode, msgspec.json.Decoder(_Annotation).decode
        for position, raw in enumerate(annotations, 1):
            try:
                tidy = decode_tidy(raw)
                image, label = images[tidy.image_id], classes[tidy.category_id]
                if any(tidy.bbox) and not tidy.iscrowd:
                    labels.add_box(image, label, to_corners(tidy.bbox, labels.box_format), tidy.area)
                    labels.used_ids[label][tidy.category_id] = None
                    continue
            except (KeyError, *_UNREADABLE):
                pass
            try:
                self._interpret(decode_any(raw), position)
            except _UNREADABLE as error:
                raise ValueError(f"annotation number {position}: {error}") from None
        for label, used in labels.used_ids.items():  # of several ids with one name, outputs carry one in use
            labels.class_ids[label] = next(iter(used))

    def _interpret(self, annotation: _Annotation, position: int) -> None:
        labels, class_id = self.labels, self.classes.as_declared(annotation.category_id)
        image = self.images.indices.get(self.images.as_declared(annotation.image_id))
        if image is None:
            self.orphans[quoted(annotation.image_id)] += 1
            return
        try:
            if class_id not in self.classes.indices:
                if self.has_categories:
                    raise ValueError(f"the category_id {quoted(annotation.category_id)} is not among the categories")
                self.classes.add(class_id, labels.add_class(str(class_id)), labels.classes)
            attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
            corners, degrees = _corners(annotation, labels.box_format), attributes.get("rotation")
            if is_number(str(degrees)) and number(degrees) % 180 > 0:
                corners = around_rotated(corners, number(degrees))
                labels.rotated[image] += 1
            is_crowd = self.has_crowds and flag(annotation.iscrowd)
            self.crowds += is_crowd
            self.cvat_masks += is_crowd and "occluded" in attributes and bytes(annotation.segmentation)[:1] == b"{"
            # Converters from VOC keep its `difficult` as `ignore`, and CVAT as an attribute.
            ignored = is_crowd or flag(annotation.ignore) or flag(attributes.get("difficult"))
            label = self.classes.indices[class_id]
            labels.add_box(image, label, corners, number(annotation.area), ignored)
            labels.used_ids[label][class_id] = None
        except _UNREADABLE as error:
            labels.faults.setdefault(image, f"annotation number {position}: {error}")


def _read_categories(categories: list[_Category], labels: Labels) -> _Ids:
    ids = _Ids("category")
    for category in categories:
        class_id = _as_id(category.id)
        name = ("" if category.name is None else str(category.name).strip()) or str(class_id)
        ids.add(class_id, labels.add_class(name, class_id), labels.classes)
        if class_id in (0, "0"):
            groups_others = any(other.supercategory == name for other in categories if other is not category)
            labels.category_zero = name
            labels.zero_is_placeholder = groups_others or name.strip("_").lower() in _BACKGROUND_NAMES
    return ids


def _read_images(images: list[_Image], labels: Labels) -> _Ids:
    ids = _Ids("image")
    for position, image in enumerate(images, 1):
        with errors_at(f"image number {position}"):
            image_id = _as_id(image.id)
        name = str(image.file_name or image.filename or image.coco_url or image_id)
        if image_id not in ids.indices or labels.names[ids.indices[image_id]] != name:
            ids.add(image_id, labels.add_image(name, recorded_size(image.height, image.width), image_id), labels.names)
    return ids


def _corners(annotation: _Annotation, box_format: str) -> Corners:
    box = annotation.bbox or []
    parts = re.split(r"[,\s]+", box.strip("[]() ")) if isinstance(box, str) else box
    if not isinstance(parts, list) or len(parts) not in (0, 4):
        raise ValueError(f"the bbox {quoted(box)} is not a list of four numbers")
    values = numbers(parts)
    outline = None if any(values) else msgspec.json.decode(annotation.segmentation)
    if values and not outline:
        return to_corners(values, "xyxy" if annotation.bbox_mode == 0 else box_format)
    return _around_mask(outline) if isinstance(outline, dict) else around(numbers(_flat(outline)))


def _flat(nested: object) -> list[object]:
    return [value for item in nested for value in _flat(item)] if isinstance(nested, list) else [nested]


def _around_mask(mask: dict[str, Any]) -> Corners:
    """The box around a run-length mask. pycocotools trusts its input, so that is checked first."""
    try:
        (height, width), counts = map(int, mask["size"]), mask["counts"]
        is_packed = isinstance(counts, str)
        if not counts or min(height, width) < 1 or height * width >= 2**32:
            raise ValueError
        if is_packed and not _PACKED_RUNS.fullmatch(counts):
            raise ValueError
        runs = {"size": [height, width], "counts": counts}
        return to_corners(masks.toBbox(runs if is_packed else masks.frPyObjects(runs, height, width)).tolist(), "xywh")
    except (KeyError, TypeError, ValueError, OverflowError):
        raise ValueError("there is no bbox, and the segmentation is no run-length mask") from None
