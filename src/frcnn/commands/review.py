"""frcnn review"""

from frcnn import terminal
from frcnn.config.job import Job
from frcnn.config.settings import ReviewSettings
from frcnn.errors import Interrupted

HELP = """
Rank the labels that are most likely wrong: objects without a label, wrong classes, badly placed boxes, and labels on
nothing. Your own files are only read.

Examples:
  frcnn review ckpt_path=best split=val out=reviewed
  frcnn review data.root=my/data folds=3
  frcnn review ckpt_path=best labels=coco top=10

Keys:
  ckpt_path    the model that judges: best, last or a file. It should not have been trained on the split
  detections   a results file that judges instead
  folds        train this many models instead, so that each picture is judged by one that never saw it.
               Training's keys apply to them. The same command resumes
  split        val, test or train (default: val; train with folds)
  data.*       other data than the checkpoint's own, named as for training
  out          the folder for suspects.jsonl, report.html and metrics.json (default: a new one, runs/review)
  labels       coco, voc or yolo: also write a copy of the dataset, with the first `top` suggestions applied (20)
  overwrite    true lets it replace files in out that frcnn did not write, and labels
  tile, tile_overlap, trainer.accelerator, model.*   as in `frcnn eval`
"""


def run(job: Job[ReviewSettings]) -> None:
    from frcnn.training.parts import Parts
    from frcnn.training.review import review

    try:
        review(job, Parts())
    except Interrupted as stop:
        terminal.say("To go on with the review instead, repeat its command: that resumes this fold too.")
        raise SystemExit(128 + stop.signal) from None
