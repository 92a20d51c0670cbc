"""Requests to stop, from a signal or the time limit. They are only noted here; a run acts on them at a safe point."""

import os
import signal
import time
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, Trainer

from frcnn.config.rules import seconds
from frcnn.errors import Stopped
from frcnn.hardware.launch import listen

_ECHO_SECONDS = 0.05  # wrappers such as `timeout` deliver one interrupt twice


class StopRequests(Callback):
    """It leaves its handlers in place: fit inside `handlers_restored`."""

    def __init__(self, max_time: Any) -> None:
        self._allowed = None if max_time is None else seconds(max_time)
        self._started = time.monotonic()
        self._interrupted_at: float | None = None
        self._speaks = self._gave_up = False
        self.signal: int | None = None

    def is_out_of_time(self) -> bool:
        return self._allowed is not None and time.monotonic() - self._started >= self._allowed

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        self._speaks = trainer.is_global_zero
        listen(self._note)

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        listen(self._note)  # by now Lightning has put in a SIGTERM handler of its own, which exits without saving

    def _note(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number
        if number != signal.SIGINT or self._gave_up:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._tell("Stopping at the next safe point. Press Ctrl-C again to exit at once, without saving.")
        elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
            self._gave_up = True
            self._tell("Exiting at once. The run can be resumed from its last save, with ckpt_path=last.")
            raise Stopped(number, saved=False)

    def _tell(self, message: str) -> None:
        """Past Python's buffers: the signal may have come in the middle of a write."""
        if self._speaks:
            show_cursor = "\x1b[?25h" if os.isatty(2) else ""
            with suppress(OSError):
                os.write(2, f"\n{message}\n{show_cursor}".encode())
