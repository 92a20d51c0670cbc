"""Accuracy and speed of several forms of one model, side by side."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from frcnn import terminal
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_image
from frcnn.evaluation.metrics import score
from frcnn.evaluation.results import Results, class_places, relabelled
from frcnn.inference.detector import Detector
from frcnn.model.structures import Detections
from frcnn.terminal import Bar


class Outcome(NamedTuple):
    ap: float
    ap50: float
    milliseconds: float  # the median picture's, from decoded pixels to detections


def spread(catalog: Catalog, count: int) -> Catalog:
    """At most `count` pictures, from all over it."""
    return catalog.select(np.linspace(0, len(catalog), min(count, len(catalog)), endpoint=False).astype(int))


def side_by_side(
    detectors: Mapping[str, Detector], catalog: Catalog, *, clock: Callable[[], float] = time.perf_counter
) -> dict[str, Outcome]:
    """They take turns picture by picture, so that a slow moment of the machine falls on all alike."""
    first = next(iter(detectors.values()))
    places = class_places(first.classes, catalog.classes)
    found: defaultdict[str, dict[int, Detections]] = defaultdict(dict)
    seconds = defaultdict(list)
    with Bar("Scoring", total=len(catalog)) as bar:
        for index in range(len(catalog)):
            pixels = read_image(catalog.path(index), pixel_range=catalog.pixel_range)
            for name, detector in detectors.items():
                start = clock()
                detections = detector.detections(pixels)
                seconds[name].append(clock() - start)
                found[name][index] = detections._replace(features=detections.features[:, :0].clone())
            bar.advance()

    def outcome(name: str) -> Outcome:
        results = relabelled(Results.from_detections(found[name]), places)
        metrics = score(catalog, results, max_detections=first.card.max_detections)
        return Outcome(metrics["AP"] or 0.0, metrics["AP50"] or 0.0, 1000 * statistics.median(seconds[name]))

    return {name: outcome(name) for name in detectors}


def outcome_table(outcomes: Mapping[str, Outcome]) -> str:
    """Speed is against the first."""
    usual = next(iter(outcomes.values())).milliseconds
    rows = [
        [name, f"{ap:.3f}", f"{ap50:.3f}", f"{ms:.0f}", f"{usual / ms:.2f}"]
        for name, (ap, ap50, ms) in outcomes.items()
    ]
    return terminal.table(["", "AP", "AP50", "ms an image", "x as fast"], rows)
