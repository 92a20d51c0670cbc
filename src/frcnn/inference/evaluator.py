"""What eval, compare and review judge, a model or a results file, and the labelled images that they judge it on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from frcnn import shell, terminal
from frcnn.config.dotted import Config, updated, within
from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings, ScoresSplit
from frcnn.data.object_sizes import needed_detections
from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.dataset import Dataset, audit_dataset, open_dataset
from frcnn.datasets.images import read_image
from frcnn.datasets.inspection import unpack_keys
from frcnn.errors import UserError
from frcnn.evaluation.analysis import analyse
from frcnn.evaluation.metrics import cap_for_results, is_crowded
from frcnn.evaluation.results import Results, class_places, relabelled
from frcnn.evaluation.results_file import read_results
from frcnn.evaluation.thresholds import AskedThreshold, Threshold, chosen_threshold, class_thresholds, default_threshold
from frcnn.inference.model_info import ModelInfo
from frcnn.runs import description
from frcnn.runs.checkpoint import NOT_EXPORTED, RunState, peek_state
from frcnn.runs.finding import with_moved_paths
from frcnn.runs.outputs import OutputFolder
from frcnn.terminal import Bar

if TYPE_CHECKING:  # scoring a results file does not wait for torch to load
    from torch import nn

    from frcnn.inference.detector import Detector

_SPLITS = ("train", "val", "test")
_PLACES = ("root", *_SPLITS, "images")
_HOW_TO_READ = (  # true of one export, and not of the next
    *("format", "box_format", "yolo_rows", "voc_origin", "iscrowd", "boxes_drawn_on", "class_field", "encoding"),
    *("size_mismatch", "download"),
)
FOR_MODELS = (
    *("tile", "tile_overlap", "size", "proposals", "backbone"),
    *("model.score_floor", "model.nms_iou", "model.test_flip"),
)


class Split(NamedTuple):
    name: str
    dataset: Dataset
    data: Config  # the settings that it was opened with

    @property
    def catalog(self) -> Catalog:
        return self.dataset.splits[self.name]

    def describe(self) -> str:
        return self.dataset.describe_split(self.name)

    @classmethod
    def for_folds(cls, name: str, data: Config) -> Split:
        dataset = open_dataset(data, splits=("train", "val") if name == "train" else (name,))
        terminal.say(dataset.describe())
        if name == "train" and not dataset.origins["val"]:  # what training holds out are training labels too
            splits = {name: join([dataset.splits["train"], dataset.splits["val"]])}
            image_keys = {name: np.concatenate([dataset.image_keys["train"], dataset.image_keys["val"]])}
            dataset = replace(dataset, splits=splits, image_keys=image_keys)
            terminal.say(f"The folds take all {len(splits[name]):,} images, with those that training would hold out.")
        return cls(name, dataset, data)

    def whole_dataset(self) -> Dataset:
        """With every split."""
        dataset = audit_dataset(self.data)
        if dataset.errors():
            raise dataset.refusal()
        return dataset


@dataclass
class Evaluator:
    job: Job[ScoresSplit]
    file: Path
    detector: Detector | None = None  # None for a results file
    state: RunState | None = None  # of a checkpoint
    backbone: nn.Module | None = None

    @classmethod
    def open(cls, job: Job[ScoresSplit], backbone: nn.Module | None = None) -> Evaluator:
        if "data.tile" in job.given:
            raise UserError("data.tile is for training.\nUse tile=N to search in other tiles than the model's own.")
        if job.settings.detections is None:
            file = description.announced_checkpoint(job.settings, job.run_keys)
            return cls(job, file, _load(file, job.settings, backbone), peek_state(file), backbone)
        if unused := [key for key in job.given if within(key, *FOR_MODELS)]:
            raise UserError(
                f"{unused[0]} is for running a model, and a results file is scored as it is.\nLeave it out."
            )
        return cls(job, Path(job.settings.detections))

    @property
    def name(self) -> str:
        return shell.short_path(self.file)

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.detector.classes if self.detector else None

    def scoring_cap(self, catalog: Catalog, results: Results) -> int:
        """The given cap or the model's own. A results file has none, and in tiles a model's is for each tile."""
        if (given := self.job.settings.model.max_detections) is not None:
            return given
        if self.detector is None:
            return cap_for_results(catalog, results)
        own = self.detector.info.max_detections
        return cap_for_results(catalog, results, own) if self._tile else own

    def threshold(self, asked: AskedThreshold, catalog: Catalog, results: Results) -> Threshold:
        """A results file stores no thresholds, so it gets those that these images call for."""
        if self.detector is not None:
            return self.detector.info.chosen_threshold(asked)
        analysis = analyse(catalog, results)
        return chosen_threshold(
            asked, catalog.classes, default=default_threshold(analysis), per_class=class_thresholds(analysis)
        )

    @property
    def _tile(self) -> int | None:
        return self.detector.info.tile if self.detector and self.job.settings.tile is None else self.job.settings.tile

    def about(self) -> dict[str, str]:
        """For the head of a page."""
        if self.detector is None:
            return {"Detections": self.name}
        info = self.detector.info
        used = {f"model.{key}": getattr(info, key) for key in ("max_detections", "score_floor", "nms_iou")}
        used |= {
            key: value
            for key, value in self.job.given.items()
            if within(key, "model", "tile_overlap", "size", "proposals")
        }
        used |= {"tile": self._tile}
        trained = description.about(self.state) if self.state else {}
        detecting = " ".join(shell.override(key, value) for key, value in used.items() if value is not None)
        return {"File": self.name, **trained, "Detecting with": detecting}

    def open_split(self, out: OutputFolder) -> Split:
        """The split that the job names: of the checkpoint's own data, unless the job names other data."""
        job, state, name = self.job, self.state, _split_name(self.job)
        data, is_own = model_data(job, state, self.detector.info if self.detector else None)
        as_trained = is_own or (name == "val" and _holds_own_validation(data, state))
        with where_it_was(data, is_own):
            dataset = open_dataset(data, splits=(name,), need_images=self.detector is not None, as_trained=as_trained)
        terminal.say(dataset.describe())
        out.guard.add_inputs([self.file])
        out.guard.add_inputs(dataset.inputs())
        return Split(name, dataset, data)

    def results(self, split: Split) -> Results:
        catalog, settings = split.catalog, self.job.settings
        if self.detector is None:
            return read_results(self.file, catalog, skip_other_classes=split.data["classes"] is not None)
        if "data.pixel_range" not in self.job.given:  # another model may have opened the split
            catalog = replace(catalog, pixel_range=self.detector.info.pixel_range)
        if cap := self._higher_cap(catalog, self.detector.info.max_detections):
            terminal.say(f"These images are crowded, so model.max_detections={cap} is used. Give predict the same.")
            raised = ScoresSplit(updated(settings.plain, {"model.max_detections": cap}))
            self.detector = _load(self.file, raised, self.backbone)
        return detect_in_catalog(self.detector, catalog, tile=settings.tile, tile_overlap=settings.tile_overlap)

    def _higher_cap(self, catalog: Catalog, own: int) -> int | None:
        """Where an image has more objects than a cap that nobody chose. That of an .onnx file is fixed."""
        if self.state is None or self._tile or not is_crowded(catalog, own):
            return None
        is_chosen = "model.max_detections" in (*self.job.given, *self.state.requested.get("chosen", ()))
        return None if is_chosen else needed_detections(catalog)

    def score_warnings(self, split: Split) -> list[str]:
        warnings = [f"{seen}, so its score is too good."] if (seen := self.exposure(split)) else []
        if self.state and self.state.leak and split.catalog.fingerprint() == self.state.data_fingerprint.get("val"):
            warnings.append(self.state.leak)
        return warnings

    def exposure(self, split: Split) -> str:
        """Says how many of the images the model was trained on; empty if none, or if that is not known."""
        if self.state is None:
            return ""
        image_keys = split.dataset.image_keys[split.name]
        seen = int(np.isin(image_keys, np.array(unpack_keys(self.state.trained_on or ""), image_keys.dtype)).sum())
        if split.catalog.fingerprint() == self.state.data_fingerprint.get("train"):
            seen = len(image_keys)  # a checkpoint may have no list
        return f"{self.name} was trained on {seen:,} of these {len(image_keys):,} images" if seen else ""


