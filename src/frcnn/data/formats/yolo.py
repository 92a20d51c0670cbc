"""The text formats of the YOLO family: a file for each image, or one list with a line for each image."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from frcnn.data.formats.labels import Corners, Labels, LabelsBuilder, to_corners
from frcnn.data.formats.names import ClassNames
from frcnn.data.formats.outlines import around
from frcnn.data.formats.text import MAX_DATASET_FILE_BYTES, LabelError, number, quoted, read_lines

_MAX_CLASS_NUMBER = 100_000
_NUMBER = r"(?:[-+]?[\d.]+(?:e[-+]?\d+)?|nan|-?inf)"
_YOLO_LINE = re.compile(r"\d+(?:\.0*(?:e\+0+)?|\.\d+e\+\d+)?(?:[\s,]+[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf)){4}", re.I)
_LISTED_BOX = re.compile(rf"(?<=\s)((?:{_NUMBER},\s*){{4}})([^\s,]+)(?=\s|$)", re.I)


def is_yolo_line(line: str) -> bool:
    return bool(_YOLO_LINE.match(line))


def is_listed_image(line: str) -> bool:
    return bool(_LISTED_BOX.search(line))


def read_yolo(
    files: Sequence[str | None], names_for: Callable[[Path], ClassNames], box_format: str | None = None
) -> Labels:
    """Lines of `class x y width height` in fractions of the image. None stands for an image without a file."""
    builder = LabelsBuilder("fractions", box_format or "cxcywh")
    declared = set()
    for file in files:
        image = builder.add_image("")
        if file is None:
            continue
        names = names_for(Path(file).parent)
        if names.file not in declared:
            declared.add(names.file)
            _declare(names, builder)
        try:
            lines = read_lines(file)
        except LabelError as error:
            builder.labels.faults[image] = error.reason
            continue
        for position, line in enumerate(lines, 1):
            try:
                if fields := _fields(line):
                    corners = _corners([number(each) for each in fields[1:]], names, builder.labels.box_format)
                    builder.add_box(image, _label(fields[0], names, builder), corners)
            except ValueError as error:
                builder.labels.faults.setdefault(image, f"line {position}: {error}")
    return builder.build()


def read_image_lines(file: Path, names: ClassNames, box_format: str | None = None) -> Labels:
    """Lines of `path x1,y1,x2,y2,class ...` in pixels."""
    builder = LabelsBuilder("pixels", box_format or "xyxy")
    _declare(names, builder)
    images: dict[str, int] = {}
    for position, line in enumerate(read_lines(file, MAX_DATASET_FILE_BYTES), 1):
        if not line or line.startswith("#"):
            continue
        start = re.search(rf"\s{_NUMBER},", line, re.I)
        name, rest = (line[: start.start()], line[start.start() :]) if start else (line, "")
        name = name.strip().strip('"')
        if name not in images:  # some lists give each box a line of its own
            images[name] = builder.add_image(name)
        try:
            if stray := _LISTED_BOX.sub("", rest).strip():
                raise ValueError(f"{quoted(stray)} is not x1,y1,x2,y2,class")
            for numbers, class_field in _LISTED_BOX.findall(rest):
                corners = to_corners([number(each) for each in numbers.split(",")[:4]], builder.labels.box_format)
                builder.add_box(images[name], _label(class_field, names, builder), corners)
        except ValueError as error:
            builder.labels.faults.setdefault(images[name], f"line {position}: {error}")
    return builder.build()


def _declare(names: ClassNames, builder: LabelsBuilder) -> None:
    for class_id, name in names.by_number.items():
        builder.add_class(name, class_id)


def _fields(line: str) -> list[str]:
    fields = line.partition("#")[0].split()
    return fields[0].split(",") if len(fields) == 1 else [field.rstrip(",") for field in fields]


def _corners(numbers: list[float], names: ClassNames, box_format: str) -> Corners:
    """A box, perhaps followed by a score, a track or key points; or a polygon, which covers rotated boxes too."""
    if len(numbers) in (4, 5) or (len(numbers) > 5 and names.has_keypoints):
        return to_corners(numbers[:4], box_format)
    if len(numbers) >= 6 and len(numbers) % 2 == 0:
        return around(numbers)
    raise ValueError(f"it has {len(numbers) + 1} fields, not `class x y width height` nor a class and a polygon")


def _label(field: str, names: ClassNames, builder: LabelsBuilder) -> int:
    try:
        value = number(field)
    except ValueError:
        if builder.labels.unit == "pixels" or field in names.by_number.values():
            return builder.add_class(field)
        raise ValueError(f"the class {quoted(field)} is not a number") from None
    if not (0 <= value < _MAX_CLASS_NUMBER and value.is_integer()):
        raise ValueError(f"{quoted(field)} is not a class number")
    class_id = int(value)
    if names.file is None:
        return builder.add_class(str(class_id), class_id)
    if class_id not in names.by_number:
        raise ValueError(f"class {class_id} has no name in {names.file}, which ends at class {max(names.by_number)}")
    return builder.add_class(names.by_number[class_id], class_id)
