"""What a run of ours logs beyond the module's own figures: throughput, scores by class and a few validation images."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_picture
from frcnn.errors import Stopped
from frcnn.evaluation.thresholds import by_label
from frcnn.hardware.resources import peak_memory
from frcnn.reporting.drawing import draw_boxes
from frcnn.training.callbacks.throughput import Throughput
from frcnn.training.loggers import class_tag
from frcnn.training.module import DetectorModule
from frcnn.training.validation import Scores

_STEP_FIGURES = ("train/", "throughput/", "epoch")
_PICTURES = 4
_PICTURE_SIDE = 512
_BOXES = 40  # in a picture


class Tracking(Callback):
    def __init__(self, module: DetectorModule, throughput: Throughput) -> None:
        self._module, self._throughput = module, throughput

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._is_due(trainer):
            throughput, memory = self._throughput, peak_memory(self._module.device)
            figures = {"images_per_second": throughput.images_per_second, "data_wait_share": throughput.waiting_share}
            figures |= {"peak_memory_gb": memory / 2**30} if memory else {}
            for name, value in figures.items():
                self._module.log(f"throughput/{name}", torch.tensor(value, device="cpu"))

    def on_exception(self, trainer: Trainer, _: Any, exception: BaseException) -> None:
        """Lightning logs a step after the callbacks, so it misses the one at which a run saves and stops."""
        if isinstance(exception, Stopped) and exception.after_batch and self._is_due(trainer):
            latest = trainer.logged_metrics
            figures = {name: float(latest[name]) for name in latest if name.startswith(_STEP_FIGURES)}
            for logger in trainer.loggers:
                logger.log_metrics(figures, trainer.global_step)

    def _is_due(self, trainer: Trainer) -> bool:
        return trainer.should_stop or trainer.global_step % self._module.settings.trainer.log_every_n_steps == 0

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        scores, catalog, step = self._module.scores, self._module.data.val, trainer.global_step
        assert scores is not None
        assert catalog is not None
        by_class = [
            (number, name, row["AP"]) for number, (name, row) in enumerate(scores.metrics["per_class"].items(), 1)
        ]
        shows_pictures = any(isinstance(logger, TensorBoardLogger | WandbLogger) for logger in trainer.loggers)
        indices = np.linspace(0, len(catalog) - 1, min(len(catalog), _PICTURES) * shows_pictures, dtype=int).tolist()
        pictures = [_picture(catalog, index, scores) for index in indices]
        for logger in trainer.loggers:
            tags = {class_tag(logger, name, number): ap for number, name, ap in by_class if ap is not None}
            logger.log_metrics({f"val_AP_by_class/{tag}": ap for tag, ap in tags.items()}, step)
            if isinstance(logger, TensorBoardLogger):
                for number, picture in enumerate(pictures):
                    logger.experiment.add_image(f"val_images/{number}", np.asarray(picture), step, dataformats="HWC")
            elif isinstance(logger, WandbLogger):
                logger.log_image("val_images", list(pictures), step)
            logger.save()


def _picture(catalog: Catalog, index: int, scores: Scores) -> Image.Image:
    results = scores.results
    height, width = catalog.sizes[index].tolist()
    scale = min(_PICTURE_SIDE / max(height, width), 4)
    size = (max(1, round(height * scale)), max(1, round(width * scale)))
    picture = read_picture(catalog.path(index), at_least=size, pixel_range=catalog.pixel_range)
    found = results.select(
        (results.images == index) & (results.scores >= by_label(scores.threshold, catalog.classes)[results.labels])
    )
    found = found.best_first().select(np.arange(min(len(found), _BOXES)))
    names = [catalog.classes[label] for label in found.labels]
    picture = picture.resize(size[::-1])
    return draw_boxes(picture, found.boxes * scale, names, found.scores, classes=catalog.classes)
