"""JSON, XML and CSV as tools and people write them, each within the limits on size and nesting."""

import csv
import io
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
from xml.parsers.expat import ErrorString

import msgspec
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, MAX_LABEL_FILE_BYTES, Decoder, LabelError, read_bytes

MAX_XML_NESTING = 100
_NON_FINITE = re.compile(r'("[^"\\]*+(?:\\.[^"\\]*+)*+")|-?Infinity|NaN')
_DECLARATION = re.compile(rb"\s*<\?xml[^>]*?encoding\s*=\s*[\"']([\w.-]+)")
_BARE_AMPERSAND = re.compile(r"(<!\[CDATA\[.*?(?:\]\]>|\Z))|&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[0-9a-fA-F]+);)", re.S)
# What Windows means by these names.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "shift-jis": "cp932", "euc-kr": "cp949", "big5": "cp950"}
_XML_CHUNK = 1 << 20


def read_json(file: str | Path, decoder: Decoder, shape: Any, what: str, limit: int = MAX_LABEL_FILE_BYTES) -> Any:
    """The file's content as the type `shape`, which `what` describes to a user."""
    data = read_bytes(file, limit)
    try:
        try:
            return msgspec.json.decode(data, type=shape)
        except msgspec.ValidationError:
            if json.detect_encoding(data) == "utf-8":
                raise
        except (msgspec.DecodeError, UnicodeError):
            pass
        return _parse_leniently(decoder.decode(data, file), shape)
    except msgspec.ValidationError as error:
        raise LabelError(file, f"it is not {what} ({error})") from None
    except json.JSONDecodeError as error:
        raise LabelError(file, f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise LabelError(file, f"malformed JSON: {error}") from None
    except RecursionError:
        raise LabelError(file, "it is nested too deeply; the limit is about 1,000 levels") from None


def json_items(file: Path, decoder: Decoder, what: str) -> Iterator[Any]:
    """The items of a long list, which are built one at a time."""
    for raw in read_json(file, decoder, list[msgspec.Raw], what, MAX_DATASET_FILE_BYTES):
        yield json_value(raw, file, decoder)


def json_value(raw: msgspec.Raw, file: Path, decoder: Decoder) -> Any:
    """A part that `read_json` has stepped over, without a look at its text."""
    try:
        return json.loads(decoder.decode(bytes(raw), file))
    except (ValueError, RecursionError):
        raise LabelError(file, "it is nested too deeply, or holds an endless number") from None


def _parse_leniently(text: str, shape: Any) -> Any:
    """Takes the NaN and Infinity that Python writes into JSON, and finds the line of a real fault."""
    if "NaN" in text or "Infinity" in text:
        text = _NON_FINITE.sub(lambda match: match.group(1) or "null", text)
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        json.loads(text, object_hook=lambda _: None)
        raise


def read_xml(file: str | Path, decoder: Decoder) -> Element:
    """The document, with tags in lower case and without namespaces."""
    return deque(xml_elements(file, decoder, MAX_LABEL_FILE_BYTES), maxlen=1).pop()


def xml_elements(file: str | Path, decoder: Decoder, limit: int = MAX_DATASET_FILE_BYTES) -> Iterator[Element]:
    """Each child of the root once it is complete, then the root. Clear a child to free its memory."""
    text = re.sub(r"\A(\s*)<\?xml[^>]*\?>", r"\1", _xml_text(file, decoder, limit)).rstrip("\x00\x1a")
    if "&" in text:
        text = _BARE_AMPERSAND.sub(lambda match: match.group(1) or "&amp;", text)
    builder = _ShallowTreeBuilder()
    parser = DefusedXMLParser(target=builder)
    try:
        for start in range(0, len(text), _XML_CHUNK):
            parser.feed(text[start : start + _XML_CHUNK])
            yield from builder.take_children()
        root = parser.close()
    except ParseError as error:
        line, column = error.position
        reason = f"malformed XML at line {line}, column {column + 1}: {ErrorString(error.code)}"
        raise LabelError(file, reason) from None
    except DefusedXmlException:
        raise LabelError(file, "it defines XML entities, which are refused for safety") from None
    except ValueError as error:
        raise LabelError(file, str(error)) from None
    yield from builder.take_children()
    yield root


def _xml_text(file: str | Path, decoder: Decoder, limit: int) -> str:
    """Tools write UTF-8 under any declaration. But 猫 in GBK is also è in UTF-8, and then the declaration is right."""
    data = read_bytes(file, limit)
    declaration = _DECLARATION.match(data)
    if declaration and not data.isascii():
        declared = declaration[1].decode().lower().replace("_", "-")
        may_be_east_asian = declared in _SUPERSETS and re.search("[\x80-\u07ff]", data.decode(errors="ignore"))
        for encoding in ["utf-8"] * (not may_be_east_asian) + [_SUPERSETS.get(declared, declared)]:
            with suppress(UnicodeError, LookupError):
                return data.decode(encoding)
    return decoder.decode(data, file)


class _ShallowTreeBuilder(TreeBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._depth = 0
        self._children: list[Element] = []

    def start(self, tag: str, attrs: dict[str, str]) -> Element:
        self._depth += 1
        if self._depth > MAX_XML_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_XML_NESTING} levels")
        return super().start(tag.rpartition("}")[2].lower(), attrs)

    def end(self, tag: str) -> Element:
        element = super().end(tag)
        self._depth -= 1
        if self._depth == 1:
            self._children.append(element)
        return element

    def take_children(self) -> list[Element]:
        children, self._children = self._children, []
        return children


def csv_rows(file: Path, decoder: Decoder) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty."""
    text = decoder.read(file, MAX_DATASET_FILE_BYTES)
    try:
        yield from rows_in(text.rstrip("\x1a"))
    except csv.Error as error:
        raise LabelError(file, f"malformed CSV: {error}") from None


def rows_in(text: str) -> Iterator[tuple[int, list[str]]]:
    """Cells are parted by whichever of comma, semicolon and tab gives the first lines the most of them."""
    start = text[: 1 << 16]

    def cells_with(delimiter: str) -> int:
        lengths = [0]
        with suppress(csv.Error):
            lengths += (len(row) for row in csv.reader(io.StringIO(start, newline=""), delimiter=delimiter))
        return sum(min(length, 6) for length in lengths)  # with decimal commas, a row may have more of those

    lines = (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))
    reader = csv.reader(lines, delimiter=max(";\t,", key=cells_with), skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells
