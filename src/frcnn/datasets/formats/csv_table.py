"""CSV with a row for each box: TensorFlow's, RetinaNet's, Open Images', and others whose header names the columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn import shell
from frcnn.datasets.findings import Findings, Kind, abridged
from frcnn.datasets.formats.geometry import around, is_upright, to_corners
from frcnn.datasets.formats.labels import (
    LARGEST_FRACTION,
    Evidence,
    LabelledImage,
    Labels,
    LeftOut,
    Parsed,
    Reading,
    Shape,
    Verdict,
    class_name,
    collect,
    comment,
    each_shape,
    errors_in,
    recorded_size,
    without_area,
)
from frcnn.datasets.formats.text import (
    MAX_DATASET_FILE_BYTES,
    Decoder,
    LabelError,
    csv_rows,
    delimiter_of,
    flag,
    is_number,
    number,
    quoted,
    with_thousands,
)
from frcnn.datasets.images import is_image_name

# Column names without case, spaces and punctuation. Of several that a table has, the first counts.
_IMAGE = "filename imagefilename imagepath filepath imagename imagefile path image img file imageid"
_CLASS = "class classname labelname label category categoryname name"
_SPLIT = "split subset"
_WIDTH, _HEIGHT = "boxwidth boxw bboxwidth bboxw w width", "boxheight boxh bboxheight bboxh h height"
_IMAGE_WIDTH, _IMAGE_HEIGHT = "imagewidth imgwidth width", "imageheight imgheight height"
_POLYGON, _CORNER_OR_CENTRE = "polygon", "xywh or cxcywh"
_BOXES = (
    (_POLYGON, [f"{axis}{corner}" for corner in "1234" for axis in "xy"]),
    ("xyxy", ["xmin", "ymin", "xmax", "ymax"]),
    ("xyxy", ["x1", "y1", "x2", "y2"]),
    ("xyxy", ["left", "top", "right", "bottom"]),
    ("xywh", ["bboxx bx xmin left x1", "bboxy by ymin top y1", _WIDTH, _HEIGHT]),
    ("cxcywh", ["xcenter xcentre centerx centrex cx xc", "ycenter ycentre centery centrey cy yc", _WIDTH, _HEIGHT]),
    (_CORNER_OR_CENTRE, ["boxx x", "boxy y", _WIDTH, _HEIGHT]),
)
_IGNORED = ("isgroupof", "iscrowd", "difficult", "ignore")
_DELETED, _ANGLE = "deleted isdeleted", "angle rotation theta"
_RETINANET = ["path", "x1", "y1", "x2", "y2", "class"]
_TENSORFLOW = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
_TOTALS = ("total", "totals", "sum", "grandtotal")
_TITLE_ROWS = 20  # that may stand above the table
_DESCRIPTIONS = ("*class-descriptions*.csv", "classes.csv")  # Open Images' names for its ids, such as /m/01yrx

_Row = dict[str, str]


class _Table(NamedTuple):
    text: str
    header: list[str]
    first_line: int  # of its rows
    image: str  # the column that names it
    box: list[str]
    box_format: str

    def column(self, names: str) -> str:
        return _first_of(names, [name for name in self.header if name not in self.box])

    def rows(self) -> Iterator[tuple[int, list[str], _Row | LeftOut]]:
        """Each line's number and cells, and the cells by their column if it is a row of the table."""
        header = self.header
        for line, cells in csv_rows(self.text):
            row = dict(zip(header, cells, strict=False))
            image, has_box = row.get(self.image, ""), any(is_number(row.get(column, "")) for column in self.box)
            if not has_box and self.image in (names := list(map(_column_key, cells))) and set(self.box) <= set(names):
                header = names  # files that were joined repeat it, perhaps in another order
            elif cells[0].startswith("#") and _is_comment(cells[0], header[0] == self.image, has_box):
                yield line, cells, comment(" ".join(cells).strip())
            elif line < self.first_line:
                yield line, cells, LeftOut(f"{quoted(' '.join(cells).strip())} above the table")
            elif (not image and not has_box) or (_column_key(cells[0]) in _TOTALS and image in ("", cells[0])):
                yield line, cells, LeftOut(f"{quoted(' '.join(cells).strip())}, which names no image")
            else:
                yield line, cells, row


def recognises(file: Path, start: str) -> bool:
    with suppress(ValueError):
        return _find_table(start) is not None
    return False


def parts(file: Path, decoder: Decoder) -> list[str]:
    with errors_in(file):
        return list(dict.fromkeys(_splits(_open(file, decoder), Findings()).values()))


def settle(evidence: Evidence) -> Verdict | None:
    """What the columns x and y are. A centre lies at least half of the box's size from the top and the left."""
    boxes = evidence["boxes"]
    if evidence["no centre"] > max(evidence["no corner"], boxes / 100):
        return None
    if evidence["no corner"] > boxes / 100:
        reason = "The boxes only fit their images if the columns x and y are their centres"
        return Verdict("box_format", "cxcywh", reason, otherwise="xywh", is_sure=not evidence["no centre"])
    if evidence["fractions"]:
        reason = "The columns x and y are read as a box's centre, as is usual for fractions, but could be its corner"
        return Verdict("box_format", "cxcywh", reason, otherwise="xywh")
    reason = "The columns x and y are read as a box's top left corner, but could be its centre"
    return Verdict("box_format", "xywh", reason, otherwise="cxcywh")


