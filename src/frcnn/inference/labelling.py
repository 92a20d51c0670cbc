"""Copies of pictures to label in a tool and train on, with the labels that the user has made, or else with drafts."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from frcnn import terminal
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.formats.copies import encode_image, flat_stems
from frcnn.datasets.formats.writers import IMAGE_FOLDERS, LabelFolder
from frcnn.datasets.own_labels import OwnLabels
from frcnn.inference.model_card import ModelCard
from frcnn.inference.prediction import Prediction
from frcnn.inference.sources import Source
from frcnn.runs.checkpoint import peek_state
from frcnn.runs.finding import current_config
from frcnn.runs.outputs import OutputFolder

_SHORTEST_SIDE = 2  # pixels; a thinner box could round to one that the reader drops


class _Boxes(NamedTuple):
    corners: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
    scores: np.ndarray | None  # None for the user's own


class _Copy(NamedTuple):
    file: Path
    size: tuple[int, int]  # height and width
    boxes: _Boxes | None  # None if nobody has looked at it


class LabelWriter:
    """Make it before the work starts, `add` each picture, then `write`."""

    def __init__(
        self,
        out: OutputFolder,
        sources: Sequence[Source],
        kind: str | None,
        card: ModelCard | None,
        checkpoint: Path | None = None,
    ) -> None:
        """`sources` are all that the pictures come from, also those that will not be added.

        Without a `kind` there are no drafts, and the user's own labels stay in their format.
        Those of the `checkpoint`'s dataset are read as its training read them.
        """
        images = (each.place for each in sources if isinstance(each.place, Path) and not each.is_video)
        state = peek_state(checkpoint) if checkpoint else None
        self._own = OwnLabels(images, current_config(state).get("data") if state else None)
        if self._own.faults:
            terminal.warn(
                "some labels near the pictures cannot be read, so the copies will lack them:\n  "
                + terminal.first_few(self._own.faults, 3)
            )
        self._drafts = kind is not None
        self._pixel_range = card.pixel_range if card else None
        self._class_ids = card.class_ids if card else ()
        own_kinds = (each if each in IMAGE_FOLDERS else "coco" for each in self._own.formats)
        self.kind = kind or next(own_kinds, None)
        self._folder = LabelFolder(out, self.kind)
        self.path = self._folder.path
        self._stems = dict(zip(sources, flat_stems([source.name for source in sources]), strict=True))
        classes = dict.fromkeys(card.classes if card else ()) | self._own.classes
        self._labels = {name: label for label, name in enumerate(classes)}
        self._copies: list[_Copy] = []

    def add(
        self,
        source: Source,
        frame: int | None,
        picture: Image.Image,
        found: Prediction | None = None,
        *,
        word: str = "",
    ) -> tuple[Path, int | None]:
        """Returns the copy, and its number of drafted boxes if it got drafts. `word` goes before a frame's number."""
        stem = self._stems[source] + ("" if frame is None else f"_{word}{frame:06}")
        boxes: _Boxes | None = None
        if frame is None and isinstance(source.place, Path):
            file = self._folder.add_copy(stem, source.place, self._pixel_range, upright=True)
            boxes = self._own_boxes(source.place)
        else:
            file = self._folder.add_image(stem, ".jpg", encode_image(picture, "JPEG"))
        if boxes is None and found is not None and self._drafts:
            boxes = self._drafted_boxes(found)
        self._copies.append(_Copy(file, (picture.height, picture.width), boxes))
        return file, None if boxes is None or boxes.scores is None else len(boxes.scores)

    def write(self) -> None:
        if not self._copies:
            return
        labelled = [(each, each.boxes) for each in self._copies if each.boxes is not None]
        drafts = {each.file: boxes.scores for each, boxes in labelled if boxes.scores is not None}
        unlabelled = [each.file for each in self._copies if each.boxes is None]
        notes = self._folder.finish({"": self._catalog(labelled)}, drafts=drafts, unlabelled=unlabelled)
        if own := len(labelled) - len(drafts):
            terminal.say(f"Kept your own labels for {own:,} of {terminal.plural(len(self._copies), 'picture')}.")
        for note in notes:
            terminal.say(note)

    def _own_boxes(self, file: Path) -> _Boxes | None:
        if (own := self._own.of(file)) is None:
            return None
        catalog, rows = own
        labels = [self._labels[catalog.classes[label]] for label in catalog.labels[rows]]
        return _Boxes(catalog.boxes[rows], np.array(labels, dtype=np.int64), catalog.ignored[rows], None)

    def _drafted_boxes(self, found: Prediction) -> _Boxes:
        # Many programs read VOC's corners as whole numbers.
        corners = found.boxes.double().numpy().round(0 if self.kind == "voc" else 2)
        kept = (corners[:, 2:] - corners[:, :2]).min(axis=1) >= _SHORTEST_SIDE
        return _Boxes(corners[kept], found.labels.numpy()[kept], np.zeros(kept.sum(), bool), found.scores.numpy()[kept])

    def _catalog(self, labelled: Sequence[tuple[_Copy, _Boxes]]) -> Catalog:
        corners = np.concatenate([np.zeros((0, 4)), *(boxes.corners for _, boxes in labelled)])
        return Catalog(
            classes=tuple(self._labels),
            class_ids=self._class_ids if len(self._class_ids) == len(self._labels) else tuple(self._labels.values()),
            is_voc=self.kind == "voc",
            image_ids=np.arange(1, len(labelled) + 1),
            paths=np.array([os.fsencode(each.file) for each, _ in labelled], dtype=bytes),
            sizes=np.array([each.size for each, _ in labelled], dtype=np.int64).reshape(-1, 2),
            offsets=np.cumsum([0, *(len(boxes.labels) for _, boxes in labelled)]),
            boxes=corners,
            labels=np.concatenate([np.zeros(0, np.int64), *(boxes.labels for _, boxes in labelled)]),
            areas=(corners[:, 2:] - corners[:, :2]).prod(axis=1).round(4),
            ignored=np.concatenate([np.zeros(0, bool), *(boxes.ignored for _, boxes in labelled)]),
        )
