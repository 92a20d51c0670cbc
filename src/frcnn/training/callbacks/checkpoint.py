"""When checkpoints are written, and the safe points at which a run may stop."""

import io
import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint as CheckpointCallback
from lightning.pytorch.plugins.io import CheckpointIO

from frcnn import terminal
from frcnn.datasets.annotations import keep_annotations
from frcnn.errors import RunError, Stopped, UserError
from frcnn.files import beside_if_locked, move_spare_into_place
from frcnn.hardware import ranks
from frcnn.runs.checkpoint import BEST, LAST, PREVIOUS, Checkpoint, checkpoint_in, read_checkpoint, write_checkpoint
from frcnn.runs.folder import IN_TRAINING, MovingFolder
from frcnn.training.callbacks.stopping import StopRequests
from frcnn.training.module import DetectorModule
from frcnn.training.summary import write_final_files
from frcnn.training.validation import Best, read_best

_OUR_ENTRIES = ("state_dict", "current_model_state", "optimizer_states", "loops", "frcnn", "callbacks")


class CheckpointFiles(CheckpointIO):
    """Lightning's own writer stages the file on another disk, does not sync it, and hides some errors."""

    def __init__(self) -> None:
        super().__init__()
        self._left_out: set[str] = set()

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        file, options = Path(path), storage_options or {}
        kept = {
            name: value for name, value in checkpoint.items() if name in _OUR_ENTRIES or self._is_loadable(name, value)
        }
        if "callbacks" in kept:
            kept["callbacks"] = {
                name: state for name, state in kept["callbacks"].items() if self._is_loadable(name, state)
            }
        old = options.get("keep_old_as")
        with beside_if_locked(file):
            write_checkpoint(kept | options.get("extra", {}), file, keep_old_as=old and file.with_name(old))
        move_spare_into_place(file.with_name(BEST))  # which may never be written again

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> Checkpoint:
        return read_checkpoint(Path(path))

    def _is_loadable(self, name: str, value: Any) -> bool:
        """An object in the state of the user's code would make the whole file unreadable."""
        if isinstance(value, int | str):
            return True
        try:
            torch.save(value, buffer := io.BytesIO())
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except Exception:  # pickling can raise nearly anything
            if name not in self._left_out:
                terminal.warn(f"'{name}' is left out of checkpoints: it holds more than tensors and plain values.")
            self._left_out.add(name)
            return False
        return True

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink()