def read(reading: Reading) -> Labels:
    with errors_in(reading.file):
        table = _open(reading.file, reading.decoder)
    named = "xywh" if table.box_format == _CORNER_OR_CENTRE else table.box_format
    labels = Labels(box_format=None if named == _POLYGON else reading.conventions.box_format or named)
    collect(reading, lambda *_: _images(table, labels.box_format, reading), labels, row_by_row=True)
    is_open = table.box_format == _CORNER_OR_CENTRE and reading.conventions.box_format is None
    starts, ends = np.hsplit(labels.boxes[np.isfinite(labels.boxes).all(axis=1)], 2)
    if len(starts) and np.abs([starts, ends - starts if is_open else ends]).max() <= LARGEST_FRACTION:
        labels.unit = "fractions"
    if is_open and len(starts):
        reading.evidence.update(_signs_of_centres(starts, ends, labels.unit == "fractions"))
    if table.header is _RETINANET and labels.classes and all(map(is_number, labels.classes)):
        detail = f"its rows have five numbers, read as {','.join(_RETINANET)}. A header would say which is the class"
        reading.findings.add(Kind.OPEN_CONVENTION, reading.file, detail)
    return labels


def _signs_of_centres(starts: np.ndarray, ends: np.ndarray, is_fractions: bool) -> dict[str, int]:
    slack = 0.01 if is_fractions else 1
    return {
        "boxes": len(starts),
        "fractions": is_fractions,
        "no centre": int((starts < (ends - starts) / 2 - slack).any(axis=1).sum()),
        "no corner": int((ends > 1 + slack).any(axis=1).sum()) if is_fractions else 0,
    }


def _open(file: Path, decoder: Decoder) -> _Table:
    table = _find_table(decoder.read(file, MAX_DATASET_FILE_BYTES))
    if table is None:
        remedy = "Give it a header such as filename,class,xmin,ymin,xmax,ymax."
        raise LabelError(file, "it has no columns for an image and its box", remedy)
    for column in filter(None, (table.image, *table.box, table.column(_CLASS), table.column(_SPLIT))):
        if table.header.count(column) > 1:
            remedy = "Rename one. The size of a box may be box_width and box_height."
            raise LabelError(file, f"it has {table.header.count(column)} columns called {column}", remedy)
    return table


def _find_table(text: str) -> _Table | None:
    first_image = None  # without a header, faulty rows must not pass for a title
    for line, cells in islice(csv_rows(text), _TITLE_ROWS):
        implied = None
        if is_image_name(cells[0]):
            first_image, implied = first_image or line, _implied_header(cells)
        header = implied or [_column_key(cell) for cell in cells]
        for box_format, names in _BOXES:
            image, box = _first_of(_IMAGE, header), [_first_of(each, header) for each in names]
            if image and all(box):
                return _Table(text, header, (implied and first_image) or line, image, box, box_format)
    return None


def _implied_header(cells: list[str]) -> list[str] | None:
    """For a first row that is a box already. RetinaNet leaves the cells empty for an image without objects."""
    kinds = "".join("n" if is_number(cell) else "t" if cell else "-" for cell in cells[1:])
    if re.fullmatch(r"nnnn[nt]-*|-{5,}", kinds):
        return _RETINANET
    return _TENSORFLOW if re.fullmatch(r"nntnnnn-*", kinds) else None


def _images(table: _Table, box_format: str, reading: Reading) -> Iterator[LabelledImage | LeftOut]:
    class_column, deleted, angle = _class_column(table, reading), table.column(_DELETED), table.column(_ANGLE)
    height, width = table.column(_IMAGE_HEIGHT), table.column(_IMAGE_WIDTH)
    described = _descriptions(reading) if class_column == "labelname" else {}
    splits = {} if reading.part is None else _splits(table, reading.findings)
    thousands = _thousands_mark(table, reading)
    used = {table.image, *table.box, class_column, deleted, angle, height, width, table.column(_SPLIT), *_IGNORED, ""}
    if unused := [name for name in table.header if name not in used]:
        reading.findings.notice(f"Columns of the table that are not read: {abridged(unused)}.")

    def shapes(entry: tuple[list[str], _Row]) -> Iterator[Parsed]:
        cells, row = entry[0], entry[1] | {"": ""}
        if any(cells[len(table.header) :]):
            raise ValueError(f"it has {len(cells)} cells, not {len(table.header)}; put a cell with a comma in quotes")
        name = row.get(class_column, "") if class_column else "object"
        if flag(row.get(deleted)):
            yield LeftOut(f"{name!r} is marked as deleted")
        elif not any(row.get(column) for column in table.box):
            yield without_area("no box", name)
        elif number(row.get(angle) or 0):
            raise ValueError(f"its {angle} has no known unit or pivot; give the four corners, as x1,y1 to x4,y4")
        else:
            values = [number(row.get(column, "").replace(thousands, "")) for column in table.box]
            corners = around(values) if table.box_format == _POLYGON else to_corners(values, box_format)
            ignored = any(row.get(column) != "-1" and flag(row.get(column)) for column in _IGNORED)  # -1: not known
            is_rotated = table.box_format == _POLYGON and not is_upright(values)
            yield Shape(described.get(name) or class_name(name), corners, ignored, is_rotated)

    for line, cells, row in table.rows():
        if isinstance(row, LeftOut):
            yield row._replace(what=f"line {line}, {row.what}")
        elif not (name := row.get(table.image)):
            raise ValueError(f"line {line} names no image; every row needs one, also where it repeats the row above")
        else:
            size = _image_size(table, row, height, width)
            is_background = not any(row.get(column) for column in (class_column, *table.box) if column)
            found = each_shape([] if is_background else [(cells, row)], shapes, "line", line)
            yield LabelledImage(name, size, found, splits.get(name))


