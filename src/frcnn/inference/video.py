"""Reading frames from video files and addresses, and writing a video that common players open."""

import contextlib
import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from frcnn import terminal
from frcnn.addresses import Address, masked
from frcnn.errors import UserError, import_extra

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx", ".wmv", ".asf", ".flv"}
    | {".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".ogv", ".mxf", ".dv", ".dav", ".nut", ".ivf"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".m2v", ".mjpeg", ".mjpg", ".y4m"}  # without a container
)
_USUAL_RATE = Fraction(25)  # frames a second, where a source does not say
_TIMEOUT = 10  # seconds without an answer from a server
_PLAYLIST_TIMEOUT = 60  # HLS is silent for the length of each segment
_MOST_RESYNCS = 10_000  # each passes over up to 64 KiB that hold no packet
_TICK = Fraction(1, 60_000)  # seconds; divides the frame times of all common rates


class VideoError(UserError):
    """A video or camera cannot be read, or not to its end."""


class Orientation(NamedTuple):
    """How a player shows a stored frame. Phones store it turned, and front cameras mirrored too."""

    mirrored: bool = False
    degrees: int = 0  # anticlockwise, after the mirror

    @classmethod
    def of_matrix(cls, matrix: bytes) -> "Orientation":
        a, b, _, c, d = struct.unpack_from("5i", matrix)  # x, y is shown at ax + cy, bx + dy
        sign = -1 if a * d < b * c else 1
        return cls(sign < 0, -round(math.degrees(math.atan2(sign * b, sign * a))))


class Frame(NamedTuple):
    number: int  # from 0
    seconds: float  # since the first frame
    stored: Any  # as PyAV has it
    orientation: Orientation

    def upright(self) -> Image.Image:
        # PyAV would keep a converter for each thread. A forked loader worker hangs when it frees another thread's.
        converter = import_extra("av", extra="video").video.reformatter.VideoReformatter()
        image: Image.Image = converter.reformat(self.stored, format="rgb24").to_image()
        mirrored, degrees = self.orientation
        image = ImageOps.mirror(image) if mirrored else image
        return image.rotate(degrees, expand=True) if degrees else image


class Gap(NamedTuple):
    start: float  # the time of the first frame that is missing
    frames: int


