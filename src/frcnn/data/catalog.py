"""One split's images and boxes as a few flat arrays, which loader workers share without copying.

Shapes: I images, B boxes.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True, kw_only=True, eq=False)
class Catalog:
    classes: tuple[str, ...]
    class_ids: tuple[int | str, ...]  # the dataset's own id of each class
    is_voc: bool  # read from VOC XML, so the VOC protocol is reported too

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

    def rows(self, index: int) -> slice:
        """The rows of the box arrays that belong to one image."""
        return slice(int(self.offsets[index]), int(self.offsets[index + 1]))

    def box_images(self) -> np.ndarray:
        """(B,) the index of each box's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))
