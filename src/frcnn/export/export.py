"""The work of `frcnn export`."""

from pathlib import Path

from torch import nn

from frcnn import shell, terminal
from frcnn.config.dotted import within
from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings
from frcnn.errors import UserError
from frcnn.export import formats, int8
from frcnn.inference.card import Card
from frcnn.inference.loading import backbone_of
from frcnn.inference.onnx_model import is_onnx
from frcnn.inference.pipeline import with_settings
from frcnn.runs.checkpoint import read_checkpoint
from frcnn.runs.description import announced_checkpoint
from frcnn.runs.outputs import Guard, output_file

_SUFFIXES = {"onnx": ".onnx", "torchvision": ".torchvision.pth", "weights": ".weights.ckpt"}


def export(job: Job[ExportSettings], backbone: nn.Module | None = None) -> Path:
    source, kind = announced_checkpoint(job.settings, job.run_keys), job.settings.format
    is_int8 = job.settings.precision == "int8"
    _check_precision(job)
    target = _target(source, ".int8" * is_int8 + _SUFFIXES[kind], job.settings.out)
    checkpoint = with_settings(read_checkpoint(source), job.settings.model_changes)
    threshold = Card.from_checkpoint(checkpoint).chosen_threshold(job.settings.threshold)
    if job.settings.threshold is not None:
        checkpoint["frcnn"]["threshold"] = threshold
    backbone = backbone_of(source, job.settings.backbone) if backbone is None else backbone
    guard = Guard(overwrite=job.settings.overwrite)
    guard.add_inputs([source])
    pictures = int8.open_pictures(job, source, Card.from_checkpoint(checkpoint), guard) if is_int8 else None
    guard.check(target, lambda file: formats.is_export(file, checkpoint, backbone))
    _check_name(target, source, kind)
    terminal.say(f"Exporting {shell.short_path(source)} as {kind}, with threshold {shell.literal(threshold)} ...")
    write = {"onnx": formats.export_onnx, "torchvision": formats.export_torchvision, "weights": formats.export_weights}
    if pictures is None:
        terminal.say(write[kind](checkpoint, target, backbone))
    else:
        int8.export_int8(checkpoint, target, backbone, pictures, job.settings.keep_float)
    if (tile := Card.from_checkpoint(checkpoint).tile) and kind != "weights":
        ours = " `frcnn predict` and frcnn.Detector do that by themselves." if kind == "onnx" else ""
        terminal.warn(
            f"this model was trained on tiles, and the export looks at one. Cut each picture into squares of {tile} px "
            "that overlap by an eighth, run each, add its corner to its boxes, and merge them by NMS within each "
            f"class.{ours}"
        )
    terminal.say(f"Wrote {shell.short_path(target)} ({target.stat().st_size / 1e6:.1f} MB).")
    return target


def _check_precision(job: Job[ExportSettings]) -> None:
    if job.settings.precision == "int8":
        if job.settings.format != "onnx":
            raise UserError(f"format={job.settings.format} has no precision=int8.\nUse format=onnx.")
    elif unused := [key for key in job.given if within(key, "data", "calibration_images", "val_images", "keep_float")]:
        raise UserError(f"{unused[0]} is for quantising.\nAdd precision=int8, or leave it out.")


def _target(source: Path, suffix: str, out: str | None) -> Path:
    if is_onnx(source):
        raise UserError(f"{source} is an export already.\nGive the checkpoint that it was made from as ckpt_path.")
    return output_file(out, source.with_name(source.stem + suffix))


def _check_name(target: Path, source: Path, kind: str) -> None:
    usual = source.stem + _SUFFIXES[kind]
    if is_onnx(target) != (kind == "onnx"):  # the name is how predict and Detector.load know the format
        raise UserError(
            f"out={target} does not go with format={kind}: an ONNX file's name ends in .onnx, and no other's does.\n"
            f"Use a name such as {usual}, or format={'|'.join(other for other in _SUFFIXES if other != kind)}."
        )
