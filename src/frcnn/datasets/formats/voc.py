"""PASCAL VOC XML: one file for each image. The challenge counts pixels from 1, but many tools count from 0."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.datasets.formats.documents import read_xml
from frcnn.datasets.formats.labels import Labels, to_corners
from frcnn.datasets.formats.outlines import around, around_rotated
from frcnn.datasets.formats.pictures import Picture, Shape, collect, each_shape, recorded_size
from frcnn.datasets.formats.reading import Evidence, Reading, Verdict
from frcnn.datasets.formats.text import flag, number

OUR_DATABASE = "frcnn"  # in the files that we write, which count from 1 even where they have fractions
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def recognises(file: Path, start: str) -> bool:
    return bool(re.search(r"<(\w+:)?(annotation|bndbox)[\s>/]", start[:4096], re.I)) and not re.search(
        r"<image\s[^>]*name=", start
    )


def settle(evidence: Evidence) -> Verdict | None:
    most = evidence["files"] / 2
    if evidence["ours"] > most:
        return None
    if tool := next((tool for tool in ("CVAT", "Label Studio") if evidence[tool] > most), None):
        sign = f"were written by {tool}"
    elif evidence["with fractions"] > most:
        sign = "have fractions of pixels"
    elif evidence["starts at 0"] > evidence["starts at 1"]:
        sign = "have boxes that start at 0"
    else:
        return None
    return Verdict("voc_origin", 0, f"The VOC files {sign}, so they count from 0", otherwise=1, is_sure=True)


def read(reading: Reading) -> Labels:
    conventions = reading.conventions
    box_format = conventions.box_format or "xyxy"
    return collect(reading, _pictures, unit="pixels" if conventions.voc_origin == 0 else "voc", box_format=box_format)


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    root = read_xml(file, reading.decoder)
    if root.tag != "annotation" and root.find("object") is None:
        raise ValueError(f"it is not VOC XML: its outer tag is <{root.tag}>, not <annotation>")
    box_format = reading.conventions.box_format or "xyxy"
    shapes = list(each_shape(root.iter("object"), lambda element: _shapes(element, box_format)))
    if not shapes and root.find(".//bndbox") is not None and root.find(".//object") is None:
        raise ValueError("it has a <bndbox> but no <object>")
    if shapes and reading.conventions.voc_origin is None:
        reading.evidence.update(_signs_of_origin(root, shapes))
    size = recorded_size(root.findtext("size/height"), root.findtext("size/width"))
    yield Picture((root.findtext("filename") or "").strip(), size, shapes)


def _shapes(element: Element, box_format: str) -> list[Shape]:
    """Only direct children count: <part> and <attributes> have names and boxes of their own."""
    name = " ".join((element.findtext("name") or "").split())
    boxes = element.findall("bndbox")
    if not name:
        if any(text.strip() for box in boxes for text in box.itertext()):
            raise ValueError("its <name> is missing or empty")
        return []
    difficult = flag(element.findtext("difficult"))
    shapes = [to_corners([number(box.findtext(tag, box.get(tag))) for tag in _CORNERS], box_format) for box in boxes]
    points = [number(each.text) for each in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", each.tag)]
    degrees = number(element.findtext("attributes/attribute[name='rotation']/value")) % 180
    if degrees > 0:
        shapes = [around_rotated(corners, degrees) for corners in shapes]
    return [Shape(name, corners, difficult, degrees > 0) for corners in shapes or [around(points)]]


def _signs_of_origin(root: Element, shapes: list[Shape]) -> Iterator[str]:
    yield "files"
    if root.findtext("source/database") == OUR_DATABASE:
        yield "ours"
    if root.findtext("source/image") == "Unknown" and root.find("object/occluded") is not None:
        yield "CVAT"
    if root.findtext("owner/name") == "Label Studio":
        yield "Label Studio"
    boxes = [shape.corners for shape in shapes if shape.corners]
    if any(value % 1 > 0 for box in boxes for value in box):
        yield "with fractions"
    yield from (f"starts at {value:.0f}" for box in boxes for value in box[:2] if value in (0, 1))
