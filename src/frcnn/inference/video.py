"""Reading frames from video files, cameras and addresses, and writing a video that common players open."""

import contextlib
import sys
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from PIL import Image

from frcnn.addresses import Address, masked
from frcnn.errors import UserError, import_extra
from frcnn.inference.mac_camera import MacCamera

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mts", ".m2ts", ".3gp", ".ogv"}
)
_USUAL_RATE = Fraction(25)  # frames a second, where a source does not say
_TIMEOUT = 10  # seconds without an answer from a server
_TICK = Fraction(1, 60_000)  # seconds; divides the frame times of all common rates


class VideoError(UserError):
    """A video or camera cannot be read, or not to its end."""


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float  # since the first frame
    picture: Image.Image  # upright RGB


class VideoReader:
    """The frames of a file, an address, or the camera with this index. Any failure to read is a VideoError."""

    def __init__(self, source: Path | Address | int, *, retries: int = 0) -> None:
        self._av, self.source = import_extra("av", extra="video"), source
        self._name = f"camera {source}" if isinstance(source, int) else f"the video {source}"
        # Before version 19, which has no such option, PyAV refuses a title that is not UTF-8.
        any_title = {"metadata_errors": "replace"} if int(self._av.__version__.split(".")[0]) < 19 else {}
        with self._explained():
            if isinstance(source, int):
                device, driver = camera_device(source)
                is_mac = driver == "avfoundation"
                self._container = MacCamera(self._av, device) if is_mac else self._av.open(device, format=driver)
            elif isinstance(source, Address):
                options = _network_options(source, retries)
                self._container = self._av.open(source.url, container_options=options, timeout=_TIMEOUT, **any_title)
            else:  # absolute, so that a colon in the name is not taken for a protocol
                self._container = self._av.open(str(source.absolute()), **any_title)
        if not self._container.streams.video:
            self.close()
            raise VideoError(f"Cannot read {self._name}: it holds no pictures.")
        self._stream = self._container.streams.video[0]
        stated = self._container.rate if isinstance(self._container, MacCamera) else self._stream.average_rate
        self.rate: Fraction = stated or self._stream.guessed_rate or _USUAL_RATE
        self.length: int | None = self._stream.frames or None
        self.is_live = isinstance(source, int) or (isinstance(source, Address) and not self._has_end())

    def frames(self, every: int = 1) -> Iterator[Frame]:
        start, time, number = 0.0, 0.0, -1
        with self._explained():
            for number, frame in enumerate(self._container.decode(self._stream)):
                time = float(number / self.rate) if frame.time is None else frame.time
                start = start if number else time
                if number % every == 0:
                    yield Frame(number, time - start, upright(frame))
        if number < 0:
            raise VideoError(f"Cannot read {self._name}: no frame of it can be decoded.")
        # A file that was cut short just ends. Healthy ones may also hold a few frames less than they announce.
        announced = self._announced_seconds()
        if number + 1 != self.length and time - start + 2 / self.rate < 0.9 * announced:
            raise VideoError(f"Cannot read all of {self._name}: it ends at {time - start:.1f} s of {announced:.1f} s.")

    def arriving(self) -> Iterator[Any]:
        """A live source's frames as PyAV has them. It should never end, so that is an error too."""
        with self._explained():
            for packet in self._container.demux(self._stream):
                with contextlib.suppress(self._av.InvalidDataError):  # the next key frame mends what a network broke
                    yield from packet.decode()
        raise VideoError(f"Cannot read {self._name}: it has stopped sending.")

    def close(self) -> None:
        self._container.close()

    def _has_end(self) -> bool:
        return bool(self._container.duration) or (self._container.size or 0) > 0

    def _announced_seconds(self) -> float:
        if self.length:
            return float(self.length / self.rate)
        alone = len(self._container.streams) == 1  # sound may go on after the last frame
        return (self._container.duration or 0) / self._av.time_base if alone else 0.0

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._av.ExitError:
            raise VideoError(f"Cannot read {self._name}: it has not answered for {_TIMEOUT} s.") from None
        except (self._av.FFmpegError, ValueError) as error:
            reason = getattr(error, "strerror", None) or masked(str(error))
            raise VideoError(f"Cannot read {self._name}: {reason}.") from None


def upright(frame: Any) -> Image.Image:
    """Phones store a turned picture and say how to show it."""
    picture: Image.Image = frame.to_image()
    return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture


def _network_options(address: Address, retries: int) -> dict[str, str]:
    """Only those of the address's protocol: PyAV warns of the others."""
    options = {"analyzeduration": "500000"}  # microseconds; a live source's frames queue up meanwhile
    if address.url.startswith("rtsp"):
        return options | {"rtsp_flags": "prefer_tcp"}  # UDP loses packets, and few firewalls pass it
    return options | {"reconnect": "1", "reconnect_max_retries": str(retries)}  # a file goes on where it broke off


def camera_device(index: int) -> tuple[str, str]:
    """FFmpeg's name for a camera on this system, and the driver that opens it."""
    drivers = {"darwin": "avfoundation", "win32": "vfwcap"}
    return (str(index), drivers[sys.platform]) if sys.platform in drivers else (f"/dev/video{index}", "v4l2")


class VideoWriter:
    """An MP4 file whose frames keep their times. The first frame sets the size, and enters `file`."""

    def __init__(self, file: contextlib.AbstractContextManager[BinaryIO], rate: Fraction) -> None:
        self._av = import_extra("av", extra="video")
        self._file, self._rate = file, Fraction(rate).limit_denominator(1001)
        self._stream: Any = None
        self._last_tick = -1
        self._closing = contextlib.ExitStack()

    def write(self, picture: Image.Image, seconds: float) -> None:
        try:
            self._write(picture, seconds)
        except OSError:  # unlike Ctrl-C, this leaves nothing that would play
            self._stream = None
            with self._closing:
                raise

    def _write(self, picture: Image.Image, seconds: float) -> None:
        if self._stream is None:
            self._start(picture)
        frame = self._av.VideoFrame.from_image(picture)
        self._last_tick = max(self._last_tick + 1, round(seconds / _TICK))
        frame.pts, frame.time_base = self._last_tick, _TICK
        self._stream.container.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._stream is not None:
            with self._closing, self._stream.container as container:
                container.mux(self._stream.encode())

    def _start(self, picture: Image.Image) -> None:
        file = Path(self._closing.enter_context(self._file).name)
        container = self._av.open(str(file.absolute()), "w", format="mp4")
        codec = "libx264" if "libx264" in self._av.codecs_available else "mpeg4"
        stream = container.add_stream(codec, rate=self._rate, options={"preset": "veryfast", "qmax": "28"})
        encoder = stream.codec_context
        encoder.pix_fmt = "yuv420p"  # what every player takes; it needs even sides
        encoder.width, encoder.height = (side + side % 2 for side in picture.size)
        encoder.time_base = _TICK
        self._stream = stream
