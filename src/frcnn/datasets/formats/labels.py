"""What a format's reader is given and what it returns: labels as the files have them, before boxes are cleaned.

A reader yields each image with its shapes, and `collect` makes arrays of them. Nothing is dropped in silence: under
`each_shape` or `each_line` an item becomes a `Shape`, a `LeftOut` that is reported, or else an error with its place.

Shapes: I images, B boxes.
"""

import math
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from frcnn import shell
from frcnn.datasets.findings import Findings, Kind, abridged
from frcnn.datasets.formats.geometry import Corners, around
from frcnn.datasets.formats.names import ClassNames
from frcnn.datasets.formats.text import Decoder, LabelError, number, quoted

T = TypeVar("T")
Id = int | str
Unit = Literal["pixels", "voc", "fractions"]  # voc: pixels counted from 1, both ends included
Evidence = Counter[str]  # what a reader saw that bears on a convention; it is added up over a dataset's splits

DRAWN_UPRIGHT = "drawn upright"  # evidence that the tool applied the EXIF orientation, whatever size it recorded
LARGEST_FRACTION = 1.1  # of an image's side, as a box may stick out; a larger coordinate is in pixels
_CLASS_FIELDS = ("class", "label", "category", "class_name", "name", "type")


class Conventions(NamedTuple):
    """The `data` keys that say what files leave open. None is `auto`."""

    box_format: str | None = None
    boxes_drawn_on: str | None = None
    class_field: str | None = None
    iscrowd: str | None = None
    voc_origin: int | None = None
    yolo_rows: str | None = None


