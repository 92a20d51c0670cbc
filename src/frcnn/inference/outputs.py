"""What `frcnn predict` writes, as it goes: predictions.jsonl, drawn/ and, on request, a dataset of labels."""

import io
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from frcnn import shell
from frcnn.files import UniqueNames
from frcnn.inference.card import Card
from frcnn.inference.counting import Tally
from frcnn.inference.labelling import LabelSet
from frcnn.inference.prediction import Prediction, drawn_on
from frcnn.inference.sources import Source
from frcnn.inference.streaming import Shot
from frcnn.inference.video import VideoWriter
from frcnn.runs.outputs import OutputFolder

PREDICTIONS, DRAWN = "predictions.jsonl", "drawn"
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_LARGEST_JPEG_SIDE = 65_500


def earlier_outputs(folder: Path) -> set[Path]:
    """The files that a prediction wrote into this folder, which are no input for the next."""
    out = OutputFolder(folder)
    return set(filter(out.wrote, out.listed()))


class Outputs:
    def __init__(
        self, out: OutputFolder, sources: Sequence[Source], card: Card, *, draw: bool, labels: str | None
    ) -> None:
        self._out, self._draw = out, draw
        self._names = UniqueNames()
        self._drawings = {source: self._drawn_file(source, _suffixes(source)) for source in sources if draw}
        out.claim(out.path / PREDICTIONS, *self._drawings.values())
        self._labels = LabelSet(out, labels, card) if labels else None
        self._tally = Tally()
        self._started = time.monotonic()
        self.pictures = 0

    def write(self, results: Iterator[tuple[Shot, Prediction]]) -> None:
        """Every file is whole, and a video playable, wherever the results end."""
        with ExitStack() as stack:
            self._add_line = stack.enter_context(self._out.lines(self._out.path / PREDICTIONS))
            if self._labels:
                stack.callback(self._labels.write)
            for source, own in itertools.groupby(results, lambda result: result[0].source):
                if not self._draw:
                    for shot, found in own:
                        self._record(shot, found)
                elif source.is_video:
                    self._write_video(source, own)
                else:
                    self._write_picture(*next(own))

    def summary(self) -> str:
        written = [PREDICTIONS, *[f"{DRAWN}/"] * self._draw, *([f"{self._labels.kind}/"] if self._labels else [])]
        return (
            f"Images: {self.pictures}, in {time.monotonic() - self._started:.1f} s. {self._tally}\n"
            f"Wrote {', '.join(written if self.pictures else written[:1])} in {shell.short_path(self._out.path)}"
        )

    def _write_picture(self, shot: Shot, found: Prediction) -> None:
        self._record(shot, found)
        file = self._drawings[shot.source]
        if max(shot.picture.size) > _LARGEST_JPEG_SIDE and file.suffix.lower() != ".png":
            file = self._drawn_file(shot.source, (".png",))
        encoded = io.BytesIO()  # given a file, Pillow's JPEG encoder overlooks a write that is cut short
        kind = "PNG" if file.suffix.lower() == ".png" else "JPEG"
        drawn_on(shot.picture, found).save(encoded, kind, quality=90, subsampling=0, compress_level=3)
        self._out.write(file, encoded.getvalue())

    def _write_video(self, source: Source, results: Iterator[tuple[Shot, Prediction]]) -> None:
        first = next(results)
        with closing(VideoWriter(self._out.writing(self._drawings[source]), first[0].rate)) as writer:
            for shot, found in itertools.chain([first], results):
                self._record(shot, found)
                writer.write(drawn_on(shot.picture, found), shot.time or 0.0)

    def _record(self, shot: Shot, found: Prediction) -> None:
        detections = [
            {"label": name, "score": round(score, 6), "box": [round(value, 3) for value in box]}
            for name, score, box in zip(found.names, found.scores.tolist(), found.boxes.tolist(), strict=True)
        ]
        if found.ids is not None:
            detections = [each | {"id": number} for each, number in zip(detections, found.ids.tolist(), strict=True)]
        line = {"source": found.source, "frame": found.frame, "time": found.time and round(found.time, 6)}
        size = {"width": shot.picture.width, "height": shot.picture.height}
        self._add_line(json.dumps(line | size | {"detections": detections}))
        self.pictures += 1
        self._tally.add(found)
        if self._labels:
            self._labels.add(shot.source, shot.frame, shot.picture, found)

    def _drawn_file(self, source: Source, suffixes: tuple[str, ...]) -> Path:
        """At the source's place in its tree; the first of `suffixes` is added unless the name has one of them."""
        name = source.name if source.name.suffix.lower() in suffixes else Path(f"{source.name}{suffixes[0]}")
        return self._out.path / DRAWN / self._names.claim(name)


def _suffixes(source: Source) -> tuple[str, ...]:
    if source.is_video:
        return (".mp4",)
    return (".png",) if source.name.suffix.lower() == ".png" else _JPEG_SUFFIXES
