"""PASCAL VOC XML: one file for each image."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
from xml.parsers.expat import ErrorString

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from frcnn.data.formats.labels import Corners, Labels, LabelsBuilder, to_corners
from frcnn.data.formats.outlines import around, around_rotated
from frcnn.data.formats.text import EncodingError, LabelError, decode, flag, number, read_bytes

MAX_NESTING = 100
_DECLARATION = re.compile(rb"\s*<\?xml[^>]*?encoding\s*=\s*[\"']([\w.-]+)")
_BARE_AMPERSAND = re.compile(r"(<!\[CDATA\[.*?(?:\]\]>|\Z))|&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[0-9a-fA-F]+);)", re.S)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    corners: Corners
    difficult: bool
    rotated: bool


def read_voc(files: Sequence[str | None], box_format: str | None = None) -> Labels:
    """One image for each file; None stands for an image without one."""
    builder = LabelsBuilder("voc", box_format or "xyxy")
    for file in files:
        try:
            name, size, objects = _read_file(file, builder.labels.box_format) if file else ("", (0, 0), [])
        except LabelError as error:
            builder.labels.faults[builder.add_image("")] = error.reason
            continue
        image = builder.add_image(name, size)
        for each in objects:
            builder.add_box(image, builder.add_class(each.name), each.corners, ignored=each.difficult)
            if each.rotated:
                builder.labels.rotated[image] += 1
    return builder.build()


def _read_file(file: str, box_format: str) -> tuple[str, tuple[float, float], list[_Object]]:
    root = parse_xml(file)
    if root.tag != "annotation" and root.find("object") is None:
        raise LabelError(file, f"it is not VOC XML: its outer tag is <{root.tag}>, not <annotation>")
    objects = []
    for position, element in enumerate(root.iter("object"), 1):
        try:
            objects += _read_object(element, box_format)
        except ValueError as error:
            raise LabelError(file, f"object number {position}: {error}") from None
    if not objects and root.find(".//bndbox") is not None and root.find(".//object") is None:
        raise LabelError(file, "it has a <bndbox> but no <object>")
    try:
        size = number(root.findtext("size/height")), number(root.findtext("size/width"))
    except ValueError:
        size = 0, 0  # the image itself tells
    return (root.findtext("filename") or "").strip(), size, objects


def _read_object(element: Element, box_format: str) -> list[_Object]:
    """Only direct children count: <part> and <attributes> have names and boxes of their own."""
    name = " ".join((element.findtext("name") or "").split())
    boxes = element.findall("bndbox")
    if not name:
        if any(text.strip() for box in boxes for text in box.itertext()):
            raise ValueError("its <name> is missing or empty")
        return []
    if "\ufffd" in name:
        raise ValueError("its <name> is not UTF-8, and no other encoding is declared")
    difficult = flag(element.findtext("difficult"))
    shapes = [to_corners([number(box.findtext(tag, box.get(tag))) for tag in _CORNERS], box_format) for box in boxes]
    points = [number(each.text) for each in element.iterfind("polygon//*") if re.fullmatch(r"[xy]\d*", each.tag)]
    degrees = number(element.findtext("attributes/attribute[name='rotation']/value")) % 180
    if degrees > 0:
        shapes = [around_rotated(corners, degrees) for corners in shapes]
    return [_Object(name, corners, difficult, degrees > 0) for corners in shapes or [around(points)]]


def parse_xml(file: str) -> Element:
    """The document, with tags in lower case and without namespaces."""
    data = read_bytes(file)
    declaration = _DECLARATION.match(data)
    declared = declaration.group(1).decode().lower() if declaration else None
    try:
        text = decode(data, file, declared)
    except EncodingError:  # mostly in <path> or <folder>, which nobody reads
        text = data.decode(errors="replace")
    text = re.sub(r"\A(\s*)<\?xml[^>]*\?>", r"\1", text).rstrip("\x00\x1a")
    if "&" in text:
        text = _BARE_AMPERSAND.sub(lambda match: match.group(1) or "&amp;", text)
    parser = DefusedXMLParser(target=_ShallowTreeBuilder())
    try:
        parser.feed(text)
        return parser.close()
    except ParseError as error:
        line, column = error.position
        raise LabelError(
            file, f"malformed XML at line {line}, column {column + 1}: {ErrorString(error.code)}"
        ) from None
    except DefusedXmlException:
        raise LabelError(file, "it defines XML entities, which are refused for safety") from None
    except ValueError as error:
        raise LabelError(file, str(error)) from None


class _ShallowTreeBuilder(TreeBuilder):
    depth = 0

    def start(self, tag: str, attrs: dict[str, str]) -> Element:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        return super().start(tag.rpartition("}")[2].lower(), attrs)

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(tag)
