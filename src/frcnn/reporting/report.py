"""report.html: is the model good, and what should be fixed?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.analysis import Analysis, Verdict, analyse
from frcnn.evaluation.intervals import SEED_NOISE
from frcnn.evaluation.metrics import Metrics, hint, shown, undetected_classes, wanted_lines
from frcnn.evaluation.results import Results
from frcnn.evaluation.thresholds import by_label
from frcnn.files import Write, write_file
from frcnn.reporting import charts, pages
from frcnn.reporting.gallery import COLOURS_BY_NAME, VERDICT_COLOURS, worst_images

_MOST_CLASSES_IN_MATRIX = 100
_MISTAKES = {  # name, meaning, remedy
    Verdict.WRONG_CLASS: (
        "wrong class",
        "The box is on an object of another class.",
        "Check the labels of the pairs in the confusion matrix; add examples of them, or merge them with data.classes.",
    ),
    Verdict.POOR_LOCATION: (
        "poor location",
        "The class is right, but the IoU is between 0.1 and 0.5.",
        "Train for longer, raise model.min_size, and check that boxes are drawn by one rule.",
    ),
    Verdict.DUPLICATE: (
        "duplicate",
        "Another detection, of any class, already stands for this object.",
        "For those of the same class, lower model.nms_iou; that needs no training.",
    ),
    Verdict.BACKGROUND: (
        "background",
        "No labelled object explains the box.",
        "Look below for objects that nobody labelled; else add pictures of what fools the model.",
    ),
    Verdict.MISSED: (
        "missed",
        "No detection comes near the object.",
        "Add examples; for small objects raise model.min_size, and for crowded images model.max_detections.",
    ),
}


def write_report(
    file: Path,
    *,
    catalog: Catalog | None,
    results: Results | None,
    metrics: Metrics | None,
    history: Sequence[Mapping[str, Any]],
    title: str,
    about: Mapping[str, str],
    write: Write = write_file,
) -> None:
    """Write the page. A run without validation has no catalog, results or metrics, and gets its curves alone.

    `about` states the model, data and settings. `metrics` are `completed` ones, and every count is at their threshold.
    """
    scored = None
    if catalog is not None and results is not None and metrics is not None:
        scored = _scored_sections(analyse(catalog, results), metrics)
    pages.write_page(
        file,
        "report.html",
        write=write,
        title=title,
        about=about,
        shown=shown,
        curves=charts.training(history),
        scored=scored,
    )


def _scored_sections(analysis: Analysis, metrics: Metrics) -> dict[str, Any]:
    threshold, objects = metrics["threshold"], metrics["objects"]
    kept = analysis.above(by_label(threshold, analysis.catalog.classes))
    precision_recall, legend = charts.precision_recall(analysis)
    return {
        "metrics": metrics,
        "hint": hint(metrics),
        "undetected": undetected_classes(metrics),
        "wanted": wanted_lines(metrics),
        "seed_noise": SEED_NOISE,
        "threshold": "by class" if isinstance(threshold, dict) else threshold,
        "at": "each class's threshold" if isinstance(threshold, dict) else f"threshold {threshold}",
        "best_f1": analysis.f1_curve().f1.max(initial=0),
        "mistakes": _mistakes(analysis, kept) if objects else [],
        "classes": _class_rows(analysis, metrics),
        "precision_recall": precision_recall,
        "legend": legend,
        "threshold_chart": charts.thresholds(
            analysis, metrics["best_threshold"] if isinstance(threshold, dict) else threshold
        ),
        "confusion": _confusion(kept),
        "worst": worst_images(kept),
        "colours": COLOURS_BY_NAME,
    }


def _mistakes(analysis: Analysis, kept: Analysis) -> list[dict[str, Any]]:
    """The costliest kind first."""
    counts = np.bincount(kept.verdicts, minlength=len(Verdict))
    counts[Verdict.MISSED] = kept.missed().sum()
    return [
        dict(zip(("name", "meaning", "remedy"), _MISTAKES[kind], strict=True))
        | {"lost": max(0.0, lost), "count": counts[kind], "colour": VERDICT_COLOURS[kind]}
        for kind, lost in sorted(analysis.lost_ap().items(), key=lambda item: -item[1])
    ]


def _class_rows(analysis: Analysis, metrics: Metrics) -> list[dict[str, Any]]:
    """The weakest class first; those with nothing to find last."""
    classes = analysis.catalog.classes
    thresholds = by_label(metrics["threshold"], classes).tolist()
    rows = [
        metrics["per_class"][name]
        | {
            "name": name,
            "threshold": thresholds[label],
            "curve": charts.sparkline(analysis, label) if objects else "",
        }
        for label, (name, objects) in enumerate(zip(classes, analysis.objects, strict=True))
    ]
    return sorted(rows, key=lambda row: (row["AP"] is None, row["AP"] or 0, -row["kept"]))


def _confusion(kept: Analysis) -> dict[str, Any]:
    """The matrix for the classes that occur, or the most confused of very many, and the commonest mix-ups."""
    counts, classes = kept.confusion(), kept.catalog.classes
    occurrences = (counts.sum(axis=0) + counts.sum(axis=1))[:-1]
    errors = occurrences - 2 * counts.diagonal()[:-1]
    ranked = [label for label in np.argsort(-errors, kind="stable") if occurrences[label]]
    labels = sorted(ranked[:_MOST_CLASSES_IN_MATRIX])
    places = [*labels, len(classes)]
    shades = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    pairs = [(int(counts[true, pred]), true, pred) for true, pred in np.argwhere(counts[:-1, :-1]) if true != pred]
    return {
        "names": [classes[label] for label in labels],
        "totals": {
            "correct": counts[:-1, :-1].trace(),
            "wrong_class": sum(count for count, _, _ in pairs),
            "extra": counts[-1].sum(),
            "not_found": counts[:, -1].sum(),
            "missed": kept.missed().sum(),
        },
        "left_out": len(ranked) - len(labels),
        "rows": [[(counts[true, pred], shades[true, pred]) for pred in places] for true in places],
        "mix_ups": [(classes[true], classes[pred], count) for count, true, pred in sorted(pairs, reverse=True)[:5]],
    }
