"""A progress bar for work outside training: drawn in a terminal, and elsewhere a plain line now and then."""

import time

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from frcnn import terminal

_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 10


class Bar:
    """`total` is None where the end is not known; it may change on the way. An `inner` bar only ever writes lines."""

    def __init__(self, title: str, *, total: int | None, unit: str = "images", inner: bool = False) -> None:
        self.total, self._shown = total, time.monotonic()
        self._is_drawn = terminal.console.is_interactive and not inner
        self._status = [MofNCompleteColumn(), TextColumn(f"{{task.fields[rate]:.1f}} {unit}/s"), TimeRemainingColumn()]
        columns = [TextColumn("{task.description}", markup=False), BarColumn(24), *self._status]
        self._progress = Progress(
            *columns, console=terminal.console, auto_refresh=False, transient=True, disable=not self._is_drawn
        )
        self._task = self._progress.add_task(title, total=total, rate=0.0)

    def __enter__(self) -> "Bar":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_drawn:
            self._progress.stop()

    def advance(self) -> None:
        self._progress.advance(self._task)
        if time.monotonic() - self._shown < (_REDRAW_SECONDS if self._is_drawn else _LINE_SECONDS):
            return
        self._shown, (task,) = time.monotonic(), self._progress.tasks
        task.total = self.total
        self._progress.update(self._task, rate=task.completed / (task.elapsed or 1), refresh=self._is_drawn)
        if not self._is_drawn:
            terminal.say("  ".join([task.description, *(str(column(task)) for column in self._status)]))
