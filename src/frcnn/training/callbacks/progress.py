"""How fast a run goes and how long the rest will take, and what the terminal shows of it."""

import math
import random
import time
from collections import deque
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer

from frcnn import shell, terminal
from frcnn.data.loader import Batch
from frcnn.hardware.resources import describe_device, peak_memory, spare_cores
from frcnn.reporting.summary import format_figure
from frcnn.runs.checkpoint import VALIDATION_LOSS
from frcnn.terminal import plural
from frcnn.training.module import DetectorModule

_WINDOW = 100  # batches
_TRIED_IMAGES = 3
_CLOSING_SECONDS = 4  # for the report and the last saves
_HIGH_WAITING_SHARE = 0.2
_BATCHES_BEFORE_HINT = 20
_SHORT_NAMES = {
    "loss_objectness": "obj",
    "loss_rpn_box_reg": "rpn",
    "loss_classifier": "cls",
    "loss_box_reg": "box",
    "loss_edges": "edge",
}


class _Lap(NamedTuple):
    images: int
    seconds: float
    waited: float
    storing: float  # the seconds spent on features that are now stored, which will not be spent again


class Throughput(Callback):
    """Times each batch from the end of the one before, so loading, logging and Lightning's own work all count."""

    def __init__(self, module: DetectorModule) -> None:
        self._module = module
        self._laps: deque[_Lap] = deque(maxlen=_WINDOW)
        self._mark = self._waited = self._storing = 0.0
        self._validation: _Lap | None = None  # a whole pass: the latest, or else an estimate
        self._is_estimate = True
        self.batches = 0

    def on_train_start(self, *_: Any) -> None:
        self._lap(0)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._lap(0)

    def on_validation_start(self, *_: Any) -> None:
        self._lap(0)

    def on_validation_end(self, *_: Any) -> None:
        self._validation, self._is_estimate = self._lap(0), False

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._module.latest is None:
            return
        self.batches += 1
        if self.batches == 2:
            self._laps.clear()  # the first batch paid for starting workers and warming caches
        self._laps.append(self._lap(self._module.latest.images))

    def try_validation(self) -> None:
        """Until a validation has been timed, estimate one from a few of its images. That changes nothing in the run."""
        module, catalog = self._module, self._module.data.val
        if catalog is None or self._validation is not None:
            return
        samples = module.data.scoring_samples(catalog)
        # Not the seed's choice: those might be the only pictures whose features an earlier attempt has stored.
        tried = random.SystemRandom().sample(range(len(catalog)), min(_TRIED_IMAGES, len(catalog)))
        modes = [(each, each.training) for each in module.modules()]
        module.eval()
        self._lap(0)
        batch = module.transfer_batch_to_device([samples[index] for index in tried], module.device, 0)
        module.detect(batch, with_loss=module.settings.validation.loss)
        lap, scale = self._lap(0), math.ceil(len(catalog) / module.trainer.world_size) / len(tried)
        for each, was_training in modes:
            each.training = was_training
        self._validation = _Lap(0, lap.seconds * scale, 0, lap.storing * scale)

    @property
    def images_per_second(self) -> float:
        return sum(lap.images for lap in self._laps) / self._seconds

    @property
    def waiting_share(self) -> float:
        return sum(lap.waited for lap in self._laps) / self._seconds

    def seconds_left(self, trainer: Trainer) -> float | None:
        steps = self._module.length.steps_left(trainer.global_step)
        return None if steps is None else self.seconds_for(steps, trainer)

    def seconds_for(self, steps: int, trainer: Trainer) -> float:
        """To finish with this many more steps, and the validations among and after them."""
        length, store = self._module.length, self._module.store
        batches, timed = length.batches, sum(lap.images for lap in self._laps)
        keeps_features = store is not None and not store.is_full
        epochs = steps / length.steps_per_epoch
        # Crops meet new tiles in every epoch.
        storing = sum(lap.storing for lap in self._laps) if keeps_features and batches.crops is None else 0
        images = epochs * batches.epoch_images
        unseen = min(images, batches.images_left) if batches.cursor.epoch == 0 else 0
        seconds = (images * max(self._seconds - storing, 1e-9) + unseen * storing) / timed + _CLOSING_SECONDS
        if (validation := self._validation) is None:
            return seconds
        once = validation.storing if keeps_features else 0
        seconds += self._validations(epochs, trainer) * (validation.seconds - once)
        return seconds + once if self._is_estimate else seconds

    def _validations(self, epochs: float, trainer: Trainer) -> int:
        """How many are due within this many more epochs, the last one included."""
        batches, interval = self._module.length.batches, trainer.val_check_interval
        every = interval / len(batches) if isinstance(interval, int) else interval or 1.0
        every = max(every, 1 / len(batches)) * (trainer.check_val_every_n_epoch or 1)
        # The one that is due at this very step has not run yet.
        first, last = (math.ceil(done / every - 1e-9) for done in (batches.epochs_done, batches.epochs_done + epochs))
        return max(1, last - first + 1)

    def _lap(self, images: int) -> _Lap:
        """What has passed since the last call."""
        now, waited = time.perf_counter(), self._module.data.train_dataloader().seconds_waited
        storing = self._module.store.seconds_computing if self._module.store else 0.0
        lap = _Lap(images, now - self._mark, waited - self._waited, storing - self._storing)
        self._mark, self._waited, self._storing = now, waited, storing
        return lap

    @property
    def _seconds(self) -> float:
        return max(sum(lap.seconds for lap in self._laps), 1e-9)


