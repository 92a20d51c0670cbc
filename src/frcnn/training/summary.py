"""What a run comes to: the object that `frcnn.train` returns, and the closing lines."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from frcnn import shell, terminal
from frcnn.config.settings import TrainSettings
from frcnn.datasets.dataset import Dataset
from frcnn.errors import UserError
from frcnn.evaluation.metrics import Metrics
from frcnn.files import json_object, newest
from frcnn.inference.detector import Detector
from frcnn.inference.loading import backbone_of
from frcnn.reporting.summary import class_table, score_warnings
from frcnn.runs.checkpoint import BEST, LAST, Validation, peek_state
from frcnn.runs.finding import last_of
from frcnn.runs.plan import Plan, resume_command
from frcnn.training.validation import VALIDATION_LOSS


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    state: str  # "finished", "finished earlier", or "stopped" by trainer.max_time
    best: Path | None  # None without validation
    last: Path | None  # None if the run was not to save
    metrics: Metrics = field(repr=False)  # of the best validation, as in metrics.json; empty without one
    _backbone: nn.Module | None = field(default=None, repr=False)

    @classmethod
    def read(cls, folder: Path, state: str | None, backbone: nn.Module | None) -> "Run":
        """Without a `state`, the last checkpoint tells it."""
        best, last = (newest(last_of(folder).with_name(name)) for name in (BEST, LAST))
        saved, entry = peek_state(last), _best(folder)
        file = newest(folder / "metrics.json")
        metrics = written if "per_class" in (written := json_object(file)) else dict(entry)
        return cls(
            folder=folder,
            state=state or ("stopped" if saved and not saved.finished else "finished"),
            best=best if entry else None,
            last=last if saved else None,
            metrics=metrics | {name: value for name, value in entry.items() if name == VALIDATION_LOSS},
            _backbone=backbone,
        )

    def detector(self, **options: Any) -> Detector:
        """The best model or, without validation, the last. `options` are those of `Detector.load`."""
        file = self.best or self.last
        if file is None:
            raise UserError(f"the run in {self.folder} saved no checkpoint.\nTrain it without trainer.fast_dev_run.")
        backbone = backbone_of(file, None) if self._backbone is None else self._backbone
        return Detector.load(file, **{"backbone": backbone, **options})


def close_run(folder: Path, plan: Plan, dataset: Dataset, backbone: nn.Module | None, *, suggest: bool) -> Run:
    run = Run.read(folder, None, backbone)
    if run.last is None:
        terminal.say(f"Done. This run was not asked to save a checkpoint; its log is in {shell.short_path(folder)}.")
    elif run.state == "finished":
        _say_scores(run)
        if suggest:
            _suggest(run, plan.settings, dataset)
    return run


def close_finished(plan: Plan, backbone: nn.Module | None) -> Run:
    saved, file = plan.saved, plan.resume_from
    assert saved is not None
    assert file is not None
    run = Run.read(file.parents[1] if file.parent.name == "checkpoints" else file.parent, "finished earlier", backbone)
    name = run.folder if plan.is_own else file
    terminal.say(f"Run {shell.short_path(name)} has already finished, at epoch {saved.epoch}, step {saved.step}.")
    if run.best:
        terminal.say(_headline(_best(run.folder)))
    longer = {"trainer.max_epochs": 2 * max(1, saved.epoch)}
    command = resume_command(name, **longer) if plan.is_own else shell.command("train", ckpt_path=name, **longer)
    terminal.say(f"Nothing was changed. To train it for longer:\n  {command}")
    return run


def _best(run_dir: Path) -> Validation:
    saved = peek_state(newest(last_of(run_dir).with_name(BEST)))
    return saved.history[-1] if saved and saved.history else {}


def _headline(best: Validation) -> str:
    names = [name for name in ("AP", "AP50", "AP75") if name in best]
    figures = ", ".join(f"{name} {'n/a' if best[name] is None else format(best[name], '.3f')}" for name in names)
    return f"Best validation, at epoch {best['epoch']}: {figures}"


def _say_scores(run: Run) -> None:
    if run.best and "per_class" in run.metrics:
        terminal.say("\n" + class_table(run.metrics))
        for warning in score_warnings(run.metrics):
            terminal.warn(warning)
        terminal.say("\nFinished. " + _headline(_best(run.folder)), style="bold")
    else:
        terminal.say("\nFinished without validation, so there are no scores and no best.ckpt.", style="bold")
    terminal.say(f"Run folder: {shell.short_path(run.folder)}")
    if (report := newest(run.folder / "report.html")).is_file():
        terminal.say(f"Report: {shell.short_path(report)}")


def _suggest(run: Run, settings: TrainSettings, dataset: Dataset) -> None:
    checkpoint = run.best or run.last
    catalog = dataset.splits.get("val") or dataset.splits["train"]
    commands = [
        shell.command("predict", ckpt_path=checkpoint, source=catalog.path(0)),
        shell.command("eval", ckpt_path=checkpoint),
        shell.command("export", ckpt_path=checkpoint, format="onnx"),
    ]
    if (run.folder / "tensorboard").is_dir():
        tensorboard = shell.program("tensorboard", module="tensorboard.main")
        commands.append(shell.join(*tensorboard, "--logdir", shell.short_path(run.folder)))
    terminal.say("\nTry next:\n" + "\n".join(f"  {command}" for command in commands))
    if settings.data.root is None and settings.data.train is None:
        terminal.say(f"That was the demo. For your own pictures, add data.root=FOLDER to `{shell.command('train')}`.")
