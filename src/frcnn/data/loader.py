"""A DataLoader whose worker processes neither hang a run, nor outlive it, nor garble its errors."""

import ctypes
import functools
import multiprocessing
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader, Dataset

from frcnn.data.padded import PaddedBatch
from frcnn.data.samples import Sample
from frcnn.errors import RunError, UserError
from frcnn.hardware import ranks
from frcnn.hardware.launch import STOP_SIGNALS
from frcnn.model.padding import Buckets

Batch = list[Sample] | PaddedBatch

_PR_SET_PDEATHSIG = 1


class Loader:
    def __init__(
        self,
        samples: Any,
        batches: Any,
        *,
        phase: str,
        workers: int,
        timeout: float,
        pinned: bool,
        length: int | None = None,
        flags: ranks.RankFlags | None = None,
        buckets: Buckets | None = None,
    ) -> None:
        """`length` is the number of batches before Lightning's limit, if `batches` keeps to that already.

        With `flags`, ranks learn of each other's failures from the step before, instead of asking at each batch.
        With `buckets`, the workers pad each batch, which leaves a few tensors to hand over, pin and copy.
        """
        self._loader = DataLoader(
            _FailuresAsValues(samples),
            batch_sampler=batches,
            collate_fn=functools.partial(_collated, buckets),
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_tie_to_parent,
            pin_memory=pinned,
            multiprocessing_context=_start_method() if workers else None,
        )
        self._phase, self._timeout, self._flags = phase, timeout, flags
        self._timed_out = False
        self._workers: list[BaseProcess] = []
        self._length = length or len(batches)
        self.seconds_waited = 0.0
        self.failed = False

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        batches = self._batches()
        flags = self._flags if ranks.is_one_of_several() else None
        batch = self._agreed(self._next(batches))
        while batch is not None:
            if flags is None:
                yield batch
                batch = self._agreed(self._next(batches))
                continue
            following = self._next(batches)
            flags.post(loader_failed=isinstance(following, Exception))
            yield batch
            if isinstance(following, Exception) or flags.agreed("loader_failed") == [1]:
                following = self._agreed(following)
            batch = following

    def state_dict(self) -> dict[str, Any]:
        """Nothing, since the sampler's cursor is saved. These two methods tell Lightning that a resume is exact."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        iterator: Any = self._loader._iterator
        for worker in self._workers if self.failed else ():
            worker.kill()
        if iterator is not None:
            with _signals_kept_from_workers():
                iterator._shutdown_workers()  # PyTorch has no public way; Lightning does the same
        for worker in self._workers:
            worker.kill()
            worker.join()
        self._workers, self._loader._iterator = [], None

    def _next(self, batches: Iterator[Batch]) -> Batch | UserError | RunError | None:
        started = time.perf_counter()
        try:
            return next(batches, None)
        except (UserError, RunError) as failure:
            return failure
        finally:
            self.seconds_waited += time.perf_counter() - started

    def _agreed(self, batch: Batch | UserError | RunError | None) -> Batch | None:
        """Raises on all ranks if one has a failure in place of its batch."""
        try:
            with ranks.failing_together():
                if isinstance(batch, Exception):
                    raise batch
        except (UserError, RunError):
            self.failed = True
            raise
        return batch

    def _batches(self) -> Iterator[Batch]:
        try:
            iterator = self._start()
            while (batch := self._fetch(iterator)) is not None:
                if isinstance(batch, Exception):
                    raise batch
                yield batch
        except (RuntimeError, EOFError, OSError) as error:
            if explained := self._explain(error):
                raise explained from None
            raise

    def _start(self) -> Iterator[Batch | Exception]:
        if self._workers or not self._loader.num_workers:
            return iter(self._loader)
        others = multiprocessing.active_children()
        with _signals_kept_from_workers():
            iterator = iter(self._loader)
            self._workers = [child for child in multiprocessing.active_children() if child not in others]
        return iterator

    def _fetch(self, iterator: Iterator[Batch | Exception]) -> Batch | Exception | None:
        """PyTorch's own timeout misses a worker that freezes while handing a batch over. Killing it ends any wait."""
        if not self._workers:
            return next(iterator, None)
        watchdog = threading.Timer(self._timeout, self._give_up)
        watchdog.start()
        try:
            return next(iterator, None)
        finally:
            watchdog.cancel()

    def _give_up(self) -> None:
        self._timed_out = True
        for worker in self._workers:
            worker.kill()

    def _explain(self, error: Exception) -> RunError | None:
        remedy = "data.num_workers=0 loads images in the main process."
        if not self._workers:
            return None
        if self._timed_out:
            return RunError(
                f"a data loader worker is stuck: no {self._phase} batch came for {self._timeout:g} s.\n"
                f"If the disk is that slow, raise data.worker_timeout. {remedy}"
            )
        if any(word in str(error) for word in ("shared memory", "open files")):
            return RunError(
                f"the data loader workers ran out of shared memory or open files during {self._phase}.\n"
                f"Use fewer workers, or raise the limits (docker run --shm-size=2g, ulimit -n). {remedy}"
            )
        for worker in self._workers:
            worker.join(0.1)  # its pipe breaks just before it is seen to be gone
            if code := worker.exitcode:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                return RunError(
                    f"a data loader worker (process {worker.pid}) {how} during {self._phase}.\n"
                    f"That usually means too little memory or shared memory: use fewer workers. {remedy}"
                )
        return None


class _FailuresAsValues(Dataset):
    """Raised in a worker, an error would arrive with its traceback pasted into the message."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __getitem__(self, key: Any) -> Sample | UserError | RunError:
        try:
            return self._samples[key]
        except (UserError, RunError) as error:
            return error


def _collated(buckets: Buckets | None, samples: list[Any]) -> Batch | Exception:
    if failures := [sample for sample in samples if isinstance(sample, Exception)]:
        return failures[0]
    return samples if buckets is None else PaddedBatch.of(samples, buckets)


def _start_method() -> str:
    """Not forkserver, Linux's default from Python 3.14 on.

    Its workers are a server's children, so they would outlive a killed run, and each would import the user's script.
    """
    method = multiprocessing.get_start_method()
    return "fork" if method == "forkserver" and sys.platform == "linux" else method


@contextmanager
def _signals_kept_from_workers() -> Iterator[None]:
    """Workers started in here never see a stop signal, which may be sent to a whole process group or job.

    The main process needs them until its next safe point, and then ends them. A signal mask is inherited under fork
    and spawn alike, so this also covers the seconds in which a spawned worker is still importing.
    """
    if sys.platform == "win32":  # it has no mask, but a process inherits that Ctrl-C is ignored
        ignore_ctrl_c = functools.partial(ctypes.windll.kernel32.SetConsoleCtrlHandler, None)
        ignore_ctrl_c(True)
        try:
            yield
        finally:
            ignore_ctrl_c(False)
        return
    if _start_method() != "fork":
        resource_tracker.ensure_running()  # starting it would lift the mask
    on_child_exit = signal.getsignal(signal.SIGCHLD)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and getattr(on_child_exit, "__module__", "").startswith("torch."):
        on_child_exit = signal.SIG_DFL  # an earlier DataLoader of the user's has left it
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # PyTorch's handler raises in the middle of a step. Without it a dead worker is noticed at the next fetch,
        # where the run can still be saved.
        if signal.getsignal(signal.SIGCHLD) is not on_child_exit:
            signal.signal(signal.SIGCHLD, on_child_exit)


def _tie_to_parent(_worker: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
