"""Reading label files as people save them: any encoding, any line ending, either decimal mark."""

import codecs
import math
import re
import stat
from pathlib import Path

from frcnn.errors import UserError

MAX_LABEL_FILE_BYTES = 64 << 20  # one image's labels, a file of names or of settings
MAX_DATASET_FILE_BYTES = 16 << 30  # a whole split in one file
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What Windows means by these names.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "shift-jis": "cp932", "euc-kr": "cp949", "big5": "cp950"}


class LabelError(UserError):
    """A label file cannot be read."""

    def __init__(self, file: str | Path, reason: str, remedy: str = "Correct the file, or export it again.") -> None:
        super().__init__(file, reason, remedy)
        self.file, self.reason, self.remedy = file, reason, remedy

    def __str__(self) -> str:
        return f"Cannot read {self.file}: {self.reason}.\n{self.remedy}"


class EncodingError(LabelError):
    """The encoding is not declared, and cannot be guessed."""


def read_bytes(file: str | Path, limit: int = MAX_LABEL_FILE_BYTES) -> bytes:
    try:
        status = Path(file).stat()
        if not stat.S_ISREG(status.st_mode):
            raise LabelError(file, "it is not a regular file")
        if status.st_size > limit:
            raise LabelError(file, f"it is larger than the limit of {limit >> 20:,} MiB", "Split it into several.")
        return Path(file).read_bytes()
    except OSError as error:
        raise LabelError(file, error.strerror or str(error), "Check the file and its permissions.") from None


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark, or the zero bytes of unmarked UTF-16, show."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    if len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return None


def decode(data: bytes, file: str | Path, declared: str | None = None) -> str:
    """UTF-8 unless the file says otherwise. Text that is neither is taken as Windows-1252 if it looks Western."""
    marked = marked_encoding(data)
    for encoding in [marked] if marked else _likely_encodings(data, declared):
        try:
            return data.decode(encoding)
        except UnicodeError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        except LookupError:
            raise LabelError(file, f"its encoding {encoding!r} is unknown", "Save it as UTF-8.") from None
    # Western accents stand among ASCII letters; other scripts come in runs, and guessing them would garble names.
    if not marked and not re.search(rb"[\x80-\xff]{3}|(?<![A-Za-z])[\x80-\xff]{2}(?![a-z])", data):
        return data.decode("cp1252", errors="replace")
    raise EncodingError(file, f"line {line} is not {encoding.upper()} text", "Save it as UTF-8.")


def _likely_encodings(data: bytes, declared: str | None) -> list[str]:
    """Tools write UTF-8 under any declaration. But 猫 in GBK is also è in UTF-8, and then the declaration is right."""
    if declared is None:
        return ["utf-8"]
    declared = _SUPERSETS.get(declared.replace("_", "-"), declared)
    could_be_east_asian = re.search("[\x80-\u07ff]", data.decode(errors="ignore"))
    return [declared, "utf-8"] if declared in _SUPERSETS.values() and could_be_east_asian else ["utf-8", declared]


def read_lines(file: str | Path, limit: int = MAX_LABEL_FILE_BYTES) -> list[str]:
    """Each line without the white space around it."""
    text = decode(read_bytes(file, limit), file).rstrip("\x1a")
    return [line.strip().lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text)]


def peek(file: Path, size: int = 4096) -> str:
    """The start of a file, good enough to tell its kind; empty if it cannot be opened."""
    try:
        if not file.is_file():
            return ""
        with file.open("rb") as stream:
            data = stream.read(size)
    except OSError:
        return ""
    return data.decode(marked_encoding(data) or "utf-8", errors="replace")


def number(value: object) -> float:
    """A number, also from text with a decimal point or comma. NaN if there is none; ValueError if it is other text."""
    if value is None:
        return math.nan
    if isinstance(value, str):
        text = value.strip().replace(",", ".").replace("\u2212", "-")
        if "_" not in text:
            try:
                return float(text) if text else math.nan
            except ValueError:
                pass
    elif isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) if abs(value) < 1e300 else math.nan
    raise ValueError(f"{quoted(value)} is not a number")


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