class Verdict(NamedTuple):
    """The value that the evidence gives one of the conventions."""

    key: str
    value: object
    reason: str
    otherwise: object  # the value to offer to a user who knows better
    is_sure: bool = False  # then it is only a notice, not a warning


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One source to read, and where to report on it."""

    file: Path  # that holds many images; or the place of `image_files`
    image_files: Sequence[str | None] = ()  # a label file for each image; None stands for an image without one
    part: str | None = None  # the split to take from a file that has several
    decoder: Decoder
    class_names: Callable[[Path], ClassNames]  # for the class numbers in a folder's files
    conventions: Conventions
    findings: Findings = field(default_factory=Findings)
    evidence: Evidence = field(default_factory=Counter)


class Shape(NamedTuple):
    name: str | None  # None: a region that was left unlabelled, and is ignored for every class
    corners: Corners
    ignored: bool = False
    rotated: bool = False
    group: Hashable = None  # shapes of one class and group are parts of one object
    class_id: Id | None = None


class LeftOut(NamedTuple):
    """A row, shape or image that is understood, but gives no box."""

    what: str
    kind: Kind = Kind.NOT_AN_OBJECT
    image: str = ""  # its name, if it is a whole image


Parsed = Shape | LeftOut


class LabelledImage(NamedTuple):
    name: str = ""
    size: tuple[float, float] = (0, 0)  # height and width, as recorded
    shapes: Iterable[Parsed] = ()  # a ValueError from these spoils only this image
    part: str | None = None  # its split, in a file that has several


class Labels:
    """Add images and boxes one at a time; `finish` then makes the arrays."""

    sizes: np.ndarray  # (I, 2) recorded height and width, or 0
    box_images: np.ndarray  # (B,)
    boxes: np.ndarray  # (B, 4) corners, in `unit`
    labels: np.ndarray  # (B,) into `classes`
    areas: np.ndarray  # (B,) NaN where not given
    ignored: np.ndarray  # (B,)

    def __init__(self, unit: Unit = "pixels", box_format: str | None = None) -> None:
        """`box_format` is given where a box is four numbers, which a file may have in another order."""
        self.unit, self.box_format, self.has_fixed_order = unit, box_format or "xyxy", box_format is None
        self.classes: list[str] = []
        self.class_ids: list[Id | None] = []  # None where the format has no ids
        self.used_ids: dict[int, dict[Id, None]] = defaultdict(dict)  # of each class: several may have one name
        self.category_zero: str | None = None  # COCO's category 0, which may be a class or a placeholder
        self.zero_is_placeholder = False  # whether its name shows that it is one
        self.image_ids: list[Id] = []
        self.names: list[str] = []  # each image as the labels name it
        self.unused_names: set[str] = set()  # of the images that are unfinished or in another split
        self.faults: dict[int, str] = {}  # why an image's labels cannot be read
        self.rotated: Counter[int] = Counter()  # the number of an image's boxes that were not upright
        self._class_index: dict[str, int] = {}
        self._sizes, self._rows = array("q"), array("d")

    def add_class(self, name: str, class_id: Id | None = None) -> int:
        """The index of the class with this name, which is added if it is new."""
        if name not in self._class_index:
            self._class_index[name] = len(self.classes)
            self.classes.append(name)
            self.class_ids.append(class_id)
        return self._class_index[name]

    def add_image(self, name: str, size: tuple[float, float] = (0, 0), image_id: Id | None = None) -> int:
        self.names.append(name)
        self.image_ids.append(len(self.names) if image_id is None else image_id)
        self._sizes.extend(map(round, size) if all(1 <= side < 2**31 for side in size) else (0, 0))
        return len(self.names) - 1

    def add_box(self, image: int, label: int, corners: Corners, area: float = math.nan, ignored: bool = False) -> None:
        self._rows.extend((*corners, image, label, area, ignored))

    def finish(self) -> "Labels":
        rows, self._rows = np.asarray(self._rows).reshape(-1, 8), array("d")
        self.sizes = np.array(self._sizes).reshape(-1, 2)
        self.boxes, self.areas, self.ignored = rows[:, :4].copy(), rows[:, 6].copy(), rows[:, 7] != 0
        self.box_images, self.labels = rows[:, 4].astype(np.int64), rows[:, 5].astype(np.int64)
        return self

    def with_backgrounds(self, paths: list[str]) -> "Labels":
        """A copy that has these images too, under new ids."""
        result, first = copy(self), 1 + max((each for each in self.image_ids if isinstance(each, int)), default=0)
        result.names, result.image_ids = self.names + paths, [*self.image_ids, *range(first, first + len(paths))]
        result.sizes = np.pad(self.sizes, ((0, len(paths)), (0, 0)))
        return result


Images = Callable[[Path, Reading], Iterable[LabelledImage | LeftOut]]  # what one file holds


def collect(reading: Reading, images: Images, labels: Labels | None = None, *, row_by_row: bool = False) -> Labels:
    """The labels of all of the source's files. `row_by_row` says that a file lists an image again for each box."""
    labels = labels or Labels()
    regions = []
    if reading.image_files:
        entries = _by_file(reading, images, labels)
    else:
        entries = _by_name(reading, images, labels, row_by_row)
    for image, place, shapes in entries:
        try:
            parsed = _join_groups(shapes)
        except ValueError as error:
            labels.faults.setdefault(image, str(error))
            continue
        for shape in parsed:
            if isinstance(shape, LeftOut):
                reading.findings.add(shape.kind, place, shape.what)
            elif shape.name is None:
                regions.append((image, shape.corners))
            else:
                label = labels.add_class(shape.name, shape.class_id)
                labels.add_box(image, label, shape.corners, ignored=shape.ignored)
                if shape.class_id is not None:
                    labels.used_ids[label][shape.class_id] = None
                if shape.rotated:
                    labels.rotated[image] += 1
    for image, corners in regions:
        for label in range(len(labels.classes)):
            labels.add_box(image, label, corners, ignored=True)
    return labels.finish()


_Entries = Iterator[tuple[int, str, Iterable[Parsed]]]  # an image's index, how a finding names it, and its shapes


def _by_file(reading: Reading, images: Images, labels: Labels) -> _Entries:
    for file in reading.image_files:
        try:
            found = list(images(Path(file), reading)) if file else [LabelledImage()]
            if len(found) != 1 or isinstance(image := found[0], LeftOut):
                raise ValueError(f"it has the name of one image, but the labels of {len(found)}")
        except (LabelError, ValueError) as error:
            labels.faults[labels.add_image("")] = error.reason if isinstance(error, LabelError) else str(error)
        else:
            yield labels.add_image(image.name, image.size), str(file), image.shapes


def _by_name(reading: Reading, images: Images, labels: Labels, row_by_row: bool) -> _Entries:
    indices: dict[str, int] = {}
    with errors_in(reading.file):
        for image in images(reading.file, reading):
            if isinstance(image, LeftOut):
                reading.findings.add(image.kind, reading.file, image.what)
                labels.unused_names.update(filter(None, [image.image]))
            elif reading.part not in (None, image.part):
                labels.unused_names.add(image.name)
                if not image.part:
                    detail = f"{image.name} is in none of the file's splits"
                    reading.findings.add(Kind.UNUSED_IMAGE, reading.file, detail)
            else:
                if image.name not in indices:
                    indices[image.name] = labels.add_image(image.name, image.size)
                elif not row_by_row:
                    reading.findings.add(Kind.REPEATED_IMAGE, reading.file, image.name)
                yield indices[image.name], f"{reading.file}, {image.name}", image.shapes


