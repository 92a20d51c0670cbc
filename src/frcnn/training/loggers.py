"""Lightning's loggers: making them, going on in their runs, and what each needs to be told in its own way."""

import inspect
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only
from PIL.Image import Image
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from frcnn import shell, terminal
from frcnn.addresses import masked
from frcnn.config.code import entries, instantiate, is_code
from frcnn.config.dotted import Config, within
from frcnn.config.keys import flatten, is_identity
from frcnn.config.secrets import revealed
from frcnn.config.settings import TrainSettings
from frcnn.errors import Stopped, UserError, first_line, import_extra
from frcnn.hardware.cluster import detect_cluster
from frcnn.runs.folder import MovingFolder
from frcnn.training.logger_guard import GuardedLogger

_LOGGED_SECTIONS = ("seed", "weights", "module", "model", "optim", "data", "trainer", "ema", "early_stopping")
_MLFLOW_LENGTH = 250  # of a value, as Lightning cuts it
_wandb_turn = threading.Lock()  # a process has one W&B run at a time, and the one before may still be uploading


class RunTensorBoardLogger(TensorBoardLogger):
    """Writes to tensorboard/ in the run's folder, wherever that moves. `options` are those of SummaryWriter."""

    def __init__(self, folder: MovingFolder, *, prefix: str = "", **options: Any) -> None:
        super().__init__(folder.path, name="tensorboard", version="", default_hp_metric=False, prefix=prefix)
        inspect.signature(SummaryWriter).bind(**options)  # now, since the writer is only made when training starts
        self._folder, self._options = folder, options
        self._writer: SummaryWriter | None = None

    @property
    def log_dir(self) -> str:
        return str(self._folder.path / "tensorboard")

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        place = self._folder.for_saving() / "tensorboard"
        if self._writer is None or self._writer.get_logdir() != str(place) or not place.is_dir():
            self.finalize("moved")  # a writer opens its file by name for each event
            self._writer = SummaryWriter(str(place), **self._options)
            self._options.pop("purge_step", None)
        return self._writer

    @rank_zero_only
    def save(self) -> None:
        self.experiment.flush()

    def finalize(self, status: str) -> None:
        if self._writer is not None:
            with suppress(OSError):  # only what a write has already failed on is left
                self._writer.close()
            self._writer = None


class RunCSVLogger(CSVLogger):
    """Writes to csv/ in the run's folder, wherever that moves. Each resume begins a new version."""

    def __init__(self, folder: MovingFolder, **options: Any) -> None:
        super().__init__(folder.path, name="csv", **options)
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return str(self._folder.path)

    @rank_zero_only
    def save(self) -> None:
        self._folder.for_saving()
        place = Path(self.log_dir)
        place.mkdir(parents=True, exist_ok=True)
        self.experiment.log_dir, self.experiment.metrics_file_path = str(place), str(place / "metrics.csv")
        super().save()


@contextmanager
def open_loggers(
    named: Mapping[str, Callable[[], Logger]], own: Sequence[Logger], run_ids: Config, *, timeout: float
) -> Iterator[list[Any]]:
    """Each logger behind a guard. MLflow and W&B go on in the runs of `run_ids`, where new ones are noted in turn."""
    makers = list(named.items())
    makers += [(type(logger).__name__, partial(lambda given: given, logger)) for logger in own]
    cluster = detect_cluster()
    with _writer_thread_kept_quiet(), ExitStack() as closing:
        guards = []
        for name, make in makers:
            guards.append(GuardedLogger(name, make, timeout=timeout))
            closing.callback(guards[-1].close)
        for guard in guards if cluster is None or cluster.rank == 0 else ():
            closing.enter_context(_remote_run(guard, run_ids, timeout))
        yield guards


def logger_makers(settings: TrainSettings, folder: MovingFolder, *, resumed_at: int | None) -> Config:
    """For each logger of the `logger` key, the function that makes it."""
    chosen = entries(settings.logger)
    for name in ("mlflow", "wandb"):
        if name in chosen and not is_code(chosen[name]):
            import_extra(name, extra=name)
    return {name: partial(_make_logger, name, options, folder, resumed_at) for name, options in chosen.items()}


def _make_logger(name: str, options: Config, folder: MovingFolder, resumed_at: int | None) -> Logger:
    if is_code(options):
        return instantiate(f"logger.{name}", options, Logger)  # type: ignore[type-abstract]
    try:
        return _known_logger(name, revealed(f"logger.{name}", options), folder, resumed_at)
    except Exception as error:  # the guard tells a mistake from an outage by the cause
        raise UserError(f"logger={name} cannot be set up: {first_line(error)}\nCheck logger.{name}.*.") from error


def _known_logger(name: str, options: Config, folder: MovingFolder, resumed_at: int | None) -> Logger:
    if name == "tensorboard":
        # Steps that were logged after the last save are about to be done again, so TensorBoard is told to drop them.
        return RunTensorBoardLogger(folder, purge_step=None if resumed_at is None else resumed_at + 1, **options)
    if name == "csv":
        return RunCSVLogger(folder, **options)
    defaults: Config
    if name == "wandb":
        defaults = {
            "project": os.environ.get("WANDB_PROJECT", "frcnn"),
            "name": folder.path.name,
            "save_dir": folder.path,
        }
        return WandbLogger(**defaults | options)
    store = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.path.parent / 'mlflow.db'}"
    experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", "frcnn")
    defaults = {"experiment_name": experiment, "run_name": folder.path.name, "tracking_uri": store}
    return MLFlowLogger(**defaults | options)


