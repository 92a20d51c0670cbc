"""What a detector finds in one image. Shapes: D detections, F features."""

import difflib
import io
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from frcnn.errors import UserError, import_extra
from frcnn.inference.sources import ImageLike, to_pixels
from frcnn.reporting.drawing import class_colour, draw_boxes

_KEPT_IMAGES, _KEPT_BYTES = 1000, 256 << 20
_NOTEBOOK_SIZE = (1280, 1280)


class DetectOptions(NamedTuple):
    """The options of a call, checked."""

    thresholds: Tensor  # by label; infinite for a class that is not wanted
    tile: int | None
    overlap: float
    features: bool
    agnostic_nms: bool = False
    weak_thresholds: Tensor | None = None  # a tracker gets the boxes down to these


class KeptImage:
    """Only the newest of those in use stay, so that collecting a long video's predictions does not fill the memory."""

    _in_use: ClassVar[weakref.WeakValueDictionary[int, "KeptImage"]] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, pixels: Tensor) -> None:
        self.pixels: Tensor | None = pixels
        self._in_use[next(self._numbers)] = self
        room = max(1, min(_KEPT_IMAGES, _KEPT_BYTES // pixels.numel()))
        for reference in self._in_use.valuerefs()[:-room]:
            if oldest := self._in_use.pop(reference.key, None):
                oldest.pixels = None


@dataclass(frozen=True, eq=False)
class Prediction:
    """The objects in one image, best score first. Tensors are on the CPU.

    >>> found[0], found[found.scores > 0.9], found.filter(classes=["cat"])
    >>> found.draw().save("drawn.jpg")
    >>> pandas.DataFrame(found.to_records())
    """

    boxes: Tensor  # (D, 4) x1, y1, x2, y2 in the upright image's pixels
    scores: Tensor  # (D,)
    labels: Tensor  # (D,) from 0, into `classes`
    names: list[str]
    features: Tensor | None  # (D, F) the box head's vector for each box, if asked for
    ids: Tensor | None = None  # (D,) the same for one object in all frames, if tracked
    source: str | None = None  # the file, camera or address
    frame: int | None = None  # from 0, in a video
    time: float | None = None  # seconds since its first frame
    classes: tuple[str, ...] = field(default=(), repr=False)  # all that the model knows
    capped: bool = False  # max_detections may have cut off boxes that pass the threshold
    _image: KeptImage | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> "Prediction":
        """The detections that a number, a slice, a list of numbers or a mask picks."""
        rows = np.arange(len(self))[index.numpy(force=True) if isinstance(index, Tensor) else index]
        picked = rows.reshape(-1).tolist()
        fields: dict[str, Any] = {name: tensor[picked] for name, tensor in self._tensors().items()}
        return replace(self, names=[self.names[row] for row in picked], **fields)

    def __iter__(self) -> Iterator["Prediction"]:
        return (self[row] for row in range(len(self)))

    def filter(self, *, classes: str | Iterable[str] | None = None, threshold: float = 0.0) -> "Prediction":
        """The detections of these classes with at least this score."""
        wanted = set(self.names) if classes is None else known_classes(classes, self.classes)
        return self[[name in wanted and score >= threshold for name, score in self._named_scores()]]

    def to(self, device: str | torch.device, **options: Any) -> "Prediction":
        moved: dict[str, Any] = {name: tensor.to(device, **options) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def draw(self, image: ImageLike | None = None) -> Image.Image:
        """The image that was searched, or this one, with the boxes on it."""
        pixels = self._pixels() if image is None else to_pixels(image)
        if pixels is None:
            raise UserError(
                "this prediction has no image: only the newest ones keep theirs.\nGive it, as in found.draw(image)."
            )
        return drawn_on(Image.fromarray(pixels.permute(1, 2, 0).numpy()), self)

    def to_records(self) -> list[dict[str, Any]]:
        """A flat dict of plain values for each detection, as pandas.DataFrame and csv.DictWriter take them."""
        place = {"source": self.source, "frame": self.frame, "time": self.time}
        records = [
            place | {"label": name, "score": score} | dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))
            for (name, score), box in zip(self._named_scores(), self.boxes.tolist(), strict=True)
        ]
        if self.ids is None:
            return records
        return [record | {"id": each} for record, each in zip(records, self.ids.tolist(), strict=True)]

    def to_supervision(self) -> Any:
        """As a `supervision.Detections`, with the names under data["class_name"]."""
        return import_extra("supervision", extra="track").Detections(
            xyxy=self.boxes.numpy(force=True).copy(),
            confidence=self.scores.numpy(force=True).copy(),
            class_id=self.labels.numpy(force=True).copy(),
            tracker_id=None if self.ids is None else self.ids.numpy(force=True).copy(),
            data={"class_name": np.array(self.names, dtype=str)},
        )

    def _repr_png_(self) -> bytes | None:
        """How a notebook shows it."""
        if self._pixels() is None:
            return None
        drawn, encoded = self.draw(), io.BytesIO()
        drawn.thumbnail(_NOTEBOOK_SIZE)
        drawn.save(encoded, "PNG", compress_level=1)
        return encoded.getvalue()

    def _pixels(self) -> Tensor | None:
        return self._image.pixels if self._image else None

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _named_scores(self) -> Iterator[tuple[str, float]]:
        return zip(self.names, self.scores.tolist(), strict=True)


def drawn_on(image: Image.Image, found: Prediction) -> Image.Image:
    ids = None if found.ids is None else found.ids.tolist()
    colours = [class_colour(label) for label in found.labels.tolist()]
    return draw_boxes(image, found.boxes.tolist(), found.names, found.scores.tolist(), colours=colours, ids=ids)


def known_classes(asked: str | Iterable[Any], classes: Sequence[str]) -> set[str]:
    """The names that were asked for. A mistyped one would silently find nothing, so it is an error."""
    names = [str(name) for name in (asked if isinstance(asked, Iterable) and not isinstance(asked, str) else [asked])]
    if unknown := [name for name in names if name not in classes]:
        close = difflib.get_close_matches(unknown[0], classes, n=20, cutoff=0)
        raise UserError(f"classes names {unknown[0]!r}, which the model lacks.\nUse {', '.join(map(repr, close))}.")
    return set(names)
