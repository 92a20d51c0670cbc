"""CVAT's XML for images: one file for a task, or for a project and its subsets, with shapes in pixels."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.datasets.formats.documents import xml_elements
from frcnn.datasets.formats.labels import Corners, Labels, to_corners
from frcnn.datasets.formats.outlines import around, around_ellipse, around_pairs, around_rotated
from frcnn.datasets.formats.pictures import Picture, Shape, class_name, collect, each_shape, recorded_size
from frcnn.datasets.formats.reading import Reading
from frcnn.datasets.formats.text import Decoder, LabelError, flag, number

_CUBOID = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


def recognises(file: Path, start: str) -> bool:
    return bool(re.search(r"<annotations[\s>]", start) and re.search(r"<(meta|version)>|<image\s[^>]*name=", start))


def parts(file: Path, decoder: Decoder) -> list[str]:
    return list(dict.fromkeys(image.get("subset", "") for image in _images(file, decoder)))


def read(reading: Reading) -> Labels:
    return collect(reading, _pictures)


def _images(file: Path, decoder: Decoder) -> Iterator[Element]:
    for element in xml_elements(file, decoder):
        if element.tag == "track":
            raise LabelError(file, "it has the tracks of `CVAT for video`", "Export the task as `CVAT for images`.")
        if element.tag == "image":
            yield element
        element.clear()


def _pictures(file: Path, reading: Reading) -> Iterator[Picture]:
    for image in _images(file, reading.decoder):
        subset = image.get("subset", "")
        if reading.part in (None, subset):
            name = "/".join(filter(None, (subset, image.get("name"))))  # a project has a folder for each subset
            size = recorded_size(image.get("height"), image.get("width"))
            yield Picture(name, size, each_shape(list(image), _shapes, "shape number"))


def _shapes(element: Element) -> Iterator[Shape]:
    if element.tag == "tag":  # a label for the whole image
        return
    degrees = number(element.get("rotation", "0"))
    yield Shape(
        class_name(element.get("label")),
        _corners(element, degrees),
        ignored=flag(element.findtext("attribute[@name='difficult']")),
        rotated=element.tag == "box" and degrees % 180 > 0,
        group=element.get("group_id") if element.tag in ("polygon", "mask") else None,
    )


def _corners(element: Element, degrees: float) -> Corners | None:
    def numbers(*names: str) -> list[float]:
        return [number(element.attrib[name]) for name in names]

    if element.tag == "box":
        corners = to_corners(numbers("xtl", "ytl", "xbr", "ybr"), "xyxy")
        return around_rotated(corners, degrees) if degrees else corners
    if element.tag == "polygon":
        return around_pairs(point.split(",") for point in element.attrib["points"].split(";"))
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return around_ellipse(x, y, radius_x, radius_y, degrees)
    if element.tag == "mask":
        return to_corners(numbers("left", "top", "width", "height"), "xywh")
    return around(numbers(*_CUBOID)) if element.tag == "cuboid" else None
