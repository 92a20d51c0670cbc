"""CSV with a row for each box: TensorFlow's, RetinaNet's, Open Images', and others whose header names the columns."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn import shell
from frcnn.datasets.findings import Kind, some
from frcnn.datasets.formats.documents import csv_rows, rows_in
from frcnn.datasets.formats.labels import LARGEST_FRACTION, Labels, to_corners
from frcnn.datasets.formats.pictures import Picture, Shape, class_name, collect, each_shape, recorded_size
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import Decoder, LabelError, flag, is_number, number
from frcnn.datasets.images import IMAGE_SUFFIXES

# Column names without case, spaces and punctuation. Of several that a table has, the first counts.
_IMAGE = "filename imagefilename imagepath filepath imagename imagefile path image img file imageid"
_CLASS = "class classname labelname label category categoryname name"
_BOXES = {
    "xmin ymin xmax ymax": "xyxy",
    "x1 y1 x2 y2": "xyxy",
    "left top right bottom": "xyxy",
    "bboxx bboxy bboxwidth bboxheight": "xywh",
    "xcenter ycenter width height": "cxcywh",
    "x y w h": "xywh",
    "x y width height": "xywh",
}
_IGNORED = "isgroupof iscrowd difficult"
_SPLIT = "split subset"
_RETINANET = ["path", "x1", "y1", "x2", "y2", "class"]
_TENSORFLOW = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
_TITLE_ROWS = 20  # that may stand above the table
_DESCRIPTIONS = ("*class-descriptions*.csv", "classes.csv")  # Open Images' names for its ids, such as /m/01yrx

_Rows = Iterator[tuple[int, list[str]]]


class _Table(NamedTuple):
    header: list[str]
    box: list[str]  # its four columns
    box_format: str
    rows: _Rows

    def column(self, names: str) -> str | None:
        return next((name for name in names.split() if name in self.header), None)


def recognises(file: Path, start: str) -> bool:
    with suppress(csv.Error):
        return _find_table(rows_in(start)) is not None
    return False


def parts(file: Path, decoder: Decoder) -> list[str]:
    table = _open(file, decoder)
    if column := table.column(_SPLIT):
        return list(dict.fromkeys(_named(table, cells).get(column, "") for _, cells in table.rows))
    return []


def read(reading: Reading) -> Labels:
    table = _open(reading.file, reading.decoder)
    box_format = reading.conventions.box_format or table.box_format
    labels = collect(reading, lambda *_: _pictures(table, box_format, reading), box_format=box_format)
    if len(labels.boxes) and not (np.abs(labels.boxes) > LARGEST_FRACTION).any():
        labels.unit = "fractions"
    if table.header is _RETINANET and labels.classes and all(map(is_number, labels.classes)):
        detail = f"its rows have five numbers, read as {','.join(_RETINANET)}. A header would say which is the class"
        reading.findings.add(Kind.OPEN_CONVENTION, reading.file, detail)
    return labels


def _open(file: Path, decoder: Decoder) -> _Table:
    table = _find_table(csv_rows(file, decoder))
    if table is None:
        remedy = "Give it a header such as filename,class,xmin,ymin,xmax,ymax."
        raise LabelError(file, "it has no columns for an image and its box", remedy)
    return table


def _find_table(rows: _Rows) -> _Table | None:
    above = []  # without a header, faulty rows must not pass for a title
    for line, cells in islice(rows, _TITLE_ROWS):
        names_image = Path(cells[0]).suffix.lower() in IMAGE_SUFFIXES
        above += [(line, cells)] * names_image
        implied = _implied_header(cells) if names_image else None
        header = implied or [_plain(cell) for cell in cells]
        for names, box_format in _BOXES.items():
            table = _Table(header, names.split(), box_format, chain(above if implied else [], rows))
            if set(table.box) <= set(header) and table.column(_IMAGE):
                return table
    return None


def _implied_header(cells: list[str]) -> list[str] | None:
    """For a first row that is a box already. RetinaNet leaves the cells empty for an image without objects."""
    kinds = "".join("n" if is_number(cell) else "t" if cell else "-" for cell in cells[1:])
    if re.fullmatch(r"nnnn[nt]-*|-{5,}", kinds):
        return _RETINANET
    return _TENSORFLOW if re.fullmatch(r"nntnnnn-*", kinds) else None


def _pictures(table: _Table, box_format: str, reading: Reading) -> Iterator[Picture]:
    image, split, ignored = table.column(_IMAGE) or "", table.column(_SPLIT), table.column(_IGNORED)
    class_column = _class_column(table, reading)
    prefix = "image" if "imagewidth" in table.header or "width" in table.box else ""
    described = _descriptions(reading) if class_column == "labelname" else {}

    def shapes(cells: list[str]) -> Iterator[Shape]:
        row = _named(table, cells)
        if any(cells[len(table.header) :]):
            raise ValueError(f"it has {len(cells)} cells, not {len(table.header)}; put a name with a comma in quotes")
        if any(row.get(column) for column in table.box):
            name = class_name(row.get(class_column)) if class_column else "object"
            corners = to_corners([number(row.get(column)) for column in table.box], box_format)
            yield Shape(described.get(name, name), corners, ignored=_is_set(row.get(ignored or "")))

    for line, cells in table.rows:
        row = _named(table, cells)
        is_repeated_header = _plain(row.get(image, "")) == image  # in files that were joined
        if not is_repeated_header and not cells[0].startswith("#") and reading.part in (None, row.get(split or "", "")):
            if not row.get(image):
                raise ValueError(f"line {line} names no image")
            size = recorded_size(row.get(f"{prefix}height"), row.get(f"{prefix}width"))
            yield Picture(row[image], size, each_shape([cells], shapes, "line", line))


def _class_column(table: _Table, reading: Reading) -> str | None:
    """None if there is no other column that could be it, as for a single class."""
    wanted = reading.conventions.class_field
    if column := table.column(_plain(wanted) if wanted else _CLASS):
        return column
    known = {*table.box, *f"{_IMAGE} {_IGNORED} {_SPLIT} width height imagewidth imageheight".split()}
    others = [name for name in table.header if name and name not in known]
    if wanted or others:
        choices = some([shell.join(shell.override("data.class_field", name)) for name in others or table.header])
        reason = f"it has no column {wanted!r}" if wanted else "no column is called class or label"
        raise LabelError(reading.file, reason, f"Name the column of the classes with one of: {choices}")
    return None


def _descriptions(reading: Reading) -> dict[str, str]:
    folders = (reading.file.parent, reading.file.parent.parent, reading.file.parent.parent / "metadata")
    files = [file for folder in folders for pattern in _DESCRIPTIONS for file in sorted(folder.glob(pattern))]
    rows = (cells for file in files[:1] for _, cells in csv_rows(file, reading.decoder))
    return {cells[0]: cells[1] for cells in rows if len(cells) > 1 and cells[0].startswith("/") and cells[1]}


def _is_set(cell: str | None) -> bool:
    return cell != "-1" and flag(cell)  # Open Images' "not known"


def _named(table: _Table, cells: list[str]) -> dict[str, str]:
    return dict(zip(table.header, cells, strict=False))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
