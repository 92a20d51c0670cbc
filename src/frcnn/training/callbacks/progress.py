"""What the terminal shows during a run: one bar, or plain periodic lines when the output is not a terminal."""

import time
from collections import deque
from datetime import timedelta
from typing import Any

from lightning.pytorch import Callback, Trainer
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from frcnn import shell, terminal
from frcnn.data.loader import Batch
from frcnn.hardware.resources import describe_device, peak_memory
from frcnn.reporting.summary import format_figure
from frcnn.runs.checkpoint import VALIDATION_LOSS
from frcnn.terminal import plural
from frcnn.training.callbacks.throughput import Throughput
from frcnn.training.module import DetectorModule

_REDRAW_SECONDS = 0.5
_LINE_SECONDS = 15
_SMOOTHED_BATCHES = 20
_HIGH_WAITING_SHARE = 0.25
_BATCHES_BEFORE_HINT = 20
_SHORT_NAMES = {
    "loss_objectness": "obj",
    "loss_rpn_box_reg": "rpn",
    "loss_classifier": "cls",
    "loss_box_reg": "box",
    "loss_edges": "edge",
}


class Progress(Callback):
    def __init__(self, module: DetectorModule, throughput: Throughput, *, bar: bool) -> None:
        self._module, self._throughput = module, throughput
        # Redrawn by hand: a drawing thread would take time from the step, and be forked into the workers.
        self._live = Live(console=terminal.console, auto_refresh=False, transient=True) if bar else None
        self._losses: deque[dict[str, float]] = deque(maxlen=_SMOOTHED_BATCHES)
        self._drawn_at = self._written_at = -float("inf")
        self._hinted = False
        self._features_shown = 0

    def on_train_start(self, *_: Any) -> None:
        if self._live:
            self._live.start()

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
                f"Each picture's features are computed once and kept in {shell.short_path(store.folder)} "
                f"(at most cache.max_gb={self._module.settings.cache.max_gb:g}), so new pictures are slow at first."
            )

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._module.latest is None:
            return
        self._losses.append(self._module.latest.losses)
        self._hint_at_slow_loading()
        if self._is_due():
            batches, left = self._module.data.batches, self._throughput.seconds_left(trainer)
            terms = " ".join(f"{_SHORT_NAMES.get(name, name)} {loss:.2f}" for name, loss in self._mean_losses().items())
            self._show(
                f"{self._epoch()}  batch {batches.batches_done}/{len(batches)}",
                self._module.length.share_done(trainer.global_step),
                f"{self._throughput.images_per_second:.1f} images/s"
                + ("" if left is None else f"  {timedelta(seconds=round(left))} left"),
                f"step {trainer.global_step}  loss {sum(self._mean_losses().values()):.3f} ({terms})"
                f"  lr {self._module.latest.rate:.2e}{self._storing()}",
            )

    def on_validation_batch_end(
        self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        assert self._module.data.val is not None
        images = len(self._module.data.val)
        done = min(images, (batch_idx + 1) * self._module.data.batches.batch_size)
        if done == images:
            self._show(f"{self._epoch()}  scoring {plural(images, 'validation image')}", 1.0, always=True)
        elif self._is_due():
            self._show(f"{self._epoch()}  validating {done}/{images}{self._storing()}", done / images)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        entry = self._module.state.history[-1]
        names = dict.fromkeys(["loss", VALIDATION_LOSS, "AP", "AP50", self._module.settings.checkpoint.monitor])
        self._conclude(trainer, [f"{name} {format_figure(entry[name])}" for name in names if name in entry])

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        if not self._module.state.has_validated(trainer.global_step) and self._losses:
            self._conclude(trainer, [f"loss {sum(self._mean_losses().values()):.3f}"])
        if trainer.should_stop and self._module.data.val is not None:
            self._show("writing the report", 1.0, always=True)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._live:
            self._live.stop()

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def _conclude(self, trainer: Trainer, figures: list[str]) -> None:
        costs = []
        if self._throughput.batches:
            costs = [
                f"{self._throughput.images_per_second:.1f} images/s",
                f"data wait {self._throughput.waiting_share:.0%}",
            ]
        if memory := peak_memory(self._module.device):
            costs.append(f"peak memory {memory / 2**30:.1f} GB")
        terminal.say("  ".join([self._epoch(), f"step {trainer.global_step}", *figures, f"({', '.join(costs)})"]))
        self._written_at = time.monotonic()

    def _hint_at_slow_loading(self) -> None:
        if (
            self._hinted
            or self._throughput.batches < _BATCHES_BEFORE_HINT
            or self._throughput.batches % _BATCHES_BEFORE_HINT
        ):
            return
        if self._throughput.waiting_share > _HIGH_WAITING_SHARE:
            self._hinted = True
            terminal.say(
                f"hint: {self._throughput.waiting_share:.0%} of the time goes to waiting for data. "
                f"If cores are free, raise data.num_workers (now {self._module.data.workers}); "
                "smaller image files or a faster disk also help."
            )

    def _storing(self) -> str:
        """How far the feature store has filled, while it does."""
        store, data = self._module.store, self._module.data
        if store is None or data.transforms or store.is_full or store.computed == self._features_shown:
            return ""
        self._features_shown, pictures = store.computed, len(data.train) + len(data.val or ())
        stored = store.computed * self._module.trainer.world_size
        return f"  features stored {f'{stored} tiles' if data.batches.crops else f'{min(stored, pictures)}/{pictures}'}"

    def _is_due(self) -> bool:
        now = time.monotonic()
        return now - self._written_at >= _LINE_SECONDS or bool(self._live and now - self._drawn_at >= _REDRAW_SECONDS)

    def _show(self, title: str, share: float, speed: str = "", detail: str = "", *, always: bool = False) -> None:
        now = time.monotonic()
        if always or now - self._written_at >= _LINE_SECONDS:
            self._written_at = now
            write = terminal.log.info if self._live else terminal.say
            write("  ".join(filter(None, [title, detail, speed])))
        if self._live:
            self._drawn_at = now
            bar = Table.grid(padding=(0, 2))
            bar.add_row(Text(title), ProgressBar(total=1.0, completed=share, width=20), Text(speed))
            self._live.update(Group(bar, Text(detail, style="dim")) if detail else bar, refresh=True)

    def _epoch(self) -> str:
        last = self._module.length.last_epoch(self._module.global_step)
        return f"epoch {self._module.data.batches.cursor.epoch + 1}" + (f"/{last}" if last else "")

    def _mean_losses(self) -> dict[str, float]:
        return {
            name: sum(losses.get(name, 0) for losses in self._losses) / len(self._losses) for name in self._losses[0]
        }
