"""What a checkpoint holds beyond Lightning's own entries, and how a run picks up from it.

Resuming needs only this, so a checkpoint can also be put together by hand:

    "pytorch-lightning_version", "global_step"
    "state_dict"         {"model.NAME": tensor}: the weights to predict with
    "optimizer_states"   [{"state": {INDEX: {...}}, "param_groups": [{"params": [INDEX], "param_names": [NAME]}]}]
    "frcnn"              what `read_checkpoint` asks for, and "cursor": {"epoch": EPOCHS DONE, "images": 0}

With EMA, "state_dict" is the average and "current_model_state" the weights in training, as in Lightning's own EMA.
The layers that a subclass of the module has added are in "added_state".
"""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from frcnn.config.dotted import within
from frcnn.data.sampler import Cursor, TrainBatches
from frcnn.errors import UserError
from frcnn.model.detector import FasterRCNN
from frcnn.runs.checkpoint import WEIGHTS_PREFIX, Checkpoint, model_weights

_TRAINING_WEIGHTS, _ADDED_WEIGHTS = "current_model_state", "added_state"


def is_added(name: str) -> bool:
    """Whether an entry of a DetectorModule's state dict is a subclass's own."""
    return not within(name, "model", "average", "_extra_state")


def saved_weights(module: nn.Module, model: FasterRCNN, average: FasterRCNN | None) -> Checkpoint:
    frozen = {} if model.vit is None else model.vit.compact_weights(prefix=f"{WEIGHTS_PREFIX}backbone.vit")
    entries = {"state_dict": (model if average is None else average).state_dict(prefix=WEIGHTS_PREFIX) | frozen}
    if average is not None:
        entries[_TRAINING_WEIGHTS] = model.state_dict(prefix=WEIGHTS_PREFIX) | frozen
    if added := {name: weight for name, weight in module.state_dict().items() if is_added(name)}:
        entries[_ADDED_WEIGHTS] = added
    return entries


def restored_weights(module: nn.Module, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The module's state dict, filled from the checkpoint."""
    own, trained = module.state_dict(), checkpoint.get(_TRAINING_WEIGHTS) or checkpoint["state_dict"]
    averaged = {f"average.{name}": weight for name, weight in model_weights(checkpoint).items()}
    saved = {**trained, **averaged, **checkpoint.get(_ADDED_WEIGHTS, {})}
    needed = [name for name in own if within(name, "model") and not name.endswith("num_batches_tracked")]
    misfits = [name for name in trained if name not in own] + [name for name in needed if name not in saved]
    misfits += [name for name in own if name in saved and own[name].shape != saved[name].shape]
    if misfits:
        raise UserError(
            f"the checkpoint's weights do not fit this model, from {misfits[0]} on.\n"
            "Use the settings and the backbone that it was trained with."
        )
    return {name: saved.get(name, weight) for name, weight in own.items()}


def saved_cursor(batches: TrainBatches, *, is_settled: bool) -> Cursor:
    """An epoch is over once its last step `is_settled`: no validation of it is still to come."""
    return Cursor(batches.cursor.epoch + 1) if is_settled and not batches.images_left else batches.cursor


def resume_loops(batches: TrainBatches, *, step: int, validates: bool) -> dict[str, Any]:
    """The state of Lightning's fit loop at the cursor. With `validates`, it begins with a validation if one is due.

    The counters are made, not restored: the saved ones depend on the hook that saved them, and on a batch size that may
    have changed since. Their layout is not public; tests/test_private_hooks.py watches it.
    """
    if validates and batches.cursor.epoch and not batches.cursor.images:
        batches.cursor = Cursor(batches.cursor.epoch - 1, batches.epoch_images)
    elif not validates and not batches.images_left:
        batches.begin_next_epoch()
    epoch, batch = batches.cursor.epoch, batches.batches_done

    def count(done: int, *, under_way: bool = False) -> dict[str, int]:
        return {"ready": done + under_way, "started": done + under_way, "processed": done, "completed": done}

    def batch_progress(total: dict[str, int], current: dict[str, int]) -> dict[str, Any]:
        return {"total": total, "current": current, "is_last_batch": False}

    epochs, steps = count(epoch, under_way=batch > 0), {"ready": step, "completed": step}
    return {
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.batch_progress": batch_progress(count(epoch * len(batches) + batch), count(batch)),
        "epoch_loop.val_loop.batch_progress": batch_progress(count(0, under_way=validates), count(0)),
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": {"total": steps, "current": {}}, "zero_grad": {"total": {}, "current": {}}}
        },
    }


def align_logging_interval(trainer: Trainer) -> None:
    """Lightning counts the steps for log_every_n_steps apart, and a resume can leave that count one ahead."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