def _image_size(table: _Table, row: _Row, height: str, width: str) -> tuple[float, float]:
    """Beside two corners, the columns width and height may be the box's own."""
    size = recorded_size(row.get(height), row.get(width)) if height and width else (0, 0)
    if table.box_format == "xyxy" and width == "width":
        with suppress(ValueError):
            x1, y1, x2, y2 = (number(row.get(column)) for column in table.box)
            if abs(y2 - y1 - size[0]) <= 1 and abs(x2 - x1 - size[1]) <= 1:
                return 0, 0
    return size


def _splits(table: _Table, findings: Findings) -> dict[str, str]:
    """Of each image. A table may give it on one of the image's rows, or once above all images of the split."""
    if not (column := table.column(_SPLIT)):
        return {}
    rows = [(row.get(table.image, ""), row.get(column, "")) for _, _, row in table.rows() if isinstance(row, dict)]
    counts = Counter(_column_key(split) for _, split in rows if split)
    is_heading = bool(rows and rows[0][1]) and max(counts.values()) == 1 and len(rows) > len(counts)
    if is_heading:
        findings.notice(f"The column {column} names each split once, so that holds for the rows below it.")
    spellings = {"": ""}
    splits: dict[str, str] = {}
    split = ""
    for image, written in rows:
        split = spellings.setdefault(_column_key(written), written) or (split if is_heading else "")
        if split and splits.setdefault(image, split) != split:
            findings.add(Kind.REPEATED_IMAGE, image, f"it has rows in {split} too, but is only in {splits[image]}")
    return splits


def _thousands_mark(table: _Table, reading: Reading) -> str:
    """The one that a spreadsheet has put into the boxes, or nothing. With semicolons, it may be a point."""
    delimiter = delimiter_of(table.text)
    for mark in ",." if delimiter == ";" else "," if delimiter != "," or '"' in table.text else "":
        cells = (row.get(column, "") for _, _, row in table.rows() if isinstance(row, dict) for column in table.box)
        if cell := with_thousands(cells, mark):
            detail = f"the {'comma' if mark == ',' else 'point'} in {cell} is read as a thousands separator"
            reading.findings.add(Kind.OPEN_CONVENTION, reading.file, f"{detail}. If it marks decimals, write {cell}0")
            return mark
    return ""


def _class_column(table: _Table, reading: Reading) -> str:
    """Empty if there is no other column that could be it, as for a single class."""
    wanted = reading.conventions.class_field
    if column := table.column(_column_key(wanted) if wanted else _CLASS):
        return column
    known = {*table.box, *_IGNORED, *f"{_IMAGE} {_SPLIT} {_IMAGE_WIDTH} {_IMAGE_HEIGHT} {_DELETED} {_ANGLE}".split()}
    others = [name for name in table.header if name and name not in known]
    if wanted or others:
        choices = abridged([shell.argument("data.class_field", name) for name in others or table.header])
        reason = f"it has no column {wanted!r}" if wanted else "no column is called class or label"
        raise LabelError(reading.file, reason, f"Name the column of the classes with one of: {choices}")
    return ""


def _descriptions(reading: Reading) -> dict[str, str]:
    folders = (reading.file.parent, reading.file.parent.parent, reading.file.parent.parent / "metadata")
    files = [file for folder in folders for pattern in _DESCRIPTIONS for file in sorted(folder.glob(pattern))]
    rows = (cells for file in files[:1] for _, cells in csv_rows(reading.decoder.read(file)))
    return {cells[0]: cells[1] for cells in rows if len(cells) > 1 and cells[0].startswith("/") and cells[1]}


def _is_comment(first_cell: str, is_image_column: bool, has_box: bool) -> bool:
    """A class or an image's name may start with # too."""
    if is_image_column:
        return first_cell.startswith("# ") or not (has_box or is_image_name(first_cell))
    return not has_box


def _first_of(names: str, header: list[str]) -> str:
    return next((name for name in names.split() if name in header), "")


def _column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).lower()
