"""The easy way to write a reader: yield each picture with its shapes, and `collect` makes the labels of them."""

import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from frcnn.datasets.formats.labels import Corners, Labels, LabelsBuilder, Unit
from frcnn.datasets.formats.outlines import around
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import LabelError, number

T = TypeVar("T")


class Shape(NamedTuple):
    name: str | None  # None: a region that was left unlabelled, and is ignored for every class
    corners: Corners | None  # None: a point or a line, which has no box
    ignored: bool = False
    rotated: bool = False
    group: Hashable = None  # shapes of one class and group are parts of one object


class Picture(NamedTuple):
    name: str = ""
    size: tuple[float, float] = (0, 0)  # height and width, as recorded
    shapes: Iterable[Shape] = ()  # a ValueError from these spoils only this picture


def collect(
    reading: Reading,
    pictures: Callable[[Path, Reading], Iterable[Picture]],
    *,
    unit: Unit = "pixels",
    box_format: str | None = None,
) -> Labels:
    """`box_format` is given where a box is four numbers, which a file may have in another order."""
    collector = _Collector(LabelsBuilder(unit, box_format or "xyxy"))
    collector.builder.labels.is_fixed = box_format is None
    for file in reading.image_files:
        try:
            (picture, *others) = _explained(pictures, Path(file), reading) if file else [Picture()]
            if others:
                raise LabelError(str(file), "it has the name of one image, but the labels of several")
        except (LabelError, ValueError) as error:
            reason = error.reason if isinstance(error, LabelError) else "it lists no image"
            collector.builder.labels.faults[collector.builder.add_image("")] = reason
        else:
            collector.add(collector.builder.add_image(picture.name, picture.size), picture.shapes)
    if not reading.image_files:
        images: dict[str, int] = {}
        for picture in _explained(pictures, reading.file, reading):
            if picture.name not in images:  # a table has a row for each box
                images[picture.name] = collector.builder.add_image(picture.name, picture.size)
            collector.add(images[picture.name], picture.shapes)
    return collector.build()


def each_shape(
    items: Iterable[T], shapes: Callable[[T], Iterable[Shape]], what: str = "object number", first: int = 1
) -> Iterator[Shape]:
    """The shapes of all items. A fault says which item has it."""
    for position, item in enumerate(items, first):
        with placed(f"{what} {position}"):
            yield from shapes(item)


@contextmanager
def placed(place: str) -> Iterator[None]:
    """Turns what a value of an unexpected kind raises into a ValueError that starts with `place`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{place}: it has no {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise ValueError(f"{place}: {error}") from None


def class_name(value: object) -> str:
    name = " ".join(str(value).split()) if isinstance(value, str | int | float) else ""
    if not name:
        raise ValueError("its class is missing or empty")
    return unicodedata.normalize("NFC", name)


def recorded_size(height: object, width: object) -> tuple[float, float]:
    try:
        return number(height), number(width)
    except ValueError:
        return 0, 0  # the image itself tells


def _explained(
    pictures: Callable[[Path, Reading], Iterable[Picture]], file: Path, reading: Reading
) -> Iterator[Picture]:
    try:
        yield from pictures(file, reading)
    except ValueError as error:
        raise LabelError(file, str(error)) from None


class _Collector:
    def __init__(self, builder: LabelsBuilder) -> None:
        self.builder = builder
        self._regions: list[tuple[int, Corners]] = []

    def add(self, image: int, shapes: Iterable[Shape]) -> None:
        labels = self.builder.labels
        try:
            objects = _joined(shapes)
        except ValueError as error:
            labels.faults.setdefault(image, str(error))
            return
        for shape in objects:
            if shape.corners is None:
                labels.skipped[image] += 1
            elif shape.name is None:
                self._regions.append((image, shape.corners))
            else:
                self.builder.add_box(image, self.builder.add_class(shape.name), shape.corners, ignored=shape.ignored)
                if shape.rotated:
                    labels.rotated[image] += 1

    def build(self) -> Labels:
        for image, corners in self._regions:
            for label in range(len(self.builder.labels.classes)):
                self.builder.add_box(image, label, corners, ignored=True)
        return self.builder.build()


def _joined(shapes: Iterable[Shape]) -> Iterable[Shape]:
    objects: dict[Hashable, Shape] = {}
    for position, shape in enumerate(shapes):
        key = position if shape.group is None else (shape.name, shape.group)
        earlier = objects.setdefault(key, shape)
        if earlier is not shape and earlier.corners and shape.corners:
            objects[key] = earlier._replace(corners=around([*earlier.corners, *shape.corners]))
    return objects.values()
