"""frcnn train"""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING

from frcnn.config.job import Job
from frcnn.config.settings import TrainSettings

if TYPE_CHECKING:
    from frcnn.datasets.dataset import Dataset
    from frcnn.hardware.cluster import Rendezvous
    from frcnn.runs.resuming import Plan
    from frcnn.training.parts import Parts
    from frcnn.training.summary import Run

HELP = """
Train a Faster R-CNN, validating as it goes. `python train.py` is the same command.

Usage: frcnn train [KEY=VALUE ...]

  data.root=DIR            what your labelling tool exported, or rounds [a,b]; without it, a generated demo
  data.batch_size=2        images per batch, over all devices together
  model=dinov2_lite        or resnet18_lite for quick inference, resnet50_fpn, resnet101_c4, ...
  optim=muon optim.lr=R    the optimiser (muon, adamw or sgd) and its rate
  experiment=NAME          a whole recipe
  trainer.accelerator=cpu  auto, cpu or gpu; trainer.devices=N for several
  trainer.max_epochs=N     or trainer.max_steps=N; trainer.max_time=DD:HH:MM:SS pauses the run
  trainer.budget=10m       size the run to finish within this time (also 90s, 2h)
  logger=tensorboard       or csv, mlflow, wandb, or a list [a,b]; docs/extending.md has callbacks and more
  ckpt_path=last           resume the latest run; also best, auto or a file
  weights=best             start a new run from the latest run's weights; also last, coco or a file
  runs_dir=runs run_dir=D  where run folders go; this run's folder

Examples:
  frcnn train trainer.accelerator=cpu
  frcnn train data.root=~/datasets/cells trainer.max_epochs=20
  frcnn train ckpt_path=last
  frcnn train -m optim.lr=1e-3,3e-4

`--cfg job` lists every key with its value, and docs/configuration.md explains them.
"""


def run(job: Job[TrainSettings], parts: "Parts | None" = None) -> "Run":
    """`parts` are the user's own objects, from a Python call."""
    from frcnn.runs.folder import MovingFolder
    from frcnn.training.parts import Parts
    from frcnn.training.preparation import prepared_run, run_on_each_rank
    from frcnn.training.summary import close_finished, close_run

    with prepared_run(job, parts or Parts()) as (plan, dataset, parts):
        if dataset is None:
            return close_finished(plan, parts.backbone)
        with MovingFolder(plan.run_dir) as folder:
            run_on_each_rank(functools.partial(train, plan, dataset, parts), plan)
            return close_run(folder.path, dataset, parts.backbone, suggest=job.swept is None)


def train(plan: "Plan", dataset: "Dataset", parts: "Parts", rank: int, rendezvous: "Rendezvous | None") -> None:
    """One rank's training, until the run has finished or is paused. After a signal it raises Interrupted."""
    from frcnn.runs.checkpoint import RunState
    from frcnn.training import trainer as training
    from frcnn.training.callbacks.stopping import StopRequests
    from frcnn.training.datamodule import DetectionDataModule
    from frcnn.training.module import DetectorModule
    from frcnn.training.weights import blank_model, new_model

    settings = training.expand_fast_dev_run(plan.settings)
    with training.training_process(settings, plan.run_dir) as folder:
        data = DetectionDataModule(settings=settings.data, dataset=dataset, transforms=parts.transforms)
        with nullcontext() if rendezvous is None else rendezvous.getting_ready():
            if plan.resume_from is None:
                model = new_model(settings, data.train, parts.backbone)
            else:
                model = blank_model(settings, data.train.classes, parts.backbone)
            state = RunState(
                config=settings.plain,
                requested=plan.requested,
                classes=list(data.train.classes),
                class_ids=list(data.train.class_ids),
            )
            module = (parts.module or DetectorModule)(state, model=model)
        stops = StopRequests(module, folder)
        callbacks = training.build_callbacks(module, plan, parts, folder, stops, is_first=rank == 0)
        with stops.handled(), training.build_loggers(settings, plan, parts, folder, state) as loggers:
            trainer = training.build_trainer(settings, dataset, callbacks, loggers)
            trainer.fit(module, datamodule=data, ckpt_path=plan.resume_from)
