"""PASCAL VOC XML, with the dialects of roLabelImg and MIT's LabelMe: one file for each image.

The challenge counts a <bndbox> from 1, but many tools count from 0. Polygons and rotated boxes always count from 0.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.datasets.formats.geometry import Corners, around, around_rotated, to_corners
from frcnn.datasets.formats.labels import (
    Evidence,
    LabelledImage,
    Labels,
    LeftOut,
    Parsed,
    Reading,
    Shape,
    Verdict,
    collect,
    each_shape,
    recorded_size,
    without_area,
)
from frcnn.datasets.formats.text import flag, is_number, number, numbers, peek, read_xml

OUR_MARK = "frcnn, with corners counted from 0"  # in each file that we write, and at the top of LABEL_MAP
LABEL_MAP = "labelmap.txt"
_OUR_OLD_MARK = "frcnn"  # those files count from 1, even where they have fractions
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_WITHOUT_AREA = ("point", "points", "keypoints", "line", "polyline")
_NOT_SHAPES = ("attributes", "actions", "part", "parts", *_WITHOUT_AREA)


def recognises(file: Path, start: str) -> bool:
    is_cvat = re.search(r"<image\s[^>]*name=", start)
    return bool(re.search(r"<(\w+:)?(annotation|bndbox)[\s>/]", start[:4096], re.I)) and not is_cvat


def settle(evidence: Evidence) -> Verdict | None:
    most = evidence["files"] / 2
    if evidence["ours from 1"] > most:
        return None
    if tool := next((tool for tool in ("CVAT", "Label Studio", "frcnn") if evidence[tool] > most), None):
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
    labels = Labels("pixels" if conventions.voc_origin == 0 else "voc", conventions.box_format or "xyxy")
    collect(reading, _images, labels)
    first = next(filter(None, reading.image_files), None)
    if first and OUR_MARK in peek(Path(first).parent.parent / LABEL_MAP):  # labelImg drops the mark of what it saves
        reading.evidence["frcnn"] = reading.evidence["files"]
    return labels


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    root = read_xml(file, reading.decoder)
    if root.tag != "annotation" and root.find(".//object") is None:
        raise ValueError(f"it is not VOC XML: its outer tag is <{root.tag}>, not <annotation>")
    objects = [element for element in root.iter() if _is_object(element)]
    shapes = list(each_shape(objects, lambda element: _shapes(element, reading)))
    if reading.conventions.voc_origin is None:
        reading.evidence.update(_signs_of_origin(root, objects))
    height = root.findtext("size/height") or root.findtext("imagesize/nrows")
    width = root.findtext("size/width") or root.findtext("imagesize/ncols")
    yield LabelledImage((root.findtext("filename") or "").strip(), recorded_size(height, width), shapes)


def _is_object(element: Element) -> bool:
    """Some tools have one <object> with an <item> for each."""
    if element.tag == "object":
        return element.find("item") is None
    has_shape = any(child.tag in ("bndbox", "robndbox", "polygon") for child in element)
    return (has_shape and element.tag not in ("part", "segm")) or (element.tag == "item" and len(element) > 1)


def _shapes(element: Element, reading: Reading) -> Iterator[Parsed]:
    """Only direct children count: <part> and <attributes> have names and boxes of their own."""
    name = " ".join((element.findtext("name") or "").split())
    if flag(element.findtext("deleted")):
        yield LeftOut(f"{name!r} is marked as deleted")
        return
    difficult = flag(element.findtext("difficult")) or flag(element.findtext("ignore"))
    degrees = number(element.findtext("attributes/attribute[name='rotation']/value")) % 180
    boxes = [to_corners(box, reading.conventions.box_format or "xyxy") for box in _bndboxes(element)]
    found = [Shape(name, around_rotated(box, degrees) if degrees > 0 else box, difficult, degrees > 0) for box in boxes]
    if not found and (outline := _outline(element)):
        (x1, y1, x2, y2), is_rotated = outline
        origin = 0 if reading.conventions.voc_origin == 0 else 1  # which is subtracted again, as from a <bndbox>
        found = [Shape(name, (x1 + origin, y1 + origin, x2, y2), difficult, is_rotated)]
    if found and not name:
        raise ValueError("its <name> is missing or empty")
    yield from found
    if not found:
        yield _without_box(element, name)
    yield from (LeftOut(f"the part {part.findtext('name')!r} of {name!r}") for part in element.iterfind("part"))


def _bndboxes(element: Element) -> Iterator[list[float]]:
    for box in element.iterfind("bndbox"):
        values = [box.findtext(tag, box.get(tag)) for tag in _CORNERS]
        if any(number(box.findtext(tag) or 0) for tag in ("angle", "rotation")):
            raise ValueError("its <bndbox> has an angle, whose unit is not known; export it as DOTA or <robndbox>")
        if any(value and value.strip() for value in values):
            yield numbers(values)


def _outline(element: Element) -> tuple[Corners, bool] | None:
    """The box around a rotated box, a polygon or a mask, and whether it was rotated."""
    if (box := element.find("robndbox[cx]")) is not None:
        *centred, radians = numbers(box.findtext(tag) for tag in ("cx", "cy", "w", "h", "angle"))
        return around_rotated(to_corners(centred, "cxcywh"), math.degrees(radians)), radians > 0
    for path in ("polygon", "segm/polygon", "segm/box", "robndbox", "bndbox"):
        leaves = [each for each in element.iterfind(f"{path}//*") if re.fullmatch(r"[xy](\d*|min|max)", each.tag)]
        xs, ys = (numbers(each.text for each in leaves if each.tag[0] == axis) for axis in "xy")
        if len(xs) == len(ys) > 1:
            return around([value for point in zip(xs, ys, strict=True) for value in point]), False
    return None


def _without_box(element: Element, name: str) -> LeftOut:
    for child in element:
        values = [*child.attrib.values(), *(each.text or "" for each in child.iterfind(".//*"))]
        if child.tag in _CORNERS or (child.tag not in _NOT_SHAPES and any(map(is_number, values))):
            raise ValueError(f"its <{child.tag}> is not read; a box is a <bndbox> with xmin, ymin, xmax and ymax")
    kind = next((f"<{child.tag}>" for child in element if child.tag in _WITHOUT_AREA), "no box")
    return without_area(kind, name) if name else LeftOut("an empty <object>")


def _signs_of_origin(root: Element, objects: list[Element]) -> Iterator[str]:
    boxes = [box for element in objects if not flag(element.findtext("deleted")) for box in _bndboxes(element)]
    if not boxes:
        return
    yield "files"
    if root.findtext("source/database") == OUR_MARK:
        yield "frcnn"
    if root.findtext("source/database") == _OUR_OLD_MARK:
        yield "ours from 1"
    if root.findtext("source/image") == "Unknown" and root.find("object/occluded") is not None:
        yield "CVAT"
    if root.findtext("owner/name") == "Label Studio":
        yield "Label Studio"
    if any(value % 1 > 0 for box in boxes for value in box):
        yield "with fractions"
    yield from (f"starts at {value:.0f}" for box in boxes for value in box[:2] if value in (0, 1))
