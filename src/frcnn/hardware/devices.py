"""What this machine has, whether it works, and whether it is what the user asks for: all before any data is read."""

import importlib.metadata
import os
import platform
import re
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from frcnn import shell, terminal
from frcnn.config.dotted import Config
from frcnn.config.settings import Trainer
from frcnn.errors import UserError, first_line, require_torchvision
from frcnn.ops.machine import usable_cores
from frcnn.terminal import plural

_PRECISION_NAMES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_PACKAGES = ("frcnn", "torch", "torchvision", "lightning", "hydra-core", "timm", "pycocotools", "numpy", "pillow")
_EXTRAS = ("onnx", "onnxruntime", "av", "mlflow-skinny", "wandb", "hydra-optuna-sweeper", "hydra-submitit-launcher")
_SEE_DOCTOR = "`frcnn doctor` shows what PyTorch sees."


def pick_device(accelerator: str = "auto") -> torch.device:
    """The one device of a command that does not train: auto, cpu, gpu, cuda, cuda:N or mps."""
    indexed = re.fullmatch(r"(?:cuda|gpu):(\d+)", accelerator)
    request = {"accelerator": "gpu" if indexed else accelerator, "devices": [int(indexed[1])] if indexed else 1}
    trainer = checked_devices(Trainer({**request, "precision": "32-true"}))
    check_own_device(trainer, 0)
    return devices_of(trainer)[0]


def checked_devices(trainer: Trainer) -> Trainer:
    """`trainer` with accelerator, devices and precision resolved. Says what it chose.

    It only asks for the GPUs' properties, which opens no CUDA context. Each rank then calls `check_own_device`.
    """
    accelerator, why = choose_accelerator(trainer.accelerator, trainer.devices)
    checked = trainer.updated({"accelerator": accelerator, "devices": _checked_count(trainer, accelerator)})
    require_torchvision()
    checked = checked.updated({"precision": _checked_precision(trainer.precision, devices_of(checked))})
    if why:
        terminal.say(f"trainer.accelerator=auto chose {why}.")
    return checked


def check_own_device(trainer: Trainer, local_rank: int) -> None:
    """Prove that this process's device works, and touch no other: a context takes memory, or a whole exclusive GPU."""
    device = devices_of(trainer)[local_rank]
    if fault := operator_fault(device):
        way_on = "Reinstall torch and torchvision together" if device.type == "cpu" else "Use trainer.accelerator=cpu"
        raise UserError(f"{device} ({describe(device)}) cannot run NMS and RoIAlign: {fault}\n{way_on}. {_SEE_DOCTOR}")


def devices_of(trainer: Trainer) -> list[torch.device]:
    """One entry for each process on this machine, for a checked `trainer`."""
    accelerator, devices = trainer.accelerator, trainer.devices
    indices = devices if isinstance(devices, list) else range(devices)
    return [torch.device("cuda", index) if accelerator == "cuda" else torch.device(accelerator) for index in indices]


def choose_accelerator(asked: str, devices: Any) -> tuple[str, str | None]:
    """cpu, cuda or mps; and for `auto`, the choice and its reason in words."""
    if asked == "cpu":
        return "cpu", None
    if asked == "mps":
        if not torch.backends.mps.is_available():
            raise UserError(
                "trainer.accelerator=mps asks for an Apple GPU, but PyTorch finds none on this machine.\n"
                f"Use trainer.accelerator={'gpu' if gpu_count() else 'cpu'}. {_SEE_DOCTOR}"
            )
        return "mps", None
    if asked not in ("auto", "gpu", "cuda"):
        raise UserError(f"trainer.accelerator={asked} is not known.\nUse auto, cpu, gpu or mps. {_SEE_DOCTOR}")
    if not gpu_count():
        if asked != "auto":
            one = " trainer.devices=1" if devices != 1 else ""
            raise UserError(
                f"trainer.accelerator={asked} asks for a GPU, but {why_no_gpu()}.\n"
                f"Use trainer.accelerator=cpu{one}. {_SEE_DOCTOR}"
            )
        return "cpu", f"the CPU, because {why_no_gpu()}"
    if asked != "auto":
        return "cuda", None
    if devices == 1 and (fault := operator_fault(torch.device("cuda", 0))):
        return "cpu", f"the CPU, because the GPU ({_gpus()}) fails in this PyTorch: {fault.rstrip('.')}"
    return "cuda", f"CUDA, because this machine has {plural(gpu_count(), 'GPU')} ({_gpus()})"


def all_devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(gpu_count())]
    apple = [torch.device("mps")] if torch.backends.mps.is_available() else []
    return [torch.device("cpu"), *gpus, *apple]


def gpu_count() -> int:
    with warnings.catch_warnings(action="ignore"):  # why_no_gpu gives the reason
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_no_gpu() -> str:
    if torch.backends.mps.is_available():
        return "the only GPU is Apple's, on which frcnn is unverified (trainer.accelerator=mps tries it)"
    has_driver = shutil.which("nvidia-smi") is not None
    if not torch.backends.cuda.is_built():
        remedy = "; for the NVIDIA GPU, install a CUDA build from pytorch.org" if has_driver else ""
        return f"PyTorch {torch.__version__} is a CPU-only build{remedy}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"PyTorch finds no GPU with CUDA_VISIBLE_DEVICES='{visible}'"
    if has_driver:
        return f"PyTorch finds no usable GPU (its CUDA {torch.version.cuda} may need a newer NVIDIA driver)"
    return "PyTorch finds no GPU on this machine"


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} instructions"
    if device.type == "mps":
        return "Apple GPU"
    try:
        gpu = torch.cuda.get_device_properties(device.index)
    except (RuntimeError, AssertionError):  # a broken driver, which is when this is needed most
        return "unknown model"
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"


