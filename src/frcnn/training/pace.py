"""How fast a run goes, measured for the terminal and for TensorBoard."""

import time
from collections import deque
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer

from frcnn.training.module import DetectorModule

_WINDOW = 100  # batches


class _Lap(NamedTuple):
    images: int
    seconds: float
    waited: float


class Pace(Callback):
    """Times each batch from the end of the one before, so loading, logging and Lightning's own work all count."""

    def __init__(self, module: DetectorModule) -> None:
        self._module = module
        self._laps: deque[_Lap] = deque(maxlen=_WINDOW)
        self._mark = self._waited = self._validation_seconds = 0.0
        self.batches = 0

    def on_train_start(self, *_: Any) -> None:
        self._mark = time.perf_counter()

    def on_train_epoch_start(self, *_: Any) -> None:
        self._mark = time.perf_counter()

    def on_validation_start(self, *_: Any) -> None:
        self._mark = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        now = time.perf_counter()
        self._validation_seconds, self._mark = now - self._mark, now

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch is None or self._module.latest is None:
            return
        now, waited = time.perf_counter(), self._module.data.train_dataloader().seconds_waited
        self.batches += 1
        if self.batches == 2:
            self._laps.clear()  # the first batch paid for starting workers and warming caches
        self._laps.append(_Lap(self._module.latest.images, now - self._mark, waited - self._waited))
        self._mark, self._waited = now, waited

    @property
    def images_per_second(self) -> float:
        return sum(lap.images for lap in self._laps) / self._seconds

    @property
    def waiting_share(self) -> float:
        return sum(lap.waited for lap in self._laps) / self._seconds

    def seconds_left(self, trainer: Trainer) -> float | None:
        length = self._module.length
        if (steps := length.steps_left(trainer.global_step)) is None:
            return None
        epochs = steps / length.steps_per_epoch
        validations = epochs / (trainer.check_val_every_n_epoch or 1)
        return epochs * length.batches.epoch_images / self.images_per_second + validations * self._validation_seconds

    @property
    def _seconds(self) -> float:
        return max(sum(lap.seconds for lap in self._laps), 1e-9)
