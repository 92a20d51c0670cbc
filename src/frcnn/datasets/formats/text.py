"""Reading label files as people save them: any encoding, any line ending, either decimal mark."""

import json
import math
import re
import stat
from itertools import islice
from pathlib import Path

import chardet

from frcnn.datasets.images import LFS_POINTER_REASON, LFS_POINTER_START
from frcnn.errors import UserError

MAX_LABEL_FILE_BYTES = 64 << 20  # one image's labels, a file of names or of settings
MAX_DATASET_FILE_BYTES = 16 << 30  # a whole split in one file
_FOREIGN_WORDS = re.compile(rb'[A-Za-z]{0,20}[\x80-\xff][^\r\n"<>]{0,100}')
_MOST_SAMPLES = 2000  # files, and words in each, that an encoding is guessed from


class LabelError(UserError):
    """A label file cannot be read."""

    def __init__(self, file: str | Path, reason: str, remedy: str = "Correct the file, or export it again.") -> None:
        super().__init__(file, reason, remedy)
        self.file, self.reason, self.remedy = file, reason, remedy

    def __str__(self) -> str:
        return f"Cannot read {self.file}: {self.reason}.\n{self.remedy}"


class Decoder:
    """The text of a dataset's files. Those that are not Unicode share one encoding, which is guessed unless given."""

    def __init__(self, encoding: str | None = None) -> None:
        self.encoding = encoding
        self.guessed_from: str | Path | None = None

    def read(self, file: str | Path, limit: int = MAX_LABEL_FILE_BYTES) -> str:
        return self.decode(read_bytes(file, limit), file)

    def lines(self, file: str | Path, limit: int = MAX_LABEL_FILE_BYTES) -> list[str]:
        """Each line without the white space around it."""
        return [line.strip().lstrip("\ufeff") for line in re.split(r"\r*\n|\r", self.read(file, limit).rstrip("\x1a"))]

    def decode(self, data: bytes, file: str | Path) -> str:
        unicode_form = json.detect_encoding(data)
        try:
            return data.decode(unicode_form)
        except UnicodeError:
            if unicode_form != "utf-8":
                raise LabelError(file, f"it starts as {unicode_form.upper()} text, but is damaged") from None
        if self.encoding is None:
            guess = chardet.detect(_sample(data, Path(file)), encoding_era=chardet.EncodingEra.MODERN_WEB)
            self.encoding, self.guessed_from = guess["encoding"] or "utf-8", file
        return data.decode(self.encoding, errors="replace")


def _sample(data: bytes, file: Path) -> bytes:
    """The words that are not ASCII, also from the like files beside it: one image's labels are too few to tell."""
    contents = [data, *(_start(each, 1 << 16) for each in sorted(file.parent.glob(f"*{file.suffix}"))[:_MOST_SAMPLES])]
    words = (match[0] for content in contents for match in islice(_FOREIGN_WORDS.finditer(content), _MOST_SAMPLES))
    return b"\n".join(word for word in dict.fromkeys(words) if "\ufffd" in word.decode(errors="replace"))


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
    data = _start(file, size)
    return data.decode(json.detect_encoding(data), errors="replace")


def _start(file: Path, size: int) -> bytes:
    try:
        if not file.is_file():
            return b""
        with file.open("rb") as stream:
            return stream.read(size)
    except OSError:
        return b""


def first_line(text: str) -> str:
    """The first that is neither empty nor a comment."""
    match = re.search(r"(?:^|(?<=\r))[ \t]*([^#\s][^\r\n]*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


def is_number(text: str) -> bool:
    try:
        number(text)
    except ValueError:
        return False
    return bool(text.strip())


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
