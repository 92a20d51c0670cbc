"""The work of `frcnn review`: rank the labels that a model disagrees with."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from frcnn import shell, terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, updated, within
from frcnn.config.job import Job
from frcnn.config.keys import flatten
from frcnn.config.settings import ReviewSettings, ScoresSplit
from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.conversion import Conversion
from frcnn.datasets.dataset import Dataset, audit_dataset, open_dataset
from frcnn.errors import UserError
from frcnn.evaluation.metrics import Metrics, completed, score, shown_interval
from frcnn.evaluation.suspects import Kind, Suspect, corrected, find_suspects
from frcnn.inference.candidate import Candidate, Split
from frcnn.reporting.review import write_review
from frcnn.runs.outputs import OutputFolder, output_folder
from frcnn.training.folds import cross_validate
from frcnn.training.parts import Parts

_SUSPECTS_SAID = 5
_WEAK_AP50 = 0.3


class Review(NamedTuple):
    """What `frcnn.review` returns."""

    folder: Path
    suspects: list[dict[str, Any]]  # the lines of suspects.jsonl, most suspect first
    metrics: Metrics  # of the detections against the labels as they are; with `folds`, cross-validated


def review(job: Job[ReviewSettings], parts: Parts) -> Review:
    settings = job.settings
    _check_keys(job)
    out = output_folder(settings, "review")
    written = ["suspects.jsonl", "metrics.json", "report.html", *["applied.jsonl"] * bool(settings.labels)]
    out.claim(*(out.path / name for name in written))
    conversion = Conversion(out, settings.labels) if settings.labels else None
    candidate = None if settings.folds else Candidate.open(_as_eval(job), parts.backbone)
    split = candidate.open_split(out) if candidate else _open_for_folds(job)
    whole = _whole_dataset(split.data) if conversion else split.dataset
    out.guard.add_inputs(whole.inputs())
    out.claim(*(out.path / name for name in written))  # again, now that the inputs are known

    catalog, warnings = split.catalog, []
    if candidate is None:
        if job.notice:
            terminal.say(job.notice)
        parent = Path(settings.runs_dir) if settings.out is None else out.path
        results = cross_validate(job, parts, catalog, split.dataset.pictures[split.name], parent)
        about = {"Models": f"{settings.folds} of {settings.model.name}, each judging the pictures that it never saw"}
    else:
        if seen := candidate.exposure(split):
            warnings.append(f"{seen}, and remembers their wrong labels too. Use folds=3 in place of ckpt_path.")
        results, about = candidate.results(split), candidate.about()
    cap = candidate.max_detections if candidate else settings.model.max_detections
    metrics = completed(score(catalog, results, max_detections=cap), catalog, results)
    if metrics["AP50"] is not None and metrics["AP50"] < _WEAK_AP50:
        warnings.append(f"with an AP50 of {metrics['AP50']:.2f}, most suspects will be the model's own mistakes.")

    suspects = find_suspects(catalog, results)
    applied = suspects[: settings.top] if conversion else []
    lines = [suspect.as_json() for suspect in suspects]
    out.write(out.path / "suspects.jsonl", _as_lines(lines))
    out.write(out.path / "metrics.json", json.dumps(metrics, indent=2).encode() + b"\n")
    scores = ", ".join(f"{name} {shown_interval(interval)}" for name, interval in metrics["interval"].items())
    scored = {"Cross-validated" if candidate is None else "Score": f"{scores}, with 95% intervals"}
    about = {"Data": split.describe()} | about | scored
    write_review(
        out.path / "report.html",
        catalog,
        suspects,
        applied=len(applied),
        about=about,
        warnings=warnings,
        write=out.write,
    )
    terminal.say("\n".join([*(f"{name}: {text}" for name, text in scored.items()), _summary(suspects, catalog)]))
    for warning in warnings:
        terminal.warn(warning)
    if conversion:
        _write_corrected(conversion, whole, applied, out)
    terminal.say(f"Wrote {', '.join(written[:-1])} and {written[-1]} in {shell.short_path(out.path)}")
    return Review(out.path, lines, metrics)


def _check_keys(job: Job[ReviewSettings]) -> None:
    settings = job.settings
    judges = [key for key in ("ckpt_path", "detections", "folds") if settings.plain[key] is not None]
    if len(judges) != 1:
        raise UserError(
            f"review takes one of ckpt_path, detections and folds, and got {' and '.join(judges) or 'none'}.\n"
            "Give ckpt_path=best to review the validation labels, or data.root=FOLDER folds=3 for the training labels."
        )
    if settings.folds and settings.backbone is not None:
        raise UserError("backbone is for loading a checkpoint.\nWith folds=, use model.backbone, as in training.")
    if "top" in job.given and settings.labels is None:
        raise UserError("top says how many suggestions a copy of the dataset gets.\nAdd labels=coco, voc or yolo.")


def _as_eval(job: Job[ReviewSettings]) -> Job[ScoresSplit]:
    """The job without training's keys. Those of the model that are not given stay the checkpoint's own."""
    defaults = composed("eval")[0]
    own = {*flatten(defaults), "data", "backbone", "labels", "top", "folds"}
    if unused := [key for key in job.typed if key not in own and not key.startswith("hydra")]:
        raise UserError(f"{unused[0]} is for training the models of folds=N.\nLeave it out, or use folds= instead.")
    given = {key: value for key, value in job.given.items() if within(key, "model")}
    values = {
        key: value for key, value in flatten(job.settings.plain).items() if key in own and not within(key, "model")
    }
    settings = ScoresSplit(updated(defaults, values | given | {"split": job.settings.split or "val"}))
    return replace(job, settings=settings)  # type: ignore[arg-type, return-value]


def _open_for_folds(job: Job[ReviewSettings]) -> Split:
    name, data = job.settings.split or "train", job.settings.data.plain
    dataset = open_dataset(data, splits=("train", "val") if name == "train" else (name,))
    terminal.say(dataset.describe())
    if name == "train" and not dataset.origins["val"]:  # what training holds out are training labels too
        splits = {name: join([dataset.splits["train"], dataset.splits["val"]])}
        pictures = {name: np.concatenate([dataset.pictures["train"], dataset.pictures["val"]])}
        dataset = replace(dataset, splits=splits, pictures=pictures)
        terminal.say(f"The folds take all {len(splits[name]):,} pictures, with those that training would hold out.")
    return Split(name, dataset, data)


def _whole_dataset(data: Config) -> Dataset:
    dataset = audit_dataset(data)
    if dataset.errors():
        raise dataset.refusal()
    return dataset


def _write_corrected(conversion: Conversion, whole: Dataset, applied: Sequence[Suspect], out: OutputFolder) -> None:
    splits = {name: corrected(catalog, applied) for name, catalog in whole.splits.items()}
    terminal.say(conversion.write(replace(whole, splits=splits)))
    lines = (each.as_json() | {"copy": str(conversion.copies[each.source])} for each in applied)
    out.write(out.path / "applied.jsonl", _as_lines(lines))
    terminal.say(f"It has the first {terminal.plural(len(applied), 'suggestion')} applied, which applied.jsonl lists.")


def _as_lines(entries: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def _summary(suspects: Sequence[Suspect], catalog: Catalog) -> str:
    among = f"{terminal.plural(len(catalog.boxes), 'label')} in {terminal.plural(len(catalog), 'picture')}"
    if not suspects:
        return f"The model agrees with all {among}."
    counts = Counter(suspect.kind for suspect in suspects)
    kinds = ", ".join(f"{counts[kind]:,} {kind}" for kind in Kind if counts[kind])
    rows = [
        [each.source.name, each.kind, f"{each.score:.2f}", each.label or "-", each.suggestion or "-"]
        for each in suspects[:_SUSPECTS_SAID]
    ]
    table = terminal.table(["picture", "kind", "score", "label", "suggestion"], rows)
    return f"{terminal.plural(len(suspects), 'suspect')} beside {among}: {kinds}. The first are\n{table}"
