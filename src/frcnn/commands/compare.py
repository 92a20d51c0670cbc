"""frcnn compare"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from frcnn import shell, terminal
from frcnn.config.dotted import within
from frcnn.config.job import Job
from frcnn.config.settings import CompareSettings, ScoresSplit
from frcnn.errors import UserError

if TYPE_CHECKING:
    from torch import nn

HELP = """
Score two models on the same images, and say whether the difference is more than noise.

Examples:
  frcnn compare 'ckpt_path=[runs/first,runs/second]' split=test out=compared
  frcnn compare 'detections=[a.json,b.json]' data.val=instances_val.json
  frcnn compare ckpt_path=best detections=other-tool.json

Keys:
  ckpt_path    [A,B]: checkpoints, .onnx files, run folders, best or last
  detections   [A,B]: results files. With one of each, the checkpoint is A
  split        val (default), test or train
  data.*       other data than A's own (B's, if it has further rounds), named as for training
  out          the folder for compare.json and report.html (default: a new one, runs/compare)
  overwrite    true lets these replace files that frcnn did not write
  agnostic_nms, tile, tile_overlap, trainer.accelerator, model.*   as in `frcnn eval`, for both
"""


def run(job: Job[CompareSettings], backbone: "nn.Module | None" = None) -> dict[str, Any]:
    from frcnn.evaluation.comparison import ComparedModel, compare
    from frcnn.evaluation.metrics import objects_by_image
    from frcnn.inference.eval_data import has_more_rounds
    from frcnn.inference.evaluator import Evaluator
    from frcnn.reporting import summary
    from frcnn.reporting.report import write_comparison
    from frcnn.runs.outputs import output_folder

    jobs = _one_job_each(job)
    out = output_folder(job.settings, "compare")
    first, second = (Evaluator.open(each, backbone) for each in jobs)
    takes_second = second.state and (not first.state or has_more_rounds(second.state, first.state))
    split = (second if takes_second else first).open_split(out)
    out.guard.add_inputs([first.file, second.file])
    out.claim(out.path / "compare.json", out.path / "report.html")
    if first.detector:
        out.open()  # what can fail does so before the work; so a results file, which comes second, is read first
    b, a = (ComparedModel(each.name, each.results(split), each.classes) for each in (second, first))

    catalog, caps, warnings, about = split.catalog, [], [], {"Data": split.describe()}
    for side, evaluator, model in (("A", first, a), ("B", second, b)):
        caps.append(evaluator.scoring_cap(catalog, model.results))
        warnings += evaluator.warnings(split, model.results)
        if crowded := int((objects_by_image(catalog) > caps[-1]).sum()):
            warnings.append(f"{side}: {summary.cap_warning(crowded, caps[-1])}")
        about |= {f"{side}: {name.lower()}": text for name, text in evaluator.about().items()}
    compared = compare(catalog, a, b, max_detections=max(caps))
    out.write_json("compare.json", compared)
    write_comparison(
        out.path / "report.html", catalog, (a, b), compared, about=about, warnings=warnings, write=out.write
    )

    summary.say_comparison(compared, warnings)
    terminal.say(f"\nReport: {shell.short_path(out.path / 'report.html')}, beside compare.json")
    return compared


def _one_job_each(job: Job[CompareSettings]) -> list[Job[ScoresSplit]]:
    """A's and B's, with the checkpoints before the results files."""
    from frcnn.inference.evaluator import FOR_MODELS

    settings = job.settings
    models, files = (
        [each] if isinstance(each, str) else each or [] for each in (settings.ckpt_path, settings.detections)
    )
    if len(models) + len(files) != 2:
        raise UserError(
            f"compare takes two checkpoints or results files, and got {len(models) + len(files)}.\n"
            "Give 'ckpt_path=[A,B]', 'detections=[A,B]', or one of each. `frcnn runs` lists any number of runs."
        )

    def job_for(typed: tuple[str, ...], *, ckpt_path: str | None, detections: str | None) -> Job[ScoresSplit]:
        own = ScoresSplit(settings.plain | {"ckpt_path": ckpt_path, "detections": detections})
        return replace(job, settings=own, typed=typed)  # type: ignore[arg-type]

    for_files = tuple(key for key in job.typed if not (models and within(key, *FOR_MODELS)))
    jobs = [job_for(job.typed, ckpt_path=_checkpoint_of(model), detections=None) for model in models]
    return jobs + [job_for(for_files, ckpt_path=None, detections=file) for file in files]


def _checkpoint_of(asked: str) -> str:
    """A run's folder, as `frcnn runs` lists it, stands for its best checkpoint."""
    from frcnn.runs.finding import best_of, newest_save

    is_run = asked not in ("best", "last") and newest_save(Path(asked)) is not None
    return str(best_of(Path(asked))) if is_run else asked
