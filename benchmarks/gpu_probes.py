"""The callbacks that benchmarks/gpu_report.py adds to `frcnn train`."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.profiler import DeviceType, ProfilerActivity, profile

from frcnn.training.estimates import step_bytes

_KERNELS_NAMED = 8


class StepProfile(Callback):
    """Warms up for `steps`, times as many, then profiles as many, and writes the figures to `out`.

    The profiler slows the host but hardly the kernels, so their time is set against that of the steps before it.
    """

    def __init__(self, out: str, steps: int) -> None:
        self._out, self._steps = Path(out), steps
        self._marks: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step % self._steps:
            return
        torch.get_device_module(module.device).synchronize()
        self._marks.append(time.perf_counter())
        if len(self._marks) == 2:
            self._profile = profile(activities=[getattr(ProfilerActivity, module.device.type.upper())])
            self._profile.start()
        elif len(self._marks) == 3:
            self._profile.stop()
            self._out.write_text(json.dumps(self._figures(module)), "utf-8")

    def _figures(self, module: Any) -> dict[str, Any]:
        kind, settings = getattr(DeviceType, module.device.type.upper()), module.settings
        kernels = [each for each in self._profile.events() if each.device_type == kind and not each.is_user_annotation]
        if not kernels:
            raise RuntimeError("the profiler saw no kernel; this driver or container may not allow profiling")
        by_name: Counter[str] = Counter()
        for kernel in kernels:
            by_name[kernel.name] += kernel.time_range.elapsed_us() / 1e3 / self._steps
        seconds = self._marks[1] - self._marks[0]
        busy = covered([(kernel.time_range.start, kernel.time_range.end) for kernel in kernels]) / 1e6
        figures = {
            "busy share": busy / seconds,
            "ms a step": 1e3 * seconds / self._steps,
            "images a second": self._steps * settings.data.batch_size / seconds,
            "kernels a step": len(kernels) / self._steps,
            "estimated MiB": step_bytes(settings, module.data.train, settings.data.batch_size) / 2**20,
        }
        if module.device.type == "cuda":
            figures["peak MiB"] = torch.cuda.max_memory_allocated() / 2**20
            figures["reserved MiB"] = torch.cuda.max_memory_reserved() / 2**20
        return {"figures": figures, "kernels": by_name.most_common(_KERNELS_NAMED)}


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


class OutOfMemory(Callback):
    def on_before_backward(self, trainer: Trainer, module: Any, loss: torch.Tensor) -> None:
        torch.empty(2**50, dtype=torch.uint8, device=module.device)
