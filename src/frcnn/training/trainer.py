"""Lightning's Trainer for a run of ours: its arguments, callbacks and loggers."""

import gc
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from frcnn import terminal
from frcnn.config.settings import TrainSettings
from frcnn.data.sampler import limited
from frcnn.data.tiles import epoch_images
from frcnn.datasets.dataset import Dataset
from frcnn.errors import UserError
from frcnn.hardware.cluster import lightning_environment
from frcnn.hardware.devices import devices_of
from frcnn.hardware.resources import explained_faults, share_threads
from frcnn.ops.machine import keep_freed_memory
from frcnn.runs.checkpoint import VALIDATION_LOSS, RunState
from frcnn.runs.folder import MovingFolder
from frcnn.runs.resuming import Plan
from frcnn.training.callbacks.budget import Budget
from frcnn.training.callbacks.checkpoint import CheckpointFiles, Saving
from frcnn.training.callbacks.collectives import FewerCollectives
from frcnn.training.callbacks.progress import Progress, Throughput
from frcnn.training.callbacks.stopping import Stopping, StopRequests
from frcnn.training.callbacks.tf32 import TF32
from frcnn.training.callbacks.tracking import Tracking
from frcnn.training.loggers import logger_makers, open_loggers
from frcnn.training.module import DetectorModule
from frcnn.training.parts import Parts

_PASSED_ON = (
    *("accelerator", "devices", "num_nodes", "strategy", "precision", "sync_batchnorm"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("check_val_every_n_epoch", "val_check_interval", "log_every_n_steps"),
    *("benchmark", "deterministic", "detect_anomaly", "profiler", "enable_model_summary"),
)
# The start of each warning that is about a choice which we make, or explain, ourselves.
_KNOWN_WARNINGS = (
    "GPU available but not used",
    "The number of training batches .* is smaller than the logging interval",  # the last step is always logged
    "The `srun` command is available on your system but is not used",
    ".*isinstance\\(treespec, LeafSpec\\)",  # Lightning's own use of PyTorch
    "This DataLoader will create",
    ".*use of fork",
    "Grad strides do not match bucket view strides",  # of a 1×1 convolution, in axes of length 1, which cost nothing
    "The AccumulateGrad node's stream does not match",  # on CUDA, Lightning sets DDP up on a stream of its own
)
# Lightning's notices and tips are left out, but not what a callback or the profiler was asked to print.
_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.pytorch.callbacks": logging.INFO,
    "lightning.pytorch.profilers": logging.INFO,
}


def expand_fast_dev_run(settings: TrainSettings) -> TrainSettings:
    """With the keys that trainer.fast_dev_run stands for."""
    if not (batches := int(settings.trainer.fast_dev_run)):
        return settings
    changes = {"max_epochs": 1, "max_steps": None, "budget": None, "logger": False, "enable_checkpointing": False}
    changes |= {"limit_train_batches": batches, "limit_val_batches": batches}
    return settings.updated({f"trainer.{key}": value for key, value in changes.items()})


def build_trainer(
    settings: TrainSettings, dataset: Dataset, callbacks: list[Callback], loggers: list[Logger]
) -> Trainer:
    """The other `trainer` keys are carried out by our callbacks, which keeps a resume exact."""
    trainer = settings.trainer
    return Trainer(
        **{name: getattr(trainer, name) for name in _PASSED_ON},
        max_epochs=trainer.max_epochs or -1,
        max_steps=trainer.max_steps or -1,
        limit_train_batches=_epoch_batches(settings, dataset),
        limit_val_batches=_batches(settings, len(dataset.splits["val"]), trainer.limit_val_batches),
        default_root_dir=settings.run_dir,
        num_sanity_val_steps=0,
        enable_autolog_hparams=False,
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        callbacks=callbacks,
        logger=loggers,
        plugins=[CheckpointFiles(), lightning_environment()],
    )


