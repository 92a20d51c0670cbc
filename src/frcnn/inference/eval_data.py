"""The labelled images that a model is scored or calibrated on: its own data, unless the command names other data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from frcnn import terminal
from frcnn.config.dotted import Config, listed, updated, within
from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings, ScoresSplit
from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.dataset import Dataset, audit_dataset, open_dataset
from frcnn.datasets.holdout import COMPARED, measure_leak
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.plan import MissingSplit
from frcnn.datasets.layout.splits import SPLITS
from frcnn.errors import UserError
from frcnn.inference.model_card import ModelCard
from frcnn.runs.checkpoint import NOT_EXPORTED, RunState
from frcnn.runs.finding import current_config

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
    is_own = _is_own(data, state)
    if state is not None and not is_own and name == "val" and (moved := _moved_validation(job, data, state)):
        terminal.say(moved.dataset.describe())
        return moved
    options = {"need_images": card is not None, "as_trained": is_own}
    try:
        return Split(name, open_data(data, state, (name,), **options), data)
    except MissingSplit:
        if "split" not in job.given:
            with suppress(MissingSplit):  # it may have only a test split
                return Split("test", open_data(data, state, ("test",), **options), data)
        raise


def open_split_for_folds(name: str, data: Config) -> Split:
    dataset = open_data(data, None, ("train", "val") if name == "train" else (name,))
    if (
        name == "train" and dataset.holds_out and not dataset.origins["val"]
    ):  # what training holds out are training labels too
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
        if not _is_own(data, state) or all(Path(root).exists() for root in listed(data["root"])):
            raise
        now = "'data.root=[A,B]'" if len(listed(data["root"])) > 1 else "data.root=FOLDER"
        raise UserError(f"{error}\nThat is where the model was trained; {now} says where the data is now.") from None
    terminal.say(dataset.describe())
    return dataset


def data_settings(job: Job[ScoresSplit | ExportSettings], state: RunState | None, card: ModelCard | None) -> Config:
    data = job.settings.data.plain if state is None else _under_given(job, current_config(state)["data"])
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
            train = open_dataset(split.data, splits=("train",)).splits["train"]
            if train.fingerprint() == state.data_fingerprint.get("train"):
                leak = measure_leak("test", split.catalog, train, Inspector(decode=False), COMPARED)
                return str(leak) if leak else None
    return None


def has_more_rounds(state: RunState, than: RunState) -> bool:
    """Whether it was trained on the other's rounds and on later ones. Then neither has seen its validation images."""
    more, fewer = (_resolved(current_config(each)["data"]["root"]) for each in (state, than))
    return 0 < len(fewer) < len(more) and more[: len(fewer)] == fewer


def _is_own(data: Config, state: RunState | None) -> bool:
    """Whether these settings name the place where the model was trained."""
    own = current_config(state)["data"] if state else None
    return own is not None and all(data.get(key) == own.get(key) for key in _PLACES)


def _under_given(job: Job[ScoresSplit | ExportSettings], own: Config) -> Config:
    """The checkpoint's `own` data settings under the command line's. Naming another place drops all of its places."""
    given = {key.removeprefix("data."): value for key, value in job.given.items() if within(key, "data")}
    files = [each for split in SPLITS for each in listed(given.get(split))]
    reading = {key: job.settings.data.plain[key] for key in _HOW_TO_READ}
    if given.get("root") and _resolved(given["root"]) == _resolved(own["root"]):
        given["root"] = own["root"]
    elif given.get("root") is not None:  # names of splits and paths below the root move along with it
        fixed = [key for key in _PLACES if any(Path(each).is_absolute() for each in listed(own.get(key)))]
        own = own | reading | dict.fromkeys(fixed)
    elif any(Path(each).exists() for each in files):
        own = own | reading | dict.fromkeys(_PLACES)
    if any(within(key, "classes") for key in given):
        own = own | {"classes": None}
    return updated(own, given)


def _resolved(roots: Any) -> list[Path]:
    return [Path(root).resolve() for root in listed(roots)]


def _moved_validation(job: Job[ScoresSplit], data: Config, state: RunState) -> Split | None:
    """If this is the checkpoint's data under another path. If it has only val, most of that was trained on."""
    if data["root"] is None or not (fingerprint := state.data_fingerprint.get("val")):
        return None
    data = data | {key: state.config["data"][key] for key in _HOW_TO_READ if f"data.{key}" not in job.given}
    with suppress(UserError):
        split = Split("val", open_dataset(data, splits=("val",), as_trained=True), data)
        if split.catalog.fingerprint() == fingerprint:
            return split
    return None
