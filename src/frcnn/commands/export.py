"""frcnn export"""

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn import shell, terminal
from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings

if TYPE_CHECKING:
    from torch import nn

HELP = """
Write a trained model for use elsewhere, and check that it gives the same detections.

Examples:
  frcnn export ckpt_path=best out=model.onnx
  frcnn export ckpt_path=best precision=int8 out=fast.onnx
  frcnn export ckpt_path=best format=weights out=small.ckpt
  frcnn export ckpt_path=best format=torchvision out=model.pth

Keys:
  ckpt_path   best, last or a file; runs_dir and run_dir say where to look
  format      onnx (default): one graph from an image of any size to boxes, scores and labels
              weights: a small checkpoint without the optimiser's state
              torchvision: a state dict for stock torchvision, for the _fpn models
  precision   fp32 (default), or int8: faster on a CPU. It is calibrated and scored on the model's own data, or data.*
              calibration_images (16) and val_images (500) limit the images; keep_float=[vit,roi] spares parts
  size        the short side that images are resized to; less is faster (default: the model's own)
  proposals   the boxes that the second stage examines; likewise
  threshold   the default to store with it: a number, {cat:0.3,dog:0.6} or per_class (default: the model's own)
  out         the file to write (default: beside the checkpoint)
  overwrite   true lets it replace a file that is not an earlier export
  model.max_detections, model.score_floor, model.nms_iou, model.test_flip   replace the checkpoint's own
"""

_ONE_AT_A_TIME = threading.Lock()  # PyTorch's ONNX exporter keeps its state in globals


def run(job: Job[ExportSettings], backbone: "nn.Module | None" = None) -> Path:
    from frcnn.export import formats, int8
    from frcnn.inference.loading import backbone_of
    from frcnn.inference.model_card import ModelCard
    from frcnn.inference.pipeline import with_settings
    from frcnn.reporting.summary import describe_threshold
    from frcnn.runs.checkpoint import read_checkpoint
    from frcnn.runs.description import announced_checkpoint
    from frcnn.runs.outputs import Guard

    settings = job.settings
    source, kind, is_int8 = announced_checkpoint(settings, job.run_keys), settings.format, settings.precision == "int8"
    int8.check_settings(job)
    target = formats.target_file(source, settings.out, kind, is_int8=is_int8)
    checkpoint = formats.shareable(with_settings(read_checkpoint(source), settings.model_changes))
    card = ModelCard.from_checkpoint(checkpoint)
    checkpoint["frcnn"]["threshold"] = threshold = card.chosen_threshold(settings.threshold)
    backbone = backbone_of(source, settings.backbone) if backbone is None else backbone
    guard = Guard(overwrite=settings.overwrite)
    guard.add_inputs([source])
    data = int8.open_int8_data(job, source, card, guard) if is_int8 else None

    with _ONE_AT_A_TIME:
        guard.check(target, formats.is_export)
        formats.check_suffix(target, kind)
        terminal.say(f"Exporting {shell.short_path(source)} as {kind}, with {describe_threshold(threshold)} ...")
        if data is None:
            formats.write_export(checkpoint, target, kind, backbone)
        else:
            int8.export_int8(checkpoint, target, backbone, data, settings.keep_float)
    formats.warn_of_tiles(card.tile, kind)
    terminal.say(f"Wrote {shell.short_path(target)} ({target.stat().st_size / 1e6:.1f} MB).")
    return target
