"""The settings of a DetectorModule that the user has made, and that runs under the user's own Trainer."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from frcnn.config.code import named
from frcnn.config.composing import compose_job, merged
from frcnn.config.dotted import Config, updated, within
from frcnn.config.job import Job
from frcnn.config.keys import LENGTH_KEYS
from frcnn.config.settings import TrainSettings
from frcnn.data.datamodule import DetectionDataModule
from frcnn.errors import UserError
from frcnn.runs.checkpoint import RunState
from frcnn.runs.identity import as_requested, normalised, without_notes
from frcnn.training.optim import check_arguments

_MODULE_KEYS = ("experiment", "model", "optim", "seed", "weights", "ema", "cache", "validation")


def job_for(settings: Mapping[str, Any] | None, keys: Config, backbone: nn.Module | None) -> Job[TrainSettings]:
    own = {} if backbone is None else {"model.backbone": named(backbone)}
    job = as_requested(compose_job("train", merged(settings, keys, own)))
    if others := [key for key in job.typed if not within(key, *_MODULE_KEYS)]:
        raise UserError(
            f"{others[0]} is not for a DetectorModule, which takes {', '.join(_MODULE_KEYS)}.\n"
            "Give data's keys to the DetectionDataModule, and the rest to the Trainer; or use frcnn.train."
        )
    check_arguments(job.settings.optim, job.overrides)
    return job


def inherited(job: Job[TrainSettings], state: RunState) -> TrainSettings:
    """A checkpoint's settings under those that the user has given."""
    given = {key: value for key, value in job.given.items() if not within(key, "model")}
    return without_notes(TrainSettings(updated(state.config, given)))


def under(trainer: Trainer, data: DetectionDataModule, settings: TrainSettings, *, is_built: bool) -> TrainSettings:
    """`settings`, with what the Trainer and the DataModule have been told."""
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise UserError("overfit_batches is not supported.\nGive a small dataset as both train= and val=.")
    changes = dict.fromkeys(LENGTH_KEYS) | {
        "data": data.settings.plain,
        "trainer.max_epochs": trainer.max_epochs,
        "trainer.max_steps": trainer.max_steps,
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches,
    }
    if trainer.gradient_clip_val is not None:
        changes["trainer.gradient_clip_val"] = trainer.gradient_clip_val
    if is_built and data.settings.pixel_range == "auto":
        changes["data.pixel_range"] = settings.data.pixel_range
    if is_built and data.settings.plain["tile"] == "auto":
        changes["data.tile"] = settings.data.tile
    return TrainSettings(normalised(updated(settings.plain, changes), {}))


def requested(job: Job[TrainSettings], settings: TrainSettings) -> Config:
    """What lets `frcnn train` and `frcnn eval` go on from this module's checkpoints."""
    return job.settings.plain | settings.plain


def check_fit(module: LightningModule, model_classes: tuple[str, ...], data_classes: tuple[str, ...]) -> None:
    if not module.automatic_optimization or len(module.trainer.optimizers) != 1:
        raise UserError(
            "a DetectorModule has one optimiser, which Lightning steps.\nUse parameter groups for more rates."
        )
    if data_classes != model_classes:
        raise UserError(
            f"the data's classes ({', '.join(data_classes)}) are not the model's ({', '.join(model_classes)}).\n"
            "Start from its weights instead, with DetectorModule(weights=CHECKPOINT)."
        )


def check_checkpoint(job: Job[TrainSettings], ours: TrainSettings, state: RunState, *, resumes: bool) -> None:
    saved = TrainSettings(state.config)
    if "model" in job.typed and saved.model.name != job.settings.model.name:
        raise UserError(
            f"the checkpoint's model is {saved.model.name}, not {job.settings.model.name}.\nLeave out model=."
        )
    if resumes and saved.optim.name != ours.optim.name:
        raise UserError(
            f"the checkpoint's optimiser is {saved.optim.name}, not {ours.optim.name}.\n"
            f"Make the module with optim='{saved.optim.name}'; or start anew from its weights, with weights=CHECKPOINT."
        )
