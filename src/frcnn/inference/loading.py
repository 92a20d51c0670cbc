"""Loading the model that a command names, with the user's own backbone if it has one."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from frcnn.config.code import TARGET, instantiate, is_code
from frcnn.config.dotted import Config, lookup
from frcnn.config.settings import RunsModel
from frcnn.hardware.devices import pick_device
from frcnn.inference.detector import Detector
from frcnn.inference.onnx_model import is_onnx
from frcnn.model.assembly import SeededDraws
from frcnn.model.tensor_file import peek
from frcnn.ops.machine import keep_freed_memory, usable_cores
from frcnn.runs.trust import check_backbone


def tune_process() -> None:
    """Settings for a whole process, which are a command's to make and not a library's."""
    keep_freed_memory()
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))


def load_detector(file: Path, settings: RunsModel, backbone: nn.Module | None = None) -> Detector:
    tune_process()
    accelerator = settings.trainer.accelerator
    options: Config = settings.model_changes | {"agnostic_nms": settings.uses_agnostic_nms}
    if is_onnx(file):  # whether PyTorch finds a GPU says nothing about ONNX Runtime
        return Detector.load(file, device=accelerator.replace("gpu", "cuda"), **options)
    backbone = backbone_of(file, settings.backbone) if backbone is None else backbone
    return Detector.load(file, device=pick_device(accelerator), backbone=backbone, **options)


def backbone_of(checkpoint: Path, given: Config | None) -> nn.Module | None:
    """The one that the command names, or else the one that this user named for its run."""
    if given is not None:
        with SeededDraws(0):
            return instantiate("backbone", given, nn.Module)
    saved = lookup(peek(checkpoint), "frcnn.config.model.backbone")
    if not (is_code(saved) and TARGET in saved):
        return None
    check_backbone(checkpoint, saved)
    with SeededDraws(0):
        return own_backbone(saved)


def own_backbone(setting: Any) -> nn.Module | None:
    """None if `model.backbone` is the name of a network that we know."""
    return None if isinstance(setting, str) else instantiate("model.backbone", setting, nn.Module)
