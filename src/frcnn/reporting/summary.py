"""Scores in words, for the terminal and the pages alike, so that both round and name a figure in one way."""

from collections import Counter
from collections.abc import Sequence

from frcnn import shell, terminal
from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.comparison import Comparison, better_side
from frcnn.evaluation.intervals import Interval
from frcnn.evaluation.metrics import Metrics
from frcnn.evaluation.results import some_names
from frcnn.evaluation.suspects import Kind, Suspect
from frcnn.evaluation.thresholds import Threshold, by_label
from frcnn.terminal import plural

_CLASSES_LISTED, _SUSPECTS_LISTED = 12, 5
_FEW_SCENES = 20
_WEAK_AP50 = 0.3


def format_figure(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.3f}"


def format_interval(interval: Interval, *, signed: bool = False) -> str:
    sign = "+" if signed else ""
    value, low, high = (interval[part] for part in ("value", "low", "high"))
    if value is None:
        return "n/a"
    return f"{value:{sign}.3f}" + ("" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})")


def describe_threshold(threshold: Threshold) -> str:
    """To follow "at"."""
    low, high = (min(threshold.values()), max(threshold.values())) if isinstance(threshold, dict) else [threshold] * 2
    return f"threshold {low}" if low == high else f"thresholds of {low} to {high}, by class"


def say_scores(metrics: Metrics, warnings: Sequence[str]) -> None:
    """The result first, then the classes and the rest of COCO's twelve figures."""
    _say_result("\n".join([headline(metrics), *wanted_lines(metrics)]), [*warnings, *score_warnings(metrics)])
    if metrics["objects"]:
        terminal.say(f"\n{class_table(metrics)}\n")
        for kinds in (("AP75", "AP_"), "AR"):
            terminal.say(
                ", ".join(f"{name} {format_figure(metrics[name])}" for name in metrics if name.startswith(kinds))
            )


def headline(metrics: Metrics) -> str:
    """The result in a line. Precision and recall follow in another, if the metrics have their details."""
    names = [name for name in ("AP", "AP50", "VOC07_mAP", "VOC_mAP") if name in metrics]
    figures = ", ".join(f"{name} {format_figure(metrics[name])}" for name in names)
    text = f"{figures} on {plural(metrics['images'], 'image')}"
    if "threshold" in metrics and metrics["objects"]:
        precision, recall = format_figure(metrics["precision"]), format_figure(metrics["recall"])
        text += f"\nPrecision {precision}, recall {recall} at {describe_threshold(metrics['threshold'])}"
    return text


def score_warnings(metrics: Metrics) -> list[str]:
    """What holds the figures down other than the model's skill, each with its remedy."""
    if not metrics["objects"]:
        return ["these images have no labelled objects, so there is nothing to score. `frcnn check` audits the labels."]
    if not metrics["detections"]:
        return ["there are no detections, so AP is 0. That is usual very early in training: train for longer."]
    warnings = []
    if images := metrics.get("images_at_cap"):
        warnings.append(cap_warning(images, metrics["max_detections"]))
    if silenced := metrics.get("silenced"):
        lower = shell.join(shell.override("threshold", silenced))
        warnings.append(
            f"at this threshold nothing is found of {some_names(list(silenced))}. "
            f"Use {lower} in predict, eval or export."
        )
    return warnings


def review_warnings(metrics: Metrics) -> list[str]:
    """What makes correct labels look suspect."""
    warnings = []
    if metrics["AP50"] is not None and metrics["AP50"] < _WEAK_AP50:
        warnings.append(f"with an AP50 of {metrics['AP50']:.3f}, most suspects will be the model's own mistakes.")
    if metrics["images_at_cap"]:
        warnings.append(cap_warning(metrics["images_at_cap"], metrics["max_detections"]))
    return warnings


def cap_warning(images: int, cap: int) -> str:
    return f"{plural(images, 'image')} reached model.max_detections={cap}: the rest count as missed. Raise it."


