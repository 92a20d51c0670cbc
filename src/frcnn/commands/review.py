"""frcnn review"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from frcnn import shell, terminal
from frcnn.commands.train import run as train
from frcnn.config.composing import composed
from frcnn.config.dotted import updated, within
from frcnn.config.job import Job
from frcnn.config.keys import flatten
from frcnn.config.settings import ReviewSettings, ScoresSplit
from frcnn.errors import Interrupted, UserError

if TYPE_CHECKING:
    from frcnn.datasets.dataset import Dataset
    from frcnn.datasets.formats.writers import LabelFolder
    from frcnn.evaluation.results import Results
    from frcnn.evaluation.suspects import Suspect
    from frcnn.inference.eval_data import Split
    from frcnn.inference.evaluator import Evaluator
    from frcnn.runs.outputs import OutputFolder
    from frcnn.training.parts import Parts

HELP = """
Rank the labels that are most likely wrong: objects without a label, wrong classes, badly placed boxes, and labels on
nothing. Your own files are only read.

Examples:
  frcnn review ckpt_path=best split=val out=reviewed
  frcnn review data.root=my/data folds=3
  frcnn review ckpt_path=best labels=coco top=10

Keys:
  ckpt_path    the model that judges: best, last or a file. It should not have been trained on the split
  detections   a results file that judges instead
  folds        train this many models instead, so that each image is judged by one that never saw it.
               Training's keys apply to them. The same command resumes
  split        val, test or train (default: val; train with folds)
  data.*       other data than the checkpoint's own, named as for training
  out          the folder for suspects.jsonl, report.html and metrics.json (default: a new one, runs/review)
  labels       coco, voc or yolo: also write a copy of the dataset, with the first `top` suggestions applied (20)
  overwrite    true lets it replace files in out that frcnn did not write, and labels
  tile, tile_overlap, trainer.accelerator, model.*   as in `frcnn eval`
"""


class Review(NamedTuple):
    """What `frcnn.review` returns."""

    folder: Path
    suspects: list[dict[str, Any]]  # the lines of suspects.jsonl, most suspect first
    metrics: dict[str, Any]  # of the detections against the labels as they are; with `folds`, cross-validated


class _Scored(NamedTuple):
    """The detections that the labels are held against."""

    results: "Results"
    metrics: dict[str, Any]
    about: dict[str, str]
    warnings: list[str]


def run(job: Job[ReviewSettings], parts: "Parts | None" = None) -> Review:
    from frcnn.datasets.formats.writers import LabelFolder
    from frcnn.evaluation.suspects import find_suspects
    from frcnn.inference.eval_data import open_split_for_folds
    from frcnn.inference.evaluator import Evaluator
    from frcnn.runs.outputs import output_folder

    settings = job.settings
    _check_keys(job)
    out = output_folder(settings, "review")
    copy = LabelFolder(out, settings.labels) if settings.labels else None
    if settings.folds:
        evaluator, split = None, open_split_for_folds(settings.split or "train", settings.data.plain)
    else:
        evaluator = Evaluator.open(_as_eval(job), parts.backbone if parts else None)
        split = evaluator.open_split(out)
    dataset = split.whole_dataset() if copy else split.dataset
    out.guard.add_inputs(dataset.inputs())
    names = ["suspects.jsonl", "metrics.json", *(["applied.jsonl"] if copy else [])]
    out.claim(*(out.path / name for name in ["report.html", *names]))

    scored = _evaluate(evaluator, split) if evaluator else _cross_validate(job, parts, split, out)
    suspects = find_suspects(split.catalog, scored.results)
    applied, lines = suspects[: settings.top] if copy else [], [each.as_json() for each in suspects]
    out.write(out.path / "suspects.jsonl", _as_lines(lines))
    out.write_json("metrics.json", scored.metrics)
    _report(out, split, scored, suspects, applied=len(applied), title="Score" if evaluator else "Cross-validated")
    if copy:
        _write_corrected(copy, dataset, applied, out)
    terminal.say(f"Report: {shell.short_path(out.path / 'report.html')}, beside {', '.join(names)}")
    if suspects and not copy:
        terminal.say("Next: add labels=coco top=N for a copy of the dataset with the first N suggestions applied.")
    return Review(out.path, lines, scored.metrics)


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
        raise UserError(
            "top says how many suggestions a copy of the dataset gets.\nAdd labels=coco, or another format."
        )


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


def _evaluate(evaluator: "Evaluator", split: "Split") -> _Scored:
    results = evaluator.results(split)
    advice = "A model remembers the wrong labels that it was trained on. Use folds=3 in place of ckpt_path."
    warnings = evaluator.warnings(split, results, if_trained_on=advice)
    return _Scored(results, evaluator.metrics(split.catalog, results), evaluator.about(), warnings)


def _cross_validate(job: Job[ReviewSettings], parts: "Parts | None", split: "Split", out: "OutputFolder") -> _Scored:
    from frcnn.evaluation.metrics import cap_for_results, score, with_details
    from frcnn.training.folds import cross_validate
    from frcnn.training.parts import Parts

    settings, catalog = job.settings, split.catalog
    parent = Path(settings.runs_dir) if settings.out is None else out.path
    try:
        results = cross_validate(job, train, parts or Parts(), catalog, split.image_keys, parent)
    except Interrupted:
        terminal.say("To go on with the review instead, repeat its command: that resumes this fold too.")
        raise
    given = job.given.get("model.max_detections")
    cap = given if isinstance(given, int) else cap_for_results(catalog, results)
    metrics = with_details(score(catalog, results, max_detections=cap), catalog, results)
    about = {"Models": f"{settings.folds} of {settings.model.name}, each judging the images that it never saw"}
    return _Scored(results, metrics, about, [])


def _report(
    out: "OutputFolder", split: "Split", scored: _Scored, suspects: Sequence["Suspect"], *, applied: int, title: str
) -> None:
    """On the page and in the terminal. `title` names the score."""
    from frcnn.reporting import summary
    from frcnn.reporting.report import write_review

    warnings = [*scored.warnings, *summary.review_warnings(scored.metrics)]
    scores = ", ".join(f"{name} {summary.format_interval(each)}" for name, each in scored.metrics["interval"].items())
    about = {"Data": split.describe(), **scored.about, title: f"{scores}, with 95% intervals"}
    page = out.path / "report.html"
    write_review(page, split.catalog, suspects, applied=applied, about=about, warnings=warnings, write=out.write)
    summary.say_suspects(suspects, split.catalog, warnings)
    terminal.say(f"\n{title}: {summary.headline(scored.metrics)}")


def _write_corrected(
    copy: "LabelFolder", dataset: "Dataset", applied: Sequence["Suspect"], out: "OutputFolder"
) -> None:
    from frcnn.evaluation.suspects import corrected

    splits = {name: corrected(catalog, applied) for name, catalog in dataset.splits.items()}
    terminal.say(copy.write(replace(dataset, splits=splits)))
    lines = (each.as_json() | {"copy": str(copy.copies[each.source])} for each in applied)
    out.write(out.path / "applied.jsonl", _as_lines(lines))
    terminal.say(f"It has the first {terminal.plural(len(applied), 'suggestion')} applied, which applied.jsonl lists.")


def _as_lines(entries: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()
