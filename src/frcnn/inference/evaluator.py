"""Runs a model on a split, or reads a results file for it, on behalf of eval, compare and review."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from frcnn import shell, terminal
from frcnn.config.dotted import updated, within
from frcnn.config.job import Job
from frcnn.config.settings import ScoresSplit
from frcnn.data.object_sizes import needed_detections
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_image
from frcnn.datasets.inspection import unpack_keys
from frcnn.errors import UserError
from frcnn.evaluation.analysis import analyse
from frcnn.evaluation.metrics import Metrics, cap_for_results, is_crowded, score, with_details
from frcnn.evaluation.results import Results, class_places, relabelled
from frcnn.evaluation.results_file import read_results
from frcnn.evaluation.thresholds import AskedThreshold, chosen_threshold, class_thresholds, default_threshold
from frcnn.inference.eval_data import Split, open_split, scene_leak
from frcnn.runs import description
from frcnn.runs.checkpoint import RunState, peek_state
from frcnn.runs.outputs import OutputFolder
from frcnn.terminal import Bar

if TYPE_CHECKING:  # scoring a results file does not wait for torch to load
    from torch import nn

    from frcnn.inference.detector import Detector

FOR_MODELS = (
    *("tile", "tile_overlap", "size", "proposals", "backbone", "agnostic_nms", "batch_size"),
    *("model.score_floor", "model.nms_iou", "model.test_flip"),
)
_HIGHEST_FLOOR = 0.1  # a results file without any lower score was cut at a threshold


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
        own = self.detector.card.max_detections
        return cap_for_results(catalog, results, own) if self._tile else own

    def metrics(
        self,
        catalog: Catalog,
        results: Results,
        asked: AskedThreshold = None,
        wanted: Mapping[str, float | None] | None = None,
    ) -> Metrics:
        """The content of metrics.json. A results file stores no thresholds, so it gets those of these images."""
        if self.detector is not None:
            threshold = self.detector.card.chosen_threshold(asked)
        else:
            analysis = analyse(catalog, results)
            default, per_class = default_threshold(analysis), class_thresholds(analysis)
            threshold = chosen_threshold(asked, catalog.classes, default=default, per_class=per_class)
        scores = score(catalog, results, max_detections=self.scoring_cap(catalog, results))
        return with_details(scores, catalog, results, threshold=threshold, wanted=wanted)

    @property
    def _tile(self) -> int | None:
        return self.detector.card.tile if self.detector and self.job.settings.tile is None else self.job.settings.tile

    def about(self) -> dict[str, str]:
        """For the head of a page."""
        if self.detector is None:
            return {"Detections": self.name}
        card = self.detector.card
        used = {f"model.{key}": getattr(card, key) for key in ("max_detections", "score_floor", "nms_iou")}
        used |= {
            key: value
            for key, value in self.job.given.items()
            if within(key, "model", "tile_overlap", "size", "proposals", "agnostic_nms")
        }
        used |= {"tile": self._tile}
        trained = description.about(self.state) if self.state else {}
        detecting = " ".join(shell.override(key, value) for key, value in used.items() if value is not None)
        return {"File": self.name, **trained, "Detecting with": detecting}

    def open_split(self, out: OutputFolder) -> Split:
        split = open_split(self.job, self.state, self.detector.card if self.detector else None)
        out.guard.add_inputs([self.file])
        out.guard.add_inputs(split.dataset.inputs())
        return split

    def results(self, split: Split) -> Results:
        catalog, settings = split.catalog, self.job.settings
        if self.detector is None:
            return read_results(self.file, catalog, skip_other_classes=split.data["classes"] is not None)
        if "data.pixel_range" not in self.job.given:  # another model may have opened the split
            catalog = replace(catalog, pixel_range=self.detector.card.pixel_range)
        if cap := self._higher_cap(catalog, self.detector.card.max_detections):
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

    def warnings(self, split: Split, results: Results, *, if_trained_on: str = "") -> list[str]:
        """Why the score is higher or lower than the model deserves. `if_trained_on` is advice for that case."""
        warnings = []
        if seen := self._count_trained_on(split):
            images = f"{seen:,} of these {len(split.catalog):,} images"
            warnings.append(f"{self.name} was trained on {images}, so its score is too good. {if_trained_on}".rstrip())
        if self.state and (leak := scene_leak(split, self.state)):
            warnings.append(leak)
        lowest, highest = results.scores.min(initial=1), results.scores.max(initial=0)
        if self.detector is None and _HIGHEST_FLOOR < lowest < min(highest, 1):
            warnings.append(
                f"{self.name} has no score under {lowest:.2f}. If a threshold cut it, its AP is only a lower bound, "
                "since AP counts weak detections too. Write it with threshold=0."
            )
        return warnings

    def _count_trained_on(self, split: Split) -> int:
        """How many of the images the model was trained on, as far as that is known."""
        if self.state is None:
            return 0
        if split.catalog.fingerprint() == self.state.data_fingerprint.get("train"):
            return len(split.catalog)  # a checkpoint may have no list
        trained_on = np.array(unpack_keys(self.state.trained_on or ""), split.image_keys.dtype)
        return int(np.isin(split.image_keys, trained_on).sum())


def _load(file: Path, settings: ScoresSplit, backbone: nn.Module | None) -> Detector:
    from frcnn.inference.loading import load_detector

    detector = load_detector(file, settings, backbone)
    detector.batch_size = settings.batch_size or detector.batch_size
    return detector


def detect_in_catalog(
    detector: Detector, catalog: Catalog, *, tile: int | None = None, tile_overlap: float | None = None
) -> Results:
    """Everything down to the score floor, under the catalog's classes."""
    from frcnn.inference.streaming import read_ahead

    places = class_places(detector.classes, catalog.classes)
    options = detector.check_options(tile=tile, tile_overlap=tile_overlap)
    count = 1 if options.tile else detector.batch_size  # the tiles of one image fill its passes
    # Images of one shape are resized alike, and so can share a pass.
    order = np.argsort(catalog.sizes[:, 0] / catalog.sizes[:, 1], kind="stable").tolist()
    batches = [order[start : start + count] for start in range(0, len(order), count)]
    images = ([read_image(catalog.path(index), pixel_range=catalog.pixel_range) for index in each] for each in batches)
    by_image = {}
    with Bar("Detecting", total=len(catalog)) as bar, closing(read_ahead(images, depth=1)) as decoded:
        for indices, batch in zip(batches, decoded, strict=True):
            for index, found in zip(indices, detector.batch_detections(batch, options), strict=True):
                by_image[index] = found._replace(features=found.features[:, :0].clone())
            bar.advance(len(batch))
    return relabelled(Results.from_detections(by_image), places)