def total_memory(gpu: torch.device) -> int:
    return torch.cuda.get_device_properties(gpu.index).total_memory


def quickest_precision(devices: list[torch.device]) -> str:
    """What trainer.precision=auto means. A CPU keeps float32, in which results are the same on more machines."""
    if devices[0].type != "cuda":
        return "32-true"
    return "bf16-mixed" if all(map(has_bfloat16, devices)) else "16-mixed"


def has_bfloat16(device: torch.device) -> bool:
    """In hardware; elsewhere it is emulated, slowly."""
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and any("bf16" in name and has for name, has in torch.cpu.get_capabilities().items())


def operator_fault(device: torch.device) -> str | None:
    """Run the two operators that come compiled, backward too; None if they work."""
    try:
        from torchvision.ops import nms, roi_align

        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 7, 7]], device=device)
            kept = nms(boxes, torch.tensor([0.9, 0.8, 0.7], device=device), 0.5)
            features = torch.ones(1, 1, 8, 8, device=device, requires_grad=True)
            pooled = roi_align(features, [boxes], 2)
            pooled.sum().backward()
            return None if kept.tolist() == [0, 2] and pooled.sum().round() == 12 else "the results are wrong."
    except Exception as error:
        return first_line(error)


def step_fault(device: torch.device, model_settings: Config) -> str | None:
    """Run a training step and a detection; None if they work."""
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


def _checked_count(trainer: Trainer, accelerator: str) -> int | list[int]:
    devices = trainer.devices
    asked = shell.override("trainer.devices", devices)
    if devices in ("auto", -1):
        return gpu_count() if accelerator == "cuda" else 1
    if accelerator == "cuda":
        there = f"this machine has {gpu_count()} ({_gpus()})"
        if isinstance(devices, int) and devices > gpu_count():
            raise UserError(
                f"{asked} asks for {plural(devices, 'GPU')}, but {there}.\n"
                f"Use trainer.devices={gpu_count()}, or trainer.accelerator=cpu. {_SEE_DOCTOR}"
            )
        if isinstance(devices, list) and (max(devices) >= gpu_count() or len(set(devices)) < len(devices)):
            cause = f"asks for GPU {max(devices)}" if max(devices) >= gpu_count() else "names a GPU twice"
            raise UserError(
                f"{asked} {cause}, but {there}, numbered from 0.\n"
                f"Use trainer.devices={min(len(set(devices)), gpu_count())}. {_SEE_DOCTOR}"
            )
    elif trainer.accelerator == "auto" and devices != 1:
        wanted = f"GPU {', '.join(map(str, devices))}" if isinstance(devices, list) else plural(devices, "GPU")
        processes = f", or trainer.accelerator=cpu for {devices} CPU processes" if isinstance(devices, int) else ""
        raise UserError(
            f"{asked} asks for {wanted}, but {why_no_gpu()}.\nUse trainer.devices=1{processes}. {_SEE_DOCTOR}"
        )
    elif isinstance(devices, list) or (accelerator == "mps" and devices != 1):
        raise UserError(f"{asked} picks CUDA GPUs, but trainer.accelerator is {accelerator}.\nUse trainer.devices=1.")
    return devices


def _checked_precision(asked: str | int, devices: list[torch.device]) -> str:
    if asked == "auto":
        return quickest_precision(devices)
    precision = _PRECISION_NAMES.get(str(asked), str(asked))
    device = min(devices, key=has_bfloat16)
    if precision == "16-mixed" and device.type == "cpu":
        other = ", or bf16-mixed, which this CPU has" if has_bfloat16(device) else ""
        raise UserError(
            f"trainer.precision={asked} needs a GPU, but this run is on the CPU.\nUse trainer.precision=32-true{other}."
        )
    if precision == "bf16-mixed" and not has_bfloat16(device):
        if device.type != "cpu":
            raise UserError(
                f"trainer.precision={asked} needs bfloat16, which {device} ({describe(device)}) lacks.\n"
                "Use trainer.precision=16-mixed, or 32-true."
            )
        terminal.warn("this CPU has no bfloat16 instructions, so bf16-mixed is emulated and slower than 32-true.")
    return precision


def _gpus() -> str:
    return "; ".join(dict.fromkeys(describe(torch.device("cuda", index)) for index in range(gpu_count())))


def describe_installation() -> str:
    hip, cuda, shared = torch.version.hip, torch.version.cuda, Path("/dev/shm")
    memory = f", {terminal.gib(shutil.disk_usage(shared).free)} of shared memory free" if shared.is_dir() else ""
    return (
        f"Python {platform.python_version()} on {platform.platform()} ({sys.executable})\n"
        f"Packages: {', '.join(map(_version, _PACKAGES))}\n"
        f"Extras: {', '.join(map(_version, _EXTRAS))}\n"
        f"PyTorch build: {f'ROCm {hip}' if hip else f'CUDA {cuda}' if cuda else 'without CUDA'}\n"
        f"Machine: {usable_cores()} usable cores{memory}"
    )


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} (not installed)"