class Saving(CheckpointCallback):
    """Lightning calls this kind of callback last, so a save holds everything that the others did."""

    def __init__(self, module: DetectorModule, folder: MovingFolder, stops: StopRequests) -> None:
        self._module, self._folder, self._stops = module, folder, stops
        self._settings = module.settings.checkpoint
        self._enabled = module.settings.trainer.enable_checkpointing
        self._saved: tuple[int, bool, bool] | None = None
        self._saved_at = time.monotonic()
        self._began: float | None = time.monotonic()  # as if never stopped; None if earlier time is not known
        self.best: Best | None = None

    def on_load_checkpoint(self, trainer: Trainer, _: Any, checkpoint: Checkpoint) -> None:
        seconds = checkpoint.get("training_seconds")
        self._began = None if seconds is None else time.monotonic() - seconds

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: Checkpoint) -> None:
        if self._began is not None:
            checkpoint["training_seconds"] = round(time.monotonic() - self._began)

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._saved, self._saved_at = self._position(), time.monotonic()
        if trainer.is_global_zero and self._enabled:
            keep_annotations(self._module.state.config, self._folder.path)
        if trainer.ckpt_path is None:
            return
        terminal.say(f"Resuming at epoch {self._module.data.batches.cursor.epoch + 1}, step {trainer.global_step}.")
        if (val := self._module.data.val) is not None:
            best = read_best(checkpoint_in(self._folder.path, BEST), val) if trainer.is_global_zero else None
            self.best = ranks.gather(best)[0]
        last = self._folder.path / "checkpoints" / LAST
        if Path(trainer.ckpt_path).resolve() != last.resolve():  # a fork, or last.ckpt is damaged
            self._save(trainer, LAST)

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        steps = self._settings.every_n_steps
        is_due = steps is not None and steps > 0 and trainer.global_step % steps == 0
        self._safe_point(trainer, save=is_due, after_batch=True)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._safe_point(trainer, save=False)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        module, scores, val = self._module, self._module.scores, self._module.data.val
        assert scores is not None
        assert val is not None
        entry = module.state.history[-1]
        latest = Best(entry, scores.metrics, scores.results, scores.threshold, scores.losses)
        is_lost = self._enabled and ranks.gather(not (self._folder.path / "checkpoints" / BEST).exists())[0]
        self.best = latest if self.best is None or is_lost else self.best.updated(latest, val, self._settings)
        module.state.best_step = self.best.entry["step"]
        if self.best.entry is entry:
            self._save(trainer, BEST, extra=self.best.as_stored(val))
            if trainer.is_global_zero:
                self.best.write_metrics(self._folder.for_saving())
        # last.ckpt follows best.ckpt at once. If the epoch ends now, that is after what other callbacks do at its end.
        if module.data.batches.images_left and not trainer.should_stop:
            self._safe_point(trainer, save=True)

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.should_stop:
            self._save_last(trainer)
        else:
            self._safe_point(trainer, save=True)

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.is_global_zero:
            data, state = self._module.data, replace(self._module.state, step=trainer.global_step)
            write_final_files(self._folder.for_saving(), state, self.best, data.dataset, data.val)
        self._module.state.finished = True
        self._save_last(trainer)

    def on_exception(self, trainer: Trainer, _: Any, exception: BaseException) -> None:
        if self._saved is not None and isinstance(exception, UserError):
            exception.add_note(IN_TRAINING)
        # A loader fails on all ranks together and between batches, so the steps before it can be kept.
        if self._module.between_steps and any(loader.failed for loader in self._module.data.loaders.values()):
            with suppress(UserError, RunError):
                self._save_last(trainer)

    def _safe_point(self, trainer: Trainer, *, save: bool, after_batch: bool = False) -> None:
        if not self._module.between_steps:
            return
        minutes = self._settings.every_minutes or math.inf
        is_overdue = time.monotonic() - self._saved_at >= 60 * minutes
        # The time limit waits for one step, or a limit shorter than a validation would keep a run from ever advancing.
        is_late = self._stops.is_out_of_time() and self._module.latest is not None
        own = {"signal": self._stops.signal or 0, "out_of_time": int(is_late), "save_is_overdue": int(is_overdue)}
        flags = self._module.data.flags
        flags.post(**own)
        signal, out_of_time, overdue = flags.agreed(*own) if after_batch else ranks.highest(*own.values())
        if save or signal or out_of_time or overdue:
            self._save_last(trainer)
            flags.post(save_is_overdue=0)
        if signal or out_of_time:
            raise Stopped(signal or None, after_batch=after_batch)

    def _position(self) -> tuple[int, bool, bool]:
        step = self._module.global_step
        return step, self._module.state.has_validated(step), self._module.state.finished

    def _save_last(self, trainer: Trainer) -> None:
        position = self._position()
        if self._saved is not None and position != self._saved:
            self._save(trainer, LAST, keep_old_as=PREVIOUS if position[0] != self._saved[0] else None)
        self._saved, self._saved_at = position, time.monotonic()

    def _save(self, trainer: Trainer, name: str, **options: Any) -> None:
        if not self._enabled:
            return
        self._module.read_losses()
        # A finite loss can still have a gradient that is not, and the next loss would show that too late.
        moments = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
        tensors = [*self._module.state_dict().values(), *moments]
        with ranks.failing_together():
            if not all(torch.isfinite(tensor.sum()) for tensor in tensors if isinstance(tensor, torch.Tensor)):
                raise self._module.divergence("the weights are")
        run_dir = self._folder.for_saving() if trainer.is_global_zero else self._folder.path  # only that rank writes
        trainer.save_checkpoint(run_dir / "checkpoints" / name, weights_only=False, storage_options=options)
