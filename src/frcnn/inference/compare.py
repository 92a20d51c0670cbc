"""The work of `frcnn compare`: two models, or results files, on the same pictures."""

import json
from dataclasses import replace
from pathlib import Path

from torch import nn

from frcnn import shell, terminal
from frcnn.config.dotted import within
from frcnn.config.job import Job
from frcnn.config.settings import CompareSettings, ScoresSplit
from frcnn.data.object_sizes import cap_misfits
from frcnn.errors import UserError
from frcnn.evaluation import comparison
from frcnn.evaluation.comparison import Comparison, Contender
from frcnn.inference.candidate import FOR_MODELS, Candidate
from frcnn.reporting.comparison import write_comparison
from frcnn.runs.finding import best_of, newest_save
from frcnn.runs.outputs import output_folder


def compare(job: Job[CompareSettings], backbone: nn.Module | None = None) -> Comparison:
    jobs = _one_job_each(job)
    out = output_folder(job.settings, "compare")
    first, second = candidates = [Candidate.open(each, backbone) for each in jobs]
    split = (second if second.state and not first.state else first).open_split(out)
    out.guard.add_inputs([first.file, second.file])
    summary, report = out.path / "compare.json", out.path / "report.html"
    out.claim(summary, report)

    max_detections = max(first.max_detections, second.max_detections)
    warnings = [f"{seen}, so its score is too good." for each in candidates if (seen := each.exposure(split))]
    warnings += map(str, cap_misfits(split.catalog, min(first.max_detections, second.max_detections)))
    for warning in warnings:
        terminal.warn(warning)
    if first.detector is not None:
        out.open()  # now, so that a folder that cannot be made does not cost the work
    # A results file comes second and is read first, for the same reason.
    b, a = (Contender(each.name, each.results(split)) for each in (second, first))

    compared = comparison.compare(split.catalog, a, b, max_detections=max_detections)
    out.write(summary, json.dumps(compared, indent=2).encode() + b"\n")
    terminal.say(comparison.summary(compared))
    about = {"Data": split.describe()}
    for side, each in zip("AB", candidates, strict=True):
        about |= {f"{side}: {name.lower()}": text for name, text in each.about().items()}
    write_comparison(report, split.catalog, (a, b), compared, about=about, warnings=warnings, write=out.write)
    terminal.say(f"Wrote compare.json and report.html in {shell.short_path(out.path)}")
    return compared


def _one_job_each(job: Job[CompareSettings]) -> list[Job[ScoresSplit]]:
    """A's and B's, with the checkpoints before the results files."""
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
    is_run = asked not in ("best", "last") and newest_save(Path(asked)) is not None
    return str(best_of(Path(asked))) if is_run else asked
