"""Commands from before dinov2_lite was the default. One that configures the earlier default's body still gets it."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from frcnn.config.dotted import within
from frcnn.config.job import Job
from frcnn.config.settings import TrainSettings
from frcnn.errors import UserError

DEFAULT, EARLIER_DEFAULT = "dinov2_lite", "resnet18_lite"
_BODY_KEYS = (
    *("model.backbone", "model.pretrained", "model.strides", "model.frozen_stages", "model.frozen_norm"),
    *("model.fpn.norm", "optim.backbone_lr_factor"),
)


def with_fitting_model(name: str, job_with: Callable[[dict[str, str]], Job[Any]]) -> Job[Any]:
    """`job_with` composes the command's job with some more groups chosen."""
    job = job_with({})
    if not isinstance(job.settings, TrainSettings) or not (
        reason := _reason(job.settings, [*job.typed, *(job.from_own_files or ())])
    ):
        return job
    notice = (
        f"{reason} is for model={EARLIER_DEFAULT}, so that is the model. "
        f"For the default, which is more accurate, leave it out or add model={DEFAULT}."
    )
    return replace(job_with({"model": EARLIER_DEFAULT}), notice=notice)


def _reason(settings: TrainSettings, chosen: Collection[str]) -> str | None:
    """The key that calls for it. `chosen` are the keys and groups that the user has set."""
    if settings.model.name != DEFAULT or "model" in chosen or any(within(key, "model.vit") for key in chosen):
        return None
    if not settings.model.fpn:
        return "model.fpn"
    if _preset_of(settings.weights) == EARLIER_DEFAULT:
        return "weights"
    return next((key for key in _BODY_KEYS if key in chosen), None)


def _preset_of(weights: str | None) -> str | None:
    if weights is None or not Path(weights).is_file():
        return None
    from frcnn.model.tensor_file import read_tensor_file
    from frcnn.runs.checkpoint import as_checkpoint, is_checkpoint

    try:
        content = read_tensor_file(Path(weights))
        if is_checkpoint(content):
            return as_checkpoint(content, Path(weights))["frcnn"]["config"]["model"]["name"]
    except UserError:  # training will say what is wrong with the file
        return None
    names = map(str, content) if isinstance(content, dict) else ()
    return EARLIER_DEFAULT if any(name.startswith("backbone.fpn.") for name in names) else None
