"""KITTI: a text file for each image. A row is a class and 14 numbers, of which four are a box's corners in pixels."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from frcnn.datasets.formats.geometry import to_corners
from frcnn.datasets.formats.labels import LARGEST_FRACTION, LabelledImage, Labels, Reading, Shape, collect, each_line
from frcnn.datasets.formats.text import first_line, is_number, numbers

_BOX = slice(3, 7)  # after truncation, occlusion and the viewing angle


def recognises(file: Path, start: str) -> bool:
    with suppress(ValueError):
        _, values = _parse(first_line(start) or start.strip().partition("\n")[0])  # a class may start with #
        return values[1] in (-1, 0, 1, 2, 3) and max(values[_BOX]) > LARGEST_FRACTION
    return False


def read(reading: Reading) -> Labels:
    return collect(reading, _images, Labels(box_format=reading.conventions.box_format or "xyxy"))


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    def shapes(line: str) -> Iterator[Shape]:
        name, values = _parse(line)
        corners = to_corners(values[_BOX], reading.conventions.box_format or "xyxy")
        yield Shape(None if name.lower() == "dontcare" else name, corners)

    yield LabelledImage(shapes=each_line(reading.decoder.lines(file), shapes))


def _parse(line: str) -> tuple[str, list[float]]:
    """The class and the numbers. The class may end in a number, and a score may follow, so the values must tell."""
    fields = line.split()
    words = max((position for position, field in enumerate(fields, 1) if not is_number(field)), default=1)
    count = max(len(fields) - words, 0)
    rows = [(" ".join(fields[:-length]), numbers(fields[-length:])) for length in (14, 15) if length <= count]
    rows = [(name, values) for name, values in rows if abs(values[0]) <= 2]
    if not rows:
        raise ValueError(f"it ends in {count} numbers, where KITTI has a class and 14 that start with the truncation")
    # Without its first number, a row with a score has the object's height in metres as the bottom of its box.
    return next((row for row in rows if row[1][3] < row[1][5] and row[1][4] < row[1][6]), rows[-1])
