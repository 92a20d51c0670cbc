"""From a label file to its text, JSON, XML or rows, and from there to numbers, as tools and people write them."""

import csv
import io
import json
import math
import re
import stat
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError
from xml.parsers.expat import ErrorString

import chardet
import msgspec
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from frcnn.datasets.images import LFS_POINTER_REASON, LFS_POINTER_START
from frcnn.errors import UserError
from frcnn.files import head

MAX_LABEL_FILE_BYTES = 64 << 20  # one image's labels, a file of names or of settings
MAX_DATASET_FILE_BYTES = 16 << 30  # a whole split in one file
MAX_XML_NESTING = 100

_FOREIGN_WORDS = re.compile(rb'[A-Za-z]{0,20}[\x80-\xff][^\r\n\t"<>,;]{0,100}')
_NON_FINITE = re.compile(rb'("[^"\\]*+(?:\\.[^"\\]*+)*+")|-?Infinity|NaN')
_XML_ENCODING = re.compile(rb"\s*<\?xml[^>]*?encoding\s*=\s*[\"']([\w.-]+)")
_BARE_AMPERSAND = re.compile(r"(<!\[CDATA\[.*?(?:\]\]>|\Z))|&(?!(?:amp|lt|gt|quot|apos|#\d+|#x[0-9a-fA-F]+);)", re.S)
# What Windows means by these names.
_EAST_ASIAN = {"gb2312": "gb18030", "gbk": "gb18030", "shift-jis": "cp932", "euc-kr": "cp949", "big5": "cp950"}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[,.'’\s])\d{3}(?:(?P=mark)\d{3})*(?P<rest>(?!(?P=mark))[,.]\d+)?")


class LabelError(UserError):
    """A label file cannot be read."""

    def __init__(self, file: str | Path, reason: str, remedy: str = "Correct the file, or export it again.") -> None:
        super().__init__(file, reason, remedy)
        self.file, self.reason, self.remedy = file, reason, remedy

    def __str__(self) -> str:
        return f"Cannot read {self.file}: {self.reason}.\n{self.remedy}"


class Decoder:
    """The text of a dataset's files. Those that are not Unicode share one code page, so that their classes match."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding = encoding
        self.guessed_from: str | Path | None = None

    def read(self, file: str | Path, limit: int = MAX_LABEL_FILE_BYTES) -> str:
        return self.decode(read_bytes(file, limit), file)

    def lines(self, file: str | Path, limit: int = MAX_LABEL_FILE_BYTES) -> list[str]:
        """Each line without the white space around it."""
        return [line.strip().lstrip("\ufeff") for line in re.split(r"\r*\n|\r", self.read(file, limit))]

    def decode(self, data: bytes, file: str | Path) -> str:
        unicode_form = json.detect_encoding(data)
        try:
            return data.decode(unicode_form).rstrip("\x00\x1a")
        except UnicodeError:
            if unicode_form != "utf-8":
                raise LabelError(file, f"it starts as {unicode_form.upper()} text, but is damaged") from None
        if self.encoding is None:
            words = b"\n".join(dict.fromkeys(_FOREIGN_WORDS.findall(data)))  # tags and numbers mislead chardet
            self.encoding = chardet.detect(words, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"] or "utf-8"
            self.guessed_from = file
        return data.decode(self.encoding, errors="replace").rstrip("\x00\x1a")


def read_bytes(file: str | Path, limit: int = MAX_LABEL_FILE_BYTES) -> bytes:
    try:
        status = Path(file).stat()
        if not stat.S_ISREG(status.st_mode):
            raise LabelError(file, "it is not a regular file")
        if status.st_size > limit:
            raise LabelError(file, f"it is larger than the limit of {limit >> 20:,} MiB", "Split it into several.")
        data = Path(file).read_bytes()
    except OSError as error:
        raise LabelError(file, error.strerror or str(error), "Check the file and its permissions.") from None
    if data.startswith(LFS_POINTER_START):
        raise LabelError(file, LFS_POINTER_REASON, "Git LFS must be installed for that.")
    return data


def peek(file: Path, size: int = 4096) -> str:
    """The start of a file, good enough to tell its kind; empty if it cannot be opened."""
    data = head(file, size)
    return data.decode(json.detect_encoding(data), errors="replace")


def first_line(text: str) -> str:
    """The first that is neither empty nor a comment."""
    match = re.search(r"(?:^|(?<=\r))[ \t]*([^#\s][^\r\n]*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


def read_json(file: str | Path, decoder: Decoder, shape: Any, what: str, limit: int = MAX_LABEL_FILE_BYTES) -> Any:
    """The file's content as the type `shape`, which `what` describes to a user."""
    data = read_bytes(file, limit)
    if not (data.isascii() and data[-1:] not in b"\x00\x1a" and json.detect_encoding(data) == "utf-8"):
        data = decoder.decode(data, file).encode(errors="replace")  # most large files are spared this copy
    try:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(data, type=shape)
        if b"NaN" in data or b"Infinity" in data:  # which Python writes, though they are not JSON
            data = _NON_FINITE.sub(lambda match: match[1] or b"null", data)
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise LabelError(file, f"it is not {what} ({error})") from None
    except msgspec.DecodeError as error:
        reason, _, offset = str(error).removeprefix("JSON is malformed: ").removesuffix(")").partition(" (byte ")
        end = int(offset or len(data))
        line, column = 1 + data.count(b"\n", 0, end), end - data.rfind(b"\n", 0, end)
        raise LabelError(file, f"malformed JSON at line {line}, column {column}: {reason}") from None
    except RecursionError:
        raise LabelError(file, "it is nested too deeply; the limit is about 1,000 levels") from None


def json_items(file: Path, decoder: Decoder, what: str) -> Iterator[Any]:
    """The items of a long list, which are built one at a time."""
    return map(json_value, read_json(file, decoder, list[msgspec.Raw], what, MAX_DATASET_FILE_BYTES))


def json_value(text: msgspec.Raw | str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{quoted(text if isinstance(text, str) else bytes(text))} is not JSON ({error})") from None


def read_xml(file: str | Path, decoder: Decoder) -> Element:
    """The document, with tags in lower case and without namespaces."""
    return deque(xml_elements(file, decoder, MAX_LABEL_FILE_BYTES), maxlen=1).pop()


def xml_elements(file: str | Path, decoder: Decoder, limit: int = MAX_DATASET_FILE_BYTES) -> Iterator[Element]:
    """Each child of the root once it is complete, then the root. Clear a child to free its memory."""
    text = re.sub(r"\A(\s*)<\?xml[^>]*\?>", r"\1", _xml_text(file, decoder, limit))
    if "&" in text:
        text = _BARE_AMPERSAND.sub(lambda match: match[1] or "&amp;", text)
    depth = 0
    try:
        for event, element in iterparse(io.BytesIO(text.encode(errors="replace")), ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_NESTING:
                raise LabelError(file, f"it is nested deeper than the limit of {MAX_XML_NESTING} levels")
            if event == "end":
                element.tag = element.tag.rpartition("}")[2].lower()
                if depth <= 1:
                    yield element
    except ParseError as error:
        line, column = error.position
        reason = f"malformed XML at line {line}, column {column + 1}: {ErrorString(error.code)}"
        raise LabelError(file, reason) from None
    except DefusedXmlException:
        raise LabelError(file, "it defines XML entities, which are refused for safety") from None


def _xml_text(file: str | Path, decoder: Decoder, limit: int) -> str:
    """Tools write UTF-8 under any declaration. But 猫 in GBK is also è in UTF-8, and then the declaration is right."""
    data = read_bytes(file, limit)
    declaration = _XML_ENCODING.match(data)
    if declaration and not data.isascii():
        declared = declaration[1].decode().lower().replace("_", "-")
        may_be_east_asian = declared in _EAST_ASIAN and re.search("[\x80-\u07ff]", data.decode(errors="ignore"))
        for encoding in ["utf-8"] * (not may_be_east_asian) + [_EAST_ASIAN.get(declared, declared)]:
            with suppress(UnicodeError, LookupError):
                return data.decode(encoding).rstrip("\x00\x1a")
    return decoder.decode(data, file)


def csv_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that is not empty. ValueError if the text is no table."""
    lines = (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))
    reader = csv.reader(lines, delimiter=delimiter_of(text), skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip().lstrip("\ufeff") for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"malformed CSV at line {line}: {error}") from None


def delimiter_of(text: str) -> str:
    """Whichever gives the first lines the most cells. csv.Sniffer is misled by titles and by decimal commas."""

    def cells_with(delimiter: str) -> int:
        lengths = [0]
        with suppress(csv.Error):
            lengths += map(len, csv.reader(io.StringIO(text[: 1 << 16], newline=""), delimiter=delimiter))
        return sum(min(length, 6) for length in lengths)  # a row may have more decimal commas than cells

    return max(";\t,|", key=cells_with)


def number(value: object) -> float:
    """A number, also from text with a decimal point or comma. NaN if there is none; ValueError if it is other text."""
    if value is None:
        return math.nan
    if isinstance(value, str) and "_" not in value:
        with suppress(ValueError):
            return float(value)
        text = unicodedata.normalize("NFKC", value).strip().replace("\u2212", "-")
        if (grouped := _GROUPED.fullmatch(text)) and (grouped["rest"] or grouped["mark"] not in ",."):
            text = text.replace(grouped["mark"], "")
        with suppress(ValueError):
            return float(text.replace(",", ".")) if text else math.nan
    elif isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) < 1e300 else math.nan
    raise ValueError(f"{quoted(value)} is not a number")


def numbers(values: Iterable[object]) -> list[float]:
    """Those of one shape. ValueError where 1,140 could be either 1140 or 1.14."""
    values = list(values)
    if any(isinstance(each, str) and "," in each for each in values) and (text := with_thousands(values, ",")):
        raise ValueError(f"the comma in {quoted(text)} may mark thousands or decimals; write the number without it")
    return [number(each) for each in values]


def with_thousands(values: Iterable[object], mark: str) -> str | None:
    """A value such as 1,140, if all that have the mark are of that form and others lack it, as small numbers would."""
    example, is_lacking = None, False
    for text in (str(value).strip() for value in values):
        if mark not in text:
            is_lacking |= bool(text)
        elif not (grouped := _GROUPED.fullmatch(text)) or grouped["mark"] != mark:
            return None
        elif not grouped["rest"]:
            example = example or text
    return example if is_lacking else None


def is_number(text: str) -> bool:
    try:
        number(text)
    except ValueError:
        return False
    return bool(text.strip())


def flag(value: object) -> bool:
    """Yes or no, as tools spell it. ValueError if it is neither."""
    text = str(value).strip().lower()
    if text in ("", "0", "0.0", "0,0", "false", "no", "none", "null", "unspecified", "unknown"):
        return False
    if text in ("1", "1.0", "1,0", "true", "yes"):
        return True
    raise ValueError(f"{quoted(value)} is neither 0 nor 1")


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
