"""From sources to a prediction for each picture and frame, for `frcnn predict` and `Detector.stream` alike."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from frcnn import terminal
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.images import ImageError, read_header, read_picture
from frcnn.errors import UserError
from frcnn.inference.live import LiveReader
from frcnn.inference.prediction import Prediction
from frcnn.inference.sources import Source
from frcnn.inference.threads import read_ahead
from frcnn.inference.tracking import Tracker
from frcnn.inference.video import Frame, VideoError, VideoReader

_FAINT = 8  # grey levels between the darkest and the brightest pixel
Detect = Callable[[list[np.ndarray]], list[Prediction]]


class Shot(NamedTuple):
    """A picture, or one frame of a video."""

    source: Source
    picture: Image.Image  # upright RGB
    pixels: np.ndarray  # the same, since an upright picture may still carry its EXIF tag
    frame: int | None = None
    time: float | None = None
    rate: Fraction = Fraction(0)  # frames that are looked at in a second


class Stream:
    """A source that cannot be read is named as it comes up and skipped; `check_complete` then raises."""

    def __init__(
        self,
        sources: Sequence[Source],
        detect: Detect,
        *,
        batch_size: int,
        every_n_frames: int,
        retries: int,
        track: bool,
        pixel_range: PixelRange | None,
    ) -> None:
        if every_n_frames < 1 or retries < 0:
            raise UserError(f"every_n_frames must be 1 or more and retries 0 or more, not {every_n_frames}, {retries}.")
        if track and not any(source.is_video for source in sources):
            raise UserError("track follows objects through a video, and the source has only pictures.\nLeave it out.")
        detect([])  # so that it refuses its options now
        self._sources, self._detect, self._pixel_range = sources, detect, pixel_range
        self._batch_size, self._every, self._retries = batch_size, every_n_frames, retries
        self._tracker = Tracker() if track else None
        self._skipped: list[str] = []
        self.total: int | None = len(sources)  # pictures and frames, as far as it is known yet

    def results(self) -> Generator[tuple[Shot, Prediction], None, None]:
        with closing(self._batches()) as batches:
            for batch in batches:
                for shot, found in zip(batch, self._detect([shot.pixels for shot in batch]), strict=True):
                    placed = replace(found, source=str(shot.source.place), frame=shot.frame, time=shot.time)
                    yield shot, self._tracker(placed) if self._tracker else placed

    def predictions(self) -> Generator[Prediction, None, None]:
        with closing(self.results()) as results:
            for _, found in results:
                yield found
        self.check_complete()

    def check_complete(self) -> None:
        if self._skipped:
            names = ", ".join(self._skipped[:5]) + (", ..." if len(self._skipped) > 5 else "")
            raise UserError(
                f"{len(self._skipped)} of {len(self._sources)} inputs could not be read: {names}\n"
                "The reasons are above. Whatever could be read has been searched, and its results are whole."
            )

    def _batches(self) -> Generator[list[Shot], None, None]:
        for is_video, sources in itertools.groupby(self._sources, lambda source: source.is_video):
            if not is_video:
                yield from self._read_ahead(self._pictures(list(sources)))
                continue
            for source in sources:
                with self._skipping(source):
                    yield from self._video(source)

    def _video(self, source: Source) -> Iterator[list[Shot]]:
        video = VideoReader(source.place, retries=self._retries)
        self.total = self.total and video.length and self.total - 1 + -(-video.length // self._every)
        if not video.is_live:
            with closing(video):
                yield from self._read_ahead(self._shots(source, video, video.frames(self._every)))
            return
        if source is not self._sources[-1]:
            terminal.warn(f"{source.place} is live, so the sources after it wait. Run one command for each stream.")
        # Neither ahead nor in batches, since a frame would grow old while it waits.
        with closing(LiveReader(video, every=self._every, retries=self._retries).frames()) as frames:
            yield from ([shot] for shot in self._shots(source, video, frames))

    def _read_ahead(self, shots: Iterator[Shot]) -> Iterator[list[Shot]]:
        batches = iter(lambda: list(itertools.islice(shots, self._batch_size)), [])
        return read_ahead(batches, depth=2)

    def _pictures(self, sources: Iterable[Source]) -> Iterator[Shot]:
        for source in sources:
            assert isinstance(source.place, Path)
            with self._skipping(source):
                picture = read_picture(source.place, pixel_range=self._pixel_range)
                pixels = np.asarray(picture)
                _warn_if_faint(source.place, pixels, self._pixel_range)
                yield Shot(source, picture, pixels)

    def _shots(self, source: Source, video: VideoReader, frames: Iterator[Frame]) -> Iterator[Shot]:
        with self._skipping(source):  # here too, so that the frames before a fault complete their batch
            for number, seconds, picture in frames:
                yield Shot(source, picture, np.asarray(picture), number, seconds, video.rate / self._every)

    @contextmanager
    def _skipping(self, source: Source) -> Iterator[None]:
        try:
            yield
        except (ImageError, VideoError) as error:
            terminal.warn(str(error))
            self._skipped.append(str(source.place))


def _warn_if_faint(file: Path, pixels: np.ndarray, pixel_range: PixelRange | None) -> None:
    if np.ptp(pixels) < _FAINT and read_header(str(file)).is_deep:
        trained = "values from {} to {}".format(*pixel_range) if pixel_range else "8 bits, or the full range of 16"
        terminal.warn(
            f"{file} has more than 8 bits and looks blank to this model, which was trained on {trained}. "
            "Scale it to that, or train on such pictures."
        )
