"""Turning the machine's faults during a run into messages that say what to change."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from frcnn.config.settings import TrainSettings
from frcnn.errors import RunError
from frcnn.files import write_failure

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_ALLOC_FAILED")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_LOST_RANK = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")


@contextmanager
def explained_faults(settings: TrainSettings, run_dir: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _mentions(error, _OUT_OF_MEMORY):
            raise _out_of_memory(settings) from None
        if _mentions(error, _LOST_RANK):
            raise RunError(
                "another rank of this run failed or was killed, so this one stops too.\n"
                "See that rank's message. The run can be resumed from its last save, with ckpt_path=last."
            ) from None
        raise
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise _out_of_memory(settings) from None
        if error.errno in _CANNOT_WRITE:
            raise write_failure(Path(str(error.filename or run_dir)), error) from None
        raise


def _mentions(error: Exception, phrases: tuple[str, ...]) -> bool:
    return any(phrase in str(error) for phrase in phrases)


def _out_of_memory(settings: TrainSettings) -> RunError:
    model, on_cpu = settings.model, settings.trainer.accelerator == "cpu"
    last_resort = "data.num_workers=0" if on_cpu else "trainer.precision=16-mixed"
    return RunError(
        f"out of memory on the {'CPU' if on_cpu else 'GPU'}.\n"
        f"Lower data.batch_size (now {settings.data.batch_size}), and raise trainer.accumulate_grad_batches to "
        f"make up for it.\nIn a new run, lower model.min_size (now {model.min_size}) and model.max_size "
        f"(now {model.max_size}), or choose a smaller model. {last_resort} also saves memory."
    )
