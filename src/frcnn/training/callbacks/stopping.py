"""What ends a run: its length or early stopping, always after a validation; or a signal or the time limit."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import Callback, Trainer

from frcnn import terminal
from frcnn.config.rules import seconds
from frcnn.errors import Interrupted, Stopped
from frcnn.hardware.launch import handle_stop_signals, handlers_restored
from frcnn.runs.folder import MovingFolder
from frcnn.runs.resuming import resume_command
from frcnn.training.module import DetectorModule

_ECHO_SECONDS = 0.05  # wrappers such as `timeout` deliver one interrupt twice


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
            self._module.log_losses()  # now, since a signal may end the run before the module's own turn

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        module, step = self._module, trainer.global_step
        if module.between_steps and module.is_over(step):
            trainer.should_stop = True
            if module.is_out_of_patience(step):
                terminal.say(
                    f"Stopping early: {module.settings.checkpoint.monitor} has not improved for "
                    f"early_stopping.patience={module.settings.early_stopping.patience} validations."
                )


class StopRequests(Callback):
    """A signal or the time limit is only noted here. `Saving` acts on it at the next safe point."""

    def __init__(self, module: DetectorModule, folder: MovingFolder) -> None:
        self._module, self._folder, max_time = module, folder, module.settings.trainer.max_time
        self._allowed = None if max_time is None else seconds(max_time)
        self._started = time.monotonic()
        self._interrupted_at: float | None = None
        self._speaks = self._gave_up = False
        self.signal: int | None = None

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Round `trainer.fit`. A pause ends it quietly, and a signal with Interrupted."""
        try:
            with handlers_restored():
                yield
        except Stopped as stop:
            self._say_stopped(stop)
            self.signal = stop.signal or self.signal  # another rank's, perhaps
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):  # Lightning's answer to one before we listen
                raise
            self.signal = signal.SIGINT
        if self.signal:
            raise Interrupted(self.signal)

    def is_out_of_time(self) -> bool:
        return self._allowed is not None and time.monotonic() - self._started >= self._allowed

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        self._speaks = trainer.is_global_zero
        handle_stop_signals(self._note)

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        handle_stop_signals(
            self._note
        )  # by now Lightning has put in a SIGTERM handler of its own, which exits without saving

    def _note(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number
        if number != signal.SIGINT or self._gave_up:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._tell("Stopping at the next safe point. Press Ctrl-C again to exit at once, without saving.")
        elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
            self._gave_up = True
            self._tell("Exiting at once. The run can be resumed from its last save, with ckpt_path=last.")
            raise Stopped(number, saved=False)

    def _say_stopped(self, stop: Stopped) -> None:
        module, cause = self._module, "trainer.max_time" if stop.signal is None else signal.Signals(stop.signal).name
        where = f"Stopped by {cause} at epoch {module.data.batches.cursor.epoch + 1}, step {module.global_step}"
        if stop.saved and module.settings.trainer.enable_checkpointing:
            terminal.say(f"{where}, and saved. To resume:\n  {resume_command(self._folder.path)}")
        else:
            terminal.say(f"{where}.")

    def _tell(self, message: str) -> None:
        """Past Python's buffers: the signal may have come in the middle of a write."""
        if self._speaks:
            show_cursor = "\x1b[?25h" if os.isatty(2) else ""
            with suppress(OSError):
                os.write(2, f"\n{message}\n{show_cursor}".encode())
