"""Lightning's loggers, as the `logger` key chooses them."""

import inspect
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from frcnn import shell, terminal
from frcnn.config.code import entries, instantiate, is_code
from frcnn.config.dotted import Config, within
from frcnn.config.keys import flatten
from frcnn.config.settings import TrainSettings
from frcnn.errors import Stopped, UserError, first_line, import_extra
from frcnn.runs.moving_folder import MovingFolder

_LOGGED_SECTIONS = ("seed", "weights", "module", "model", "optim", "data", "trainer", "ema", "early_stopping")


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

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        try:
            super().log_metrics(metrics, step)
        except ValueError as error:  # Lightning blames the value for a full disk too
            if isinstance(error.__cause__, OSError):
                raise error.__cause__ from None
            raise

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


def configured_loggers(settings: TrainSettings, folder: MovingFolder, *, resumed_at: int | None) -> list[Logger]:
    loggers = []
    for name, options in entries(settings.logger).items():
        if is_code(options):
            loggers.append(instantiate(f"logger.{name}", options, Logger))  # type: ignore[type-abstract]
            continue
        try:
            loggers.append(_known_logger(name, options, folder, resumed_at))
        except (UserError, OSError):
            raise
        except Exception as error:  # each service has errors of its own
            raise UserError(f"logger={name} cannot be set up: {first_line(error)}\nCheck logger.{name}.*.") from error
    return loggers


def _known_logger(name: str, options: Config, folder: MovingFolder, resumed_at: int | None) -> Logger:
    if name == "tensorboard":
        # Steps that were logged after the last save are about to be done again, so TensorBoard is told to drop them.
        return RunTensorBoardLogger(folder, purge_step=None if resumed_at is None else resumed_at + 1, **options)
    if name == "csv":
        return RunCSVLogger(folder, **options)
    import_extra(name, extra=name)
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
def connected(loggers: Sequence[Logger], earlier: Config) -> Iterator[Config]:
    """Opens the runs at MLflow and W&B, going on in the `earlier` ones, and yields their ids. For the first rank.

    A logger that exists already can only be given an id through a private attribute: see tests/test_private_hooks.py.
    """
    ids = dict(earlier)
    with _writer_thread_kept_quiet(), ExitStack() as closing:
        for logger in loggers:
            try:
                if isinstance(logger, WandbLogger):
                    ids["wandb"] = closing.enter_context(_wandb_run(logger, earlier.get("wandb")))
                elif isinstance(logger, MLFlowLogger):
                    ids["mlflow"] = closing.enter_context(_mlflow_run(logger, earlier.get("mlflow")))
            except Exception as error:  # each service has errors of its own
                raise UserError(
                    f"{type(logger).__name__} cannot open a run: {first_line(error)}\n"
                    "Check its address and your login. For W&B without either, set WANDB_MODE=offline."
                ) from error
        yield ids


@contextmanager
def _wandb_run(logger: WandbLogger, earlier: str | None) -> Iterator[str]:
    import wandb

    is_the_users = wandb.run is not None
    if logger.version is None:
        logger._wandb_init["id"] = earlier
    run, failed = logger.experiment, False
    try:
        yield run.id
    except Exception:
        failed = True
        raise
    finally:
        if not is_the_users:  # or the next run of this process would log into it
            run.finish(exit_code=int(failed))


@contextmanager
def _mlflow_run(logger: MLFlowLogger, earlier: str | None) -> Iterator[str | None]:
    from mlflow.exceptions import MlflowException

    if logger._run_id is None and earlier is not None:
        try:
            logger._mlflow_client.update_run(earlier, status="RUNNING")
            logger._run_id = earlier
        except MlflowException as error:
            terminal.warn(f"the run cannot go on in MLflow's run {earlier}, so a new one begins: {first_line(error)}")
    try:
        yield logger.run_id
    except Stopped:
        logger.finalize("KILLED")  # Lightning has called it failed
        raise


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


def log_settings(loggers: Sequence[Logger], settings: TrainSettings) -> None:
    # Some loggers save these through OmegaConf, which reads `${` as syntax.
    values = {
        key: value if isinstance(value, int | float) else shell.uninterpolated(terminal.printable(str(value)))
        for key, value in flatten(settings.plain).items()
        if within(key, *_LOGGED_SECTIONS)
    }
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):  # its own method would also log a made-up value of each figure
            figures = ["val/AP", "val/AP50", f"val/{settings.checkpoint.monitor}", "train/loss"]
            writer: Any = logger.experiment.file_writer
            for summary in hparams(values, dict.fromkeys(figures)) if writer else ():
                writer.add_summary(summary)
        elif isinstance(logger, MLFlowLogger):  # it refuses to change a parameter, as a resume may
            run: Any = logger.experiment.get_run(str(logger.run_id))
            logger.log_hyperparams({key: value for key, value in values.items() if key not in run.data.params})
        else:
            logger.log_hyperparams(dict(values))
        logger.save()


def class_tag(logger: Logger, name: str, number: int) -> str:
    """MLflow takes few characters in a name, so there a class may go by its number."""
    if isinstance(logger, MLFlowLogger) and not re.fullmatch(r"\w[\w -]{0,99}", name, re.ASCII):
        return f"class {number}"
    return terminal.printable(name)
