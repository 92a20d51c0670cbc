"""Scoring a pass over a split, and choosing the best validation: the latest, unless another clearly leads."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from frcnn import terminal
from frcnn.config.settings import Checkpointing
from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError
from frcnn.evaluation.analysis import analyse
from frcnn.evaluation.intervals import student_quantile
from frcnn.evaluation.metrics import Metrics, score
from frcnn.evaluation.results import Results, class_places, joined, relabelled
from frcnn.evaluation.thresholds import Threshold, class_thresholds, default_threshold
from frcnn.files import beside_if_locked, replacing
from frcnn.hardware import ranks
from frcnn.model.structures import Detections
from frcnn.runs.checkpoint import VALIDATION_LOSS, RunState, Validation, merit, read_checkpoint

_PARTS = 10  # of the validation images. Neighbours stay together, since a video's frames are not independent.
_COLLAPSE, _COLLAPSE_SHARE = 0.1, 0.5  # a score that falls by this much and by this share is no noise, on any images


class Validated(NamedTuple):
    image: int  # its index in the catalog
    detections: Detections
    loss: float | None


class Scores(NamedTuple):
    results: Results
    metrics: Metrics
    threshold: Threshold  # what the model is used with by default
    class_thresholds: dict[str, float]
    losses: list[float]  # of each image, with validation.loss

    @property
    def overall(self) -> dict[str, float | None]:
        figures = {name: value for name, value in self.metrics.items() if name.startswith(("AP", "AR", "VOC"))}
        return figures | {VALIDATION_LOSS: sum(sorted(self.losses)) / len(self.losses)} if self.losses else figures


def score_pass(
    catalog: Catalog, validated: list[Validated], classes: tuple[str, ...], *, max_detections: int
) -> Scores:
    """`validated` is this rank's share, by a model with these classes. All ranks get the same scores."""
    own_results = Results.from_detections({each.image: each.detections for each in validated})
    shards = ranks.gather((own_results, [(each.image, each.loss) for each in validated if each.loss is not None]))
    results = joined([shard for shard, _ in shards])
    if classes != catalog.classes:
        results = relabelled(results, class_places(classes, catalog.classes))
    losses = [loss for _, loss in sorted(pair for _, shard in shards for pair in shard)]

    figures = None
    if ranks.is_first():
        analysis, metrics = analyse(catalog, results), score(catalog, results, max_detections=max_detections)
        figures = metrics, default_threshold(analysis), class_thresholds(analysis)
    figures = ranks.gather(figures)[0]
    assert figures is not None
    return Scores(results, *figures, losses)


def validations_since_gain(history: list[Validation], monitor: str) -> int:
    merits = [merit(entry, monitor) for entry in history if entry.get(monitor) is not None]
    return len(merits) - 1 - merits.index(max(merits)) if merits else 0


class Merit(NamedTuple):
    """One validation's monitored figure, signed so that more is better."""

    monitor: str
    overall: float
    by_part: list[float]  # -inf where a part has no such figure

    def clearly_leads(self, other: "Merit") -> bool:
        """By Student's test on the paired parts."""
        if self.overall - other.overall > max(_COLLAPSE, _COLLAPSE_SHARE * abs(self.overall)):
            return True
        leads = np.array([ours - theirs for ours, theirs in zip(self.by_part, other.by_part, strict=True)])
        leads = leads[np.isfinite(leads)]
        if len(leads) < 2:
            return False
        return bool(leads.mean() > student_quantile(len(leads)) * leads.std(ddof=1) / np.sqrt(len(leads)))


class Best(NamedTuple):
    """What best.ckpt holds of its validation, so that a resumed run can compare with it and write the report."""

    entry: Validation
    metrics: Metrics
    results: Results
    threshold: Threshold | None
    losses: list[float]  # of each image, with validation.loss
    peak: Merit | None = None  # of an earlier validation with a higher score

    def updated(self, latest: "Best", catalog: Catalog, settings: Checkpointing) -> "Best":
        """This one or `latest`. The peak is remembered, or many small falls could add up to a large one."""
        monitor = settings.monitor
        peak = self.peak if self.peak and self.peak.monitor == monitor else None
        if (overall := merit(latest.entry, monitor)) >= merit(self.entry, monitor):
            return latest._replace(peak=peak if peak and peak.overall > overall else None)
        if not settings.prefer_last:
            return self
        own, theirs = self._merit(catalog, monitor), latest._merit(catalog, monitor)
        peak = peak or own
        return self if own.clearly_leads(theirs) or peak.clearly_leads(theirs) else latest._replace(peak=peak)

    def as_stored(self, catalog: Catalog) -> dict[str, Any]:
        """The entries to add to best.ckpt."""
        columns = {name: torch.from_numpy(column) for name, column in vars(self.results).items()}
        stored = {"fingerprint": catalog.fingerprint(), "metrics": self.metrics, "results": columns}
        return {"validation": stored | {"losses": self.losses, "peak": self.peak and self.peak._asdict()}}

    def write_metrics(self, run_dir: Path) -> None:
        with beside_if_locked(run_dir / "metrics.json"), replacing(run_dir / "metrics.json") as file:
            file.write(json.dumps(self.metrics, indent=2).encode() + b"\n")

    def _merit(self, catalog: Catalog, monitor: str) -> Merit:
        by_part = []
        for images in np.array_split(np.arange(len(catalog)), min(_PARTS, len(catalog))):
            if monitor == VALIDATION_LOSS:
                figures: Metrics = {monitor: float(np.take(self.losses, images).mean()) if self.losses else None}
            else:
                found = self.results.select(np.isin(self.results.images, images))
                found = replace(found, images=found.images - images[0])
                figures = score(catalog.select(images), found, max_detections=self.metrics["max_detections"])
            by_part.append(merit(figures, monitor))
        return Merit(monitor, merit(self.entry, monitor), by_part)


def read_best(path: Path, catalog: Catalog) -> Best | None:
    """None if there is no earlier score that a new one could be compared with."""
    if not path.exists():
        return None
    try:
        checkpoint = read_checkpoint(path)
    except UserError:
        terminal.warn(f"{path} is damaged; the next validation replaces it.")
        return None
    stored = checkpoint.get("validation", {})
    if stored.get("fingerprint") != catalog.fingerprint():
        terminal.warn(f"{path} was scored on other validation images or labels; the next validation replaces it.")
        return None
    results = Results(**{name: column.numpy() for name, column in stored["results"].items()})
    state, peak = RunState.of(checkpoint), stored.get("peak")
    return Best(
        state.history[-1], stored["metrics"], results, state.threshold, stored.get("losses", []), peak and Merit(**peak)
    )