def class_table(metrics: Metrics) -> str:
    """The weakest classes first."""
    classes, columns = metrics["per_class"], ("AP", "AP50", "precision", "recall")
    names = sorted((name for name in classes if classes[name]["objects"]), key=lambda name: classes[name]["AP"])
    rows = [
        [name, classes[name]["objects"], *(format_figure(classes[name][each]) for each in columns), threshold]
        for name, threshold in zip(names, by_label(metrics["threshold"], names).tolist(), strict=True)
    ]
    table = terminal.table(["class", "objects", *columns, "threshold"], rows[:_CLASSES_LISTED])
    better = len(names) - _CLASSES_LISTED
    return f"{table}\nand {plural(better, 'better class')} in metrics.json" if better > 0 else table


def wanted_lines(metrics: Metrics) -> list[str]:
    """The answers to min_recall and min_precision."""
    lines = []
    for figure, found in metrics.get("wanted", {}).items():
        goal = f"a {figure} of {found['at_least']}"
        precision, recall = format_figure(found["precision"]), format_figure(found["recall"])
        point = f"threshold={found['threshold']}: precision {precision}, recall {recall}."
        if found["reached"]:
            lines.append(f"For {goal} on these images, use {point}")
        else:
            lines.append(f"No threshold gives {goal}." + (f" The closest is {point}" if found["threshold"] else ""))
    return lines


def verdict(comparison: Comparison) -> str:
    text = _verdict_on(comparison["difference"]["AP"])
    if comparison["difference"]["AP"]["low"] is not None and comparison["scenes"] < _FEW_SCENES:
        text += f" With only {comparison['scenes']} different scenes the intervals are rough."
    return text


def unknown_class_warnings(comparison: Comparison) -> list[str]:
    """What the difference is without the classes that a model never had."""
    lines = [
        f"{side} never detects {some_names(unknown)}: such a class counts as AP 0 against it."
        for side in "AB"
        if (unknown := comparison[side]["unknown_classes"])
    ]
    shared = comparison["shared_classes"]
    if lines and shared["count"]:
        classes, difference = plural(shared["count"], "class"), format_interval(shared["AP"], signed=True)
        lines.append(f"On the {classes} that both have, B less A is {difference}. {_verdict_on(shared['AP'])}")
    return [" ".join(lines)] if lines else []


def _verdict_on(difference: Interval) -> str:
    if difference["low"] is None:
        return "There are too few images or objects to tell the two apart."
    side = better_side(difference)
    return f"{side} has the higher AP, by more than noise." if side else "The difference in AP may be noise."


def say_comparison(comparison: Comparison, warnings: Sequence[str]) -> None:
    _say_result(verdict(comparison), [*unknown_class_warnings(comparison), *warnings])
    rows = [
        [name, *(format_figure(comparison[side][name]["value"]) for side in "AB"), format_interval(each, signed=True)]
        for name, each in comparison["difference"].items()
    ]
    table = terminal.table(["", "A", "B", "B less A (95% interval)"], rows)
    terminal.say("\n".join(["", table, *(f"{side}: {comparison[side]['name']}" for side in "AB")]))


def say_suspects(suspects: Sequence[Suspect], catalog: Catalog, warnings: Sequence[str]) -> None:
    among = f"{plural(len(catalog.boxes), 'label')} in {plural(len(catalog), 'image')}"
    counts = Counter(suspect.kind for suspect in suspects)
    kinds = ", ".join(f"{counts[kind]:,} {kind}" for kind in Kind if counts[kind])
    found = f"{plural(len(suspects), 'suspect')} among {among}: {kinds}"
    _say_result(found if suspects else f"The model agrees with all {among}.", warnings)
    rows = [
        [each.source.name, each.kind, f"{each.score:.2f}", each.label or "-", each.suggestion or "-"]
        for each in suspects[:_SUSPECTS_LISTED]
    ]
    if rows:
        terminal.say("\n" + terminal.table(["image", "kind", "score", "label", "suggestion"], rows))


def _say_result(result: str, warnings: Sequence[str]) -> None:
    terminal.say(f"\n{result}", style="bold")
    for warning in warnings:
        terminal.warn(warning)