class Progress(Callback):
    """One bar, or plain lines now and then when the output is not a terminal."""

    def __init__(self, module: DetectorModule, throughput: Throughput, *, bar: bool) -> None:
        self._module, self._throughput = module, throughput
        self._bar = terminal.Bar(inner=not bar)
        self._hinted = False
        self._features_shown = 0

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Batch, batch_idx: int) -> None:
        if self._throughput.batches:
            return
        weights, images = next(self._module.model.parameters()).device, batch[0].image.device
        ranks = f" on each of {trainer.world_size} ranks" if trainer.world_size > 1 else ""
        terminal.say(
            f"Training on {describe_device(weights)} with {plural(self._module.data.workers, 'loader worker')}{ranks}"
            f": weights on {weights}, first batch on {images}, precision {trainer.precision}."
        )
        if self._module.store and self._module.data.transforms:
            terminal.say("With data.transforms the transformer looks at each training image anew, which is slower.")
        elif store := self._module.store:
            terminal.say(
                f"Each image's features are computed once and kept in {shell.short_path(store.folder)} "
                f"(at most cache.max_gb={self._module.settings.cache.max_gb:g}), so new images are slow at first."
            )

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._module.latest is None:
            return
        self._hint_at_slow_loading(trainer)
        is_first = self._throughput.batches == 1
        if is_first or self._bar.is_due:
            batches, left = self._module.data.batches, self._throughput.seconds_left(trainer)
            terms = " ".join(f"{_SHORT_NAMES.get(name, name)} {loss:.2f}" for name, loss in self._mean_losses().items())
            self._bar.show(
                f"{self._epoch()}  batch {batches.batches_done}/{len(batches)}",
                self._module.length.share_done(trainer.global_step),
                terminal.pace(self._throughput.images_per_second, left),
                f"step {trainer.global_step}  loss {sum(self._mean_losses().values()):.3f} ({terms})"
                f"  lr {self._module.latest.rate:.2e}{self._store_status()}",
                line=is_first,
            )

    def on_validation_batch_end(
        self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        assert self._module.data.val is not None
        images = len(self._module.data.val)
        done = min(images, (batch_idx + 1) * self._module.data.batches.batch_size)
        if done == images:
            self._bar.show(f"{self._epoch()}  scoring {plural(images, 'validation image')}", 1.0, line=True)
        elif self._bar.is_due:
            self._bar.show(f"{self._epoch()}  validating {done}/{images}{self._store_status()}", done / images)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        entry = self._module.state.history[-1]
        names = dict.fromkeys(["loss", VALIDATION_LOSS, "AP", "AP50", self._module.settings.checkpoint.monitor])
        self._say_epoch(trainer, [f"{name} {format_figure(entry[name])}" for name in names if name in entry])

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        if not self._module.state.has_validated(trainer.global_step) and self._module.recent_losses:
            self._say_epoch(trainer, [f"loss {sum(self._mean_losses().values()):.3f}"])
        if trainer.should_stop and self._module.data.val is not None:
            self._bar.show("writing the report", 1.0, line=True)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def _say_epoch(self, trainer: Trainer, figures: list[str]) -> None:
        costs = []
        if self._throughput.batches:
            costs = [
                f"{self._throughput.images_per_second:.1f} images/s",
                f"data wait {self._throughput.waiting_share:.0%}",
            ]
        if memory := peak_memory(self._module.device):
            costs.append(f"peak memory {terminal.gib(memory)}")
        self._bar.say("  ".join([self._epoch(), f"step {trainer.global_step}", *figures, f"({', '.join(costs)})"]))

    def _hint_at_slow_loading(self, trainer: Trainer) -> None:
        is_due = not self._hinted and self._throughput.batches % _BATCHES_BEFORE_HINT == 0
        if is_due and self._throughput.waiting_share > _HIGH_WAITING_SHARE:
            self._hinted = True
            workers, spare = self._module.data.workers, spare_cores(trainer.num_devices)
            remedy = (
                f"To load faster, raise data.num_workers (now {workers}) up to {spare}"
                if workers < spare
                else f"Only with more cores would it help to raise data.num_workers (now {workers})"
            )
            terminal.say(
                f"hint: the {'CPU' if self._module.device.type == 'cpu' else 'GPU'} waits for data "
                f"{self._throughput.waiting_share:.0%} of the time. {remedy}. "
                "Smaller image files or a faster disk also help."
            )

    def _store_status(self) -> str:
        """How far the feature store has filled, while it does."""
        store, data = self._module.store, self._module.data
        if store is None or data.transforms or store.is_full or store.computed == self._features_shown:
            return ""
        self._features_shown, images = store.computed, len(data.train) + len(data.val or ())
        stored = store.computed * self._module.trainer.world_size
        return f"  features stored {f'{stored} tiles' if data.batches.crops else f'{min(stored, images)}/{images}'}"

    def _epoch(self) -> str:
        last = self._module.length.last_epoch(self._module.global_step)
        return f"epoch {self._module.data.batches.cursor.epoch + 1}" + (f"/{last}" if last else "")

    def _mean_losses(self) -> dict[str, float]:
        recent = self._module.recent_losses
        return {name: sum(losses.get(name, 0) for losses in recent) / len(recent) for name in recent[0]}
