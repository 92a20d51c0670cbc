"""frcnn train"""

from frcnn.cli.sweep_folder import add_to_record
from frcnn.config.job import Job
from frcnn.config.settings import TrainSettings
from frcnn.errors import Interrupted

HELP = """
Train a Faster R-CNN, validating as it goes. `python train.py` is the same command.

Usage: frcnn train [KEY=VALUE ...]

  data.root=DIR            what your labelling tool exported; without it, a generated demo
  data.batch_size=2        images per batch, over all devices together
  model=dinov2_lite        or resnet18_lite for quick inference, resnet50_fpn, resnet101_c4, ...
  optim=muon optim.lr=R    the optimiser (muon, adamw or sgd) and its rate
  experiment=NAME          a whole recipe
  trainer.accelerator=cpu  auto, cpu or gpu; trainer.devices=N for several
  trainer.max_epochs=N     or trainer.max_steps=N; trainer.max_time=DD:HH:MM:SS pauses the run
  trainer.budget=10m       size the run to finish within this time (also 90s, 2h)
  logger=tensorboard       or csv, mlflow, wandb, or a list [a,b]; docs/extending.md has callbacks and more
  ckpt_path=last           resume the latest run; also best, auto or a file
  weights=FILE             start a new run from these weights, or from coco
  runs_dir=runs run_dir=D  where run folders go; this run's folder

Examples:
  frcnn train trainer.accelerator=cpu
  frcnn train data.root=~/datasets/cells trainer.max_epochs=20
  frcnn train ckpt_path=last
  frcnn train -m optim.lr=1e-3,3e-4

`--cfg job` lists every key with its value, and docs/configuration.md explains them.
"""


def run(job: Job[TrainSettings]) -> float | None:
    """Returns the monitored figure of the best validation, for a sweeper to optimise."""
    from frcnn.api import train_job

    try:
        run = train_job(job)
    except Interrupted as stop:
        raise SystemExit(128 + stop.signal) from None
    monitor, metrics = job.settings.checkpoint.monitor, run.metrics if run.best else {}
    if job.record is not None:
        add_to_record(job.record, state=run.state, score=metrics.get(monitor), folder=str(run.folder.absolute()))
    return metrics.get(monitor)
