"""Which images a run's starting weights were trained on. Validation scores on those are too good."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn import shell, terminal
from frcnn.datasets.dataset import Dataset, open_dataset
from frcnn.datasets.inspection import unpack_keys
from frcnn.errors import UserError
from frcnn.runs.checkpoint import RunState, peek_state
from frcnn.runs.finding import with_moved_paths
from frcnn.runs.resuming import Plan


def with_exposure(dataset: Dataset, plan: Plan) -> Dataset:
    """The dataset with `trained_on_before` filled in, after a warning if validation has any of those images."""
    if plan.saved and plan.resume_from:
        file, seen = plan.resume_from, unpack_keys(plan.saved.trained_on or "")
    elif plan.settings.weights is not None and plan.settings.weights != "coco":
        file = Path(plan.settings.weights)
        seen = _trained_on(peek_state(file))
    else:
        return dataset
    dataset, val = replace(dataset, trained_on_before=seen), dataset.splits["val"]
    if len(exposed := exposed_images(dataset)):
        terminal.warn(
            f"{shell.short_path(file)} was trained on {len(exposed):,} of the {len(val):,} validation images, such as "
            f"{val.path(exposed[0]).name}, so the scores will be too good. Name images that it never saw in data.val."
        )
    return dataset


def exposed_images(dataset: Dataset) -> np.ndarray:
    """The validation images that the starting weights have seen. One that is also in train is a leak instead."""
    keys = dataset.image_keys["val"]
    is_seen = np.isin(keys, np.array(dataset.trained_on_before, keys.dtype))
    return np.flatnonzero(is_seen & ~np.isin(keys, dataset.image_keys["train"]))


def _trained_on(state: RunState | None) -> list[int]:
    if state is None:
        return []
    if state.trained_on is not None:
        return unpack_keys(state.trained_on)
    # The first checkpoints have no list, but their data may still be there, unchanged.
    if fingerprint := state.data_fingerprint.get("train"):
        with suppress(UserError):
            data = with_moved_paths(state.config, state.started_in)["data"]
            earlier = open_dataset(data, splits=("train",))
            if earlier.splits["train"].fingerprint() == fingerprint:
                return earlier.image_keys["train"].tolist()
    return []
