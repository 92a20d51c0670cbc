"""What this CPU and container offer. Choices follow from these facts, never from timing, so a resume is exact."""

import ctypes
import math
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may run on, less what a container's CPU quota withholds."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [_words(cgroups / "cpu/cpu.cfs_quota_us") + _words(cgroups / "cpu/cpu.cfs_period_us")]
    own_group = next((Path(line[4:]) for line in _words(membership) if line.startswith("0::/")), Path())
    limits += [_words(cgroups / group / "cpu.max") for group in (own_group, *own_group.parents)]
    # "max" and -1 mean that there is no quota.
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit()]
    return max(1, min([cores, *map(math.ceil, quotas)]))


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks. By default each large tensor is mapped afresh and faults in page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _words(file: Path) -> list[str]:
    try:
        return file.read_text(encoding="utf-8").split()
    except OSError:
        return []
