"""Terminal output. Users' text stays text: no markup is interpreted and control characters are shown escaped."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console

# Notebooks and CI set FORCE_COLOR, and do show colours. They cannot redraw a bar.
_CAN_REDRAW = sys.stdout is not None and sys.stdout.isatty()
console = Console(
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
    force_jupyter=False,
    force_interactive=None if _CAN_REDRAW else False,
)
# Everything said is also logged here, so that a run can keep it in train.log.
log = logging.getLogger("frcnn")
log.setLevel(logging.INFO)
log.addHandler(logging.NullHandler())
log.propagate = False

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape what would steer a terminal or fail to encode; newlines stay."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def say(message: str, style: str | None = None) -> None:
    text = printable(message)
    log.info(text)
    console.print(text.encode(console.encoding, "backslashreplace").decode(console.encoding), style=style)


def warn(message: str) -> None:
    say(f"warning: {message}", style="yellow")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("x", "s")) else "s")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def aligned(line: list[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        return "  ".join([line[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], line[1:], strict=True))])

    return "\n".join(map(aligned, lines))


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    """Work goes on when stdout or stderr can no longer be written: a pipe's reader has left, or the terminal closed."""
    outer = sys.stdout, sys.stderr
    streams: list[Any] = [stream and _Expendable(stream) for stream in outer]
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        for stream in filter(None, streams):
            stream.flush()  # or Python would fail at that as it exits, and change the exit status
        sys.stdout, sys.stderr = outer


class _Expendable:
    """A stream that turns into the null device when writing to it fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._give_up(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning("warning: the output cannot be written (%s); the work goes on without it.", error.strerror)
        with suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), self._stream.fileno())
