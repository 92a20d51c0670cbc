"""The work of `frcnn eval`: score a checkpoint, or a file of detections."""

import json

from torch import nn

from frcnn import shell, terminal
from frcnn.config.job import Job
from frcnn.config.settings import EvalSettings
from frcnn.data.object_sizes import cap_misfits
from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError
from frcnn.evaluation.analysis import analyse
from frcnn.evaluation.metrics import Metrics, completed, score, summary
from frcnn.evaluation.results import Results
from frcnn.evaluation.results_file import write_results
from frcnn.evaluation.thresholds import Threshold, chosen_threshold, class_thresholds
from frcnn.inference.candidate import Candidate
from frcnn.reporting.report import write_report
from frcnn.runs.outputs import OutputFolder, output_folder


def evaluate(job: Job[EvalSettings], backbone: nn.Module | None = None) -> Metrics:
    settings = job.settings
    if (settings.ckpt_path is None) == (settings.detections is None):
        raise UserError(
            "eval scores either a checkpoint or a results file.\n"
            "Give ckpt_path=best or ckpt_path=FILE; or else detections=FILE with data.val=FILE."
        )
    out = output_folder(settings, "eval")
    candidate = Candidate.open(job, backbone)
    if candidate.detector is None:
        metrics, written = _score_file(candidate, settings, out), "metrics.json"
    else:
        threshold = candidate.detector.card.chosen_threshold(settings.threshold)
        metrics = _score_model(candidate, settings, threshold, out)
        written = "metrics.json, detections.json and report.html"
    terminal.say(f"Wrote {written} in {shell.short_path(out.path)}")
    return metrics


def _score_file(candidate: Candidate, settings: EvalSettings, out: OutputFolder) -> Metrics:
    split = candidate.open_split(out)
    out.claim(out.path / "metrics.json")
    catalog, results = split.catalog, candidate.results(split)
    analysis = analyse(catalog, results)  # a file stores no thresholds, so they are the best on these images
    threshold = chosen_threshold(
        settings.threshold, catalog.classes, default=analysis.best_threshold(), per_class=class_thresholds(analysis)
    )
    return _score(catalog, results, candidate.max_detections, settings, threshold, out)


def _score_model(candidate: Candidate, settings: EvalSettings, threshold: Threshold, out: OutputFolder) -> Metrics:
    split = candidate.open_split(out)
    out.claim(*(out.path / name for name in ("metrics.json", "detections.json", "report.html")))
    out.open()  # now, so that a folder that cannot be made does not cost the work
    catalog, results = split.catalog, candidate.results(split)
    write_results(out.path / "detections.json", catalog, results, write=out.write)
    metrics = _score(catalog, results, candidate.max_detections, settings, threshold, out)
    write_report(
        out.path / "report.html",
        catalog=catalog,
        results=results,
        metrics=metrics,
        history=candidate.state.history if candidate.state else [],
        title=f"{candidate.name} on {split.name}",
        about=candidate.about() | {"Scored on": split.describe()},
        write=out.write,
    )
    return metrics


def _score(
    catalog: Catalog, results: Results, cap: int, settings: EvalSettings, threshold: Threshold, out: OutputFolder
) -> Metrics:
    for misfit in cap_misfits(catalog, cap):
        terminal.warn(str(misfit))
    terminal.say(f"Scoring {len(results):,} detections ...")
    least = {"recall": settings.min_recall, "precision": settings.min_precision}
    wanted = {figure: value for figure, value in least.items() if value is not None}
    metrics = completed(
        score(catalog, results, max_detections=cap), catalog, results, threshold=threshold, wanted=wanted
    )
    out.write(out.path / "metrics.json", json.dumps(metrics, indent=2).encode() + b"\n")
    terminal.say(summary(metrics))
    return metrics
