"""Bringing boxes into the upright image's pixels, and dropping or clipping those that cannot be trained on.

Shapes: I images, B boxes. Sizes are height and width.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from frcnn.datasets.findings import Findings, Kind
from frcnn.datasets.formats.geometry import to_corners
from frcnn.datasets.formats.labels import DRAWN_UPRIGHT, Evidence, Labels, Verdict
from frcnn.terminal import plural

_BOX_FORMATS = {
    "xyxy": "two corners (x1, y1, x2, y2)",
    "xywh": "a corner and a size (x, y, width, height)",
    "cxcywh": "a centre and a size (x, y, width, height)",
}
_SIZE_SLACK = 2  # pixels by which a size may be off without casting doubt on the boxes
_SLACK = 0.51  # pixels by which rounding may put a box over the edge without a mention


class BoxCleaner:
    """Takes a source's boxes through `check_units`, `check_format`, `to_pixels`, `reconcile_sizes` and `finish`.

    On the way it may mark more images as not `usable`.
    """

    def __init__(
        self,
        labels: Labels,
        headers: np.ndarray,
        files: list[str],
        usable: np.ndarray,
        findings: Findings,
        drawn_on: str | None,
    ) -> None:
        """`files` name the images in findings. `drawn_on` is `upright` or `stored` for every EXIF-turned photo."""
        self.labels, self.files, self.usable = labels, files, usable
        self.findings, self.drawn_on, self.orientations = findings, drawn_on, headers[:, 2]
        # (I, 2) upright; as recorded for an image that was not opened, or else 0
        self.sizes = np.where(headers[:, :2].any(axis=1, keepdims=True), headers[:, :2], labels.sizes)
        self.images, self.boxes, self.areas = labels.box_images, labels.boxes.copy(), labels.areas.copy()
        self.kept = self.usable[self.images]
        self.stored = np.where(self.orientations[:, None] >= 5, self.sizes[:, ::-1], self.sizes)
        # The size that the boxes refer to. Fractions fit any, so theirs only counts if it shows a turn.
        is_recorded = _are_swapped(labels.sizes, self.sizes)
        is_recorded |= labels.sizes.any(axis=1) & (labels.unit != "fractions")
        assumed = self.stored if drawn_on == "stored" else self.sizes
        self.recorded = np.where(is_recorded[:, None], labels.sizes, assumed)
        self.scale = _limits(self.recorded, self.images) if labels.unit == "fractions" else 1.0

    def check_units(self, origin: Path) -> None:
        self._drop(Kind.NON_FINITE_BOX, ~np.isfinite(self.boxes).all(axis=1))
        extent = np.abs(self.boxes).max(axis=1, initial=0)
        if self.labels.unit == "fractions":
            in_pixels = self.kept & (extent > 3)
            self._report(Kind.UNREADABLE_LABELS, in_pixels, self._not_normalised, counted=False)
            self.usable &= ~self._any(in_pixels)
            self.kept &= self.usable[self.images]
            return
        normalised = self.kept & (extent > 0) & (extent <= 2) & (np.abs(self._numbers()) <= 1).all(axis=1)
        normalised &= (self.boxes % 1 != 0).any(axis=1)
        if normalised.sum() > self.kept.sum() / 2:
            detail = f"its boxes look normalised, such as {self._written(int(normalised.argmax()))}"
            self.findings.add(Kind.WRONG_BOX_FORMAT, origin, f"{detail}. Multiply them by the image's width and height")
            self.kept &= ~normalised
        self._drop(Kind.NORMALISED_BOX, normalised)

    def check_format(self, origin: Path) -> None:
        """Whether the four numbers make far more sense read in another way."""
        numbers, limits, total = self._numbers(), _limits(self.recorded, self.images), int(self.kept.sum())

        def misfits(box_format: str) -> int:
            boxes = np.stack(to_corners(list(numbers.T), box_format), axis=1) * self.scale
            return int((self.kept & (_inverted(boxes) | _sticks_out(boxes, limits, 2))).sum())

        written = self.labels.box_format
        wrong = misfits(written)
        has_image_size = np.isclose(numbers[:, 2:], limits[:, 2:]).all(axis=1) & (written != "xyxy")
        if min(wrong, int((self.kept & has_image_size).sum())) > total / 2:
            detail = "its boxes have the width and height of their images. Call the boxes' own box_width and box_height"
            self.findings.add(Kind.WRONG_BOX_FORMAT, origin, detail)
            return
        corner_areas = (numbers[:, 2:] - numbers[:, :2]).prod(axis=1)
        areas_tell = np.isclose(self.areas, corner_areas) & ~np.isclose(self.areas, numbers[:, 2:].prod(axis=1))
        for other in (each for each in _BOX_FORMATS if each != written):
            # Any four numbers make a box with a size, but few sets of boxes happen to be ordered like corners.
            telling = wrong >= total / 2 or (wrong >= 5 and wrong >= total / 5) or (other == "xyxy" and total >= 20)
            if wrong >= 3 and telling and misfits(other) <= min(wrong / 10, total / 50):
                evidence = f"{wrong:,} of {total:,} boxes are inverted or out of frame as {_BOX_FORMATS[written]}"
            elif (written, other) == ("xywh", "xyxy") and areas_tell.sum() > max(total * 0.9, 1):
                evidence = f"the boxes' areas do not fit {_BOX_FORMATS[written]}"
            else:
                continue
            remedy = f"Use data.box_format={other}, or data.box_format={written} if they are right"
            self.findings.add(Kind.WRONG_BOX_FORMAT, origin, f"{evidence}, but fit as {_BOX_FORMATS[other]}. {remedy}")
            return

    def to_pixels(self) -> None:
        self._drop(Kind.INVERTED_BOX, _inverted(self.boxes))
        self.boxes *= self.scale
        if self.labels.unit == "voc":
            starts = self.boxes[:, :2]
            self.boxes[:, :2] = np.where(starts < 0, starts - 1, np.maximum(starts - 1, 0))

    def reconcile_sizes(self, policy: str, undecided_on: str) -> None:
        """Where the labels record another size than the image has, find out which pixels the boxes are in.

        `policy` is `data.size_mismatch`. `undecided_on` is `drawn_on` for the photos whose boxes fit either way.
        """
        actual, recorded, orientations = self.sizes, self.recorded, self.orientations
        differs = self.usable & (recorded != actual).any(axis=1)
        if not differs.any() and self.drawn_on != "stored":
            return
        boxes, images = self.boxes[self.kept], self.images[self.kept]
        past_recorded, past_actual = _overflows(boxes, images, recorded), _overflows(boxes, images, actual)
        # Boxes that fit only the image itself show that the record is wrong; labelImg writes it so for turned photos.
        refuted = differs & past_recorded & ~past_actual
        swapped = differs & _are_swapped(recorded, actual)
        unrotated = swapped & (orientations >= 5)
        if self.drawn_on == "stored":
            turn = self.usable & (orientations > 1) & (recorded == self.stored).all(axis=1)
        else:
            proven = past_actual & ~past_recorded & (self.drawn_on is None)
            turn = unrotated & ~refuted & (proven | (undecided_on == "stored"))
        self._turn(turn)
        right = refuted | unrotated
        harmless = right | (np.abs(recorded - actual) <= _SIZE_SLACK).all(axis=1) | ~self._any(self.kept)
        sideways = swapped & ~harmless
        may_keep = not (sideways & past_actual).any()
        sideways &= policy != "keep" or not may_keep
        scaled = differs & ~right & (policy == "scale")
        factors = np.where(scaled[:, None], actual / recorded, 1)[self.images]
        self.boxes *= factors[:, [1, 0, 1, 0]]
        self.areas *= factors.prod(axis=1)
        for image in np.flatnonzero(differs & ~turn):
            sizes = "labelled as {1}×{0}, but the image is {3}×{2}".format(*recorded[image], *actual[image])
            if sideways[image]:
                hint = "; if only that record is wrong, add data.size_mismatch=keep" if may_keep else ""
                self.findings.add(Kind.SWAPPED_SIZE, self.files[image], sizes + hint)
                self.usable[image] = False
            elif policy == "stop" and not harmless[image]:
                self.findings.add(Kind.SIZE_MISMATCH, self.files[image], sizes)
                self.usable[image] = False
            else:
                outcome = "its boxes are scaled to fit" if scaled[image] else "its boxes are kept as written"
                self.findings.add(Kind.WRONG_RECORDED_SIZE, self.files[image], f"{sizes}; {outcome}")
        self.kept &= self.usable[self.images]

    def _turn(self, turn: np.ndarray) -> None:
        if not turn.any():
            return
        orientations, sizes = self.orientations, self.sizes
        rows = turn[self.images]
        self.boxes[rows] = _turned(self.boxes[rows], orientations[self.images[rows]], sizes[self.images[rows]])
        no_sign = (orientations < 5) | (sizes[:, 0] == sizes[:, 1]) | ~self.labels.sizes.any(axis=1)
        uncertain = (orientations > 1) & no_sign & ~turn & self.usable
        for kind, marked in ((Kind.UNROTATED_LABELS, turn), (Kind.UNCERTAIN_ORIENTATION, uncertain)):
            for image in np.flatnonzero(marked):
                self.findings.add(kind, self.files[image], f"orientation {orientations[image]}")

    def finish(self, *, keep_duplicates: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the labels that are kept, sorted by image, with their corners and areas."""
        limits = _limits(self.sizes, self.images)
        sticks_out = _sticks_out(self.boxes, limits, _SLACK)
        np.clip(self.boxes, 0, limits, out=self.boxes)
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        self._drop(Kind.OUTSIDE_BOX, sticks_out & (sides <= 0).any(axis=1))
        self._drop(Kind.EMPTY_BOX, (sides <= 1 + 1e-6).any(axis=1))
        self._report(Kind.CLIPPED_BOX, sticks_out, self._overflowing)
        duplicates = self._duplicates()
        self._report(Kind.DUPLICATE_BOX, duplicates, self._written)
        if not keep_duplicates:
            self.kept &= ~duplicates
        rows = np.flatnonzero(self.kept)
        rows = rows[np.argsort(self.images[rows], kind="stable")]
        areas = np.where(self.areas > 0, self.areas, sides.prod(axis=1))
        return rows, self.boxes[rows], areas[rows]

    def _duplicates(self) -> np.ndarray:
        """(B,) the boxes that equal an earlier one."""
        rows, columns = np.flatnonzero(self.kept), [self.labels.labels, self.labels.ignored, *self.boxes.T]
        # Sorting by one mixed number brings equal rows together far sooner than sorting by seven.
        weights = np.sqrt([2, 3, 5, 7, 11, 13]) * 1e-4
        mixed = self.images + sum(column * weight for column, weight in zip(columns, weights, strict=True))
        rows = rows[np.argsort(mixed[rows], kind="stable")]
        are_equal = np.all([each[rows[:-1]] == each[rows[1:]] for each in (self.images, *columns)], axis=0)
        duplicates = np.zeros_like(self.kept)
        duplicates[rows[1:][are_equal]] = True
        return duplicates

    def _numbers(self, rows: slice = slice(None)) -> np.ndarray:
        """The four numbers as the file has them."""
        starts, ends = self.labels.boxes[rows, :2], self.labels.boxes[rows, 2:]
        if self.labels.box_format == "xyxy":
            return self.labels.boxes[rows]
        return np.hstack([starts if self.labels.box_format == "xywh" else (starts + ends) / 2, ends - starts])

    def _written(self, row: int) -> str:
        numbers = ", ".join(f"{number:.6g}" for number in self._numbers(slice(row, row + 1))[0])
        return f"{self.labels.classes[self.labels.labels[row]]} [{numbers}]"

    def _not_normalised(self, row: int) -> str:
        return f"{self._written(row)} is not normalised (0 to 1)"

    def _overflowing(self, row: int) -> str:
        height, width = self.sizes[self.images[row]]
        a, b, c, d = self._numbers(slice(row, row + 1))[0]
        as_corners = self.labels.box_format == "xywh" and 0 <= a < c <= width and 0 <= b < d <= height
        return f"{self._written(row)} in {width}×{height}" + (" (corners in place of a size?)" if as_corners else "")

    def _any(self, marked: np.ndarray) -> np.ndarray:
        """(I,) whether an image has a marked box."""
        return np.bincount(self.images[marked], minlength=len(self.files)) > 0

    def _drop(self, kind: Kind, faulty: np.ndarray) -> None:
        self._report(kind, faulty, self._written)
        self.kept &= ~faulty

    def _report(self, kind: Kind, faulty: np.ndarray, describe: Callable[[int], str], *, counted: bool = True) -> None:
        """One finding for each image, with its first such box."""
        rows = np.flatnonzero(faulty & self.kept)
        for image, first, count in zip(
            *np.unique(self.images[rows], return_index=True, return_counts=True), strict=True
        ):
            detail = describe(int(rows[first])) + (f" and {count - 1:,} more" if count > 1 else "")
            self.findings.add(kind, self.files[image], detail, boxes=int(count) if counted else 0)


