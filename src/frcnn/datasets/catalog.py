"""One split's images and boxes as a few flat arrays, which loader workers share without copying.

Shapes: I images, B boxes.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from frcnn.datasets.depth import PixelRange


@dataclass(frozen=True, kw_only=True, eq=False)
class Catalog:
    classes: tuple[str, ...]
    class_ids: tuple[int | str, ...]  # the dataset's own id of each class
    is_voc: bool  # read from VOC XML, so the VOC protocol is reported too
    pixel_range: PixelRange | None = None  # for images of more than 8 bits; None is their full range
    rounds: tuple[str, ...] = ()  # the folders that it was joined from, each with a separator at its end

    image_ids: np.ndarray  # (I,) the dataset's own ids: int64, or text
    paths: np.ndarray  # (I,) file paths as bytes
    sizes: np.ndarray  # (I, 2) height and width of the upright image
    offsets: np.ndarray  # (I + 1,) image i owns boxes offsets[i]:offsets[i + 1]

    boxes: np.ndarray  # (B, 4) float64 x1, y1, x2, y2 in the upright image's pixels
    labels: np.ndarray  # (B,) from 0, into `classes`
    areas: np.ndarray  # (B,) COCO's `area` where given, else the box's
    ignored: np.ndarray  # (B,) bool: crowd or difficult

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(bytes(self.paths[index])))

    def files(self) -> list[str]:
        return [os.fsdecode(path) for path in self.paths.tolist()]

    def rows(self, index: int) -> slice:
        """The rows of the box arrays that belong to one image."""
        return slice(int(self.offsets[index]), int(self.offsets[index + 1]))

    def box_images(self) -> np.ndarray:
        """(B,) the index of each box's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def names(self) -> list[str]:
        """Each image's path from the deepest folder that holds them all, with forward slashes."""
        return _from_shared_folder(self.files())

    def names_in_rounds(self) -> list[str]:
        """As `names`, but each round by itself, so that a clip has one name in all of them."""
        files, rounds = self.files(), defaultdict(list)
        for file in files:
            rounds[tuple(map(file.startswith, self.rounds))].append(file)
        names = {
            file: name for own in rounds.values() for file, name in zip(own, _from_shared_folder(own), strict=True)
        }
        return [names[file] for file in files]

    def select(self, indices: Sequence[int] | np.ndarray) -> "Catalog":
        """These images, in this order."""
        chosen = np.asarray(indices, dtype=np.int64)
        counts = np.diff(self.offsets)[chosen]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        rows = np.repeat(self.offsets[chosen] - offsets[:-1], counts) + np.arange(offsets[-1])
        images = replace(self, image_ids=self.image_ids[chosen], paths=self.paths[chosen], sizes=self.sizes[chosen])
        return images._with_rows(rows, offsets)

    def keep_boxes(self, keep: np.ndarray) -> "Catalog":
        """All images, with the boxes that the (B,) mask marks."""
        return self._with_rows(keep, np.concatenate([[0], np.cumsum(keep)])[self.offsets])

    def _with_rows(self, rows: np.ndarray, offsets: np.ndarray) -> "Catalog":
        boxes, labels, areas, ignored = self.boxes[rows], self.labels[rows], self.areas[rows], self.ignored[rows]
        return replace(self, offsets=offsets, boxes=boxes, labels=labels, areas=areas, ignored=ignored)

    def class_counts(self) -> np.ndarray:
        """The number of objects of each class; crowd and difficult boxes are none."""
        return np.bincount(self.labels[~self.ignored], minlength=len(self.classes))

    def fingerprint(self) -> str:
        """Changes with the labels and the files' names, but not when the dataset or one of its rounds moves."""
        by_round = groupby(self.files(), lambda file: [*map(file.startswith, self.rounds)])
        names = [name for _, files in by_round for name in _from_shared_folder(files)]
        digest = hashlib.sha256(ascii((self.classes, names)).encode())
        for values in (self.sizes, self.offsets, self.boxes, self.labels, self.ignored):
            digest.update(np.ascontiguousarray(values, dtype="<f8").tobytes())
        return digest.hexdigest()[:16]


def _from_shared_folder(files: Iterable[str]) -> list[str]:
    paths = [path.replace(os.sep, "/") for path in files]
    first, last = min(paths, default=""), max(paths, default="")  # what these two share, all do
    folders = (end + 1 for end, letter in enumerate(first) if letter == "/" and last.startswith(first[: end + 1]))
    start = max(folders, default=0)
    return [path[start:] for path in paths]


def id_array(ids: Sequence[int | str]) -> np.ndarray:
    whole = all(isinstance(each, int) and abs(each) < 2**63 for each in ids)
    return np.array(ids, dtype=np.int64) if whole else np.array([str(each) for each in ids])


def join(catalogs: Sequence[Catalog]) -> Catalog:
    """One after the other; they have the same classes. Images are numbered anew if their ids collide."""
    joined = catalogs[0]
    if len(catalogs) > 1:
        fields = ("image_ids", "paths", "sizes", "boxes", "labels", "areas", "ignored")
        arrays: dict = {name: np.concatenate([getattr(each, name) for each in catalogs]) for name in fields}
        offsets = np.cumsum(np.concatenate([[0], *(np.diff(each.offsets) for each in catalogs)]))
        joined = replace(joined, is_voc=all(each.is_voc for each in catalogs), offsets=offsets, **arrays)
    if len(np.unique(joined.image_ids)) < len(joined):
        return replace(joined, image_ids=np.arange(1, len(joined) + 1))
    return joined
