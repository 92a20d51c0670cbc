"""Sharing the machine's cores between threads, loader workers and ranks, and telling what a run really uses."""

import os
import sys

import torch

from frcnn.hardware.cluster import detect_cluster
from frcnn.ops.machine import usable_cores
from frcnn.terminal import plural

_CORES_PER_CPU_WORKER = 8  # with fewer, a worker takes more from the step's threads than it saves them
_MOST_WORKERS = 8
_THREADS_AT_START = torch.get_num_threads()  # PyTorch counts physical cores, but knows no quota


def share_threads(processes: int) -> None:
    """Give this rank its share of the cores, as one of so many on this machine."""
    # The thread count decides the order of sums, so it does not follow the workers: those may change on resume.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(_cores(processes), _THREADS_AT_START))
        if "RANK" in os.environ or "SLURM_STEP_ID" in os.environ:
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or Lightning's launcher sets its own count


def loader_workers(processes: int, *, on_cpu: bool) -> int:
    """What data.num_workers=auto means for each of so many ranks on this machine."""
    cores = _cores(processes)
    return min(_MOST_WORKERS, cores // _CORES_PER_CPU_WORKER if on_cpu else cores - 1)


def _cores(processes: int) -> int:
    cluster = detect_cluster()
    is_a_task = cluster is not None and cluster.launcher == "srun"  # and not one of several ranks within a task
    if is_a_task and os.environ.get("SLURM_CPUS_PER_TASK") == str(usable_cores()):
        return usable_cores()  # srun has given this rank cores of its own
    return max(1, usable_cores() // processes)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return f"GPU {device} ({properties.name}, {properties.total_memory / 2**30:.0f} GB)"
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
