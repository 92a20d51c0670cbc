"""The export formats: their files' names, and what of a checkpoint they may hold. Each is checked before it appears."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frcnn import terminal
from frcnn.config.code import OBJECT, TARGET
from frcnn.config.dotted import Config, updated, within
from frcnn.config.keys import CODE_KEYS, flatten, rules_of
from frcnn.errors import UserError
from frcnn.export.onnx_graph import checked_onnx
from frcnn.export.stock_torchvision import checked_state_dict, is_marked
from frcnn.files import write_file
from frcnn.inference.onnx_model import is_onnx
from frcnn.inference.pipeline import Pipeline
from frcnn.model.tensor_file import peek
from frcnn.runs.checkpoint import NOT_EXPORTED, Checkpoint, RunState, model_weights
from frcnn.runs.outputs import output_file

_SUFFIXES = {"onnx": ".onnx", "torchvision": ".torchvision.pth", "weights": ".weights.ckpt"}
_METADATA_BYTES = 1 << 20  # it comes last in an ONNX file
_KEPT_ENTRIES = ("state_dict", "frcnn", "epoch", "global_step", "pytorch-lightning_version")


def target_file(source: Path, out: str | None, kind: str, *, is_int8: bool) -> Path:
    if is_onnx(source):
        raise UserError(f"{source} is an export already.\nGive the checkpoint that it was made from as ckpt_path.")
    return output_file(out, source.with_name(source.stem + ".int8" * is_int8 + _SUFFIXES[kind]))


def check_suffix(target: Path, kind: str) -> None:
    """The name is how predict and Detector.load know the format."""
    if is_onnx(target) != (kind == "onnx"):
        others = "|".join(other for other in _SUFFIXES if other != kind)
        raise UserError(
            f"out={target} does not go with format={kind}: an ONNX file's name ends in .onnx, and no other's does.\n"
            f"Use a name such as {target.stem}{_SUFFIXES[kind]}, or format={others}."
        )


def is_export(file: Path) -> bool:
    """Whether `frcnn export` wrote a file."""
    if is_onnx(file):
        with file.open("rb") as stream:
            stream.seek(max(0, file.stat().st_size - _METADATA_BYTES))
            return b"frcnn_version" in stream.read()
    content = peek(file)
    return content.keys() <= set(_KEPT_ENTRIES) if "frcnn" in content else is_marked(content)


def shareable(checkpoint: Checkpoint) -> Checkpoint:
    """What an export is made from: nothing of the optimiser, the loggers or the user's machine."""
    state = RunState.of(checkpoint)
    config = _shareable_settings(state.config)
    if requested := state.requested:
        choices = {group: name for group, name in requested.get("choices", {}).items() if group in ("model", "optim")}
        requested = {"choices": choices, "chosen": [key for key in requested["chosen"] if key in flatten(config)]}
    state = replace(state, config=config, requested=requested, logger_runs={})
    return {name: checkpoint[name] for name in _KEPT_ENTRIES if name in checkpoint} | {"frcnn": state.state_dict()}


def _shareable_settings(config: Config) -> Config:
    """Only keys that we declare, and of those neither code nor paths."""
    rules, flat = rules_of("train"), flatten(config)
    kept: Config = {}
    for key, value in flat.items():
        if key == "model.backbone" and isinstance(value, dict):  # an argument that is text may be a path or a token
            kept[key] = {name: item if _is_plain(name, item) else NOT_EXPORTED for name, item in value.items()}
        elif key == "model.pretrained":
            kept[key] = bool(value)
        elif key == "model.backbone" or (key in rules and not within(key, *CODE_KEYS)):
            is_place = rules[key].is_path or (key in ("data.download", "data.classes") and isinstance(value, str))
            kept[key] = None if is_place else value
    # Left empty, these would mean the demo's data and a start from scratch.
    if any(flat.get(f"data.{key}") for key in ("root", "train", "val", "test")):
        kept["data.root"] = NOT_EXPORTED
    if flat.get("weights"):
        kept["weights"] = NOT_EXPORTED
    return updated({}, kept)


def _is_plain(name: str, argument: Any) -> bool:
    return name in (TARGET, OBJECT) or isinstance(argument, int | float | None)


def write_export(checkpoint: Checkpoint, file: Path, kind: str, backbone: nn.Module | None) -> None:
    if kind == "onnx":
        model, report = checked_onnx(checkpoint, backbone, for_int8=False)
        content = model.SerializeToString()
    elif kind == "torchvision":
        weights, report = checked_state_dict(checkpoint, file, backbone)
        content = _saved(weights)
    else:
        content = _saved(checkpoint)
        Pipeline.from_checkpoint(torch.load(io.BytesIO(content), weights_only=True), backbone)
        count = sum(tensor.numel() for tensor in model_weights(checkpoint).values())
        report = (
            f"Checked that its {count / 1e6:.1f} million weights load. It serves predict, eval, export and weights=, "
            "but a run cannot resume from it."
        )
    write_file(file, content)
    terminal.say(report)


def warn_of_tiles(tile: int | None, kind: str) -> None:
    if tile and kind != "weights":
        ours = " `frcnn predict` and frcnn.Detector do that by themselves." if kind == "onnx" else ""
        terminal.warn(
            f"this model was trained on tiles, and the export looks at one. Cut each image into squares of {tile} px "
            "that overlap by an eighth, run each, add its corner to its boxes, and merge them by NMS within each "
            f"class.{ours}"
        )


def _saved(content: Any) -> bytes:
    buffer = io.BytesIO()  # given a file, PyTorch would store its name
    torch.save(content, buffer)
    return buffer.getvalue()
