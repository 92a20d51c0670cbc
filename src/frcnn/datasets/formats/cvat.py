"""CVAT's XML for images: one file for a task, or for a project and its subsets, with shapes in pixels."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from frcnn.datasets.formats.geometry import Corners, around, around_ellipse, around_pairs, around_rotated, to_corners
from frcnn.datasets.formats.labels import (
    LabelledImage,
    Labels,
    LeftOut,
    Parsed,
    Reading,
    Shape,
    class_name,
    collect,
    each_shape,
    recorded_size,
    without_area,
)
from frcnn.datasets.formats.text import Decoder, LabelError, flag, number, numbers, xml_elements

_CUBOID = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


def recognises(file: Path, start: str) -> bool:
    return bool(re.search(r"<annotations[\s>]", start) and re.search(r"<(meta|version)>|<image\s[^>]*name=", start))


def parts(file: Path, decoder: Decoder) -> list[str]:
    return list(filter(None, dict.fromkeys(image.get("subset", "") for image in _image_elements(file, decoder))))


def read(reading: Reading) -> Labels:
    return collect(reading, _images)


def _image_elements(file: Path, decoder: Decoder) -> Iterator[Element]:
    for element in xml_elements(file, decoder):
        if element.tag == "image":
            yield element
        elif element.tag == "track" or element.get("label") is not None:
            reason = f"it has a <{element.tag}> outside any <image>, as in `CVAT for video`"
            raise LabelError(file, reason, "Export the task as `CVAT for images`.")
        element.clear()


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage]:
    for image in _image_elements(file, reading.decoder):
        subset = image.get("subset", "")
        name = "/".join(filter(None, (subset, image.get("name"))))  # a project has a folder for each subset
        size = recorded_size(image.get("height"), image.get("width"))
        yield LabelledImage(name, size, each_shape(list(image), _shapes, "shape number"), subset)


def _shapes(element: Element) -> Iterator[Parsed]:
    name, degrees = class_name(element.get("label")), number(element.get("rotation") or 0)
    if element.tag == "tag":
        yield LeftOut(f"the image's tag {name!r}")
    elif flag(element.get("outside")):
        yield LeftOut(f"{name!r} is marked as outside the image")
    elif element.tag in ("points", "polyline", "skeleton"):
        yield without_area(element.tag, name)
    else:
        is_part = element.tag in ("polygon", "mask") and element.get("group_id") not in ("", "0")  # 0 is no group
        yield Shape(
            name,
            _corners(element, degrees),
            ignored=flag(element.findtext("attribute[@name='difficult']")),
            rotated=element.tag == "box" and degrees % 180 > 0,
            group=element.get("group_id") if is_part else None,
        )


def _corners(element: Element, degrees: float) -> Corners:
    def values(*names: str) -> list[float]:
        return numbers(element.attrib[name] for name in names)

    if element.tag == "box":
        corners = to_corners(values("xtl", "ytl", "xbr", "ybr"), "xyxy")
        return around_rotated(corners, degrees) if degrees else corners
    if element.tag == "polygon":
        return around_pairs(point.split(",") for point in element.attrib["points"].split(";"))
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
        return around_ellipse(x, y, radius_x, radius_y, degrees)
    if element.tag == "mask":
        return to_corners(values("left", "top", "width", "height"), "xywh")
    if element.tag == "cuboid":
        return around(values(*_CUBOID))
    raise ValueError(f"<{element.tag}> is not a shape of CVAT")