def build_callbacks(
    module: DetectorModule, plan: Plan, parts: Parts, folder: MovingFolder, stops: StopRequests, *, is_first: bool
) -> list[Callback]:
    trainer, throughput = module.settings.trainer, Throughput(module)
    callbacks = [Stopping(module), stops, throughput, Saving(module, folder, stops)]
    if trainer.accelerator == "cuda":
        callbacks.insert(0, TF32())
    if len(devices_of(trainer)) * trainer.num_nodes > 1:
        callbacks.append(FewerCollectives(module))
    if trainer.budget is not None and trainer.max_steps is None:
        callbacks.append(Budget(module, folder, throughput, started=plan.started))
    if is_first:
        has_own_bar = any(isinstance(callback, ProgressBar) for callback in parts.callbacks)
        bar = terminal.console.is_interactive and trainer.enable_progress_bar and not has_own_bar
        callbacks += [Progress(module, throughput, bar=bar), Tracking(module, throughput)]
    return [*parts.callbacks, *callbacks]


def build_loggers(
    settings: TrainSettings, plan: Plan, parts: Parts, folder: MovingFolder, state: RunState
) -> AbstractContextManager[list[Logger]]:
    if settings.trainer.logger is False:
        return nullcontext([])
    if plan.saved is not None and plan.is_own:  # a fork gets new runs at MLflow and W&B
        state.logger_runs = dict(plan.saved.logger_runs)
    resumed_at = None if plan.saved is None else plan.saved.step
    named = {} if parts.only_own_loggers else logger_makers(settings, folder, resumed_at=resumed_at)
    return open_loggers(named, parts.loggers, state.logger_runs, timeout=settings.trainer.logger_timeout)


def _epoch_batches(settings: TrainSettings, dataset: Dataset) -> int:
    images = epoch_images(dataset.splits["train"], settings.data.tile)
    return _batches(settings, images, settings.trainer.limit_train_batches)


def _batches(settings: TrainSettings, images: int, limit: int | float | None) -> int:
    batch_size = settings.data.batch_size
    return math.ceil(limited(images, batch_size, limit) / batch_size)


def check_validation(settings: TrainSettings, dataset: Dataset) -> None:
    """Refuse now what would otherwise go wrong, or unnoticed, at the first validation."""
    monitor, trainer = settings.checkpoint.monitor, settings.trainer
    val, epoch_batches = dataset.splits["val"], _epoch_batches(settings, dataset)
    if trainer.limit_val_batches == 0:
        if settings.early_stopping.patience is not None:
            raise UserError(
                "early_stopping.patience needs validation, which this run does not have.\n"
                "Leave out trainer.limit_val_batches=0, or use early_stopping.patience=null."
            )
        return
    if monitor == VALIDATION_LOSS and not settings.validation.loss:
        raise UserError(f"checkpoint.monitor={monitor} needs the validation loss.\nAdd validation.loss=true.")
    if monitor.startswith("VOC") and not val.is_voc:
        raise UserError(f"checkpoint.monitor={monitor} is only measured on VOC data.\nUse checkpoint.monitor=AP50.")
    interval = trainer.val_check_interval
    if isinstance(interval, int) and interval > epoch_batches and trainer.check_val_every_n_epoch is not None:
        raise UserError(
            f"trainer.val_check_interval={interval} is more than the {epoch_batches} batches of an epoch.\n"
            "Lower it, or add trainer.check_val_every_n_epoch=null to count batches across epochs."
        )


@contextmanager
def training_process(settings: TrainSettings, run_dir: Path) -> Iterator[MovingFolder]:
    """Tunes this process for training, explains its faults, and follows the run's folder if it is moved."""
    gc.collect()  # a trainer and its module refer to each other, so an earlier run's weights may still be here
    keep_freed_memory()
    share_threads(len(devices_of(settings.trainer)))
    torch.manual_seed(settings.seed)  # for the layers that a subclass of the module adds
    with (
        _known_notices_silenced(),
        explained_faults(settings, run_dir),
        _explained_callbacks(),
        MovingFolder(run_dir) as folder,
    ):
        yield folder


@contextmanager
def _explained_callbacks() -> Iterator[None]:
    """Lightning's own words for a callback that does not fit the run, without the traceback."""
    try:
        yield
    except (MisconfigurationException, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "Early stopping conditioned on" not in str(error):
            raise
        raise UserError(f"{error}\ndocs/extending.md lists the loggers, and what a callback can monitor.") from error


@contextmanager
def _known_notices_silenced() -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as restore:
        for message in _KNOWN_WARNINGS:
            warnings.filterwarnings("ignore", message=message)
        for name, level in _LOG_LEVELS.items():
            logger = logging.getLogger(name)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield
