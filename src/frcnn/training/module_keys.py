"""A DetectorModule under the user's own Trainer: from its keys, and the data or a checkpoint, to its model.

`frcnn train` needs none of this, since it builds the model first. Each method brings the module's `state` up to date.
"""

import json

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from frcnn.config.code import named
from frcnn.config.composing import compose_job, merged
from frcnn.config.dotted import Config, updated, within
from frcnn.config.keys import LENGTH_KEYS
from frcnn.config.settings import TrainData, TrainSettings
from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError
from frcnn.inference.loading import own_backbone
from frcnn.inference.pipeline import copied
from frcnn.model.detector import FasterRCNN
from frcnn.runs.checkpoint import RunState
from frcnn.runs.finding import with_found_weights
from frcnn.runs.identity import as_requested, normalised, without_notes
from frcnn.runs.presets import check_preset
from frcnn.training.derive import with_derived
from frcnn.training.optim import check_arguments
from frcnn.training.weights import blank_model, new_model

_ACCEPTED = ("experiment", "model", "optim", "seed", "weights", "ema", "cache", "validation", "trainer.static_shapes")
_INPUT_KEYS = ("pixel_range", "tile")  # those of `data` that say how the model sees an image, and so belong to it


class ModuleKeys:
    def __init__(self, keys: Config, backbone: nn.Module | None) -> None:
        backbone = copied(backbone)
        own = {} if backbone is None else {"model.backbone": named(backbone)}
        self._job = job = as_requested(with_found_weights(compose_job("train", merged(keys, own))))
        if others := [key for key in job.typed if not within(key, *_ACCEPTED)]:
            raise UserError(
                f"{others[0]} is not for a DetectorModule, which takes {', '.join(_ACCEPTED)}.\n"
                "Give data's keys to the DetectionDataModule, and the rest to the Trainer; or use frcnn.train."
            )
        check_arguments(job.settings.optim, job.overrides)
        torch.manual_seed(job.settings.seed)  # for the random weights of a backbone or a subclass
        self._backbone = own_backbone(job.settings.model.backbone) if backbone is None else backbone

    def new_state(self) -> RunState:
        return RunState(config=without_notes(self._job.settings).plain)

    def add_trainer_settings(self, state: RunState, trainer: Trainer, data: TrainData) -> None:
        """Those that the Trainer and the DataModule were given."""
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise UserError("overfit_batches is not supported.\nGive a small dataset as both train= and val=.")
        changes = dict.fromkeys(LENGTH_KEYS) | {
            "data": data.plain,
            "trainer.max_epochs": trainer.max_epochs,
            "trainer.max_steps": trainer.max_steps,
            "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches,
        }
        if trainer.gradient_clip_val is not None:
            changes["trainer.gradient_clip_val"] = trainer.gradient_clip_val
        if state.classes:  # the model is built
            changes |= {f"data.{key}": state.config["data"][key] for key in _INPUT_KEYS if data.plain[key] == "auto"}
        state.config = normalised(updated(state.config, changes), {})
        state.requested = self._job.settings.plain | state.config

    def add_saved_settings(self, state: RunState, saved: RunState) -> None:
        """All but those that the user has given, and the model's, which `model_for_saved` settles."""
        given = {key: value for key, value in self._job.given.items() if not within(key, "model")}
        given["cache"] = state.config["cache"]  # where files go is not for a checkpoint to say
        state.config = without_notes(TrainSettings(saved.config).updated(given)).plain

    def check_saved(self, state: RunState, saved: RunState, *, resumes: bool) -> None:
        ours, theirs, asked = TrainSettings(state.config), TrainSettings(saved.config), self._job.settings.model.name
        if "model" in self._job.typed and theirs.model.name != asked:
            raise UserError(f"the checkpoint's model is {theirs.model.name}, not {asked}.\nLeave out model=.")
        if resumes and theirs.optim.name != ours.optim.name:
            raise UserError(
                f"the checkpoint's optimiser is {theirs.optim.name}, not {ours.optim.name}.\n"
                f"Make the module with optim='{theirs.optim.name}'; or start anew, with weights=CHECKPOINT."
            )

    def model_for_data(self, state: RunState, train: Catalog, *, speaks: bool) -> FasterRCNN:
        check_preset(self._job)
        settings = with_derived(TrainSettings(state.config), train, self._backbone, speaks=speaks)
        state.config = settings.plain
        model = new_model(settings, train, self._backbone)
        state.classes, state.class_ids = list(train.classes), list(train.class_ids)
        return model

    def model_for_saved(self, state: RunState, saved: RunState) -> FasterRCNN | None:
        """Untrained, and with the `model.*` keys that the user has given. None if the module has that model already."""
        given = {key: value for key, value in self._job.overrides.items() if within(key, "model") and value != "auto"}
        wanted = updated(saved.config, given)["model"]
        is_built = wanted == state.config["model"] and saved.classes == state.classes
        inputs = {f"data.{key}": saved.config["data"][key] for key in _INPUT_KEYS}
        state.config = updated(state.config, {"model": wanted, **inputs})
        if is_built:
            return None
        model = blank_model(TrainSettings(state.config), saved.classes, self._backbone)
        state.classes, state.class_ids = list(saved.classes), list(saved.class_ids)
        return model


def pack_model_state(state: RunState) -> Tensor:
    """What `model_for_saved` needs, and the thresholds, as a tensor for a state dict."""
    config = {"model": state.config["model"], "data": {key: state.config["data"][key] for key in _INPUT_KEYS}}
    fields = {name: getattr(state, name) for name in ("classes", "class_ids", "threshold", "class_thresholds")}
    text = json.dumps(fields | {"config": config}, sort_keys=True)
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def unpack_model_state(packed: Tensor) -> RunState:
    return RunState(**json.loads(bytes(packed.tolist())))
