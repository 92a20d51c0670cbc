"""KITTI: a text file for each image. A row is a class and 14 numbers, of which four are a box's corners in pixels."""

from collections.abc import Iterator
from pathlib import Path

from frcnn.datasets.formats.labels import LARGEST_FRACTION, Labels, to_corners
from frcnn.datasets.formats.pictures import Picture, Shape, collect, each_shape
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import first_line, is_number, number

_NUMBERS = (14, 15)  # results have a score at the end
_BOX = slice(3, 7)  # after truncation, occlusion and the viewing angle
_UNLABELLED = "dontcare"


def recognises(file: Path, start: str) -> bool:
    _, numbers = _parted(first_line(start))
    if len(numbers) not in _NUMBERS:
        return False
    truncation, occlusion = numbers[:2]
    return abs(truncation) <= 2 and occlusion in (-1, 0, 1, 2, 3) and max(numbers[_BOX]) > LARGEST_FRACTION


def read(reading: Reading) -> Labels:
    return collect(reading, _pictures, box_format=reading.conventions.box_format or "xyxy")


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    def shapes(line: str) -> Iterator[Shape]:
        name, numbers = _parted(line)
        if not name or name.startswith("#"):
            return
        if len(numbers) not in _NUMBERS:
            raise ValueError(f"it ends in {len(numbers)} numbers, where KITTI has a class and 14")
        corners = to_corners(numbers[_BOX], reading.conventions.box_format or "xyxy")
        yield Shape(None if name.lower() == _UNLABELLED else name, corners)

    yield Picture(shapes=each_shape(reading.decoder.lines(file), shapes, "line"))


def _parted(line: str) -> tuple[str, list[float]]:
    """The class, which may be several words, and the numbers after it."""
    fields = line.split()
    words = max((position for position, field in enumerate(fields, 1) if not is_number(field)), default=1)
    return " ".join(fields[:words]), [number(field) for field in fields[words:]]
