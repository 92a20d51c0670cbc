"""The images and video frames to choose from. They are read twice: all to describe them, and the chosen ones again."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from frcnn import terminal
from frcnn.config.settings import SelectSettings
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.images import read_pil_image
from frcnn.errors import UserError
from frcnn.inference.live import CameraReader, LiveReader
from frcnn.inference.sources import Source
from frcnn.inference.video import VideoError, VideoReader

_FRAMES_A_SECOND = 2
_FRAMES_A_CHOICE = 10  # frames to look at for each that is chosen: of short videos at least, of a live one at most


class Candidate(NamedTuple):
    source: Source
    frame: int | None = None
    time: float | None = None


class Pool:
    def __init__(self, sources: Sequence[Source], settings: SelectSettings, scratch: Path) -> None:
        """A live source cannot be read again, so its frames wait in `scratch`."""
        self._videos = [source for source in sources if source.is_video]
        self._images = [source for source in sources if not source.is_video]
        self._every, self._retries, self._scratch = settings.every_n_frames, settings.retries, scratch
        self._wanted_frames = math.ceil(_FRAMES_A_CHOICE * settings.count / max(1, len(self._videos)))  # of each video
        self._live_frames: dict[Candidate, Path] = {}
        self.faults: dict[Source, str] = {}  # of the videos that could not be read to their end

    def files(self) -> list[str]:
        return [str(source.place) for source in self._images]

    def length(self) -> int | None:
        """About how many there are to read. None with an address or a camera, which are not asked twice."""
        if not all(isinstance(source.place, Path) for source in self._videos):
            return None
        return len(self._images) + sum(map(self._frame_count, self._videos))

    def read(self) -> Iterator[tuple[Candidate, Path | Image.Image]]:
        for source in self._images:
            yield Candidate(source), Path(str(source.place))
        for source in self._videos:
            try:
                video = self._open(source)
                yield from self._watch(source, video) if video.is_live else self._frames(source, video)
            except UserError as error:
                self.faults[source] = str(error)

    def read_again(
        self, chosen: Iterable[Candidate], pixel_range: PixelRange | None
    ) -> Iterator[tuple[Candidate, Image.Image]]:
        """At their full size, and source by source."""
        by_source = defaultdict(list)
        for candidate in chosen:
            by_source[candidate.source].append(candidate)
        for source, candidates in by_source.items():
            if source.is_video and candidates[0] not in self._live_frames:
                yield from self._find_frames(source, candidates)
                continue
            for candidate in candidates:
                file = self._live_frames.get(candidate, str(source.place))
                yield candidate, read_pil_image(file, pixel_range=pixel_range)

    def _open(self, source: Source) -> VideoReader:
        place = source.place
        return CameraReader(place) if isinstance(place, int) else VideoReader(place, retries=self._retries)

    def _step(self, video: VideoReader) -> int:
        step = round(video.rate / _FRAMES_A_SECOND)
        if video.length and not video.is_live:
            step = min(step, video.length // self._wanted_frames)
        return self._every or max(1, step)

    def _frame_count(self, source: Source) -> int:
        try:
            with closing(self._open(source)) as video:
                return math.ceil((video.length or 0) / self._step(video))
        except UserError:  # it is named when its turn comes
            return 0

    def _frames(self, source: Source, video: VideoReader) -> Iterator[tuple[Candidate, Image.Image]]:
        step = self._step(video)
        with closing(video):
            for frame in video.frames():
                if frame.number % step == 0:
                    yield Candidate(source, frame.number, round(frame.seconds, 6)), frame.upright()

    def _watch(self, source: Source, video: VideoReader) -> Iterator[tuple[Candidate, Image.Image]]:
        step = self._step(video)
        seconds = float(self._wanted_frames * step / video.rate)
        terminal.say(f"{source.place} is live. Watching it for about {seconds:,.0f} s; every_n_frames changes that.")
        with closing(LiveReader(video, every=step, retries=self._retries).frames()) as frames:
            for frame in itertools.islice(frames, self._wanted_frames):
                candidate, image = Candidate(source, frame.number, round(frame.seconds, 6)), frame.upright()
                file = self._live_frames[candidate] = self._scratch / f"{len(self._live_frames)}.jpg"
                image.save(file, quality=98)
                yield candidate, image

    def _find_frames(self, source: Source, candidates: list[Candidate]) -> Iterator[tuple[Candidate, Image.Image]]:
        """By decoding from the start, since only that numbers the frames as before."""
        wanted = {candidate.frame: candidate for candidate in candidates}
        with closing(self._open(source)) as video:
            for frame in video.decoded():
                if frame.number in wanted:
                    yield wanted.pop(frame.number), frame.upright()
                if not wanted:
                    return
        raise VideoError(
            f"Cannot read {video.name} again: it has become shorter.\nRepeat the command once it is whole."
        )
