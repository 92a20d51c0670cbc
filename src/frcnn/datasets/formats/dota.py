"""DOTA: a text file for each image, with rows of four corners in pixels, the class, and whether it is difficult."""

import re
from collections.abc import Iterator
from pathlib import Path

from frcnn.datasets.formats.labels import LARGEST_FRACTION, Labels
from frcnn.datasets.formats.outlines import around, is_upright
from frcnn.datasets.formats.pictures import Picture, Shape, collect, each_shape
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import first_line, is_number, number

_HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.I)
_DIFFICULTIES = ("0", "1", "2")  # tools that cut images into tiles mark a cut object 2


def recognises(file: Path, start: str) -> bool:
    line = first_line(start)
    fields = _fields(line)
    if len(fields) < 9 or not all(map(is_number, fields[:8])):
        return bool(_HEADER.match(line))
    has_class = not is_number(fields[8]) or (len(fields) == 10 and fields[9] in _DIFFICULTIES)
    return has_class and max(map(number, fields[1:8])) > LARGEST_FRACTION


def read(reading: Reading) -> Labels:
    return collect(reading, _pictures)


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    yield Picture(shapes=each_shape(reading.decoder.lines(file), _shapes, "line"))


def _shapes(line: str) -> Iterator[Shape]:
    if not line or line.startswith("#") or _HEADER.match(line):
        return
    fields = _fields(line)
    if len(fields) < 9:
        raise ValueError(f"it has {len(fields)} fields, not DOTA's `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`")
    points, words = [number(field) for field in fields[:8]], fields[8:]
    difficulty = words.pop() if len(words) > 1 and words[-1] in _DIFFICULTIES else "0"
    yield Shape(" ".join(words), around(points), ignored=difficulty != "0", rotated=not is_upright(points))


def _fields(line: str) -> list[str]:
    """The format's description has commas between the fields, and its files have none."""
    return [field.rstrip(",") for field in line.split()]
