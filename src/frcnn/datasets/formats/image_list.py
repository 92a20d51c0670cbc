"""One list with a line for each image, `path x1,y1,x2,y2,class ...` in pixels, as Keras YOLO takes it."""

import re
from collections.abc import Iterator
from pathlib import Path

from frcnn.datasets.formats.geometry import to_corners
from frcnn.datasets.formats.labels import LabelledImage, Labels, LeftOut, Reading, Shape, collect, comment, each_shape
from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, is_number, numbers, quoted
from frcnn.datasets.images import is_image_name

_NUMBER = r"(?:[-+]?[\d.]+(?:e[-+]?\d+)?|nan|-?inf)"
_BOX = re.compile(rf"(?<=\s)((?:{_NUMBER},\s*){{4}})([^\s,]+)(?=\s|$)", re.I)


def recognises(file: Path, start: str) -> bool:
    return any(_BOX.search(line) and not re.match(r"[\d.]+,", line) for line in start.splitlines())


def read(reading: Reading) -> Labels:
    labels = Labels(box_format=reading.conventions.box_format or "xyxy")
    for class_id, name in reading.class_names(reading.file.parent).by_number.items():
        labels.add_class(name, class_id)
    return collect(reading, _images, labels, row_by_row=True)  # some lists give each box a line of its own


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage | LeftOut]:
    names = reading.class_names(file.parent)

    def shapes(boxes: str) -> Iterator[Shape]:
        if stray := _BOX.sub("", boxes).strip():
            raise ValueError(f"{quoted(stray)} is not x1,y1,x2,y2,class")
        for box, field in _BOX.findall(boxes):
            name, class_id = names.look_up(field) if is_number(field) else (field, None)
            corners = to_corners(numbers(box.split(",")[:4]), reading.conventions.box_format or "xyxy")
            yield Shape(name, corners, class_id=class_id)

    for position, line in enumerate(reading.decoder.lines(file, MAX_DATASET_FILE_BYTES), 1):
        start = re.search(rf"\s{_NUMBER},", line, re.I)
        name, boxes = (line[: start.start()], [line[start.start() :]]) if start else (line, [])
        name = name.strip().strip('"')
        if line.startswith("# ") or (line.startswith("#") and not is_image_name(name)):
            yield LeftOut(f"line {position}, {comment(line).what}")
        elif line:
            yield LabelledImage(name, shapes=each_shape(boxes, shapes, "line", position))
