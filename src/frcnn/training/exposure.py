"""Which images a run's starting weights were trained on. Validation scores on those are too good."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn import shell, terminal
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import Dataset, open_dataset
from frcnn.datasets.inspection import unpack_keys
from frcnn.errors import UserError
from frcnn.model.pretrained_heads import has_heads, heads_card
from frcnn.runs.checkpoint import peek_state
from frcnn.runs.finding import current_config
from frcnn.runs.resuming import Plan


def with_exposure(dataset: Dataset, plan: Plan) -> Dataset:
    """The dataset with `trained_on_before` filled in, after a warning if validation has any of those images."""
    remedy = "Name images that it never saw in data.val."
    if plan.saved and plan.resume_from:
        source, seen = shell.short_path(plan.resume_from), unpack_keys(plan.saved.trained_on or "")
    elif plan.settings.weights is not None:
        source, seen = shell.short_path(Path(plan.settings.weights)), _trained_on(Path(plan.settings.weights))
    elif has_heads(plan.settings.model.plain):
        source, seen = "the pre-trained model", _seen_by_heads(dataset)
        remedy = "For a fair score on COCO's val2017 or on VOC 2007, add model.vit.pretrained_heads=false."
    else:
        return dataset
    dataset, val = replace(dataset, trained_on_before=seen), dataset.splits["val"]
    if len(exposed := exposed_images(dataset)):
        terminal.warn(
            f"{source} was trained on {len(exposed):,} of the {len(val):,} validation images, such as "
            f"{val.path(exposed[0]).name}, so the scores will be too good. {remedy}"
        )
    return dataset


def exposed_images(dataset: Dataset) -> np.ndarray:
    """The validation images that the starting weights have seen. One that is also in train is a leak instead."""
    keys = dataset.image_keys["val"]
    is_seen = np.isin(keys, np.array(dataset.trained_on_before, keys.dtype))
    return np.flatnonzero(is_seen & ~np.isin(keys, dataset.image_keys["train"]))


def name_keys(catalog: Catalog) -> np.ndarray:
    """A number for each image's name and size. Public datasets keep those through every mirror."""
    names = (
        f"{Path(file).name} {height} {width}"
        for file, (height, width) in zip(catalog.files(), catalog.sizes, strict=True)
    )
    return np.frombuffer(b"".join(hashlib.sha256(os.fsencode(name)).digest()[:8] for name in names), "<u8")


def _seen_by_heads(dataset: Dataset) -> list[int]:
    card = heads_card()
    seen, names = unpack_keys(card.trained_on), np.array(unpack_keys(card.trained_on_names), "<u8")
    for split, catalog in dataset.splits.items():
        seen += dataset.image_keys[split][np.isin(name_keys(catalog), names)].tolist()
    return seen


def _trained_on(file: Path) -> list[int]:
    if not file.is_file() or (state := peek_state(file)) is None:
        return []
    if state.trained_on is not None:
        return unpack_keys(state.trained_on)
    # The first checkpoints have no list, but their data may still be there, unchanged.
    if fingerprint := state.data_fingerprint.get("train"):
        with suppress(UserError):
            data = current_config(state)["data"]
            earlier = open_dataset(data, splits=("train",))
            if earlier.splits["train"].fingerprint() == fingerprint:
                return earlier.image_keys["train"].tolist()
    return []