class VideoReader:
    """The frames of a file or an address. Any failure to read is a VideoError."""

    def __init__(self, source: Path | Address | int, *, retries: int = 0) -> None:
        self._av, self.source = import_extra("av", extra="video"), source
        self.name = f"camera {source}" if isinstance(source, int) else f"the video {source}"
        self._timeout = _PLAYLIST_TIMEOUT if isinstance(source, Address) and ".m3u8" in source.url else _TIMEOUT
        with self._explained():
            self._container = self._open(retries)
        self._format = self._container.format.name
        if not self._container.streams.video or self._format == "tty":  # FFmpeg would film a text file
            self.close()
            raise VideoError(f"Cannot read {self.name}: it holds no images.")
        self._stream = self._container.streams.best("video")
        self.rate: Fraction = self._stream.average_rate or self._stream.guessed_rate or _USUAL_RATE
        self._stored_aspect = Fraction(self._stream.sample_aspect_ratio or 1)
        self.is_segmented = self._format in ("hls", "dash")
        has_end = self._container.duration or (not self.is_segmented and (self._container.size or 0) > 0)
        self.is_live = not isinstance(source, Path) and not has_end
        self._undecodable = self._damaged = 0
        self._first_packet, self._last_packet = math.inf, -math.inf  # the times of the frames that they hold
        self._last_dts, self._has_restarted = -math.inf, False
        self._ends: dict[int, float] = {}  # how far each of the container's streams has come

    @property
    def length(self) -> int | None:
        """About how many frames there are. Few containers count them, and an edit list hides some."""
        seconds = self._announced_seconds()
        return round(seconds * self.rate) if seconds else None

    def pixel_aspect(self, frame: Frame) -> Fraction:
        """The width of an upright pixel over its height."""
        return 1 / self._stored_aspect if frame.orientation.degrees % 180 == 90 else self._stored_aspect

    def frames(self) -> Iterator[Frame]:
        """Every frame that can be decoded. At the end, it names those that could not."""
        start, times = 0.0, array("d")
        for frame in self.decoded():
            start = start if times else frame.seconds
            times.append(frame.seconds - start)
            yield frame._replace(seconds=times[-1])
        if not times:
            raise VideoError(f"Cannot read {self.name}: no frame of it can be decoded.")
        self._warn_of_losses(sorted(times), start)
        self._check_end()

    def decoded(self) -> Iterator[Frame]:
        """With the source's own times, which go on rising where its clock starts again, as in joined recordings."""
        number, seconds, shift, orientation = 0, -math.inf, 0.0, Orientation()
        with self._explained():
            for packet in self._packets():
                for stored in self._decode(packet):
                    stamp = stored.dts if self._format == "avi" else stored.pts  # AVI stores no times for showing
                    following = seconds + 1 / self.rate if number else 0.0
                    stated = following if stamp is None else float(self._seconds(stamp)) + shift
                    if stated <= seconds and self._has_restarted:  # else damage has only upset the order
                        shift, stated, self._has_restarted = shift + following - stated, following, False
                    seconds = stated
                    if (stored.key_frame or not number) and (matrix := stored.side_data.get("DISPLAYMATRIX")):
                        orientation = Orientation.of_matrix(bytes(matrix))
                    self._damaged += stored.is_corrupt
                    yield Frame(number, seconds, stored, orientation)
                    number += 1

    def close(self) -> None:
        self._container.close()

    def _open(self, retries: int) -> Any:
        # Before version 19, which has no such option, PyAV refuses a title that is not UTF-8.
        any_title = {"metadata_errors": "replace"} if int(self._av.__version__.split(".")[0]) < 19 else {}
        if not isinstance(self.source, Address):  # absolute, so that a colon in the name is not taken for a protocol
            return self._av.open(str(Path(str(self.source)).absolute()), **any_title)
        # Only the options of the address's protocol: PyAV warns of the others.
        options = {"analyzeduration": "500000"}  # microseconds; a live source's frames queue up meanwhile
        if self.source.url.startswith("rtsp"):
            options |= {"rtsp_flags": "prefer_tcp"}  # UDP loses packets, and few firewalls pass it
        else:
            options |= {"reconnect": "1", "reconnect_max_retries": str(retries)}  # a file goes on where it broke off
        return self._av.open(self.source.url, container_options=options, timeout=self._timeout, **any_title)

    def _packets(self) -> Iterator[Any]:
        for _ in range(_MOST_RESYNCS):
            with contextlib.suppress(self._av.InvalidDataError, BlockingIOError):
                yield from self._container.demux()
                return
        raise ValueError("the rest of it is damaged")

    def _decode(self, packet: Any) -> Sequence[Any]:
        index, stamp = packet.stream.index, packet.dts if packet.pts is None else packet.pts
        if stamp is not None and not packet.is_discard:  # an edit list discards
            end = float((stamp + (packet.duration or 0)) * packet.time_base)
            self._ends[index] = max(self._ends.get(index, end), end)
            if index == self._stream.index and self._format != "avi":
                time = float(stamp * packet.time_base)
                self._first_packet, self._last_packet = min(self._first_packet, time), max(self._last_packet, time)
        if index != self._stream.index:
            return ()
        if packet.dts is not None:
            self._last_dts, self._has_restarted = packet.dts, self._has_restarted or packet.dts < self._last_dts
        try:
            return packet.decode()
        except self._av.FFmpegError:  # the next key frame mends it
            self._undecodable += 1
            return ()

    def _warn_of_losses(self, times: Sequence[float], start: float) -> None:
        gaps = find_gaps(times, self._first_packet - start, self._last_packet - start, usual_step=float(1 / self.rate))
        if lost := max(self._undecodable, sum(gap.frames for gap in gaps)):
            places = terminal.first_few([f"{gap.frames} at {gap.start:.2f} s" for gap in gaps])
            terminal.warn(
                f"{self.name} has {terminal.plural(lost, 'frame')} missing or too damaged to decode"
                + (f" (gaps: {places})" if gaps else "")
                + f". The other {len(times):,} were read."
            )
        if self._damaged:
            terminal.warn(
                f"{self.name} has damage in {terminal.plural(self._damaged, 'frame')}, patched up to be read."
            )
        tracks = [each for each in self._container.streams.video if "attached_pic" not in str(each.disposition.name)]
        if len(tracks) > 1 and not self.is_segmented:
            terminal.warn(f"{self.name} has {len(tracks)} video tracks, and only stream {self._stream.index} was read.")

    def _check_end(self) -> None:
        """A file that was cut short just ends. A transport stream announces nothing: FFmpeg measures it."""
        if self._format in ("mpegts", "mpeg") or not self._ends:
            return
        reached, announced = max(self._ends.values()), self._announced_seconds()  # sound may go on after the frames
        if self._stream.frames:
            reached = self._ends.get(self._stream.index, 0) - float(self._seconds(self._stream.start_time))
        ending = f"it ends at {reached:.1f} s of {announced:.1f} s"
        lost = round((announced - reached) * self.rate)
        if lost > 2 and announced - reached > min(0.1 * announced, 1):
            raise VideoError(f"Cannot read all of {self.name}: {ending}, about {lost:,} frames early.")
        if lost > (self._format != "avi"):  # AVI counts its frames; the others may round up by one
            terminal.warn(f"{self.name} may lack {terminal.plural(lost, 'frame')}: {ending}.")
        elif self._format == "asf" and not self._stream.duration:  # FFmpeg drops it if the file's size is not as stated
            terminal.warn(f"{self.name} may be incomplete: its header gives no length that fits it.")

    def _announced_seconds(self) -> float:
        if self._stream.frames:  # the container has an index
            return float(self._seconds(self._stream.frames if self._format == "avi" else self._stream.duration))
        return (self._container.duration or 0) / self._av.time_base

    def _seconds(self, ticks: int | None) -> Fraction:
        return (ticks or 0) * self._stream.time_base

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._av.ExitError:
            raise VideoError(f"Cannot read {self.name}: it has not answered for {self._timeout} s.") from None
        except (self._av.FFmpegError, ValueError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            if isinstance(self.source, Address):
                reason = masked(reason.replace(self.source.url, str(self.source)))
            raise VideoError(f"Cannot read {self.name}: {reason}.") from None


def find_gaps(times: Sequence[float], first: float, last: float, *, usual_step: float) -> list[Gap]:
    """The frames missing between the times `first` and `last`. Where the rate varies, a pause is no gap."""
    steps = np.diff(times)
    step = (float(np.median(steps)) if len(steps) else 0) or usual_step
    # Rounded down from three quarters, since an interlaced frame's second field comes half a step after it.
    before, after = (int(max(seconds, 0) / step + 0.25) for seconds in (times[0] - first, last - times[-1]))
    gaps = [Gap(times[0], before)]
    if len(steps) and (abs(steps / step - 1) < 0.25).mean() >= 0.7:
        around = np.pad(steps, 2, constant_values=step)
        # Three equal steps in a row are a stretch at a lower rate.
        is_level = np.isclose(around[:-2], around[1:-1], rtol=0.1) & np.isclose(around[2:], around[1:-1], rtol=0.1)
        is_slow = is_level[:-2] | is_level[1:-1] | is_level[2:]
        for row in np.flatnonzero((steps > 1.75 * step) & ~is_slow).tolist():
            gaps.append(Gap(times[row] + step, round(steps[row] / step) - 1))
    return [gap for gap in (*gaps, Gap(times[-1] + step, after)) if gap.frames]


class VideoWriter:
    """An MP4 file whose frames keep their times. The first frame sets the size, and enters `file`."""

    def __init__(
        self, file: contextlib.AbstractContextManager[BinaryIO], *, rate: Fraction, pixel_aspect: Fraction
    ) -> None:
        self._av = import_extra("av", extra="video")
        self._file, self._rate, self._pixel_aspect = file, Fraction(rate).limit_denominator(1001), pixel_aspect
        self._stream: Any = None
        self._last_tick = -1
        self._closing = contextlib.ExitStack()

    def write(self, image: Image.Image, seconds: float) -> None:
        try:
            if self._stream is None:
                self._start(image)
            frame = self._av.VideoFrame.from_image(image)
            self._last_tick = max(self._last_tick + 1, round(seconds / _TICK))
            frame.pts, frame.time_base = self._last_tick, _TICK
            self._stream.container.mux(self._stream.encode(frame))
        except OSError:  # unlike Ctrl-C, this leaves nothing that would play
            self._stream = None
            with self._closing:
                raise

    def close(self) -> None:
        if self._stream is not None:
            with self._closing, self._stream.container as container:
                container.mux(self._stream.encode())

    def _start(self, image: Image.Image) -> None:
        file = Path(self._closing.enter_context(self._file).name)
        container = self._av.open(str(file.absolute()), "w", format="mp4")
        codec = "libx264" if "libx264" in self._av.codecs_available else "mpeg4"
        stream = container.add_stream(codec, rate=self._rate, options={"preset": "veryfast", "qmax": "28"})
        encoder = stream.codec_context
        encoder.pix_fmt = "yuv420p"  # what every player takes; it needs even sides
        encoder.width, encoder.height = (side + side % 2 for side in image.size)
        encoder.time_base, encoder.sample_aspect_ratio = _TICK, self._pixel_aspect
        self._stream = stream
