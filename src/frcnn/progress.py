"""A progress bar for work outside training: drawn in a terminal, and elsewhere a plain line now and then."""

import math
import time
from datetime import timedelta

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from frcnn import console

_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 10


class Bar:
    """`total` is None where the end is not known; it may change on the way."""

    def __init__(self, title: str, *, total: int | None) -> None:
        self.title, self.total, self.done = title, total, 0
        self._started = self._shown = time.monotonic()
        self._live = Live(console=console.terminal, auto_refresh=False, transient=True)

    def __enter__(self) -> "Bar":
        if console.terminal.is_terminal:
            self._live.start()
            self._show()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def advance(self) -> None:
        self.done += 1
        if time.monotonic() - self._shown >= (_REDRAW_SECONDS if self._live.is_started else _LINE_SECONDS):
            self._show()

    def _show(self) -> None:
        self._shown = time.monotonic()
        rate = self.done / max(self._shown - self._started, 1e-9)
        status = f"{self.done}/{self.total or '?'}  {rate:.1f} images/s"
        if self.total and rate:
            status += f"  {timedelta(seconds=math.ceil(max(0, self.total - self.done) / rate))} left"
        if self._live.is_started:
            row = Table.grid(padding=(0, 2))
            row.add_row(Text(self.title), ProgressBar(self.total, self.done, width=24), Text(status))
            self._live.update(row, refresh=True)
        else:
            console.say(f"{self.title}  {status}")
