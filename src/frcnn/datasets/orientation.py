"""Whether boxes were drawn on a photo as it is stored or as its EXIF orientation turns it, and turning them with it.

Shapes: I images, B boxes. Sizes are height and width.
"""

import numpy as np

from frcnn.datasets.formats.labels import Labels
from frcnn.datasets.formats.reading import DRAWN_UPRIGHT, Evidence, Verdict
from frcnn.terminal import plural

SIZE_SLACK = 2  # pixels by which a size may be off without casting doubt on the boxes


def are_swapped(recorded: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """(I,) whether the labels have an image's width as its height, and the other way round."""
    return (recorded == actual[:, ::-1]).all(axis=1) & (actual[:, 0] != actual[:, 1])


def overflow(boxes: np.ndarray, images: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(I,) whether one of an image's boxes reaches past its size, if that is known."""
    limits = np.where(sizes > 0, sizes, np.inf)[:, [1, 0, 1, 0]][images]
    return np.bincount(images[(boxes > limits + SIZE_SLACK).any(axis=1)], minlength=len(sizes)) > 0


def orientation_evidence(labels: Labels, headers: np.ndarray) -> Evidence:
    """How many photos are recorded at their stored size and have boxes that fit only one way, or both."""
    upright = headers[:, :2]
    open_cases = (headers[:, 2] >= 5) & are_swapped(labels.sizes, upright)
    if not open_cases.any():
        return Evidence()
    open_cases &= np.bincount(labels.box_images, minlength=len(upright)) > 0
    past_stored, past_upright = (overflow(labels.boxes, labels.box_images, each) for each in (labels.sizes, upright))
    marks = {"upright": past_stored & ~past_upright, "stored": past_upright & ~past_stored}
    marks["either"] = past_stored == past_upright
    return Evidence({name: int((open_cases & marked).sum()) for name, marked in marks.items()})


def settle_orientation(evidence: Evidence) -> Verdict:
    """For the photos whose own boxes do not tell."""
    upright, stored = evidence["upright"], evidence["stored"]
    start = "The labels record photos at their size before the EXIF rotation"
    if upright > stored or (evidence[DRAWN_UPRIGHT] and not stored):
        sign = f"the boxes of {plural(upright, 'photo')} only fit upright" if upright else "Label Studio turns them"
        reason = f"{start}, but {sign}, so the boxes are taken as drawn upright"
        return Verdict("boxes_drawn_on", "upright", reason, otherwise="stored", is_sure=not stored)
    reason = f"{start}, so their boxes are turned with them"
    return Verdict("boxes_drawn_on", "stored", reason, otherwise="upright", is_sure=bool(stored) and not upright)


def turned(boxes: np.ndarray, orientations: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(B, 4) from the stored picture into the upright one. Each box has its image's orientation and upright size."""
    boxes = np.where(orientations[:, None] >= 5, boxes[:, [1, 0, 3, 2]], boxes)
    for axis, mirrored in ((0, (2, 3, 6, 7)), (1, (3, 4, 7, 8))):
        pair, flip = boxes[:, axis::2], np.isin(orientations, mirrored)
        pair[flip] = sizes[flip, 1 - axis, None] - pair[flip, ::-1]
    return boxes
