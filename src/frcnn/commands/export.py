"""frcnn export"""

from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings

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
              calibration_images (16) and val_images (500) limit the pictures; keep_float=[vit,roi] spares parts
  size        the short side that pictures are resized to; less is faster (default: the model's own)
  proposals   the boxes that the second stage examines; likewise
  threshold   the default to store with it: a number, {cat:0.3,dog:0.6} or per_class (default: the model's own)
  out         the file to write (default: beside the checkpoint)
  overwrite   true lets it replace a file that is not an earlier export
  model.max_detections, model.score_floor, model.nms_iou, model.test_flip   replace the checkpoint's own
"""


def run(job: Job[ExportSettings]) -> None:
    from frcnn.export.export import export

    export(job)
