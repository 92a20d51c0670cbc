"""What a run comes to: the object that `frcnn.train` returns, the report, and the last screen."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from frcnn import shell, terminal
from frcnn.config.dotted import lookup, within
from frcnn.config.keys import DATA_PATH_KEYS
from frcnn.config.settings import TrainSettings
from frcnn.data.object_sizes import size_misfits
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import Dataset
from frcnn.errors import UserError
from frcnn.evaluation.metrics import Metrics, with_details
from frcnn.evaluation.results import some_names
from frcnn.files import beside_if_locked, json_object, newest
from frcnn.inference.detector import Detector
from frcnn.inference.loading import backbone_of
from frcnn.reporting.summary import format_figure, headline, score_warnings
from frcnn.runs.checkpoint import BEST, LAST, VALIDATION_LOSS, RunState, checkpoint_in, folder_of, merit, outline_state
from frcnn.runs.description import about
from frcnn.runs.resuming import Plan, resume_command
from frcnn.terminal import plural
from frcnn.training.exposure import exposed_images
from frcnn.training.validation import Best

_NEAR_ZERO = 0.05  # of AP50
_FEW_STEPS, _FEW_OBJECTS = 100, 50  # to learn from
_LEAST_FALL = 0.1  # of the first training loss
_WEAKEST = 3  # classes named


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    state: str  # "finished", "finished earlier", or "stopped" by trainer.max_time
    best: Path | None  # None without validation
    last: Path | None  # None if the run was not to save
    metrics: Metrics = field(repr=False)  # of the best validation, as in metrics.json; empty without one
    _backbone: nn.Module | None = field(default=None, repr=False)

    @classmethod
    def read(cls, folder: Path, backbone: nn.Module | None) -> "Run":
        best, last = checkpoint_in(folder, BEST), checkpoint_in(folder, LAST)
        saved, of_best = outline_state(last), outline_state(best)
        entry = of_best.history[-1] if of_best and of_best.history else {}
        file = newest(folder / "metrics.json")
        metrics = written if "per_class" in (written := json_object(file)) else dict(entry)
        return cls(
            folder=folder,
            state="stopped" if saved and not saved.finished else "finished",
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


def write_final_files(run_dir: Path, state: RunState, best: Best | None, dataset: Dataset, val: Catalog | None) -> None:
    """report.html, and the figures of metrics.json that are too slow for every validation."""
    from frcnn.reporting.report import write_report  # matplotlib is slow to import, and only this needs it

    state = replace(state, step=best.entry["step"] if best else state.step)
    if best and val is not None:
        best = best._replace(metrics=with_details(best.metrics, val, best.results, threshold=best.threshold))
        best.write_metrics(run_dir)
    with beside_if_locked(run_dir / "report.html"):
        write_report(
            run_dir / "report.html",
            catalog=val,
            results=best.results if best else None,
            metrics=best.metrics if best else None,
            history=state.history,
            about=about(state) | ({} if val is None else {"Scored on": dataset.describe_split("val")}),
            title=f"{run_dir.name}, epoch {best.entry['epoch']}" if best else run_dir.name,
            warnings=run_warnings(state, dataset, best.metrics) if best else [],
        )


def close_run(folder: Path, dataset: Dataset, backbone: nn.Module | None, *, suggest: bool) -> Run:
    """The last screen: the result, the checkpoint and the next command."""
    run = Run.read(folder, backbone)
    if run.last is None or (state := outline_state(run.last)) is None:
        terminal.say(f"Done. This run was not asked to save a checkpoint; its log is in {shell.short_path(folder)}.")
    elif state.finished:
        _say_result(run, state, dataset)
        terminal.say(f"\nCheckpoint: {shell.short_path(run.best or run.last)}")
        if (report := newest(folder / "report.html")).is_file():
            terminal.say(f"Report:     {shell.short_path(report)}")
        if suggest:
            _suggest(run, TrainSettings(state.config), dataset)
    return run


def close_finished(plan: Plan, backbone: nn.Module | None) -> Run:
    saved, file = plan.saved, plan.resume_from
    assert saved is not None
    assert file is not None
    run = replace(Run.read(folder_of(file), backbone), state="finished earlier")
    name = run.folder if plan.is_own else file
    terminal.say(f"Run {shell.short_path(name)} has already finished, at epoch {saved.epoch}, step {saved.step}.")
    if run.best and "per_class" in run.metrics:
        terminal.say(headline(run.metrics))
    longer = {"trainer.max_epochs": 2 * max(1, saved.epoch)}
    command = resume_command(name, **longer) if plan.is_own else shell.command("train", ckpt_path=name, **longer)
    terminal.say(f"Nothing was changed. To train it for longer:\n  {command}")
    return run


def run_warnings(state: RunState, dataset: Dataset, metrics: Metrics) -> list[str]:
    """What a reader of this run's score must know."""
    leaks = [state.leak] if state.leak else []
    if exposed := len(exposed_images(dataset)):
        leaks.append(f"The score is too good: the starting weights have seen {plural(exposed, 'validation image')}.")
    if metrics["AP50"] is None or metrics["AP50"] >= _NEAR_ZERO:
        return leaks
    causes = "".join(f"\n  - {cause}" for cause in likely_causes(state, dataset))
    data = {key: lookup(state.config, key) for key in state.requested.get("chosen", ()) if within(key, *DATA_PATH_KEYS)}
    audit = f"\nTo see the labels on their images: {shell.command('check', **data)}"
    return [*leaks, f"AP is near 0. Likely causes:{causes}{audit}"]


