"""Scoring a pass over a split, where each image counts once whichever rank saw it, and comparing validations."""

from typing import NamedTuple

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.analysis import analyse
from frcnn.evaluation.metrics import Metrics, score
from frcnn.evaluation.results import Results, class_places, joined, relabelled
from frcnn.evaluation.thresholds import Threshold, class_thresholds, default_threshold
from frcnn.hardware import ranks
from frcnn.model.structures import Detections
from frcnn.runs.checkpoint import VALIDATION_LOSS, Validation, merit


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
