"""What `frcnn predict` writes, as it goes: predictions.jsonl, drawn/ and, on request, a dataset of labels."""

import io
import itertools
import json
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from frcnn import shell, terminal
from frcnn.files import UniqueNames
from frcnn.inference.labelling import LabelWriter
from frcnn.inference.model_card import ModelCard
from frcnn.inference.prediction import Prediction, drawn_on
from frcnn.inference.sources import Source
from frcnn.inference.streaming import InputImage, Result
from frcnn.inference.video import VideoWriter
from frcnn.runs.outputs import OutputFolder

PREDICTIONS, DRAWN = "predictions.jsonl", "drawn"
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_LARGEST_JPEG_SIDE = 65_500
_CLASSES_SHOWN = 8
_FEWEST_FRAMES = 2  # what shows in a single frame of a video is mostly a false alarm

T = TypeVar("T")


def earlier_outputs(folder: Path) -> set[Path]:
    """The files that a prediction wrote into this folder, which are no input for the next."""
    out = OutputFolder(folder)
    return set(filter(out.wrote, out.listed()))


class PredictionWriter:
    def __init__(
        self,
        out: OutputFolder,
        sources: Sequence[Source],
        card: ModelCard,
        *,
        draw: bool,
        labels: str | None,
        checkpoint: Path | None = None,
    ) -> None:
        self._out, self._draw = out, draw
        self._names = UniqueNames()
        self._drawings = {source: self._drawn_file(source, _suffixes(source)) for source in sources if draw}
        out.claim(out.path / PREDICTIONS, *self._drawings.values())
        self._labels = LabelWriter(out, sources, labels, card, checkpoint) if labels else None
        self._counter = ObjectCounter()
        self._started = time.monotonic()
        self._count = 0

    def write(self, results: Generator[Result, None, None], *, depth: int) -> None:
        """Every file is whole, and a video playable, wherever the results end. `depth` of them may wait their turn."""
        try:
            with closing(results):
                write_behind(self._write_all, results, depth)
        except (KeyboardInterrupt, SystemExit):  # which is how a live source is stopped
            terminal.say(self._summary())
            raise
        terminal.say(self._summary())

    def _write_all(self, results: Iterator[Result]) -> None:
        with ExitStack() as stack:
            self._add_line = stack.enter_context(self._out.lines(self._out.path / PREDICTIONS))
            if self._labels:
                stack.callback(self._labels.write)
            for source, own in itertools.groupby(results, lambda result: result[0].source):
                if not self._draw:
                    for item, found in own:
                        self._record(item, found)
                elif source.is_video:
                    self._write_video(source, own)
                else:
                    self._write_image(*next(own))

    def _summary(self) -> str:
        written, labels = [PREDICTIONS, *[f"{DRAWN}/"] * bool(self._draw and self._count)], ""
        if self._labels and self._count:
            written.append(f"{self._labels.kind}/")
            check = shell.command("check", **{"data.root": self._labels.path})
            labels = (
                f"\nCorrect the labels in {self._labels.kind}/, or export the corrections into it. Then run: {check}"
            )
        return (
            f"Images: {self._count}, in {time.monotonic() - self._started:.1f} s. {self._counter}\n"
            f"Wrote {', '.join(written)} in {shell.short_path(self._out.path)}{labels}"
        )

    def _write_image(self, item: InputImage, found: Prediction) -> None:
        self._record(item, found)
        file = self._drawings[item.source]
        if max(item.image.size) > _LARGEST_JPEG_SIDE and file.suffix.lower() != ".png":
            file = self._drawn_file(item.source, (".png",))
        encoded = io.BytesIO()  # given a file, Pillow's JPEG encoder overlooks a write that is cut short
        kind = "PNG" if file.suffix.lower() == ".png" else "JPEG"
        drawn_on(item.image, found).save(encoded, kind, quality=90, subsampling=0, compress_level=3)
        self._out.write(file, encoded.getvalue())

    def _write_video(self, source: Source, results: Iterator[Result]) -> None:
        first = next(results)
        file = self._out.writing(self._drawings[source])
        with closing(VideoWriter(file, rate=first[0].rate, pixel_aspect=first[0].pixel_aspect)) as writer:
            for item, found in itertools.chain([first], results):
                self._record(item, found)
                writer.write(drawn_on(item.image, found), item.time or 0.0)

    def _record(self, item: InputImage, found: Prediction) -> None:
        self._add_line(json.dumps(prediction_line(found, *item.image.size)))
        self._count += 1
        self._counter.add(found)
        if self._labels:
            self._labels.add(item.source, item.frame, item.image, found)

    def _drawn_file(self, source: Source, suffixes: tuple[str, ...]) -> Path:
        """At the source's place in its tree; the first of `suffixes` is added unless the name has one of them."""
        name = source.name if source.name.suffix.lower() in suffixes else Path(f"{source.name}{suffixes[0]}")
        return self._out.path / DRAWN / self._names.claim(name)


