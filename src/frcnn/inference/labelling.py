"""Predictions as a COCO, VOC or YOLO dataset, with copies of the pictures, to correct in a tool and train on."""

import os
from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.formats.writers import LabelFolder, encode_image, portable_copy
from frcnn.datasets.images import IMAGE_SUFFIXES, opened, orientation_of
from frcnn.inference.model_card import ModelCard
from frcnn.inference.prediction import Prediction
from frcnn.inference.sources import Source
from frcnn.runs.outputs import OutputFolder

_SHORTEST_SIDE = 2  # pixels; a thinner box could round to one that the reader drops


class LabelWriter:
    """Make it before the work starts, `add` each picture, then `write`. Without a `kind` it only copies pictures."""

    def __init__(self, out: OutputFolder, sources: Sequence[Source], kind: str | None, card: ModelCard | None) -> None:
        """`sources` are all that the pictures come from, also those that will not be added."""
        self.kind, self._folder, self._card = kind, LabelFolder(out, kind), card
        self.path = self._folder.path
        self._name_counts = Counter(source.name.stem.casefold() for source in sources)
        self._paths: list[bytes] = []
        self._sizes, self._offsets, self._labels, self._boxes = array("q"), array("q", [0]), array("q"), array("d")

    def add(self, source: Source, frame: int | None, picture: Image.Image, found: Prediction | None = None) -> Path:
        """Returns the copy."""
        file = self._store(source, frame, picture)
        if found is None or self.kind is None:
            return file
        # Labelling tools read VOC's corners as whole numbers.
        boxes = found.boxes.double().numpy().round(0 if self.kind == "voc" else 2)
        kept = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= _SHORTEST_SIDE
        self._boxes.extend(boxes[kept].ravel())
        self._labels.extend(found.labels.numpy()[kept])
        self._offsets.append(len(self._labels))
        self._sizes.extend((picture.height, picture.width))
        self._paths.append(os.fsencode(file.absolute()))
        return file

    def write(self) -> None:
        count = len(self._paths)  # Ctrl-C may have left the last picture half added
        if not count or self._card is None:
            return
        offsets = np.array(self._offsets[: count + 1])
        boxes = np.array(self._boxes[: 4 * offsets[-1]]).reshape(-1, 4)
        catalog = Catalog(
            classes=self._card.classes,
            class_ids=self._card.class_ids,
            is_voc=self.kind == "voc",
            image_ids=np.arange(1, count + 1),
            paths=np.array(self._paths),
            sizes=np.array(self._sizes[: 2 * count]).reshape(-1, 2),
            offsets=offsets,
            boxes=boxes,
            labels=np.array(self._labels[: len(boxes)]),
            areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1).round(4),
            ignored=np.zeros(len(boxes), bool),
        )
        self._folder.finish({"": catalog})

    def _store(self, source: Source, frame: int | None, picture: Image.Image) -> Path:
        is_unique = self._name_counts[source.name.stem.casefold()] == 1
        stem = source.name.stem if is_unique else "_".join(source.name.with_suffix("").parts)
        stem += "" if frame is None else f"_{frame:06}"
        if frame is None and isinstance(source.place, Path) and _is_upright_image(source.place):
            return self._folder.add_image(
                stem, *portable_copy(source.place, self._card.pixel_range if self._card else None)
            )
        return self._folder.add_image(stem, *encode_image(picture))


def _is_upright_image(file: Path) -> bool:
    """Whether every tool will show it as we saw it: some follow the EXIF orientation and some do not."""
    if file.suffix.lower() not in IMAGE_SUFFIXES:
        return False
    with opened(file) as image:
        return orientation_of(image) == 1