def _limits(sizes: np.ndarray, images: np.ndarray) -> np.ndarray:
    """(B, 4) the width, height, width and height of each box's image; infinite where unknown."""
    return np.where(sizes > 0, sizes, np.inf)[:, [1, 0, 1, 0]][images]


def _inverted(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1])


def _sticks_out(boxes: np.ndarray, limits: np.ndarray, slack: float) -> np.ndarray:
    return ((boxes < -slack) | (boxes > limits + slack)).any(axis=1)


def orientation_evidence(labels: Labels, headers: np.ndarray) -> Evidence:
    """How many photos are recorded at their stored size and have boxes that fit only one way, or both."""
    upright = headers[:, :2]
    open_cases = (headers[:, 2] >= 5) & _are_swapped(labels.sizes, upright)
    if not open_cases.any():
        return Evidence()
    open_cases &= np.bincount(labels.box_images, minlength=len(upright)) > 0
    past_stored, past_upright = (_overflows(labels.boxes, labels.box_images, each) for each in (labels.sizes, upright))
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


def _are_swapped(recorded: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """(I,) whether the labels have an image's width as its height, and the other way round."""
    return (recorded == actual[:, ::-1]).all(axis=1) & (actual[:, 0] != actual[:, 1])


def _overflows(boxes: np.ndarray, images: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(I,) whether one of an image's boxes reaches past its size, if that is known."""
    overflows = (boxes > _limits(sizes, images) + _SIZE_SLACK).any(axis=1)
    return np.bincount(images[overflows], minlength=len(sizes)) > 0


def _turned(boxes: np.ndarray, orientations: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(B, 4) from the stored image into the upright one. Each box has its image's orientation and upright size."""
    boxes = np.where(orientations[:, None] >= 5, boxes[:, [1, 0, 3, 2]], boxes)
    for axis, mirrored in ((0, (2, 3, 6, 7)), (1, (3, 4, 7, 8))):
        pair, flip = boxes[:, axis::2], np.isin(orientations, mirrored)
        pair[flip] = sizes[flip, 1 - axis, None] - pair[flip, ::-1]
    return boxes
