"""Cameras and live streams. A thread keeps up with the source, and whoever asks gets the newest frame."""

import itertools
import threading
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

from frcnn import terminal
from frcnn.inference.video import Frame, VideoError, VideoReader, upright

RETRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before a retry; it doubles each time
_STEADY = 30.0  # seconds of frames, after which earlier losses no longer count
_PATIENCE = 1.0  # seconds that closing waits for the thread, which a silent source holds until it times out


class LiveReader:
    """Takes over `connection`, and closes it."""

    def __init__(self, connection: VideoReader, *, every: int, retries: int) -> None:
        self._first, self._every, self._retries = connection, every, retries
        self._numbers, self._started, self._last_arrival = itertools.count(), 0.0, 0.0
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._newest: tuple[int, float, Any] | None = None
        self._failure: Exception | None = None

    def frames(self) -> Generator[Frame, None, None]:
        """Numbers count the dropped frames too, and times are those of arrival. Only a VideoError ends them."""
        thread = threading.Thread(target=self._read, daemon=True)
        thread.start()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._newest or self._failure)
                    newest, self._newest = self._newest, None
                if newest is None:
                    assert self._failure is not None
                    raise self._failure
                number, seconds, frame = newest
                yield Frame(number, seconds, upright(frame))
        finally:
            self._closed.set()
            thread.join(_PATIENCE)

    def _read(self) -> None:
        try:
            self._read_and_reconnect()
        except Exception as failure:
            with self._changed:
                self._failure = failure
                self._changed.notify()

    def _read_and_reconnect(self) -> None:
        connection: VideoReader | None = self._first
        losses = 0
        while not self._closed.is_set():
            began = time.perf_counter()
            try:
                self._follow(connection or VideoReader(self._first.source))
            except VideoError as error:
                connection, losses = None, 1 if self._last_arrival - began > _STEADY else losses + 1
                if losses > self._retries:
                    raise VideoError(f"{error} Gave up at retries={self._retries}.") from None
                pause = min(_FIRST_PAUSE * 2 ** min(losses - 1, 16), _LONGEST_PAUSE)
                if not self._closed.is_set():
                    terminal.warn(f"{error} Retry {losses} of {self._retries} in {pause:g} s.")
                self._closed.wait(pause)

    def _follow(self, connection: VideoReader) -> None:
        with closing(connection):
            for frame in connection.arriving():
                if self._closed.is_set():
                    return
                number, self._last_arrival = next(self._numbers), time.perf_counter()
                self._started = self._started if number else self._last_arrival
                if number % self._every == 0:
                    with self._changed:
                        self._newest = number, self._last_arrival - self._started, frame
                        self._changed.notify()
