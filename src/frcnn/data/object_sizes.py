"""How large objects are at the model's input, and what to set where it cannot find them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from frcnn import shell
from frcnn.data.tiles import SMALLEST_TILE
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.checks import RARE
from frcnn.terminal import plural

SMALLEST_INPUT_SIDE = 8  # pixels; below this an object is lost in the finest feature map
_NOTABLE_SHARE = 0.05  # of all objects
_LARGEST_ADVISED = 800  # pixels of an input's short side, past which tiles are cheaper
_CLASSES_NAMED = 3
USUAL_DETECTIONS = 100  # an image's cap in the COCO protocol


class Scaling(NamedTuple):
    min_size: int
    max_size: int
    tile: int | None


class Misfit(NamedTuple):
    problem: str
    remedy: dict[str, Any]  # by dotted key

    def __str__(self) -> str:
        return f"{self.problem} Use {shell.join(*(shell.override(*setting) for setting in self.remedy.items()))}."


def object_sides(catalog: Catalog) -> np.ndarray:
    """The square root of each object's area, in its picture's pixels."""
    return np.sqrt((catalog.boxes[:, 2:] - catalog.boxes[:, :2]).prod(axis=1))[~catalog.ignored]


def input_sides(catalog: Catalog, scaling: Scaling) -> np.ndarray:
    """The same in pixels of the resized picture or tile."""
    seen = np.maximum(catalog.sizes, 1)[catalog.box_images()]
    if scaling.tile is not None:
        fits = (catalog.boxes[:, 2:] - catalog.boxes[:, :2]).max(axis=1, keepdims=True) <= scaling.tile
        seen = np.where(fits, np.minimum(seen, scaling.tile), seen)
    scales = np.minimum(scaling.min_size / seen.min(axis=1), scaling.max_size / seen.max(axis=1))
    return object_sides(catalog) * scales[~catalog.ignored]


def by_class(catalog: Catalog, values: np.ndarray, quantile: float) -> np.ndarray:
    """A quantile of the objects' values for each class that is not rare; or one for all objects, if every class is."""
    labels, counts = catalog.labels[~catalog.ignored], catalog.class_counts()
    groups = np.split(values[np.argsort(labels, kind="stable")], np.cumsum(counts)[:-1])
    return np.array(
        [np.quantile(group, quantile) for group in [each for each in groups if len(each) >= RARE] or [values]]
    )


def size_misfits(catalog: Catalog, model: Mapping[str, Any], tile: int | None) -> list[Misfit]:
    """What is too small for the input or the anchors. With all the remedies applied, there is nothing."""
    if not catalog.class_counts().any():
        return []
    scaling, misfits = Scaling(model["min_size"], model["max_size"], tile), []
    sides = input_sides(catalog, scaling)
    if _are_notable(catalog, sides, SMALLEST_INPUT_SIDE):
        where = f"model.min_size={scaling.min_size}" + (f" and data.tile={tile}" if tile else "")
        problem = f"{_named(catalog, sides, SMALLEST_INPUT_SIDE)} are too small for the input size: "
        scaling = _enlarged(catalog, scaling)
        remedy = {"model.min_size": scaling.min_size, "model.max_size": scaling.max_size}
        remedy |= {"data.tile": scaling.tile} if scaling.tile else {}
        misfits.append(Misfit(f"{problem}under {SMALLEST_INPUT_SIDE} px at {where}.", remedy))
        sides = input_sides(catalog, scaling)

    anchors = np.array(model["anchor_sizes"])
    if _are_notable(catalog, sides, anchors.min() / 2):
        # The same number of anchors, since every level must have equally many and trained weights expect them.
        sizes = np.geomspace(int(1.4 * _small(catalog, sides)), anchors.max(), anchors.size).round().astype(int)
        problem = (
            f"{_named(catalog, sides, anchors.min() / 2)} are too small for the anchors: under half of the smallest, "
            f"{anchors.min():g} px."
        )
        misfits.append(Misfit(problem, {"model.anchor_sizes": sizes.reshape(anchors.shape).tolist()}))
    return misfits


def _are_notable(catalog: Catalog, sides: np.ndarray, limit: float) -> bool:
    """Whether the objects under `limit` are most of a class, or a notable share of all."""
    return bool(by_class(catalog, sides, 0.5).min() < limit or (sides < limit).mean() > _NOTABLE_SHARE)


def _small(catalog: Catalog, sides: np.ndarray) -> float:
    """A side that too few objects are under to be notable."""
    return float(min(by_class(catalog, sides, 0.1).min(), np.quantile(sides, _NOTABLE_SHARE / 2, method="lower")))


def _enlarged(catalog: Catalog, scaling: Scaling) -> Scaling:
    factor = SMALLEST_INPUT_SIDE / _small(catalog, input_sides(catalog, scaling))
    min_size, max_size = (math.ceil(size * factor / 32) * 32 for size in scaling[:2])
    side = scaling.tile or int(catalog.sizes.max())
    while min_size > _LARGEST_ADVISED and side > SMALLEST_TILE:
        side = max(SMALLEST_TILE, int(0.9 * side) // 16 * 16)
        tiled = Scaling(scaling.min_size, scaling.min_size, side)
        if _small(catalog, input_sides(catalog, tiled)) >= SMALLEST_INPUT_SIDE:
            return tiled
    return Scaling(min_size, max_size, scaling.tile)


def _named(catalog: Catalog, sides: np.ndarray, limit: float) -> str:
    """The objects under `limit`, with the classes that lose the largest share."""
    counts = catalog.class_counts()
    under = np.bincount(catalog.labels[~catalog.ignored][sides < limit], minlength=len(counts))
    worst = [label for label in np.argsort(-under / np.maximum(counts, RARE), kind="stable") if under[label]]
    classes = [f"{catalog.classes[label]}: {under[label]:,} of {counts[label]:,}" for label in worst[:_CLASSES_NAMED]]
    more = ", ..." if len(worst) > _CLASSES_NAMED else ""
    example = catalog.path(int(catalog.box_images()[~catalog.ignored][sides.argmin()])).name
    return (
        f"{under.sum():,} of {plural(len(sides), 'object')} ({', '.join(classes)}{more}; the smallest is in {example})"
    )


def needed_detections(catalog: Catalog) -> int:
    """A cap with room for the most crowded image twice over: false boxes take places too, and new images hold more."""
    most = int(np.bincount(catalog.box_images()[~catalog.ignored], minlength=1).max())
    return USUAL_DETECTIONS * max(1, math.ceil(2 * most / USUAL_DETECTIONS))


def cap_misfits(catalog: Catalog, max_detections: int) -> list[Misfit]:
    counts = np.bincount(catalog.box_images()[~catalog.ignored], minlength=1)
    if counts.max() <= max_detections:
        return []
    problem = (
        f"{plural(int((counts > max_detections).sum()), 'image')} with more objects than "
        f"model.max_detections={max_detections} ({catalog.path(int(counts.argmax())).name} has {counts.max():,}): "
        "the rest count as missed."
    )
    return [Misfit(problem, {"model.max_detections": needed_detections(catalog)})]
