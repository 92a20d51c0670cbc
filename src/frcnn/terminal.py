"""Terminal output. Users' text stays text: no markup is interpreted and control characters are shown escaped."""

import logging
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self, TextIO

from rich.cells import cell_len
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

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

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 15
_PACE_SECONDS = 30  # how far back a bar looks to tell the speed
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


def first_few(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def gib(size: float) -> str:
    """Bytes of memory or disk."""
    return f"{size / 2**30:.1f} GiB"


def pace(per_second: float, seconds_left: float | None, unit: str = "images") -> str:
    left = "" if seconds_left is None else f"  {timedelta(seconds=round(seconds_left))} left"
    return f"{per_second:.1f} {unit}/s{left}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def aligned(line: list[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        return "  ".join([line[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], line[1:], strict=True))])

    return "\n".join(map(aligned, lines))


class Bar:
    """The progress of any command: drawn in a terminal, and elsewhere a plain line now and then.

    Count with `advance`, or word the state yourself with `show`. `total` is None where the end is not known, and may
    change on the way. An `inner` bar only ever writes lines, so it can run inside another.
    """

    def __init__(self, title: str = "", *, total: int | None = None, unit: str = "images", inner: bool = False) -> None:
        self.title, self.total, self.done, self._unit = title, total, 0, unit
        # Redrawn by hand: a drawing thread would take time from the work, and be forked into loader workers.
        is_drawn = console.is_interactive and not inner
        self._live = Live(console=console, auto_refresh=False, transient=True) if is_drawn else None
        self._drawn_at = self._written_at = time.monotonic()
        self._counts = deque([(self._drawn_at, 0)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._live:
            self._live.stop()

    @property
    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._written_at >= _LINE_SECONDS or bool(self._live and now - self._drawn_at >= _REDRAW_SECONDS)

    def advance(self, count: int = 1) -> None:
        self.done += count
        if not self.is_due:
            return
        now = time.monotonic()
        while len(self._counts) > 1 and now - self._counts[1][0] > _PACE_SECONDS:
            self._counts.popleft()
        since, done_then = self._counts[0]
        self._counts.append((now, self.done))
        speed = (self.done - done_then) / max(now - since, 1e-9)
        if self.total and self.total >= self.done and speed:
            status = pace(speed, (self.total - self.done) / speed, self._unit)
            self.show(f"{self.title}  {self.done}/{self.total}", self.done / self.total, status)
        else:
            self.show(f"{self.title}  {self.done}", None, pace(speed, None, self._unit))

    def say(self, message: str) -> None:
        """A line that stays, and so takes the place of the next one that would be due."""
        self._written_at = time.monotonic()
        say(message)

    def show(self, title: str, share: float | None, status: str = "", detail: str = "", *, line: bool = False) -> None:
        """Ask `is_due` first. With `line`, it is also written if it is not time for a line yet."""
        self._drawn_at = time.monotonic()
        if line or self._drawn_at - self._written_at >= _LINE_SECONDS:
            self._written_at = self._drawn_at
            write = log.info if self._live else say
            write("  ".join(filter(None, [title, detail, status])))
        if self._live:
            row = Table.grid(padding=(0, 2))
            bar = ProgressBar(total=None if share is None else 1.0, completed=share or 0, width=20)
            row.add_row(Text(printable(title)), bar, Text(status))
            self._live.start()
            self._live.update(Group(row, Text(detail, style="dim")) if detail else row, refresh=True)


@contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    """Work goes on when stdout or stderr can no longer be written: a pipe's reader has left, or the terminal closed."""
    outer = sys.stdout, sys.stderr
    streams: list[Any] = [stream and _FailSafeStream(stream) for stream in outer]
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        for stream in filter(None, streams):
            stream.flush()  # or Python would fail at that as it exits, and change the exit status
        sys.stdout, sys.stderr = outer


class _FailSafeStream:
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