def likely_causes(state: RunState, dataset: Dataset) -> list[str]:
    """Of a model that has learnt nothing, as far as the settings, the labels and the losses show them."""
    settings, train, val = TrainSettings(state.config), dataset.splits["train"], dataset.splits["val"]
    model, optim, steps, causes = settings.model, settings.optim, state.history[-1]["step"], []
    if steps < _FEW_STEPS:
        causes.append(f"It trained for only {plural(steps, 'step')}. Raise trainer.max_epochs or trainer.max_steps.")
    if optim.warmup_steps > steps:
        causes.append(f"The learning rate never reached optim.lr. Lower optim.warmup_steps={optim.warmup_steps}.")
    if model.pretrained is False and settings.weights is None:
        causes.append("With model.pretrained=false it starts from random weights, which need far more training.")
    losses = [entry["loss"] for entry in state.history if entry["loss"] is not None]
    is_stuck = len(losses) > 1 and losses[-1] > (1 - _LEAST_FALL) * losses[0]
    if "optim.lr" in state.requested.get("chosen", ()):
        causes.append(f"The learning rate, optim.lr={optim.lr:g}, may be too high or too low. Try the default.")
    elif is_stuck and steps >= _FEW_STEPS:
        causes.append(
            f"The loss hardly fell ({losses[0]:.2f} to {losses[-1]:.2f}). Try a tenth of optim.lr={optim.lr:g}."
        )
    counts = train.class_counts()
    if counts.sum() < _FEW_OBJECTS:
        causes.append(f"The training images have only {plural(int(counts.sum()), 'object')}. Label more.")
    by_class = zip(train.classes, counts, val.class_counts(), strict=True)
    if unseen := [name for name, in_train, in_val in by_class if in_val and not in_train]:
        causes.append(
            f"Only the validation images have {some_names(unseen)}. Are the classes named alike in both splits?"
        )
    causes += map(str, size_misfits(train, model.plain, settings.data.tile))
    return causes or [
        "The labels may not lie on their objects: another box format, or images that were resized or turned since.",
        "The validation images may differ in kind from the training images.",
    ]


def _say_result(run: Run, state: RunState, dataset: Dataset) -> None:
    if not run.best or "per_class" not in run.metrics:
        terminal.say("\nFinished without validation, so there are no scores and no best.ckpt.", style="bold")
        return
    result, _, details = headline(run.metrics).partition("\n")
    terminal.say(f"\nFinished. Validation at epoch {state.best['epoch']}: {result}", style="bold")
    by_class = {name: row["AP"] for name, row in run.metrics["per_class"].items() if row["AP"] is not None}
    if details:
        terminal.say(details)
    if len(set(by_class.values())) > 1:
        weakest = sorted(by_class, key=by_class.__getitem__)[:_WEAKEST]
        terminal.say("Lowest AP: " + ", ".join(f"{name} {format_figure(by_class[name])}" for name in weakest))
    monitor = TrainSettings(state.config).checkpoint.monitor
    peak = max(state.history, key=lambda entry: merit(entry, monitor))
    if peak["step"] < state.best["step"] and format_figure(peak.get(monitor)) != format_figure(state.best.get(monitor)):
        terminal.say(f"Epoch {peak['epoch']} had {monitor} {format_figure(peak[monitor])}, a lead too small to trust.")
    for warning in [*run_warnings(state, dataset, run.metrics), *score_warnings(run.metrics)]:
        terminal.warn(warning)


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
        terminal.say(f"That was the demo. For your own images, add data.root=FOLDER to `{shell.command('train')}`.")