def _join_groups(shapes: Iterable[Parsed]) -> Iterable[Parsed]:
    joined: dict[Hashable, Parsed] = {}
    for position, shape in enumerate(shapes):
        if isinstance(shape, LeftOut) or shape.group is None:
            joined[position] = shape
        elif isinstance(earlier := joined.setdefault((shape.name, shape.group), shape), Shape):
            joined[shape.name, shape.group] = earlier._replace(corners=around([*earlier.corners, *shape.corners]))
    return joined.values()


def each_shape(
    items: Iterable[T], parse: Callable[[T], Iterable[Parsed]], what: str = "object number", first: int = 1
) -> Iterator[Parsed]:
    """What `parse` yields for each item, which must be something. A fault and a LeftOut get the item's place."""
    for position, item in enumerate(items, first):
        try:
            parsed = list(parse(item))
            if not parsed:
                raise ValueError("it is of a kind that is not read")
        except _UNEXPECTED as error:
            raise _error_at(f"{what} {position}", error) from None
        for each in parsed:
            yield each._replace(what=f"{what} {position}, {each.what}") if isinstance(each, LeftOut) else each


def each_line(lines: Iterable[str], parse: Callable[[str], Iterable[Parsed]]) -> Iterator[Parsed]:
    """As `each_shape`, for the lines that are not empty. One that starts with # is a comment, unless it reads."""

    def shapes(line: str) -> Iterable[Parsed]:
        try:
            return [comment(line)] if line.startswith("# ") else list(parse(line))
        except ValueError:
            if line.startswith("#"):
                return [comment(line)]
            raise

    for position, line in enumerate(lines, 1):
        if line:
            yield from each_shape([line], shapes, "line", position)


def comment(line: str) -> LeftOut:
    return LeftOut(f"the comment {quoted(line)}")


def without_area(kind: object, name: object) -> LeftOut:
    return LeftOut(f"{kind} of {quoted(name)}", Kind.SHAPE_WITHOUT_AREA)


_UNEXPECTED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)  # from a value of another kind


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Turns what a value of an unexpected kind raises into a ValueError that starts with `place`."""
    try:
        yield
    except _UNEXPECTED as error:
        raise _error_at(place, error) from None


def _error_at(place: str, error: Exception) -> ValueError:
    return ValueError(f"{place}: it has no {error}" if isinstance(error, KeyError) else f"{place}: {error}")


@contextmanager
def errors_in(file: Path) -> Iterator[None]:
    """Turns a ValueError into the user's error about this file."""
    try:
        yield
    except ValueError as error:
        raise LabelError(file, str(error)) from None


def class_name(value: object) -> str:
    name = " ".join(str(value).split()) if isinstance(value, str | int | float) else ""
    if not name:
        raise ValueError("its class is missing or empty")
    return unicodedata.normalize("NFC", name)


def class_field(examples: Mapping[str, object], file: Path, reading: Reading) -> str | None:
    """Which of the attributes that users have made up is the class. None if there is none, as for a single class."""
    usual = [key for key in examples if key.lower() in _CLASS_FIELDS]
    fields = [reading.conventions.class_field] if reading.conventions.class_field else usual or list(examples)
    if len(fields) > 1:
        choices = (f"{shell.argument('data.class_field', key)} ({quoted(examples[key])})" for key in fields)
        raise LabelError(file, "several region attributes could be the class", f"Choose with {' or '.join(choices)}.")
    if others := [key for key in examples if key not in fields]:
        reading.findings.notice(
            f"The class is the attribute {fields[0]} (data.class_field); not read: {abridged(others)}."
        )
    return fields[0] if fields else None


def recorded_size(height: object, width: object) -> tuple[float, float]:
    """Zeros if it is no size: the image itself tells. Sizes are whole, so 1,600 has a thousands mark."""
    sides = (re.sub(r"^([1-9])[,.](?=\d{3}$)", r"\1", each) if type(each) is str else each for each in (height, width))
    try:
        return number(next(sides)), number(next(sides))
    except ValueError:
        return 0, 0
