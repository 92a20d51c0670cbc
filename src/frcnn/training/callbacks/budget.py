"""trainer.budget: the run times itself, and chooses the number of steps with which it finishes in time.

The trapezoid schedule holds its rate for the first half of a run, so until then the choice can be corrected and the run
is still exactly the one that its `trainer.max_steps` gives. A resumed run keeps the number that was saved.
"""

import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, Trainer

from frcnn import terminal
from frcnn.config.rules import budget_seconds
from frcnn.runs.folder import MovingFolder, write_config
from frcnn.training.callbacks.progress import Throughput
from frcnn.training.module import DetectorModule
from frcnn.training.optim import HELD_SHARE

_FIRST_STEPS = 4  # timed before the first choice
_AIM = 0.91  # of the budget
_HELD_RANGE, _FALLING_RANGE = (0.89, 0.93), (0.82, 0.97)  # of forecasts that leave the choice as it is


class Budget(Callback):
    def __init__(self, module: DetectorModule, folder: MovingFolder, throughput: Throughput, *, started: float) -> None:
        """`started` is the job's `time.time()`."""
        self._module, self._folder, self._throughput = module, folder, throughput
        self._seconds, self._started = budget_seconds(module.settings.trainer.budget), started

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        module, step = self._module, trainer.global_step
        if not module.between_steps or module.is_over(step):
            return
        module.data.flags.post(budget_steps=(trainer.is_global_zero and self._better_length(trainer)) or 0)
        (steps,) = module.data.flags.agreed("budget_steps")
        if not steps or steps == module.settings.trainer.max_steps:
            return
        steps = max(steps, step + 1)  # with several ranks, the choice is a step old
        if module.settings.trainer.max_steps is None:
            terminal.say(
                f"trainer.budget: about {steps} steps ({steps / module.length.steps_per_epoch:.1f} epochs) fit in "
                f"{timedelta(seconds=round(self._seconds))}. That is corrected as the run goes."
            )
        module.settings = module.settings.updated({"trainer.max_steps": steps})

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            write_config(self._folder.path, self._module.settings)

    def on_train_end(self, *_: Any) -> None:
        if (taken := time.time() - self._started) > self._seconds:
            terminal.warn(
                f"the run took {timedelta(seconds=round(taken))}, which is more than trainer.budget. If it made few "
                "steps, starting and validating left no time: raise the budget, or set trainer.limit_val_batches."
            )

    def _better_length(self, trainer: Trainer) -> int | None:
        step, chosen, elapsed = (
            trainer.global_step,
            self._module.settings.trainer.max_steps,
            time.time() - self._started,
        )
        if chosen is None and self._throughput.batches < _FIRST_STEPS and elapsed < HELD_SHARE * self._seconds:
            return None
        self._throughput.try_validation()
        elapsed = time.time() - self._started

        def used(steps: int) -> float:
            return (elapsed + self._throughput.seconds_for(steps - step, trainer)) / self._seconds

        is_held = chosen is None or step < HELD_SHARE * chosen
        low, high = _HELD_RANGE if is_held else _FALLING_RANGE
        if chosen is not None and low <= used(chosen) <= high:
            return None
        fitting, too_many = step + 1, 2 * step + 2
        while used(too_many) <= _AIM:
            too_many *= 2
        while too_many - fitting > 1:
            middle = (fitting + too_many) // 2
            fitting, too_many = (middle, too_many) if used(middle) <= _AIM else (fitting, middle)
        return fitting
