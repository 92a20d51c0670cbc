"""report.html of a run or of `eval`, of `compare` and of `review`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.analysis import Analysis, Verdict, analyse
from frcnn.evaluation.comparison import ComparedModel, Comparison, better_side
from frcnn.evaluation.metrics import Metrics
from frcnn.evaluation.results import Results
from frcnn.evaluation.suspects import Kind, Suspect
from frcnn.evaluation.thresholds import by_label
from frcnn.files import Write, write_file
from frcnn.reporting import charts, gallery, pages, summary

_SHARED = {  # what every template may use
    "summary": summary,
    "figure": summary.format_figure,
    "colours": {verdict.name.lower(): colour for verdict, colour in gallery.VERDICT_COLOURS.items()},
}
_USUAL_SUSPECTS, _MOST_SUSPECTS = 100, 400
_SUSPECT_TITLES = {
    Kind.MISSING: "object without a label",
    Kind.WRONG_CLASS: "wrong class",
    Kind.BAD_BOX: "badly placed box",
    Kind.SPURIOUS: "label on nothing",
}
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
        "Look below for objects that nobody labelled; else add images of what fools the model.",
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
    warnings: Sequence[str] = (),
    write: Write = write_file,
) -> None:
    """Is the model good, and what should be fixed? A run without validation gets its curves alone.

    `about` states the model, data and settings, and `warnings` stand beside the score. `metrics` have their details.
    """
    context = {"title": title, "about": about, "curves": charts.training(history), "scored": None}
    if catalog is not None and results is not None and metrics is not None:
        context["scored"] = _scored_sections(catalog, results, metrics)
        warnings = [*warnings, *summary.score_warnings(metrics)]
    pages.write_page(file, "report.html", write=write, warnings=warnings, **context, **_SHARED)


def write_comparison(
    file: Path,
    catalog: Catalog,
    models: Sequence[ComparedModel],
    compared: Comparison,
    *,
    about: Mapping[str, str],
    warnings: Sequence[str],
    write: Write,
) -> None:
    """The difference, each class's share in it, and the images that changed most."""
    kept = [each.at_best_threshold(catalog)[0] for each in models]
    classes = [{"name": name} | row for name, row in compared["per_class"].items() if row["objects"]]
    context = {
        "title": "A against B",
        "compared": compared,
        "classes": sorted(classes, key=lambda row: -abs(row["AP"]["value"])),
        "reach": max([0.01, *(abs(row["AP"][end] or 0) for row in classes for end in ("value", "low", "high"))]),
        "changed": [each | gallery.side_by_side(kept, each["index"]) for each in compared["most_changed"]],
        "better_side": better_side,
    }
    pages.write_page(file, "compare.html", write=write, about=about, warnings=warnings, **context, **_SHARED)


def write_review(
    file: Path,
    catalog: Catalog,
    suspects: Sequence[Suspect],
    *,
    applied: int,
    about: Mapping[str, str],
    warnings: Sequence[str],
    write: Write,
) -> None:
    """Each suspect as a crop. `applied` is how many of the first suggestions a copy of the dataset has."""
    shown = suspects[: min(max(_USUAL_SUSPECTS, applied), _MOST_SUSPECTS)]
    context = {
        "title": "Suspect labels",
        "titles": _SUSPECT_TITLES,
        "counts": Counter(suspect.kind for suspect in suspects),
        "applied": applied,
        "colours": gallery.SUSPECT_COLOURS,
        "shown": list(zip(shown, gallery.suspect_crops(catalog, shown), strict=True)),
    }
    pages.write_page(file, "review.html", write=write, about=about, warnings=warnings, **context)


def _scored_sections(catalog: Catalog, results: Results, metrics: Metrics) -> dict[str, Any]:
    """Counts are of what the threshold keeps. What explains AP is of the detections that AP scored."""
    analysis, capped = analyse(catalog, results), results.capped(metrics["max_detections"])
    ranked = analysis if len(capped) == len(results) else analyse(catalog, capped)
    kept = analysis.above(by_label(metrics["threshold"], catalog.classes))
    precision_recall, legend = charts.precision_recall(ranked)
    return {
        "metrics": metrics,
        "at": summary.describe_threshold(metrics["threshold"]),
        "best_f1": analysis.f1_curve().f1.max(initial=0),
        "mistakes": _mistakes(ranked, kept, metrics["AP50"]) if metrics["objects"] else [],
        "classes": _class_rows(ranked, metrics),
        "precision_recall": precision_recall,
        "legend": legend,
        "threshold_chart": charts.thresholds(analysis, metrics["best_threshold"]),
        "confusion": _confusion(kept),
        "worst": gallery.worst_images(kept),
    }


def _mistakes(ranked: Analysis, kept: Analysis, ap50: float) -> list[dict[str, Any]]:
    """The costliest kind first. It takes up the others' rounding, so that the column adds up as it is shown."""
    counts = np.bincount(kept.verdicts, minlength=len(Verdict))
    counts[Verdict.MISSED] = kept.missed().sum()
    lost = {kind: round(max(0.0, share), 3) for kind, share in ranked.lost_ap().items()}
    kinds = sorted(lost, key=lambda kind: -lost[kind])
    lost[kinds[0]] = abs(1 - round(ap50, 3) - sum(lost[kind] for kind in kinds[1:]))
    return [
        dict(zip(("name", "meaning", "remedy"), _MISTAKES[kind], strict=True))
        | {"lost": lost[kind], "count": counts[kind], "colour": gallery.VERDICT_COLOURS[kind]}
        for kind in kinds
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
            "missed": kept.missed().sum(),
        },
        "left_out": len(ranked) - len(labels),
        "rows": [[(counts[true, pred], shades[true, pred]) for pred in places] for true in places],
        "mix_ups": [(classes[true], classes[pred], count) for count, true, pred in sorted(pairs, reverse=True)[:5]],
    }
