"""YOLO: a text file for each image, with rows of `class x y width height` in fractions of the image."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from frcnn.datasets.formats.labels import Corners, Labels, LabelsBuilder, to_corners
from frcnn.datasets.formats.names import ClassNames
from frcnn.datasets.formats.outlines import around
from frcnn.datasets.formats.reading import Evidence, Reading, Verdict
from frcnn.datasets.formats.text import LabelError, first_line, is_number, number, quoted
from frcnn.datasets.vocabulary import is_label_folder

_MAX_CLASS_NUMBER = 100_000
_CLASS_NUMBER = re.compile(r"\d+(?:[.,]0*(?:e\+0+)?|\.\d+e\+\d+)?", re.I)
_NOT_A_FRACTION = 1.5  # a box may stick out of its image, but not by this much
_SLACK = 0.02


def recognises(file: Path, start: str) -> bool:
    fields = _fields(first_line(start))
    if len(fields) < 5 or not all(is_number(each) and not abs(number(each)) > 3 for each in fields[1:5]):
        return False
    return bool(_CLASS_NUMBER.fullmatch(fields[0])) or any(map(is_label_folder, file.parent.parts[-2:]))


def read(reading: Reading) -> Labels:
    conventions = reading.conventions
    builder = LabelsBuilder("fractions", conventions.box_format or "cxcywh")
    declared = set()
    for file in reading.image_files:
        image = builder.add_image("")
        if file is None:
            continue
        names = reading.class_names(Path(file).parent)
        if names.file not in declared:
            declared.add(names.file)
            declare(names, builder)
        try:
            lines = reading.decoder.lines(file)
        except LabelError as error:
            builder.labels.faults[image] = error.reason
            continue
        rows = "box" if names.has_keypoints and conventions.yolo_rows != "score_first" else conventions.yolo_rows
        for position, line in enumerate(lines, 1):
            try:
                if fields := _fields(line):
                    numbers = [number(each) for each in fields[1:]]
                    if rows is None and len(numbers) > 4:
                        reading.evidence.update(_signs(numbers))
                    corners = _corners(numbers, rows, builder.labels.box_format)
                    builder.add_box(image, class_of(fields[0], names, builder), corners)
            except ValueError as error:
                builder.labels.faults.setdefault(image, f"line {position}: {error}")
    return builder.build()


def declare(names: ClassNames, builder: LabelsBuilder) -> None:
    for class_id, name in names.by_number.items():
        builder.add_class(name, class_id)


def class_of(field: str, names: ClassNames, builder: LabelsBuilder) -> int:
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


def _fields(line: str) -> list[str]:
    fields = line.partition("#")[0].split()
    return fields[0].split(",") if len(fields) == 1 else [field.rstrip(",") for field in fields]


def _corners(numbers: list[float], rows: str | None, box_format: str) -> Corners:
    """A box, perhaps with a score, a track or keypoints; or a polygon, which covers rotated boxes too."""
    if len(numbers) == 5 and rows == "score_first":
        return to_corners(numbers[1:], box_format)
    if len(numbers) in (4, 5) or (len(numbers) > 5 and rows == "box"):
        return to_corners(numbers[:4], box_format)
    if len(numbers) >= 6 and len(numbers) % 2 == 0:
        return around(numbers)
    hint = "; if keypoints follow the box, add data.yolo_rows=box" if len(numbers) > 5 else ""
    raise ValueError(f"it has {len(numbers) + 1} fields, not `class x y width height` nor a class and a polygon{hint}")


def settle(evidence: Evidence) -> Verdict | None:
    """What the rows with more than five fields are."""
    return _settle_long_rows(evidence) or _settle_sixth_column(evidence)


def _settle_long_rows(evidence: Evidence) -> Verdict | None:
    rows, keypoints, polygons = evidence["long rows"], evidence["keypoints"], evidence["polygon"]
    if keypoints > rows / 4 and polygons <= rows / 10:
        reason = "The long rows look like a box and then keypoints, though no kpt_shape says so; only the box is read"
        return Verdict("yolo_rows", "box", reason, otherwise="polygon")
    has_one_length = sum(key.startswith("length") for key in evidence) == 1
    if rows and polygons <= rows / 2 and (has_one_length or keypoints > rows / 4):
        reason = "The long rows are read as polygons, but each could also be a box and then keypoints"
        return Verdict("yolo_rows", "polygon", reason, otherwise="box")
    return None


def _settle_sixth_column(evidence: Evidence) -> Verdict | None:
    rows, box_first, score_first = evidence["six columns"], evidence["box first"], evidence["score first"]
    if not rows or (box_first > 10 * score_first and box_first >= rows / 50):
        return None
    if score_first > 10 * box_first and score_first >= max(3, rows / 10):
        reason = "The rows have a sixth column, and their boxes only fit the images if the second is a score"
        return Verdict("yolo_rows", "score_first", reason, otherwise="box")
    reason = "The rows have a sixth column, which is left out as a score; but the score could also be the second"
    return Verdict("yolo_rows", "polygon" if evidence["long rows"] else "box", reason, otherwise="score_first")


def _signs(numbers: list[float]) -> list[str]:
    if len(numbers) > 5:
        return ["long rows", f"length {len(numbers)}", _kind_of_long_row(numbers)]
    fits_first, fits_last = _is_in_frame(numbers[:4]), _is_in_frame(numbers[1:])
    return ["six columns", "either" if fits_first == fits_last else "box first" if fits_first else "score first"]


def _kind_of_long_row(numbers: list[float]) -> str:
    box, rest = numbers[:4], numbers[4:]
    if not _is_in_frame(box):
        return "polygon"
    has_visibility = len(rest) % 3 == 0 and all(value in (0, 1, 2) for value in rest[2::3])
    if has_visibility or max(rest) > _NOT_A_FRACTION:  # such as a track's number
        return "keypoints"
    step = 3 if len(rest) % 2 else 2
    points = [point for point in zip(rest[0::step], rest[1::step], strict=False) if max(point) > 0]
    if len(rest) % step or sum(_is_inside(point, box) for point in points) < 0.8 * len(points):
        return "polygon"
    if step == 3:
        return "keypoints"
    x1, y1, x2, y2 = around(numbers)
    if _is_parallelogram(numbers) or (x2 - x1) * (y2 - y1) < box[2] * box[3] / 4:
        return "polygon"
    # As a polygon's second corner, the width and height would lie among the other points.
    return "either" if _is_inside(box[2:], box) else "keypoints"


def _is_in_frame(box: Sequence[float]) -> bool:
    x1, y1, x2, y2 = to_corners(box, "cxcywh")
    return -_SLACK <= x1 < x2 <= 1 + _SLACK and -_SLACK <= y1 < y2 <= 1 + _SLACK


def _is_inside(point: Sequence[float], box: Sequence[float]) -> bool:
    return all(abs(point[axis] - box[axis]) <= box[axis + 2] / 2 + _SLACK for axis in (0, 1))


def _is_parallelogram(numbers: list[float]) -> bool:
    """As a rotated box is, in fractions of the image."""
    if len(numbers) != 8:
        return False
    return all(math.isclose(numbers[i] + numbers[i + 4], numbers[i + 2] + numbers[i + 6], abs_tol=2e-3) for i in (0, 1))
