"""Cores and memory: each rank's share, what a run uses, and what to change when they run out."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from frcnn.config.settings import TrainSettings
from frcnn.errors import RunError
from frcnn.files import write_failure
from frcnn.hardware.cluster import detect_cluster
from frcnn.hardware.devices import describe
from frcnn.ops.machine import usable_cores
from frcnn.terminal import plural

_CORES_PER_CPU_WORKER = 8  # with fewer, a worker takes more from the step's threads than it saves them
_MOST_WORKERS = 8
_THREADS_AT_START = torch.get_num_threads()  # PyTorch counts physical cores, but knows no quota
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "_ALLOC_FAILED")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_LOST_RANK = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")


def share_threads(processes: int) -> None:
    """Give this rank its share of the cores, as one of so many on this machine."""
    # The thread count decides the order of sums, so it does not follow the workers: those may change on resume.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(_cores(processes), _THREADS_AT_START))
        if "RANK" in os.environ or "SLURM_STEP_ID" in os.environ:
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or Lightning's launcher sets its own count


def loader_workers(processes: int, *, on_cpu: bool) -> int:
    """What data.num_workers=auto means for each of so many ranks on this machine."""
    return min(_MOST_WORKERS, _cores(processes) // _CORES_PER_CPU_WORKER if on_cpu else spare_cores(processes))


def spare_cores(processes: int) -> int:
    """Those of a rank's share that its main process leaves to loader workers."""
    return _cores(processes) - 1


def _cores(processes: int) -> int:
    cluster = detect_cluster()
    is_a_task = cluster is not None and cluster.launcher == "srun"  # and not one of several ranks within a task
    if is_a_task and os.environ.get("SLURM_CPUS_PER_TASK") == str(usable_cores()):
        return usable_cores()  # srun has given this rank cores of its own
    return max(1, usable_cores() // processes)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"GPU {device} ({describe(device)})"
    if device.type == "cpu":
        return f"CPU ({plural(torch.get_num_threads(), 'thread')})"
    return f"GPU {device}"


def peak_memory(device: torch.device) -> int | None:
    """In bytes: the GPU's, or else this process's. None where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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
    is_mixed = str(settings.trainer.precision).endswith("mixed")
    saving = "data.num_workers=0" if on_cpu else "trainer.precision=auto"
    last_resort = "Other programs may hold some of it." if is_mixed and not on_cpu else f"{saving} also saves memory."
    return RunError(
        f"out of memory on the {'CPU' if on_cpu else 'GPU'}.\n"
        f"Lower data.batch_size (now {settings.data.batch_size}), and raise trainer.accumulate_grad_batches to "
        f"make up for it.\nIn a new run, lower model.min_size (now {model.min_size}) and model.max_size "
        f"(now {model.max_size}), or choose a smaller model. {last_resort}"
    )
