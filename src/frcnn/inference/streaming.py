"""From sources to a prediction for each image and frame, for `frcnn predict` and `Detector.stream` alike."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from frcnn import terminal
from frcnn.data.tiles import check_tile_count
from frcnn.datasets.headers import read_header
from frcnn.datasets.images import ImageError, read_pil_image
from frcnn.errors import UserError
from frcnn.inference.live import CameraReader, LiveReader
from frcnn.inference.model_card import ModelCard
from frcnn.inference.prediction import DetectOptions, Prediction
from frcnn.inference.sources import Source
from frcnn.inference.tracking import Tracker
from frcnn.inference.video import Frame, VideoError, VideoReader

_FAINT = 8  # grey levels between the darkest and the brightest pixel

T = TypeVar("T")


class InputImage(NamedTuple):
    """An image, or one frame of a video."""

    source: Source
    image: Image.Image  # upright RGB
    pixels: np.ndarray  # the same, since an upright image may still carry its EXIF tag
    frame: int | None = None
    time: float | None = None
    rate: Fraction = Fraction(0)  # frames that are looked at in a second
    pixel_aspect: Fraction = Fraction(1)


Result = tuple[InputImage, Prediction]


class Stream:
    """A source that cannot be read is named as it comes up and skipped; `check_complete` then raises."""

    def __init__(
        self,
        sources: Sequence[Source],
        detect: Callable[[list[np.ndarray], DetectOptions], list[Prediction]],
        options: DetectOptions,
        card: ModelCard,
        *,
        batch_size: int,
        every_n_frames: int,
        retries: int,
        track: bool,
    ) -> None:
        if every_n_frames < 1 or retries < 0:
            raise UserError(f"every_n_frames must be 1 or more and retries 0 or more, not {every_n_frames}, {retries}.")
        if track and not any(source.is_video for source in sources):
            raise UserError("track follows objects through a video, and the source has only images.\nLeave it out.")
        self._sources, self._detect, self._card = sources, detect, card
        self._batch_size, self._every, self._retries = batch_size, every_n_frames, retries
        self._tracker = Tracker(options.thresholds) if track else None
        self._options = options._replace(weak_thresholds=self._tracker.weak_thresholds) if self._tracker else options
        self._lengths: dict[Source, int | None] = {}  # the frames to look at, of each video that was opened
        self._skipped: list[str] = []
        self._capped: dict[str, int] = {}  # by source

    def predictions(self) -> Generator[Prediction, None, None]:
        with closing(self._results()) as results:
            for _, found in results:
                yield found
        self.check_complete()

    def results_with_progress(self) -> Generator[Result, None, None]:
        later: dict[Source, int | None] = {}  # the images and frames that follow each source
        count: int | None = 0
        for source in reversed(self._sources):
            later[source], length = count, self._length(source)
            count = None if count is None or length is None else count + length
        with terminal.Bar("Detecting") as bar, closing(self._results()) as results:
            for source, own in itertools.groupby(results, lambda result: result[0].source):
                length, rest = self._lengths.get(source, 1), later[source]
                bar.total = None if length is None or rest is None else bar.done + length + rest
                for result in own:
                    yield result
                    bar.advance()

    def check_complete(self) -> None:
        if self._skipped:
            raise UserError(
                f"{len(self._skipped)} of {len(self._sources)} inputs could not be read: "
                f"{terminal.first_few(self._skipped)}\n"
                "The reasons are above. Whatever could be read has been searched, and its results are whole."
            )

    def _results(self) -> Generator[Result, None, None]:
        try:
            with closing(self._batches()) as batches:
                for batch in batches:
                    predictions = self._detect([item.pixels for item in batch], self._options)
                    yield from zip(batch, map(self._place, batch, predictions), strict=True)
        finally:
            if (count := sum(self._capped.values())) > 1:
                places = terminal.first_few(list(self._capped))
                terminal.warn(f"{count:,} images or frames reached the cap of detections, in {places}.")

    def _place(self, item: InputImage, found: Prediction) -> Prediction:
        name = str(item.source.place)
        if found.capped:
            if not self._capped:
                terminal.warn(self._card.cap_warning(name if item.frame is None else f"frame {item.frame} of {name}"))
            self._capped[name] = self._capped.get(name, 0) + 1
        found = replace(found, source=name, frame=item.frame, time=item.time)
        return self._tracker(found) if self._tracker else found

    def _length(self, source: Source) -> int | None:
        """A server is not asked twice, so its videos have no length until their turn."""
        if not (source.is_video and isinstance(source.place, Path)):
            return None if source.is_video else 1
        try:
            with closing(self._open(source)):
                return self._lengths[source]
        except UserError:  # it is named when its turn comes
            return 0

    def _open(self, source: Source) -> VideoReader:
        place = source.place
        video = CameraReader(place) if isinstance(place, int) else VideoReader(place, retries=self._retries)
        self._lengths[source] = video.length and -(-video.length // self._every)
        return video

    def _batches(self) -> Generator[list[InputImage], None, None]:
        for is_video, sources in itertools.groupby(self._sources, lambda source: source.is_video):
            if not is_video:
                yield from self._read_ahead(self._images(list(sources)))
                continue
            for source in sources:
                with self._skipping(source):
                    yield from self._video(source)

    def _video(self, source: Source) -> Iterator[list[InputImage]]:
        video = self._open(source)
        if not video.is_live:
            with closing(video):
                wanted = (frame for frame in video.frames() if frame.number % self._every == 0)
                yield from self._read_ahead(self._inputs(source, video, wanted))
            return
        if source is not self._sources[-1]:
            terminal.warn(f"{source.place} is live, so the sources after it wait. Run one command for each stream.")
        # Neither ahead nor in batches, since a frame would grow old while it waits.
        with closing(LiveReader(video, every=self._every, retries=self._retries).frames()) as frames:
            yield from ([item] for item in self._inputs(source, video, frames))

    def _read_ahead(self, inputs: Iterator[InputImage]) -> Iterator[list[InputImage]]:
        batches = iter(lambda: list(itertools.islice(inputs, self._batch_size)), [])
        return read_ahead(batches, depth=2)

    def _images(self, sources: Iterable[Source]) -> Iterator[InputImage]:
        for source in sources:
            assert isinstance(source.place, Path)
            with self._skipping(source):
                item = self._input(source, read_pil_image(source.place, pixel_range=self._card.pixel_range))
                _warn_of_unseen_content(source.place, item.pixels, self._card)
                yield item

    def _inputs(self, source: Source, video: VideoReader, frames: Iterator[Frame]) -> Iterator[InputImage]:
        rate = video.rate / self._every
        with self._skipping(source):  # here too, so that the frames before a fault complete their batch
            for frame in frames:
                item, aspect = self._input(source, frame.upright()), video.pixel_aspect(frame)
                yield item._replace(frame=frame.number, time=frame.seconds, rate=rate, pixel_aspect=aspect)

    def _input(self, source: Source, image: Image.Image) -> InputImage:
        if self._options.tile:  # now, while it costs only this source
            check_tile_count(image.height, image.width, self._options.tile, self._options.overlap)
        return InputImage(source, image, np.asarray(image))

    @contextmanager
    def _skipping(self, source: Source) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            is_named = isinstance(error, ImageError | VideoError)
            terminal.warn(str(error) if is_named else f"Cannot search {source.place}: {error}")
            self._skipped.append(str(source.place))


def _warn_of_unseen_content(file: Path, pixels: np.ndarray, card: ModelCard) -> None:
    header = read_header(str(file))
    if header.pages > 1:
        terminal.warn(f"{file} has {header.pages:,} pages or frames, and only the first is searched. Save each apart.")
    if header.is_deep and np.ptp(pixels) < _FAINT:
        values = card.pixel_range
        trained = "values from {} to {}".format(*values) if values else "8 bits, or the full range of 16"
        terminal.warn(
            f"{file} has more than 8 bits and looks blank to this model, which was trained on {trained}. "
            "Scale it to that, or train on such images."
        )


def read_ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items, none of which is None, from a thread. Once this is closed, it touches `items` no more."""
    pool = ThreadPoolExecutor(1)

    def take() -> T | None:
        return next(items, None)

    try:
        pending = deque(pool.submit(take) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(take))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
