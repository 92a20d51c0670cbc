"""What `frcnn predict` writes, as it goes: predictions.jsonl, drawn/ and, on request, a dataset of labels."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

from frcnn import shell
from frcnn.data.drawing import draw_boxes
from frcnn.errors import UserError
from frcnn.inference.card import Card
from frcnn.inference.detector import Prediction
from frcnn.inference.labelling import LABEL_FORMATS, LabelSet
from frcnn.inference.sources import Source, UniqueNames
from frcnn.inference.video import Frame, VideoWriter

PREDICTIONS, DRAWN = "predictions.jsonl", "drawn"
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_LARGEST_JPEG_SIDE = 65_500
_CLASSES_IN_SUMMARY = 8


def is_earlier_output(folder: Path) -> bool:
    """Whether an earlier prediction left this folder of pictures, which is no input for the next."""
    return folder.name in (DRAWN, *LABEL_FORMATS) and (folder.parent / PREDICTIONS).is_file()


class Outputs:
    def __init__(self, folder: Path, sources: Sequence[Source], card: Card, *, draw: bool, labels: str | None) -> None:
        self._folder, self._classes, self._draw = folder, card.classes, draw
        _refuse_to_overwrite(sources, [folder / PREDICTIONS, *[folder / DRAWN] * draw])
        self._labels = LabelSet(folder / labels, labels, card) if labels else None
        self._names = UniqueNames()
        self._counts: Counter[str] = Counter()
        self._started = time.monotonic()
        self.pictures = 0

    def __enter__(self) -> "Outputs":
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lines = (self._folder / PREDICTIONS).open("w", encoding="utf-8", newline="\n", buffering=1)
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        if self._labels:
            self._labels.write()

    def add_image(self, source: Source, picture: Image.Image, found: Prediction) -> None:
        self._record(source, None, picture, found)
        if self._draw:
            is_png = source.name.suffix.lower() == ".png" or max(picture.size) > _LARGEST_JPEG_SIDE
            file = self._drawn_file(source, (".png",) if is_png else _JPEG_SUFFIXES)
            self._drawn(picture, found).save(file, quality=90, subsampling=0, compress_level=3)

    @contextmanager
    def video(self, source: Source, rate: Fraction) -> Iterator[Callable[[Frame, Prediction], None]]:
        """Yields the function that takes each frame. The file is playable however the block ends."""

        def record(frame: Frame, found: Prediction) -> None:
            self._record(source, frame.number, frame.picture, found)

        def record_and_draw(frame: Frame, found: Prediction) -> None:
            record(frame, found)
            writer.write(self._drawn(frame.picture, found), frame.seconds)

        if not self._draw:
            yield record
            return
        with closing(VideoWriter(self._drawn_file(source, (".mp4",)), rate)) as writer:
            yield record_and_draw

    def summary(self) -> str:
        counts = [f"{name} {count}" for name, count in self._counts.most_common(_CLASSES_IN_SUMMARY)]
        counts += ["..."] * (len(self._counts) > _CLASSES_IN_SUMMARY)
        found = f"{self._counts.total()} ({', '.join(counts)})" if counts else "none; a lower threshold may find some"
        written = [PREDICTIONS, *[f"{DRAWN}/"] * self._draw, *([f"{self._labels.kind}/"] if self._labels else [])]
        return (
            f"Images: {self.pictures}, in {time.monotonic() - self._started:.1f} s. Objects: {found}.\n"
            f"Wrote {', '.join(written if self.pictures else written[:1])} in {shell.short_path(self._folder)}"
        )

    def _record(self, source: Source, frame: int | None, picture: Image.Image, found: Prediction) -> None:
        detections = [
            {"label": name, "score": round(score, 6), "box": [round(value, 3) for value in box]}
            for name, score, box in zip(found.names, found.scores.tolist(), found.boxes.tolist(), strict=True)
        ]
        line = {"source": str(source.place), "frame": frame, "width": picture.width, "height": picture.height}
        self._lines.write(json.dumps(line | {"detections": detections}) + "\n")
        self.pictures += 1
        self._counts.update(found.names)
        if self._labels:
            self._labels.add(source, frame, picture, found)

    def _drawn(self, picture: Image.Image, found: Prediction) -> Image.Image:
        return draw_boxes(picture, found.boxes.tolist(), found.names, found.scores.tolist(), classes=self._classes)

    def _drawn_file(self, source: Source, suffixes: tuple[str, ...]) -> Path:
        """At the source's place in its tree; the first of `suffixes` is added unless the name has one of them."""
        name = source.name if source.name.suffix.lower() in suffixes else Path(f"{source.name}{suffixes[0]}")
        file = self._folder / DRAWN / self._names.claim(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)  # it may be a link to an input
        return file


def _refuse_to_overwrite(sources: Sequence[Source], places: Sequence[Path]) -> None:
    real = [place.resolve() for place in places]
    for file in (source.place for source in sources if isinstance(source.place, Path)):
        ways_there = (file.resolve(), file.parent.resolve() / file.name)
        if any(way.is_relative_to(place) for way in ways_there for place in real):
            raise UserError(f"the input {file} lies where the output would be written.\nChoose another folder as out.")
