"""Holding validation images out of the training images, by a stable hash of their names."""

import hashlib
import os
import re
import unicodedata
from collections import Counter

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.tree import stem_of
from frcnn.errors import UserError

_COMPARED_BYTES = 200 << 20  # up to this much is decoded to find copies that were resized or saved again
_ROBOFLOW_VARIANT = re.compile(r"\.rf\.[0-9a-z]{20,}$", re.I)  # its augmented copies differ only here


def hold_out(catalog: Catalog, fraction: float, inspector: Inspector) -> tuple[Catalog, Catalog]:
    """Train and val. An image stays on its side when others are added, and its copies go with it."""
    draws = _draws(catalog, inspector)
    held = draws < fraction
    has_objects = np.bincount(catalog.box_images()[~catalog.ignored], minlength=len(catalog)) > 0
    options = np.unique(draws[has_objects])
    options = options if len(options) > 1 else np.unique(draws)
    if len(options) > 1:  # however few there are, each side gets one
        held = (held | (draws == options[0])) & (draws != options[-1])
    else:
        held[:] = False
    return catalog.select(np.flatnonzero(~held)), catalog.select(np.flatnonzero(held))


def deal_folds(catalog: Catalog, count: int) -> np.ndarray:
    """For each image its fold, from 0. Copies share one, and the folds get equal shares of the images with objects."""
    inspector = Inspector(decode=False)
    inspector.inspect(map(os.fsdecode, catalog.paths.tolist()))
    groups = np.unique(_draws(catalog, inspector), return_inverse=True)[1]
    has_objects = np.bincount(groups[catalog.box_images()[~catalog.ignored]], minlength=groups.max() + 1) > 0
    if has_objects.sum() < count:
        raise UserError(
            f"folds={count} needs as many different pictures with objects, and there are {has_objects.sum()}.\n"
            "Use fewer folds, or label more pictures."
        )
    turns = np.argsort(np.argsort(~has_objects, kind="stable"))
    return turns[groups] % count


def _draws(catalog: Catalog, inspector: Inspector) -> np.ndarray:
    """A stable number from 0 to 1 for each image, which its copies share."""
    paths = [os.fsdecode(path) for path in catalog.paths.tolist()]
    names = [stem_of(name) for name in catalog.names()]
    stems = [name.rpartition("/")[2] for name in names]
    uses = Counter(stems)
    draws = np.array([_draw(stem if uses[stem] == 1 else name) for stem, name in zip(stems, names, strict=True)])
    originals: dict[str, int] = {}
    pairs = [(originals.setdefault(_ROBOFLOW_VARIANT.sub("", name), index), index) for index, name in enumerate(names)]
    pairs += inspector.identical(paths)
    if sum(inspector.headers[path].length for path in paths if path in inspector.headers) <= _COMPARED_BYTES:
        pairs += inspector.lookalikes(paths)
    grouped = _joined(draws, pairs)
    return grouped if len(np.unique(grouped)) > 1 else draws  # all may be copies of one picture


def _draw(name: str) -> float:
    """From 0 to 1."""
    digest = hashlib.sha256(unicodedata.normalize("NFC", name).encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _joined(draws: np.ndarray, pairs: list[tuple[int, int]]) -> np.ndarray:
    """One draw for each group of images that pairs, or equal draws, connect."""
    parent = {draw: draw for draw in draws.tolist()}

    def root(draw: float) -> float:
        while parent[draw] != draw:
            parent[draw] = draw = parent[parent[draw]]
        return draw

    for one, other in pairs:
        # The choice must not favour low draws, or large groups would always be held out.
        kept, merged = sorted((root(draws[one]), root(draws[other])), key=lambda draw: draw * 2**24 % 1)
        parent[merged] = kept
    return np.array([root(draw) for draw in draws.tolist()])
