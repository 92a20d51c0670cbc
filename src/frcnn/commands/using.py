"""What eval, predict and check share: loading the model that a job names, and choosing where its output goes."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn import shell
from frcnn.commands.rules import NULL, number, whole
from frcnn.dotted import Config
from frcnn.errors import UserError

if TYPE_CHECKING:
    from frcnn.inference.detector import Detector

TILING_RULES = {"tile": whole(32) | NULL, "tile_overlap": number(0, 0.9)}


def load_detector(file: Path, config: Config) -> Detector:
    import torch

    from frcnn.inference.detector import Detector
    from frcnn.inference.onnx_model import is_onnx
    from frcnn.ops.machine import keep_freed_memory, usable_cores
    from frcnn.training.devices import pick_device

    keep_freed_memory()
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    accelerator = config["trainer"]["accelerator"]
    # Whether PyTorch finds a GPU says nothing about ONNX Runtime.
    device = accelerator.replace("gpu", "cuda") if is_onnx(file) else pick_device(accelerator)
    return Detector.load(file, device=device, **config["model"])


def refuse_run_folder(out: Path, name: str) -> None:
    if (out / "checkpoints").is_dir() and (out / "config.yaml").is_file():
        raise UserError(
            f"out={out} is a run's folder, whose own report and scores must stay.\n"
            f"Use a folder of its own, such as {shell.join(shell.override('out', out / name))}"
        )


def output_folder(config: Config, name: str) -> Path:
    """`out`, or else the first of runs/NAME, runs/NAME-2, ... that is free."""
    if config["out"] is not None:
        return Path(config["out"])
    names = (f"{name}-{count}" if count > 1 else name for count in itertools.count(1))
    return next(folder for each in names if not (folder := Path(config["runs_dir"], each)).exists())
