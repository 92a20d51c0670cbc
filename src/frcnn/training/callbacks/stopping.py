"""Ends a run at its length, or when early stopping says so, and always after a validation."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from frcnn import terminal
from frcnn.training.module import DetectorModule


class Stopping(Callback):
    """Lightning's own limits would skip the final validation at max_steps, and know nothing of trainer.budget."""

    def __init__(self, module: DetectorModule) -> None:
        self._module = module

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        if self._module.resumed_at is not None and self._module.is_over(self._module.resumed_at):
            trainer.fit_loop.max_epochs = trainer.fit_loop.epoch_loop.max_steps = -1  # or no hook would run at all

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        if self._module.is_over(trainer.global_step):  # it was stopped before its final files were written
            trainer.check_val_every_n_epoch = trainer.val_check_batch = 1
            trainer.should_stop = self._module.data.val is None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._module.is_over(trainer.global_step):
            trainer.should_stop = True
        if trainer.should_stop:
            trainer.check_val_every_n_epoch = 1

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        module, step = self._module, trainer.global_step
        if module.between_steps and module.is_over(step):
            trainer.should_stop = True
            if module.is_out_of_patience(step):
                terminal.say(
                    f"Stopping early: {module.settings.checkpoint.monitor} has not improved for "
                    f"early_stopping.patience={module.settings.early_stopping.patience} validations."
                )
