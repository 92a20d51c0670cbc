"""Cameras and live streams. A thread keeps up with the source, and whoever asks gets the newest frame."""

import math
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from typing import Any

from frcnn import terminal
from frcnn.inference.video import Frame, VideoError, VideoReader

RETRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before a retry; it doubles each time
_STEADY = 30.0  # seconds of frames, after which earlier losses no longer count
_PATIENCE = 1.0  # seconds that closing waits for the thread, which a silent source holds until it times out
_WARM_UP = 1.0  # seconds by which the model may lag behind a segmented stream
_REPLAYED = 60.0  # seconds of old segments with which a new connection may start
_MAC_RATES = ("30", "30000/1001", "25", "60", "24", "20", "15")  # frames a second, the commonest first
_SECONDS_WITHOUT_FRAME = 10


def camera_device(index: int) -> tuple[str, str]:
    """FFmpeg's name for a camera on this system, and the driver that opens it."""
    drivers = {"darwin": "avfoundation", "win32": "vfwcap"}
    return (str(index), drivers[sys.platform]) if sys.platform in drivers else (f"/dev/video{index}", "v4l2")


class CameraReader(VideoReader):
    """macOS refuses any rate but the highest of one of the camera's modes, and does not wait for the next frame."""

    def __init__(self, source: int) -> None:
        self._device, self._driver = camera_device(source)
        self._accepted_rate: Fraction | None = None
        super().__init__(source)
        self.rate = self._accepted_rate or self.rate  # a Mac's stream claims a million
        self.is_live = True

    def _open(self, retries: int) -> Any:
        if self._driver != "avfoundation":
            return self._av.open(self._device, format=self._driver)
        for rate in _MAC_RATES:
            with suppress(OSError):  # a refused rate is the same input/output error as any other fault
                self._accepted_rate = Fraction(rate)
                return self._av.open(self._device, format=self._driver, options={"framerate": rate})
        raise ValueError(
            "it is absent or in use, or this terminal may not use it (System Settings, Privacy & Security, Camera)"
        )

    def _packets(self) -> Iterator[Any]:
        deadline = time.monotonic() + _SECONDS_WITHOUT_FRAME
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                for packet in self._container.demux(self._stream):
                    yield packet
                    deadline = time.monotonic() + _SECONDS_WITHOUT_FRAME
                return
            time.sleep(0.005)
        raise ValueError(f"it has sent no frame for {_SECONDS_WITHOUT_FRAME} s")


class LiveReader:
    """Takes over `connection`, and closes it.

    A frame that was not taken gives way to the next as soon as that arrives. HLS sends seconds of frames at once, so
    there it gives way only when the next is due to be shown.
    """

    def __init__(self, connection: VideoReader, *, every: int, retries: int) -> None:
        self._first, self._every, self._retries = connection, every, retries
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._newest: Frame | None = None
        self._failure: Exception | None = None
        self._has_ended = False
        self._count = self._dropped = 0
        self._started = self._last_arrival = self._seconds = 0.0
        self._last_stated = -math.inf  # the time of the latest frame, on the source's clock

    def frames(self) -> Generator[Frame, None, None]:
        """Numbers count the dropped frames too."""
        thread = threading.Thread(target=self._read, daemon=True)
        thread.start()
        try:
            while frame := self._take():
                yield frame
            if self._failure:
                raise self._failure
        finally:
            self._closed.set()
            with self._changed:
                self._changed.notify()
            thread.join(_PATIENCE)
            if self._dropped:
                terminal.say(f"Dropped {self._dropped:,} of {self._count:,} frames of {self._first.name} to keep up.")

    def _take(self) -> Frame | None:
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self._has_ended)
            frame, self._newest = self._newest, None
            self._changed.notify()
        return frame

    def _offer(self, frame: Frame, due: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._newest or self._closed.is_set(), due - time.perf_counter())
            self._dropped += self._newest is not None and not self._closed.is_set()
            self._newest = frame
            self._changed.notify()

    def _read(self) -> None:
        try:
            self._read_and_reconnect()
        except Exception as failure:
            self._failure = failure
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    def _read_and_reconnect(self) -> None:
        connection: VideoReader | None = self._first
        losses = 0
        while not self._closed.is_set():
            began = time.perf_counter()
            try:
                self._follow(connection or self._reconnect())
                return
            except VideoError as error:
                connection, losses = None, 1 if self._last_arrival - began > _STEADY else losses + 1
                if losses > self._retries:
                    raise VideoError(f"{error} Gave up at retries={self._retries}.") from None
                pause = min(_FIRST_PAUSE * 2 ** min(losses - 1, 16), _LONGEST_PAUSE)
                if not self._closed.is_set():
                    terminal.warn(f"{error} Retry {losses} of {self._retries} in {pause:g} s.")
                self._closed.wait(pause)

    def _reconnect(self) -> VideoReader:
        source = self._first.source
        return CameraReader(source) if isinstance(source, int) else VideoReader(source)

    def _follow(self, connection: VideoReader) -> None:
        """Returns once it is closed, or a broadcast is over."""
        seen, due, is_first = self._last_stated, 0.0, True
        replayed_from = seen - _REPLAYED if connection.is_live else -math.inf
        with closing(connection):
            for frame in connection.decoded():
                if self._closed.is_set():
                    return
                if connection.is_segmented and replayed_from < frame.seconds <= seen:
                    continue
                now = self._last_arrival = time.perf_counter()
                self._started = self._started if self._count else now
                if not connection.is_segmented:
                    self._seconds = now - self._started
                elif is_first:
                    self._seconds = max(now - self._started, self._seconds + bool(self._count) / connection.rate)
                    due = now + _WARM_UP
                else:
                    step = min(frame.seconds - self._last_stated, _REPLAYED)
                    self._seconds, due = self._seconds + step, max(due + step, now)
                number, self._count = self._count, self._count + 1
                self._last_stated, is_first = frame.seconds, False
                if number % self._every == 0:
                    self._offer(frame._replace(number=number, seconds=self._seconds), due)
        if not (connection.is_segmented and self._is_over()):
            raise VideoError(f"Cannot read {connection.name}: it has stopped sending.")

    def _is_over(self) -> bool:
        """A playlist gets a duration when its broadcast ends."""
        with closing(self._reconnect()) as connection:
            return not connection.is_live
