"""Scoring a pass over a split: each image counts once, whichever rank saw it."""

from typing import NamedTuple

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.analysis import analyse
from frcnn.evaluation.metrics import Metrics, score
from frcnn.evaluation.results import Results, class_places, joined, relabelled
from frcnn.evaluation.thresholds import Threshold, class_thresholds, default_threshold
from frcnn.hardware import ranks
from frcnn.model.structures import Detections


class Validated(NamedTuple):
    image: int  # its index in the catalog
    detections: Detections
    loss: float | None


class Scores(NamedTuple):
    results: Results
    metrics: Metrics
    threshold: Threshold  # what the model is used with by default
    class_thresholds: dict[str, float]
    loss: float | None


def score_pass(
    catalog: Catalog, validated: list[Validated], classes: tuple[str, ...], *, max_detections: int
) -> Scores:
    """`validated` is this rank's share, by a model with these classes. All ranks get the same scores."""
    own_results = Results.from_detections({each.image: each.detections for each in validated})
    shards = ranks.gather((own_results, [each.loss for each in validated if each.loss is not None]))
    results = joined([shard for shard, _ in shards])
    if classes != catalog.classes:
        results = relabelled(results, class_places(classes, catalog.classes))
    losses = sorted(loss for _, shard in shards for loss in shard)  # so that the sum is the same on any ranks

    figures = None
    if ranks.is_first():
        analysis, metrics = analyse(catalog, results), score(catalog, results, max_detections=max_detections)
        figures = metrics, default_threshold(analysis), class_thresholds(analysis)
    figures = ranks.gather(figures)[0]
    assert figures is not None
    return Scores(results, *figures, loss=sum(losses) / len(losses) if losses else None)