@contextmanager
def _remote_run(guard: GuardedLogger, run_ids: Config, timeout: float) -> Iterator[None]:
    """A logger that exists can only be given an id through a private attribute: see tests/test_private_hooks.py."""
    failure, opened = None, []

    def begin(logger: Logger) -> None:
        if isinstance(logger, MLFlowLogger):
            run_ids["mlflow"] = _open_mlflow_run(logger, run_ids.get("mlflow"))
        elif isinstance(logger, WandbLogger):
            opened.extend(_open_wandb_run(logger, run_ids.get("wandb"), timeout))
            run_ids["wandb"] = logger.version

    def end(logger: Logger) -> None:
        if isinstance(logger, MLFlowLogger) and isinstance(failure, Stopped):
            logger.finalize("KILLED")  # Lightning has called it failed
        for run in opened:  # or the next run of this process would log into it
            with _wandb_turn:
                run.finish(exit_code=int(isinstance(failure, Exception)))

    guard.send(begin, until_it_works=True)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        guard.send(end)


def _open_wandb_run(logger: WandbLogger, earlier: str | None, timeout: float) -> list[Any]:
    """Returns the run, unless the user had opened it."""
    import wandb

    if logger.version is None:
        logger._wandb_init["id"] = earlier
    if "finish_timeout" in wandb.Settings.model_fields:  # without it, Python's exit waits for the server for ever
        logger._wandb_init.setdefault("settings", {"finish_timeout": 2 * timeout})
    with _wandb_turn:
        users_run = wandb.run
        return [] if logger.experiment is users_run else [logger.experiment]


def _open_mlflow_run(logger: MLFlowLogger, earlier: str | None) -> str | None:
    from mlflow.exceptions import MlflowException

    if logger._run_id is None and earlier is not None:
        try:
            logger._mlflow_client.update_run(earlier, status="RUNNING")
            logger._run_id = earlier
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):  # unknown, or deleted
                raise
            terminal.say(f"MLflow no longer has the run {earlier}, so a new one begins.")
    return logger.run_id


@contextmanager
def _writer_thread_kept_quiet() -> Iterator[None]:
    """TensorBoard writes in a thread. A full disk ends that with a traceback, and reaches the run at its next flush."""
    outer = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        is_writer = type(failure.thread).__module__.startswith("tensorboard.")
        if not (is_writer and isinstance(failure.exc_value, OSError)):
            outer(failure)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = outer


def send(logger: Any, call: Callable[[Any], object]) -> None:
    """Have `call` use the real logger: through its guard or, under a stock Trainer, at once."""
    if isinstance(logger, GuardedLogger):
        logger.send(call)
    else:
        call(logger)


def log_settings(loggers: Sequence[Logger], settings: TrainSettings, step: int) -> None:
    # Some loggers save these through OmegaConf, which reads `${` as syntax.
    values = {
        key: value if isinstance(value, int | float) else shell.uninterpolated(terminal.printable(masked(str(value))))
        for key, value in flatten(settings.plain).items()
        if within(key, *_LOGGED_SECTIONS)
    }

    def log(logger: Logger) -> None:
        if isinstance(logger, TensorBoardLogger):  # its own method would also log a made-up value of each figure
            figures = ["val/AP", "val/AP50", f"val/{settings.checkpoint.monitor}", "train/loss"]
            writer: Any = logger.experiment.file_writer
            for summary in hparams(values, dict.fromkeys(figures)) if writer else ():
                writer.add_summary(summary)
        elif isinstance(logger, MLFlowLogger):
            _log_to_mlflow(logger, values, step)
        else:
            logger.log_hyperparams(dict(values))
        logger.save()

    for logger in loggers:
        send(logger, log)


def _log_to_mlflow(logger: MLFlowLogger, values: Config, step: int) -> None:
    """MLflow never changes a parameter. So tags hold the current values, and the run's length is only a tag."""
    from mlflow.entities import RunTag

    run_id, client = str(logger.run_id), logger.experiment
    logged, texts = client.get_run(run_id).data, {key: str(value)[:_MLFLOW_LENGTH] for key, value in values.items()}
    parameters = Config()
    for key, text in texts.items():
        if key not in logged.params:
            parameters |= {key: text} if is_identity(key) else {}
        elif text != logged.tags.get(key, logged.params[key]):
            parameters[f"{key}.from_step_{step}"] = text
    logger.log_hyperparams({key: text for key, text in parameters.items() if key not in logged.params})
    client.log_batch(run_id, tags=[RunTag(key, text) for key, text in texts.items() if text != logged.tags.get(key)])


def log_validation(logger: Logger, class_aps: Mapping[str, float | None], images: list[Image], step: int) -> None:
    tags = (_class_tag(logger, name, number) for number, name in enumerate(class_aps, 1))
    by_tag = zip(tags, class_aps.values(), strict=True)
    logger.log_metrics({f"val_AP_by_class/{tag}": ap for tag, ap in by_tag if ap is not None}, step)
    if isinstance(logger, TensorBoardLogger):
        for number, image in enumerate(images):
            logger.experiment.add_image(f"val_images/{number}", np.asarray(image), step, dataformats="HWC")
    elif isinstance(logger, WandbLogger) and images:
        logger.log_image("val_images", list(images), step)
    logger.save()


def _class_tag(logger: Logger, name: str, number: int) -> str:
    """MLflow takes few characters in a name, so there a class may go by its number."""
    if isinstance(logger, MLFlowLogger) and not re.fullmatch(r"\w[\w -]{0,99}", name, re.ASCII):
        return f"class {number}"
    return terminal.printable(name)
