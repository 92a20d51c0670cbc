"""Holding whole scenes out of the training images, for validation or folds, and measuring how much a split leaks.

Shapes: I images, S scenes.
"""

import hashlib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.tree import stem_of
from frcnn.datasets.scenes import Scenes, connect
from frcnn.errors import UserError

LARGEST_SCENE = 0.35  # of all images; a larger one cannot be held out whole
COMPARED = 5000  # images of a split that training decodes to measure a leak; `check` takes all
_FEW = 4  # a group of so many is an image with its copies, and is never cut
_SMALL_LEAK = 0.05  # up to this share, unrelated images may look alike by chance


class Leak(NamedTuple):
    """The images of a split whose scene is also in train. `str` gives the line to show beside a score."""

    split: str
    files: list[str]
    compared: int  # of the split's images
    is_sample: bool  # only a part of a large dataset was compared

    @property
    def share(self) -> float:
        return len(self.files) / self.compared

    def __str__(self) -> str:
        share = f"{'At least ' * self.is_sample}{self.share:.0%}"
        count = f"{len(self.files):,} of {self.compared:,}{' sampled' * self.is_sample}"
        return (
            f"{share} of the {self.split} images ({count}) "
            "show a scene that is also in train, so expect a lower score on new scenes."
        )


def find_scenes(catalog: Catalog, inspector: Inspector) -> Scenes:
    return Scenes([stem_of(name) for name in catalog.names_in_rounds()], inspector.thumbnails(catalog.files()))


def held_scenes(catalog: Catalog, fraction: float, scenes: Scenes) -> np.ndarray:
    """(I,) the validation images. A hash of its first name gives a scene its side, where it stays as data is added.

    Scenes only change sides where the share would otherwise be far from `fraction`.
    """
    largest = min(max(1.75 * fraction, 0.2), LARGEST_SCENE)
    groups, draws = _draw_scenes(catalog, scenes, largest, min(fraction, largest))
    sizes, target = np.bincount(groups), fraction * len(catalog)
    chance = 2 * math.sqrt((sizes == 1).sum() * fraction * (1 - fraction))  # what single images stray by
    leeway = min(max(chance, 0.2 * min(target, len(catalog) - target)), target / 2)
    held, order = draws < fraction, np.argsort(draws, kind="stable")
    held[order[np.cumsum(sizes[order]) > target + leeway]] = False
    count = sizes[held].sum()
    for scene in order[~held[order]].tolist():
        if count < target - leeway and count + sizes[scene] <= target + leeway:
            held[scene], count = True, count + sizes[scene]
    if count < target - leeway and not held.all():  # only large scenes are left
        scene = order[np.where(held[order], np.inf, sizes[order]).argmin()]
        held[scene] = count + sizes[scene] - target < target - count
    options = order[_has_objects(catalog, groups)[order]]
    options = options if len(options) > 1 else order
    held[options[0]] |= not held[options].any()  # however few there are, each side gets one
    held[options[-1]] &= not held[options].all()
    return held[groups]


def deal_folds(catalog: Catalog, count: int) -> np.ndarray:
    """(I,) each image's fold, from 0. A scene lies in one, and the folds get about equal shares."""
    scenes = find_scenes(catalog, Inspector(decode=False))
    groups, draws = _draw_scenes(catalog, scenes, 1.2 / count, 0.5 / count)
    sizes, has_objects = np.bincount(groups), _has_objects(catalog, groups)
    if has_objects.sum() < count:
        raise UserError(
            f"folds={count} needs as many different scenes with objects, and there are {has_objects.sum()}.\n"
            "Use fewer folds, or label more images."
        )
    folds, totals = np.zeros(len(sizes), int), np.zeros(count, int)
    for scene in np.lexsort((draws, -sizes, ~has_objects)).tolist():
        folds[scene] = totals.argmin()
        totals[folds[scene]] += sizes[scene]
    return folds[groups]


def scene_numbers(catalog: Catalog) -> np.ndarray:
    """(I,) each image's scene, from 0. A scene with much of the catalog counts as several stretches."""
    return _draw_scenes(catalog, find_scenes(catalog, Inspector(decode=False)), LARGEST_SCENE, 0.2)[0]


def measure_leak(split: str, other: Catalog, train: Catalog, inspector: Inspector, most: int | None) -> Leak | None:
    """None if it is too small to mention. Of more than `most` images in a split, an even sample is compared."""
    samples = [
        each.select(np.argsort(each.paths)[:: math.ceil(len(each) / (most or len(each)))]) for each in (train, other)
    ]
    both = join(samples)
    is_train = np.arange(len(both)) < len(samples[0])
    shared = find_scenes(both, inspector).shared(is_train, LARGEST_SCENE * len(both))
    files = both.select(np.flatnonzero(shared)).files()
    leak = Leak(split, files, len(samples[1]), is_sample=len(both) < len(train) + len(other))
    return leak if leak.share > _SMALL_LEAK else None