def prediction_line(found: Prediction, width: int, height: int) -> dict[str, Any]:
    """What predictions.jsonl says of one image or frame."""
    detections = [
        {"label": name, "score": round(score, 6), "box": [round(value, 3) for value in box]}
        for name, score, box in zip(found.names, found.scores.tolist(), found.boxes.tolist(), strict=True)
    ]
    if found.ids is not None:
        detections = [each | {"id": number} for each, number in zip(detections, found.ids.tolist(), strict=True)]
    place = {"source": found.source, "frame": found.frame, "time": found.time and round(found.time, 6)}
    return place | {"width": width, "height": height, "detections": detections}


def _suffixes(source: Source) -> tuple[str, ...]:
    if source.is_video:
        return (".mp4",)
    return (".png",) if source.name.suffix.lower() == ".png" else _JPEG_SUFFIXES


class ObjectCounter:
    """The line that says what was found."""

    def __init__(self) -> None:
        self._detections: Counter[str] = Counter()
        self._tracks: defaultdict[int, Counter[str]] = defaultdict(Counter)  # how often each was given each class
        self._in_images: Counter[str] = Counter()
        self._has_frames = False

    def add(self, found: Prediction) -> None:
        self._detections.update(found.names)
        self._has_frames |= found.frame is not None
        if found.frame is None:
            self._in_images.update(found.names)
        elif found.ids is not None:
            for each, name in zip(found.ids.tolist(), found.names, strict=True):
                self._tracks[each][name] += 1

    def __str__(self) -> str:
        if not self._detections:
            return "Objects: none; a lower threshold may find some."
        if not self._has_frames:
            return f"Objects: {_listed(self._detections)}."
        if not self._tracks:
            return f"Detections over all frames: {_listed(self._detections)}; track=true counts each object once."
        lasting = (names for names in self._tracks.values() if names.total() >= _FEWEST_FRAMES)
        objects = self._in_images + Counter(names.most_common(1)[0][0] for names in lasting)
        return f"Objects: {_listed(objects)}, tracked through {self._detections.total()} detections."


def _listed(counts: Counter[str]) -> str:
    shown = terminal.first_few([f"{name} {count}" for name, count in counts.most_common()], _CLASSES_SHOWN)
    return f"{counts.total()} ({shown})" if counts else "0"


def write_behind(write: Callable[[Iterator[T]], None], items: Iterable[T], depth: int) -> None:
    """`write(items)` in a thread. Whatever stops the items, Ctrl-C included, `write` sees only that they end."""
    waiting: queue.SimpleQueue[T | None] = queue.SimpleQueue()
    room = threading.Semaphore(depth)

    def taken() -> Iterator[T]:
        while (item := waiting.get()) is not None:
            room.release()
            yield item

    with ThreadPoolExecutor(1) as pool:
        try:
            writing = pool.submit(write, taken())
            writing.add_done_callback(lambda _: room.release())
            for item in items:
                room.acquire()
                if writing.done():  # it has failed
                    break
                waiting.put(item)
        finally:
            waiting.put(None)
            writing.result()
