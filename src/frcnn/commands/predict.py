"""frcnn predict"""

from pathlib import Path

from frcnn import shell, terminal
from frcnn.config.job import Job
from frcnn.config.settings import PredictSettings
from frcnn.errors import UserError

HELP = """
Detect objects in images or video. Writes predictions.jsonl, and drawn copies under drawn/.

Examples:
  frcnn predict ckpt_path=best source=photos out=found
  frcnn predict ckpt_path=model.onnx source=clip.mp4 threshold=0.8
  frcnn predict ckpt_path=best 'source=photos/**/*.jpg' labels=voc
  frcnn predict ckpt_path=best source=aerial.tif tile=640
  frcnn predict ckpt_path=best source=rtsp://user:password@camera/stream track=true 'classes=[car,bus]'

Keys:
  ckpt_path       best, last, a checkpoint or an .onnx file; runs_dir and run_dir say where to look
  source          an image, a video, a folder tree, a glob, an address, a list [a,b] of these, or a camera's index
  out             the folder to write (default: a new one, runs/predict)
  overwrite       true lets it replace files in out that frcnn did not write, and labels
  threshold       the lowest score to keep (default: the model's own, chosen in validation);
                  also by class, as {cat:0.3,dog:0.6}, or per_class for each class's best
  draw            false writes no drawings
  labels          coco, voc, yolo, labelstudio or labelme: also write a dataset to correct in a labelling tool;
                  an image that has labels of your own keeps those
  agnostic_nms    true keeps only the best of overlapping boxes, whatever their classes (default: true with labels)
  every_n_frames  of a video, look at every Nth frame only
  classes         keep only these, as in 'classes=[cat,dog]'
  track           true gives each detection an id across frames, and counts each object once
  retries         how often a lost connection is tried again (5)
  size, proposals the input's short side and the boxes examined; less is faster (default: the model's own)
  batch_size      images in one pass (default: 8 on a GPU, else 1)
  tile            search in squares of this many pixels, or 0 for none (the model's own); also tile_overlap
  trainer.accelerator   auto, cpu or gpu
  model.max_detections, model.score_floor, model.nms_iou, model.test_flip   replace the checkpoint's own
"""


def run(job: Job[PredictSettings]) -> None:
    from frcnn.inference.loading import load_detector
    from frcnn.inference.outputs import PredictionWriter, earlier_outputs
    from frcnn.inference.sources import find_sources
    from frcnn.reporting.summary import describe_threshold
    from frcnn.runs.description import announced_checkpoint
    from frcnn.runs.outputs import output_folder

    settings = job.settings
    if settings.source is None:
        raise UserError(
            "no source is given.\nAdd source=PATH for an image, a video or a folder, or source=0 for a camera."
        )
    out = output_folder(settings, "predict")
    patterns = settings.source if isinstance(settings.source, list) else [settings.source]
    sources = find_sources(patterns, leave_out=earlier_outputs)
    file = announced_checkpoint(settings, job.run_keys)
    out.guard.add_inputs([file, *(source.place for source in sources if isinstance(source.place, Path))])

    detector = load_detector(file, settings)
    detector.batch_size = settings.batch_size or detector.batch_size
    threshold, floor = detector.card.chosen_threshold(settings.threshold), detector.card.score_floor
    options = detector.check_options(
        threshold=threshold, classes=settings.classes, tile=settings.tile, tile_overlap=settings.tile_overlap
    )
    stream = detector.open_stream(
        sources, options, every_n_frames=settings.every_n_frames, retries=settings.retries, track=settings.track
    )
    outputs = PredictionWriter(out, sources, detector.card, draw=settings.draw, labels=settings.labels, checkpoint=file)

    terminal.say(f"Detecting with {shell.short_path(file)} at {describe_threshold(threshold)}.")
    if any(0 < each < floor for each in options.thresholds.tolist()):
        terminal.warn(f"this model gives no scores below {floor}; model.score_floor changes that.")
    outputs.write(stream.results_with_progress(), depth=detector.batch_size + 1)
    stream.check_complete()
