"""YOLO: a text file for each image, with rows of `class x y width height` in fractions of the image."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from frcnn.datasets.formats.geometry import Corners, around, to_corners
from frcnn.datasets.formats.labels import Evidence, LabelledImage, Labels, Reading, Shape, Verdict, collect, each_line
from frcnn.datasets.formats.text import first_line, is_number, number, quoted
from frcnn.datasets.vocabulary import is_label_folder

_CLASS_NUMBER = re.compile(r"\d+(?:[.,]0*(?:e\+0+)?|\.\d+e\+\d+)?", re.I)
_NOT_A_FRACTION = 1.5  # a box may stick out of its image, but not by this much
_SLACK = 0.02


def recognises(file: Path, start: str) -> bool:
    fields = _fields(first_line(start))
    if len(fields) < 5 or not all(is_number(each) and not abs(number(each)) > 3 for each in fields[1:5]):
        return False
    return bool(_CLASS_NUMBER.fullmatch(fields[0])) or any(map(is_label_folder, file.parent.parts[-2:]))


def read(reading: Reading) -> Labels:
    labels = Labels("fractions", reading.conventions.box_format or "cxcywh")
    folders = dict.fromkeys(Path(file).parent for file in reading.image_files if file)
    for names in {each.file: each for each in map(reading.class_names, folders)}.values():
        for class_id, name in names.by_number.items():
            labels.add_class(name, class_id)
    return collect(reading, _images, labels)


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    names, rows = reading.class_names(file.parent), reading.conventions.yolo_rows
    if names.has_keypoints and rows != "score_first":
        rows = "box"

    def shapes(line: str) -> Iterator[Shape]:
        field, *rest = _fields(line) or [""]
        numbers = [number(each) for each in rest]  # fractions have no thousands
        if rows is None and len(numbers) > 4:
            reading.evidence.update(_signs(numbers))
        corners = _corners(numbers, rows, reading.conventions.box_format or "cxcywh")
        if not is_number(field) and field not in names.by_number.values():
            raise ValueError(f"the class {quoted(field)} is not a number")
        name, class_id = names.look_up(field) if is_number(field) else (field, None)
        yield Shape(name, corners, class_id=class_id)

    yield LabelledImage(shapes=each_line(reading.decoder.lines(file), shapes))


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
    if not rows:
        return None
    if score_first > 10 * box_first and score_first >= max(3, rows / 10):
        reason = "The rows have a sixth column, and their boxes only fit the images if the second is a score"
        return Verdict("yolo_rows", "score_first", reason, otherwise="box")
    is_sure = box_first > 10 * score_first and box_first >= rows / 50 and not evidence["no score"]
    reason = "The rows have a sixth column, which is left out as a score"
    if evidence["no score"]:
        reason += " or a track's number; if it is an angle, export the boxes' four corners instead"
    elif not is_sure:
        reason += "; but the score could also be the second"
    return Verdict("yolo_rows", "polygon" if evidence["long rows"] else "box", reason, "score_first", is_sure)


def _signs(numbers: list[float]) -> list[str]:
    if len(numbers) > 5:
        return ["long rows", f"length {len(numbers)}", _kind_of_long_row(numbers)]
    fits_first, fits_last = _is_in_frame(numbers[:4]), _is_in_frame(numbers[1:])
    fit = "either" if fits_first == fits_last else "box first" if fits_first else "score first"
    return ["six columns", fit, "score" if 0 <= numbers[4] <= 1 else "no score"]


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
