"""What a run of ours logs beyond the module's own figures: throughput, scores by class and a few validation images."""

from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_pil_image
from frcnn.errors import Stopped
from frcnn.evaluation.thresholds import by_label
from frcnn.hardware.resources import peak_memory
from frcnn.reporting.drawing import class_colour, draw_boxes
from frcnn.training.callbacks.progress import Throughput
from frcnn.training.loggers import log_validation, send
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
            figures |= {"peak_memory_gb": memory / 1e9} if memory else {}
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
        class_aps = {name: row["AP"] for name, row in scores.metrics["per_class"].items()}
        viewers = [_shows_images(logger) for logger in trainer.loggers]
        count = min(len(catalog), _PICTURES) if any(viewers) else 0
        indices = np.linspace(0, len(catalog) - 1, count, dtype=int).tolist()
        images = [_picture(catalog, index, scores) for index in indices]
        for logger, is_viewer in zip(trainer.loggers, viewers, strict=True):
            send(logger, partial(log_validation, class_aps=class_aps, images=images if is_viewer else [], step=step))


def _shows_images(logger: Any) -> bool:
    """They are not queued for a logger that has stalled, where they would fill the memory."""
    return isinstance(logger, TensorBoardLogger | WandbLogger) and not getattr(logger, "is_stalled", False)


def _picture(catalog: Catalog, index: int, scores: Scores) -> Image.Image:
    results = scores.results
    height, width = catalog.sizes[index].tolist()
    scale = min(_PICTURE_SIDE / max(height, width), 4)
    size = (max(1, round(height * scale)), max(1, round(width * scale)))
    picture = read_pil_image(catalog.path(index), at_least=size, pixel_range=catalog.pixel_range)
    found = results.select(
        (results.images == index) & (results.scores >= by_label(scores.threshold, catalog.classes)[results.labels])
    )
    found = found.best_first().select(np.arange(min(len(found), _BOXES)))
    names = [catalog.classes[label] for label in found.labels]
    picture = picture.resize(size[::-1])
    return draw_boxes(picture, found.boxes * scale, names, found.scores, colours=[*map(class_colour, found.labels)])
