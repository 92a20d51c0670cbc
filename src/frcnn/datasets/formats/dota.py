"""DOTA: a text file for each image, with rows of four corners in pixels, the class, and whether it is difficult."""

import re
from collections.abc import Iterator
from pathlib import Path

from frcnn.datasets.findings import Kind
from frcnn.datasets.formats.geometry import around, is_upright
from frcnn.datasets.formats.labels import LARGEST_FRACTION, LabelledImage, Labels, Reading, Shape, collect, each_line
from frcnn.datasets.formats.text import first_line, is_number, number, numbers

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
    return collect(reading, _images)


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    lines = ["" if _HEADER.match(line) else line for line in reading.decoder.lines(file)]
    if len({_has_difficulty(_fields(line)) for line in lines if line and not line.startswith("#")}) > 1:
        detail = "only some rows end in 0, 1 or 2, which is read as the difficulty and not as a part of the class"
        reading.findings.add(Kind.OPEN_CONVENTION, file, f"{detail}. Give every row a difficulty")
    yield LabelledImage(shapes=each_line(lines, _shapes))


def _shapes(line: str) -> Iterator[Shape]:
    fields = _fields(line)
    if len(fields) < 9:
        raise ValueError(f"it has {len(fields)} fields, not DOTA's `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`")
    difficulty = fields.pop() if _has_difficulty(fields) else "0"
    points = numbers(fields[:8])
    yield Shape(" ".join(fields[8:]), around(points), ignored=difficulty != "0", rotated=not is_upright(points))


def _has_difficulty(fields: list[str]) -> bool:
    return len(fields) > 9 and fields[-1] in _DIFFICULTIES


def _fields(line: str) -> list[str]:
    """The format's description has commas between the fields, and its files have none."""
    return [field.rstrip(",") for field in line.split()]
