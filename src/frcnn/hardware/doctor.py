"""What is installed, which devices there are, and whether a real training step works on each."""

import importlib.metadata
import platform
import shutil
import sys
from pathlib import Path

import torch

from frcnn import terminal
from frcnn.config.dotted import Config
from frcnn.errors import UserError, first_line, require_torchvision
from frcnn.hardware import devices
from frcnn.ops.machine import usable_cores

_PACKAGES = ("frcnn", "torch", "torchvision", "lightning", "hydra-core", "timm", "pycocotools", "numpy", "pillow")
_EXTRAS = ("onnx", "onnxruntime", "av", "mlflow-skinny", "wandb", "hydra-optuna-sweeper", "hydra-submitit-launcher")


def examine(model_settings: Config) -> None:
    terminal.say(f"Python {platform.python_version()} on {platform.platform()} ({sys.executable})")
    terminal.say("Packages: " + ", ".join(map(_version, _PACKAGES)))
    terminal.say("Extras: " + ", ".join(map(_version, _EXTRAS)))
    terminal.say(f"PyTorch build: {_build()}")
    shared = Path("/dev/shm")
    memory = f", {shutil.disk_usage(shared).free / 2**30:.1f} GB of shared memory free" if shared.is_dir() else ""
    terminal.say(f"Machine: {usable_cores()} usable cores{memory}\n")
    require_torchvision()

    found = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(devices.gpu_count()))]
    found += [torch.device("mps")] * torch.backends.mps.is_available()
    failed = []
    for device in found:
        fault = devices.operator_fault(device) or _step_fault(device, model_settings)
        verdict = f"FAILS: {fault}" if fault else "a training step and detection work"
        terminal.say(f"{device} ({devices.describe(device)}): {verdict}")
        if fault:
            failed.append(str(device))
        elif devices.has_bfloat16(device):
            terminal.say("  It has bfloat16, so trainer.precision=bf16-mixed may train faster.")
    terminal.say(f"\ntrainer.accelerator=auto chooses {devices.choose_accelerator('auto', 1)[1]}.")
    if failed:
        way_on = "" if "cpu" in failed else " Until then, use trainer.accelerator=cpu."
        raise UserError(
            f"frcnn cannot train on {', '.join(failed)}.\n"
            f"Install builds of torch and torchvision that support this hardware (see pytorch.org).{way_on}"
        )


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def _build() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"


def _step_fault(device: torch.device, model_settings: Config) -> str | None:
    from frcnn.model.assembly import assemble
    from frcnn.model.structures import Target

    try:
        model = assemble(model_settings, 2, load_pretrained=False).to(device)
        image = torch.randint(256, (3, 64, 64), dtype=torch.uint8, device=device)
        boxes = torch.tensor([[8.0, 8.0, 40.0, 40.0]], device=device)
        target = Target(boxes=boxes, labels=torch.tensor([1], device=device), ignore=boxes[:0])
        torch.stack(list(model.losses([image, image], [target, target]).values())).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        with torch.no_grad():
            model.eval().detections([image], [(64, 64)])
        return None if all(weight.isfinite().all() for weight in model.parameters()) else "the weights became NaN."
    except Exception as error:  # whatever the driver raises is the finding
        return first_line(error)
