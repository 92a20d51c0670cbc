"""The labelled images that a model is scored or calibrated on: its own data, unless the command names other data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from frcnn import terminal
from frcnn.config.dotted import Config, updated, within
from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings, ScoresSplit
from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.dataset import Dataset, audit_dataset, open_dataset
from frcnn.datasets.layout.splits import SPLITS
from frcnn.errors import UserError
from frcnn.inference.model_card import ModelCard
from frcnn.runs.checkpoint import NOT_EXPORTED, RunState
from frcnn.runs.finding import with_moved_paths

_PLACES = ("root", *SPLITS, "images")
_HOW_TO_READ = (  # true of one export, and not of the next
    *("format", "box_format", "yolo_rows", "voc_origin", "iscrowd", "boxes_drawn_on", "class_field", "encoding"),
    *("size_mismatch", "download", "unlabelled", "duplicate_boxes"),
)


class Split(NamedTuple):
    name: str
    dataset: Dataset
    data: Config  # the settings that it was opened with

    @property
    def catalog(self) -> Catalog:
        return self.dataset.splits[self.name]

    @property
    def image_keys(self) -> np.ndarray:
        return self.dataset.image_keys[self.name]

    def describe(self) -> str:
        return self.dataset.describe_split(self.name)

    def whole_dataset(self) -> Dataset:
        """With every split."""
        dataset = audit_dataset(self.data)
        if dataset.errors():
            raise dataset.refusal()
        return dataset


def open_split(job: Job[ScoresSplit], state: RunState | None, card: ModelCard | None) -> Split:
    """Only a checkpoint has a `state`, and a results file has no `card` either."""
    named = [split for split in SPLITS if job.given.get(f"data.{split}") is not None]
    name = "test" if "split" not in job.given and named == ["test"] else job.settings.split
    data = data_settings(job, state, card)
    as_trained = _is_own(data, state)
    if state is not None and not as_trained and name == "val":
        moved = data | {key: state.config["data"][key] for key in _HOW_TO_READ if f"data.{key}" not in job.given}
        if _holds_own_validation(moved, state):
            data, as_trained = moved, True
    dataset = open_data(data, state, (name,), need_images=card is not None, as_trained=as_trained)
    return Split(name, dataset, data)


def open_split_for_folds(name: str, data: Config) -> Split:
    dataset = open_data(data, None, ("train", "val") if name == "train" else (name,))
    if name == "train" and not dataset.origins["val"]:  # what training holds out are training labels too
        splits = {name: join([dataset.splits["train"], dataset.splits["val"]])}
        image_keys = {name: np.concatenate([dataset.image_keys["train"], dataset.image_keys["val"]])}
        dataset = replace(dataset, splits=splits, image_keys=image_keys)
        terminal.say(f"The folds take all {len(splits[name]):,} images, with those that training would hold out.")
    return Split(name, dataset, data)


def open_data(data: Config, state: RunState | None, splits: Sequence[str], **options: bool) -> Dataset:
    """Describes the dataset too. `options` are those of `open_dataset`."""
    try:
        dataset = open_dataset(data, splits=splits, **options)
    except UserError as error:
        if not _is_own(data, state) or Path(data["root"] or ".").exists():
            raise
        raise UserError(
            f"{error}\nThat is where the model was trained; data.root=FOLDER says where the data is now."
        ) from None
    terminal.say(dataset.describe())
    return dataset


def data_settings(job: Job[ScoresSplit | ExportSettings], state: RunState | None, card: ModelCard | None) -> Config:
    data = job.settings.data.plain if state is None else _under_given(job, _own_settings(state))
    if state is None and all(data[key] is None for key in ("root", *SPLITS)):
        raise UserError("there are no labels to score against.\nAdd data.val=FILE, or data.root=FOLDER.")
    if data["root"] == NOT_EXPORTED:
        raise UserError("an export does not say where its data is.\nAdd data.root=FOLDER, or data.val=FILE.")
    if card is not None and "data.pixel_range" not in job.given:  # whatever values these images use
        return data | {"pixel_range": card.pixel_range or "full"}
    return data


def scene_leak(split: Split, state: RunState) -> str | None:
    """Says how many of the images show a scene of this model's training images. A run measures that for val only."""
    if split.catalog.fingerprint() == state.data_fingerprint.get("val"):
        return state.leak
    if split.name == "test":
        with suppress(UserError):  # the training images may be gone
            both = open_dataset(split.data, splits=("train", "test"))
            if "test" in both.leaks and both.splits["train"].fingerprint() == state.data_fingerprint.get("train"):
                return str(both.leaks["test"])
    return None


def _own_settings(state: RunState) -> Config:
    return with_moved_paths(state.config, state.started_in)["data"]


def _is_own(data: Config, state: RunState | None) -> bool:
    """Whether these settings name the place where the model was trained."""
    own = _own_settings(state) if state else None
    return own is not None and all(data.get(key) == own.get(key) for key in _PLACES)


def _under_given(job: Job[ScoresSplit | ExportSettings], own: Config) -> Config:
    """The checkpoint's `own` data settings under the command line's. Naming another place drops all of its places."""
    given = {key.removeprefix("data."): value for key, value in job.given.items() if within(key, "data")}
    files = [each for split in SPLITS for each in _listed(given.get(split))]
    reading = {key: job.settings.data.plain[key] for key in _HOW_TO_READ}
    if given.get("root") and own["root"] and Path(given["root"]).resolve() == Path(own["root"]).resolve():
        given["root"] = own["root"]
    elif given.get("root") is not None:  # names of splits and paths below the root move along with it
        fixed = [key for key in _PLACES if any(Path(each).is_absolute() for each in _listed(own.get(key)))]
        own = own | reading | dict.fromkeys(fixed)
    elif any(Path(each).exists() for each in files):
        own = own | reading | dict.fromkeys(_PLACES)
    if any(within(key, "classes") for key in given):
        own = own | {"classes": None}
    return updated(own, given)


def _holds_own_validation(data: Config, state: RunState) -> bool:
    """Whether this is the checkpoint's data under another path. If it has only val, most of that was trained on."""
    if data["root"] is not None and (fingerprint := state.data_fingerprint.get("val")):
        with suppress(UserError):
            return open_dataset(data, splits=("val",), as_trained=True).splits["val"].fingerprint() == fingerprint
    return False


def _listed(value: str | list[str] | None) -> list[str]:
    return [] if value is None else value if isinstance(value, list) else [value]
