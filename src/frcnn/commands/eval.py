"""frcnn eval"""

from typing import TYPE_CHECKING, Any

from frcnn import shell, terminal
from frcnn.config.job import Job
from frcnn.config.settings import EvalSettings
from frcnn.errors import UserError

if TYPE_CHECKING:
    from torch import nn

HELP = """
Score a checkpoint, or a file of detections, by the COCO protocol (and VOC's, for VOC data).

Examples:
  frcnn eval ckpt_path=best split=test out=scores
  frcnn eval ckpt_path=model.ckpt data.root=path/to/other/dataset
  frcnn eval detections=results.json data.val=instances_val.json

Keys:
  ckpt_path    best, last, a checkpoint or an .onnx file; runs_dir and run_dir say where to look
  detections   a COCO results file to score instead; it needs no model and no images
  split        val, test or train (default: val; test if there is nothing else)
  data.*       other data than the checkpoint's own, as for train; classes are matched by name
  out          the folder for metrics.json, detections.json and report.html (default: a new one, runs/eval)
  overwrite    true lets these replace files that frcnn did not write
  threshold    for precision and recall: a number, {cat:0.3,dog:0.6} or per_class (default: the model's own)
  min_recall, min_precision   find the threshold that gives at least this, such as 0.9
  agnostic_nms true keeps only the best of overlapping boxes, whatever their classes
  tile         search in squares of this many pixels, or 0 for none (the model's own); also tile_overlap
  size, proposals        the input's short side and the boxes examined (default: the model's own)
  batch_size   images or tiles in one pass (default: 8 on a GPU, else 1)
  trainer.accelerator    auto, cpu or gpu
  model.max_detections   how many detections an image may have (default: the model's own or 100; more for crowds)
  model.score_floor, model.nms_iou, model.test_flip   replace the checkpoint's own
"""


def run(job: Job[EvalSettings], backbone: "nn.Module | None" = None) -> dict[str, Any]:
    from frcnn.evaluation.results_file import write_results
    from frcnn.inference.evaluator import Evaluator
    from frcnn.reporting import summary
    from frcnn.reporting.report import write_report
    from frcnn.runs.outputs import output_folder

    settings = job.settings
    if (settings.ckpt_path is None) == (settings.detections is None):
        raise UserError(
            "eval scores either a checkpoint or a results file.\n"
            "Give ckpt_path=best or ckpt_path=FILE; or else detections=FILE with data.val=FILE."
        )
    out = output_folder(settings, "eval")
    evaluator = Evaluator.open(job, backbone)
    split = evaluator.open_split(out)
    out.claim(out.path / "metrics.json")
    if evaluator.detector:  # what can fail does so before the work
        evaluator.detector.card.chosen_threshold(settings.threshold)
        out.claim(out.path / "detections.json", out.path / "report.html")
        out.open()

    catalog, results = split.catalog, evaluator.results(split)
    wanted = {"recall": settings.min_recall, "precision": settings.min_precision}
    metrics = evaluator.metrics(catalog, results, settings.threshold, wanted)
    out.write_json("metrics.json", metrics)
    warnings = evaluator.warnings(split, results)
    summary.say_scores(metrics, warnings)
    if evaluator.detector is None:
        terminal.say(f"\nAll figures: {shell.short_path(out.path / 'metrics.json')}")
        return metrics

    write_results(out.path / "detections.json", catalog, results, write=out.write)
    write_report(
        out.path / "report.html",
        catalog=catalog,
        results=results,
        metrics=metrics,
        history=evaluator.state.history if evaluator.state else [],
        title=f"{evaluator.name} on {split.name}",
        about=evaluator.about() | {"Scored on": split.describe()},
        warnings=warnings,
        write=out.write,
    )
    terminal.say(f"\nReport: {shell.short_path(out.path / 'report.html')}, beside metrics.json and detections.json")
    terminal.say(f"Next: {shell.command('predict', ckpt_path=evaluator.file, source=catalog.path(0))}")
    return metrics
