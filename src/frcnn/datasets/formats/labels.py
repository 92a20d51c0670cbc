"""What every reader returns: labels as the files give them, before images are looked at and boxes cleaned.

Shapes: I images, B boxes.
"""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

Id = int | str
Corners = tuple[float, float, float, float]
Unit = Literal["pixels", "voc", "fractions"]  # voc: pixels counted from 1, both ends included
LARGEST_FRACTION = 1.1  # of an image's side, as a box may stick out; a larger coordinate is in pixels
BOX_FORMATS = {
    "xyxy": "two corners (x1, y1, x2, y2)",
    "xywh": "a corner and a size (x, y, width, height)",
    "cxcywh": "a centre and a size (x, y, width, height)",
}


@dataclass(kw_only=True)
class Labels:
    unit: Unit
    box_format: str  # what the file's four numbers were taken to be
    is_fixed: bool = False  # the format names each number, so `box_format` is not in question
    classes: list[str] = field(default_factory=list)
    class_ids: list[Id | None] = field(default_factory=list)  # None where the format has no ids
    category_zero: str | None = None  # COCO's category 0, which may be a class or a placeholder
    zero_is_placeholder: bool = False  # whether its name shows that it is one

    image_ids: list[Id] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # each image as the labels name it
    sizes: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))  # (I, 2) recorded height, width; or 0
    faults: dict[int, str] = field(default_factory=dict)  # why an image's labels cannot be read
    rotated: Counter[int] = field(default_factory=Counter)  # the number of an image's boxes that were not upright
    skipped: Counter[int] = field(default_factory=Counter)  # the number of an image's shapes that have no area

    box_images: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # (B,)
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))  # (B, 4) corners, in `unit`
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # (B,) into `classes`
    areas: np.ndarray = field(default_factory=lambda: np.zeros(0))  # (B,) NaN where not given
    ignored: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # (B,)


class LabelsBuilder:
    """Collects images and boxes one at a time, in compact arrays."""

    def __init__(self, unit: Unit, box_format: str) -> None:
        self.labels = Labels(unit=unit, box_format=box_format)
        self._class_index: dict[str, int] = {}
        self._sizes, self._rows = array("q"), array("d")

    def add_class(self, name: str, class_id: Id | None = None) -> int:
        """The index of the class with this name, which is added if it is new."""
        if name not in self._class_index:
            self._class_index[name] = len(self.labels.classes)
            self.labels.classes.append(name)
            self.labels.class_ids.append(class_id)
        return self._class_index[name]

    def add_image(self, name: str, size: tuple[float, float] = (0, 0), image_id: Id | None = None) -> int:
        index = len(self.labels.names)
        self.labels.names.append(name)
        self.labels.image_ids.append(index + 1 if image_id is None else image_id)
        self._sizes.extend(map(round, size) if all(1 <= side < 2**31 for side in size) else (0, 0))
        return index

    def add_box(
        self, image: int, label: int, corners: Sequence[float], area: float = math.nan, ignored: bool = False
    ) -> None:
        self._rows.extend((*corners, image, label, area, ignored))

    def build(self) -> Labels:
        labels, rows = self.labels, np.asarray(self._rows).reshape(-1, 8)
        labels.sizes = np.array(self._sizes).reshape(-1, 2)
        labels.boxes, labels.areas, labels.ignored = rows[:, :4].copy(), rows[:, 6].copy(), rows[:, 7] != 0
        labels.box_images, labels.labels = rows[:, 4].astype(np.int64), rows[:, 5].astype(np.int64)
        return labels


def to_corners(numbers: Sequence[float], box_format: str) -> Corners:
    a, b, c, d = numbers
    if box_format == "xywh":
        return a, b, a + c, b + d
    if box_format == "cxcywh":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    return a, b, c, d