def _draw_scenes(catalog: Catalog, scenes: Scenes, largest: float, stretch: float) -> tuple[np.ndarray, np.ndarray]:
    """(I,) each image's scene, from 0, and (S,) a stable number for each; the lowest are held out first.

    A group of more than `largest` of the images is cut into stretches of at most `stretch` of them.
    """
    whole, total = scenes.groups(), len(catalog)
    sizes, few = np.bincount(whole)[whole], min(_FEW, total / 2)
    is_class = _shows_own_classes(catalog, whole) & (sizes > _FEW) & (sizes < 0.8 * total)
    # A scene that alone shows a class stays in train. If most are such, each is cut instead, and gives its share.
    by_class = is_class.mean() > 2 / 3
    base = np.where(is_class & by_class, sizes, total)
    longest = np.where(sizes > largest * base, stretch * base, total).clip(few)
    cut = scenes.cut(whole, longest, largest * base)
    _, places, numbers = np.unique(cut[scenes.order], return_index=True, return_inverse=True)
    groups, firsts = numbers[np.argsort(scenes.order)], scenes.order[places]
    draws = _name_draws(catalog.names())[firsts]
    if not by_class:
        return groups, draws + (is_class & (longest == total))[firsts]
    for group in np.unique(whole[is_class]):
        own = np.flatnonzero(whole[firsts] == group)
        draws[own] = (np.argsort(np.argsort(draws[own])) + 0.5) / len(own)
    return groups, draws


def _shows_own_classes(catalog: Catalog, groups: np.ndarray) -> np.ndarray:
    """(I,) whether most objects of the image's group are of classes that hardly occur outside it."""
    owners, labels = groups[catalog.box_images()], catalog.labels
    _, pairs, counts = np.unique(owners * len(catalog.classes) + labels, return_inverse=True, return_counts=True)
    is_own = counts[pairs] > 0.8 * np.bincount(labels)[labels]
    return (np.bincount(owners, is_own, len(groups)) > np.bincount(owners, minlength=len(groups)) / 2)[groups]


def _has_objects(catalog: Catalog, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups[catalog.box_images()[~catalog.ignored]], minlength=groups.max() + 1) > 0


def _name_draws(names: Sequence[str]) -> np.ndarray:
    """(I,) a number from 0 to 1 for each file's name, or for its path where several have that name."""

    def draw(name: str) -> float:
        digest = hashlib.sha256(unicodedata.normalize("NFC", name).encode(errors="backslashreplace")).digest()
        return int.from_bytes(digest[:6]) / 2**48

    paths = [stem_of(name) for name in names]
    stems = [path.rpartition("/")[2] for path in paths]
    uses = Counter(stems)
    return np.array([draw(stem if uses[stem] == 1 else path) for stem, path in zip(stems, paths, strict=True)])


def held_images(catalog: Catalog, fraction: float, inspector: Inspector) -> np.ndarray:
    """(I,) the validation images of `data.holdout=images`. Stored runs rely on its exact result."""
    paths, singles = catalog.files(), _name_draws(catalog.names())
    firsts: dict[str, int] = {}
    originals = (re.sub(r"(?i)\.rf\.[0-9a-z]{20,}$", "", stem_of(name)) for name in catalog.names())
    copies = [(firsts.setdefault(name, index), index) for index, name in enumerate(originals)]
    copies += inspector.identical(paths)
    if sum(inspector.headers[path].length for path in paths if path in inspector.headers) <= 200 << 20:
        copies += inspector.lookalikes(paths, among=len(paths))
    values, numbers = np.unique(singles, return_inverse=True)
    groups = connect(np.arange(len(values)), numbers[np.array(copies, int).reshape(-1, 2)])
    # Copies share one of their draws. The choice must not favour low ones, or large groups would always be held out.
    order = np.argsort(-(values * 2**24 % 1))
    shared = dict(zip(groups[order].tolist(), values[order].tolist(), strict=True))
    draws = np.array([shared[group] for group in groups[numbers].tolist()]) if len(shared) > 1 else singles
    options = np.unique(draws[catalog.box_images()[~catalog.ignored]])
    options = options if len(options) > 1 else np.unique(draws)
    return ((draws < fraction) | (draws == options[0])) & (draws != options[-1])
