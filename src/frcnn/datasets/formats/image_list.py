"""One list with a line for each image, `path x1,y1,x2,y2,class ...` in pixels, as Keras YOLO takes it."""

import re
from pathlib import Path

from frcnn.datasets.formats.labels import Labels, LabelsBuilder, to_corners
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, number, quoted
from frcnn.datasets.formats.yolo import class_of, declare

_NUMBER = r"(?:[-+]?[\d.]+(?:e[-+]?\d+)?|nan|-?inf)"
_BOX = re.compile(rf"(?<=\s)((?:{_NUMBER},\s*){{4}})([^\s,]+)(?=\s|$)", re.I)


def recognises(file: Path, start: str) -> bool:
    return any(_BOX.search(line) and not re.match(r"[\d.]+,", line) for line in start.splitlines())


def read(reading: Reading) -> Labels:
    builder = LabelsBuilder("pixels", reading.conventions.box_format or "xyxy")
    names = reading.class_names(reading.file.parent)
    declare(names, builder)
    images: dict[str, int] = {}
    for position, line in enumerate(reading.decoder.lines(reading.file, MAX_DATASET_FILE_BYTES), 1):
        if not line or line.startswith("#"):
            continue
        start = re.search(rf"\s{_NUMBER},", line, re.I)
        name, rest = (line[: start.start()], line[start.start() :]) if start else (line, "")
        name = name.strip().strip('"')
        if name not in images:  # some lists give each box a line of its own
            images[name] = builder.add_image(name)
        try:
            if stray := _BOX.sub("", rest).strip():
                raise ValueError(f"{quoted(stray)} is not x1,y1,x2,y2,class")
            for numbers, class_field in _BOX.findall(rest):
                corners = to_corners([number(each) for each in numbers.split(",")[:4]], builder.labels.box_format)
                builder.add_box(images[name], class_of(class_field, names, builder), corners)
        except ValueError as error:
            builder.labels.faults.setdefault(images[name], f"line {position}: {error}")
    return builder.build()
