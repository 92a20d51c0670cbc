"""One rank's training, from settings to `trainer.fit`."""

import gc
import signal
from contextlib import nullcontext

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from frcnn import terminal
from frcnn.data.datamodule import DetectionDataModule
from frcnn.datasets.dataset import Dataset
from frcnn.errors import Interrupted, Stopped
from frcnn.hardware.cluster import Rendezvous, lightning_environment
from frcnn.hardware.devices import devices_of
from frcnn.hardware.launch import handlers_restored
from frcnn.hardware.resources import explained_faults, share_threads
from frcnn.ops.machine import keep_freed_memory
from frcnn.runs.moving_folder import MovingFolder
from frcnn.runs.plan import Plan, resume_command
from frcnn.training.callbacks.budget import Budget
from frcnn.training.callbacks.checkpoint import CheckpointFiles, Saving
from frcnn.training.callbacks.collectives import FewerCollectives
from frcnn.training.callbacks.progress import Progress
from frcnn.training.callbacks.signals import StopRequests
from frcnn.training.callbacks.stopping import Stopping
from frcnn.training.callbacks.throughput import Throughput
from frcnn.training.callbacks.tracking import Tracking
from frcnn.training.loggers import configured_loggers, connected
from frcnn.training.module import DetectorModule
from frcnn.training.parts import Parts
from frcnn.training.trainer import explained_callbacks, known_notices_silenced, spelled_out, trainer_arguments


def fit(plan: Plan, dataset: Dataset, parts: Parts, rank: int = 0, rendezvous: Rendezvous | None = None) -> None:
    """Returns when the run has finished or trainer.max_time has paused it. After a signal it raises Interrupted."""
    settings = spelled_out(plan.settings)
    gc.collect()  # a trainer and its module refer to each other, so an earlier run's weights may still be here
    keep_freed_memory()
    share_threads(len(devices_of(settings.trainer)))
    stops = StopRequests(settings.trainer.max_time)

    with known_notices_silenced(), explained_faults(settings, plan.run_dir), MovingFolder(plan.run_dir) as folder:
        data = DetectionDataModule(settings=settings.data, dataset=dataset, transforms=parts.transforms)
        with nullcontext() if rendezvous is None else rendezvous.getting_ready():
            module = (parts.module or DetectorModule)(settings, backbone=parts.backbone)
            module.build(data.train.classes, data.train.class_ids, load_weights=plan.saved is None)
        module.state.requested = plan.requested

        loggers = _loggers(plan, parts, folder) if settings.trainer.logger is not False else []
        callbacks = _callbacks(module, plan, parts, folder, stops, is_first=rank == 0)
        trainer = Trainer(
            **trainer_arguments(settings, dataset),
            enable_progress_bar=parts.has_progress_bar,
            callbacks=[*parts.callbacks, *callbacks],
            logger=loggers,
            plugins=[CheckpointFiles(), lightning_environment()],
        )
        try:
            with (
                explained_callbacks(),
                handlers_restored(),
                connected(loggers if rank == 0 else [], plan.logger_runs) as logger_runs,
            ):
                module.state.logger_runs = logger_runs
                trainer.fit(module, datamodule=data, ckpt_path=plan.resume_from)
        except Stopped as stop:
            _say_stopped(stop, module, folder)
            stops.signal = stop.signal or stops.signal  # another rank's, perhaps
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):  # Lightning's answer to one before `stops` listens
                raise
            stops.signal = signal.SIGINT
    if stops.signal:
        raise Interrupted(stops.signal)


def _callbacks(
    module: DetectorModule, plan: Plan, parts: Parts, folder: MovingFolder, stops: StopRequests, *, is_first: bool
) -> list[Callback]:
    trainer, throughput = module.settings.trainer, Throughput(module)
    callbacks = [Stopping(module), stops, throughput, Saving(module, folder, stops)]
    if len(devices_of(trainer)) * trainer.num_nodes > 1:
        callbacks.append(FewerCollectives(module))
    if trainer.budget is not None and trainer.max_steps is None:
        callbacks.append(Budget(module, folder, throughput, started=plan.started))
    if is_first:
        bar = terminal.console.is_interactive and trainer.enable_progress_bar and not parts.has_progress_bar
        callbacks += [Progress(module, throughput, bar=bar), Tracking(module, throughput)]
    return callbacks


def _loggers(plan: Plan, parts: Parts, folder: MovingFolder) -> list[Logger]:
    if parts.only_own_loggers:
        return list(parts.loggers)
    resumed_at = None if plan.saved is None else plan.saved.state.step
    return [*configured_loggers(plan.settings, folder, resumed_at=resumed_at), *parts.loggers]


def _say_stopped(stop: Stopped, module: DetectorModule, folder: MovingFolder) -> None:
    cause = "trainer.max_time" if stop.signal is None else signal.Signals(stop.signal).name
    where = f"Stopped by {cause} at epoch {module.data.batches.cursor.epoch + 1}, step {module.global_step}"
    is_saved = stop.saved and module.settings.trainer.enable_checkpointing
    terminal.say(f"{where}, and saved. To resume:\n  {resume_command(folder.path)}" if is_saved else f"{where}.")