def _load(file: Path, settings: ScoresSplit, backbone: nn.Module | None) -> Detector:
    from frcnn.inference.loading import load_detector

    return load_detector(file, settings, backbone)


def detect_in_catalog(
    detector: Detector, catalog: Catalog, *, tile: int | None = None, tile_overlap: float | None = None
) -> Results:
    """Everything down to the score floor, under the catalog's classes."""
    places = class_places(detector.classes, catalog.classes)
    by_image = {}
    with Bar("Detecting", total=len(catalog)) as bar:
        for index in range(len(catalog)):
            pixels = read_image(catalog.path(index), pixel_range=catalog.pixel_range)
            found = detector.detections(pixels, tile=tile, tile_overlap=tile_overlap)
            by_image[index] = found._replace(features=found.features[:, :0].clone())
            bar.advance()
    return relabelled(Results.from_detections(by_image), places)


def model_data(
    job: Job[ScoresSplit | ExportSettings], state: RunState | None, info: ModelInfo | None
) -> tuple[Config, bool]:
    """The data settings for a model with this state, and whether they name the data that it was trained on."""
    own = with_moved_paths(state.config, state.started_in)["data"] if state else None
    data = _data_settings(job, own)
    if data["root"] == NOT_EXPORTED:
        raise UserError("an export does not say where its data is.\nAdd data.root=FOLDER, or data.val=FILE.")
    if info is not None and "data.pixel_range" not in job.given:  # whatever values these images use
        data = data | {"pixel_range": info.pixel_range or "full"}
    return data, own is not None and all(data.get(key) == own.get(key) for key in _PLACES)


@contextmanager
def where_it_was(data: Config, is_own: bool) -> Iterator[None]:
    """Explains a failure to open a model's own data that has moved."""
    try:
        yield
    except UserError as error:
        if not is_own or Path(data["root"] or ".").exists():
            raise
        raise UserError(
            f"{error}\nThat is where the model was trained; data.root=FOLDER says where the data is now."
        ) from None


def _split_name(job: Job[ScoresSplit]) -> str:
    """`split`, which defaults to test where the command line names test data alone."""
    named = [split for split in _SPLITS if job.given.get(f"data.{split}") is not None]
    return named[0] if "split" not in job.given and named == ["test"] else job.settings.split


def _data_settings(job: Job[ScoresSplit | ExportSettings], own: Config | None) -> Config:
    """The checkpoint's `own` data settings under the command line's. Naming another place drops all of its places."""
    given = {key.removeprefix("data."): value for key, value in job.given.items() if within(key, "data")}
    if own is None:
        if all(job.settings.data.plain[key] is None for key in ("root", *_SPLITS)):
            raise UserError("there are no labels to score against.\nAdd data.val=FILE, or data.root=FOLDER.")
        return job.settings.data.plain
    files = [each for split in _SPLITS for each in _listed(given.get(split))]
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


def _holds_own_validation(data: Config, state: RunState | None) -> bool:
    """Whether this is the checkpoint's data under another path. If it has only val, most of that was trained on."""
    if data["root"] is not None and state and (fingerprint := state.data_fingerprint.get("val")):
        with suppress(UserError):
            return open_dataset(data, splits=("val",), as_trained=True).splits["val"].fingerprint() == fingerprint
    return False


def _listed(value: str | list[str] | None) -> list[str]:
    return [] if value is None else value if isinstance(value, list) else [value]
