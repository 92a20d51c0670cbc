"""The LightningModule. It is complete under a stock Trainer: schedule, average, scores and resuming are all here."""

import math
import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from frcnn.config.composing import merged
from frcnn.config.settings import TrainSettings
from frcnn.data.loader import Batch
from frcnn.data.padded import PaddedBatch
from frcnn.data.sampler import Cursor, TrainBatches
from frcnn.data.samples import Sample
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.inspection import pack_keys
from frcnn.errors import UserError
from frcnn.files import user_cache
from frcnn.hardware import ranks
from frcnn.inference.detector import Detector
from frcnn.inference.model_card import ModelCard
from frcnn.inference.pipeline import Pipeline, build_resize, detect_within_memory
from frcnn.inference.prediction import Prediction
from frcnn.model.detector import FasterRCNN
from frcnn.model.feature_store import FeatureStore
from frcnn.model.padding import Buckets
from frcnn.model.pretrained_heads import known_share
from frcnn.model.structures import Detections, Piece
from frcnn.runs.checkpoint import Checkpoint, RunState, as_checkpoint, read_checkpoint
from frcnn.training import resume
from frcnn.training.datamodule import DetectionDataModule, Inputs
from frcnn.training.ema import new_average, update_average
from frcnn.training.loggers import log_settings
from frcnn.training.losses import Step, UnreadLosses, divergence, mean_over_ranks
from frcnn.training.module_keys import ModuleKeys, pack_model_state, unpack_model_state
from frcnn.training.optim import (
    RunLength,
    build_optimizer,
    clip_gradient_norm,
    is_fused,
    learning_rate,
    scale_rates,
    set_rate,
)
from frcnn.training.validation import Scores, Validated, score_pass, validations_since_gain

_RECENT_BATCHES = 20


class DetectorModule(LightningModule):
    """A Faster R-CNN, to be fitted to a DetectionDataModule. It takes the command line's keys, dotted or nested.

    >>> DetectorModule(model="resnet18_lite", optim={"lr": 3e-4})

    Given keys, it builds `model` once the data or a checkpoint tells the classes. `frcnn train` passes a run's state
    and the finished model instead. A subclass overrides `losses` or `configure_optimizers`, and calls `super()` in any
    other hook.
    """

    model: FasterRCNN
    average: FasterRCNN | None

    def __init__(
        self,
        settings: Mapping[str, Any] | RunState | None = None,
        *,
        backbone: nn.Module | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        self._keys: ModuleKeys | None = None  # None under `frcnn train`
        if isinstance(settings, RunState):
            self.state = settings
            self._set_model(keys["model"])
        else:
            self._keys = ModuleKeys(merged(settings, keys), backbone)
            self.state = self._keys.new_state()
        self.latest: Step | None = None
        self.recent_losses: deque[dict[str, float]] = deque(maxlen=_RECENT_BATCHES)  # of those that have been read
        self.scores: Scores | None = None  # of the latest validation or test
        self.store: FeatureStore | None = None
        self.resumed_at: int | None = None  # the step
        self._stage: str | None = None
        self._batches: TrainBatches | None = None  # of the latest fit
        self._generator: torch.Generator | None = None
        self._unread = UnreadLosses()
        self._averaged_step = 0
        self._peak_rate = 0.0
        self._validated: list[Validated] = []

    # What a subclass may replace

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """The terms whose sum is minimised. Each is logged as train/NAME."""
        if isinstance(batch := self._padded_if_static(batch), PaddedBatch):
            return self.model.losses(batch.inputs, generator=self._generator)
        images, targets = [sample.image for sample in batch], [sample.target for sample in batch]
        return self.model.losses(images, targets, [sample.pieces for sample in batch], generator=self._generator)

    def configure_optimizers(self) -> Any:
        """The schedule scales each group's rate, unless a subclass returns a scheduler too."""
        fused = self.device.type in ("cpu", "cuda")
        added = [pair for pair in self.named_parameters() if resume.is_added(pair[0])]
        share = known_share(self.settings.model.plain, self.classes)
        return build_optimizer(self.model, self.settings.optim, fused=fused, known_share=share, added=added)

    # The model

    @property
    def settings(self) -> TrainSettings:
        return TrainSettings(self.state.config)

    @settings.setter
    def settings(self, settings: TrainSettings) -> None:
        self.state.config = settings.plain

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.state.classes)

    @property
    def inputs(self) -> Inputs:
        """The DataModule asks for this when it makes a loader."""
        with_pieces, card = self._predictor.vit is not None, ModelCard.from_state(self.state)
        resize, with_loss = build_resize(self.settings.model), self.settings.validation.loss
        return Inputs(resize, card.tile, card.pixel_range, with_pieces, self.settings.seed, with_loss, self.buckets)

    @property
    def buckets(self) -> Buckets | None:
        """The shapes of the static step; None for the dynamic one."""
        static, model = self.settings.trainer.static_shapes, self.settings.model
        if static == "auto":
            static = (self._trainer.strategy.root_device if self._trainer else self.device).type == "cuda"
        return Buckets(model.min_size, model.max_size, self.model.preprocess.multiple) if static else None

    def detector(self) -> Detector:
        """Detects with this module's weights, or their average, on this module's device."""
        return Detector(Pipeline(self._predictor, build_resize(self.settings.model)), ModelCard.from_state(self.state))

    def _set_model(self, model: FasterRCNN) -> None:
        self.model = model
        self.average = None if self.settings.ema.decay is None else new_average(model)

    @property
    def _predictor(self) -> FasterRCNN:
        if not self.classes:
            raise UserError("this DetectorModule has no weights yet.\nFit it, pass ckpt_path, or give it weights=FILE.")
        return self.model if self.average is None else self.average

    # Setting up

    @property
    def data(self) -> DetectionDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DetectionDataModule):
            raise UserError(
                "a DetectorModule takes its classes, input size and batches from a frcnn.DetectionDataModule.\n"
                "Pass one as datamodule=; frcnn.Annotations makes its splits from labels in memory."
            )
        return data

    def setup(self, stage: str) -> None:
        self._stage, self.latest, self.resumed_at = stage, None, None
        self._unread = UnreadLosses()
        self.recent_losses.clear()
        needs_model = not self.classes and (stage == "fit" or self.settings.weights is not None)
        if self._keys is not None and (needs_model or stage == "fit"):
            self._keys.add_trainer_settings(self.state, self.trainer, self.data.settings)
            if needs_model:
                model = self._keys.model_for_data(self.state, self.data.train, speaks=self.trainer.is_global_zero)
                self._set_model(model)
        if stage == "fit":
            self._averaged_step = self.global_step
            if not self.global_step:
                self.state.history, self.state.losses = [], (0.0, 0)

    def on_fit_start(self) -> None:
        if not self.automatic_optimization or len(self.trainer.optimizers) != 1:
            raise UserError(
                "a DetectorModule has one optimiser, which Lightning steps.\nUse parameter groups for more rates."
            )
        if (classes := self.data.train.classes) != self.classes:
            raise UserError(
                f"the data's classes ({', '.join(classes)}) are not the model's ({', '.join(self.classes)}).\n"
                "Start from its weights instead, with DetectorModule(weights=CHECKPOINT)."
            )
        self._batches = self.data.batches
        dataset = self.data.dataset
        self.state.data_fingerprint = {name: split.fingerprint() for name, split in dataset.splits.items()}
        self.state.leak = str(dataset.leaks["val"]) if "val" in dataset.leaks else None
        self.state.trained_on = pack_keys(dataset.image_keys["train"], dataset.trained_on_before)
        self.state.validated_on = pack_keys(dataset.image_keys.get("val", ()))
        self._peak_rate = scale_rates(self.trainer.optimizers[0], self.settings.optim.lr)
        if self.device.type == "cpu":
            self._open_feature_store()  # a GPU computes features quicker than it reads them
            ranks.add_gradients_in_rank_order(self.trainer.strategy.model)

    def _open_feature_store(self) -> None:
        vit, cache = self.model.vit, self.settings.cache
        if vit is None or not vit.is_frozen:
            return
        if cache.max_gb:
            folder = Path(cache.dir or user_cache() / "features")
            vit.feature_cache = self.store = FeatureStore(folder, limit=int(cache.max_gb * 1e9), vit=vit)
        else:  # still a picture at a time, so that the store changes no bit
            vit.feature_cache = lambda picture, compute: compute(picture)

    def teardown(self, stage: str) -> None:
        self._stage = None
        if self.classes and self.model.vit is not None:
            self.model.vit.feature_cache = None

    # Training

    @property
    def length(self) -> RunLength:
        return RunLength(batches=self.data.batches, trainer=self.settings.trainer)

    @property
    def between_steps(self) -> bool:
        """No gradient is half accumulated, so a checkpoint would resume exactly."""
        return self.latest is None or self.global_step >= self.latest.number

    def on_train_start(self) -> None:
        self._set_rate()
        if self.trainer.is_global_zero:
            log_settings(self.trainer.loggers, self.settings, self.global_step)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """The cursor moves here, since the callbacks that may save come before the module at a batch's end."""
        batches = self.data.batches
        resume.align_logging_interval(self.trainer)
        self._seed(self.global_rank, batches.cursor.epoch, batches.cursor.images)
        rate = self._set_rate(on_device=self._defers_reading)
        self.latest = Step(
            self.global_step + 1, batches.cursor, batches.next_batch_images, batches.rank_weights(), rate, {}
        )
        batches.advance()

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        step, losses = self.latest, self.losses(self._padded_if_static(batch))
        assert step is not None, "a subclass's on_train_batch_start must call super()"
        terms = torch.stack([loss.float().reshape(()) for loss in losses.values()])
        self._unread.add(step, list(losses), self.data.flags.gather_with(terms.detach()))
        if not self._defers_reading or self._is_shown(step):
            self.log_losses()  # before the backward pass is queued, so it waits for little
        # The poison reaches every gradient, which makes float16's loss scaler skip the step too.
        weight, poison = step.rank_weights[self.global_rank], self._poison
        return terms.sum() * (weight if poison is None else weight + poison)

    def _padded_if_static(self, batch: Batch) -> Batch:
        buckets = self.buckets
        return batch if buckets is None or isinstance(batch, PaddedBatch) else PaddedBatch.of(batch, buckets)

    @property
    def _defers_reading(self) -> bool:
        """Only an optimiser that can skip steps on the device may step before the loss is known to be finite."""
        return self.buckets is not None and is_fused(self.trainer.optimizers[0])

    @property
    def _poison(self) -> Tensor | None:
        return self._unread.poison if self._defers_reading else None

    def _is_shown(self, step: Step) -> bool:
        """Whether it is logged, or is the first of a fit or the last of an epoch, which get a line of progress."""
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_logged = interval > 0 and step.number % interval == 0
        return is_logged or not self.recent_losses or not self.data.batches.images_left

    def read_losses(self) -> None:
        """Bring the unread losses to the host, and raise at the first that is not finite. All ranks do so together."""
        for step, by_rank in self._unread.read():
            for rank, terms in enumerate(by_rank):
                if broken := [f"{name} = {value}" for name, value in terms.items() if not math.isfinite(value)]:
                    raise divergence(step, f"the loss ({', '.join(broken)}) is", self.data, self.settings, rank)
            step.losses.update(mean_over_ranks(by_rank, step.rank_weights))
            self.state.losses = (self.state.losses[0] + sum(step.losses.values()), self.state.losses[1] + 1)
            self.recent_losses.append(step.losses)

    def log_losses(self) -> None:
        """The latest batch's, as the mean over ranks."""
        self.read_losses()
        if (step := self.latest) is None or not step.losses:
            return
        figures = {"loss": sum(step.losses.values()), **step.losses, "lr": step.rate}
        figures = {f"train/{name}": value for name, value in figures.items()}
        for name, value in (figures | {"step": step.number, "epoch": self.current_epoch}).items():
            on_cpu = torch.tensor(float(value), device="cpu")  # Lightning would copy a float to the GPU, and wait
            self.log(name, on_cpu, prog_bar=name == "train/loss")

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """From a loss that is not finite until it is read, a fused optimiser skips its steps."""
        own: Any = self.trainer.optimizers[0]
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)

        def closure() -> Any:
            loss = optimizer_closure() if optimizer_closure else None
            if scaler is not None and is_fused(own):
                scaler.unscale_(own)  # Lightning leaves that to a fused optimiser, which is too late for clipping
            elif self._poison is not None:
                own.found_inf = self._poison.isnan().float()
            return loss

        try:
            super().optimizer_step(epoch, batch_idx, optimizer, closure)
        finally:
            vars(own).pop("found_inf", None)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning's own clipping refuses a fused optimiser in mixed precision."""
        limit = self.settings.trainer.gradient_clip_val
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if limit and gradient_clip_algorithm == "value":
            torch.nn.utils.clip_grad_value_(parameters, limit)
        elif limit:
            clip_gradient_norm(parameters, limit)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if self.trainer.should_stop:  # Lightning logs such a step whatever its number
            self.log_losses()
        self._update_average()
        self._set_rate()  # already, for the callbacks that read it at the next batch's start

    def on_train_epoch_end(self) -> None:
        self.read_losses()
        if not self.data.batches.images_left:
            self.data.batches.begin_next_epoch()

    def is_over(self, step: int) -> bool:
        return self.length.share_done(step) >= 1 or self.is_out_of_patience(step)

    def is_out_of_patience(self, step: int) -> bool:
        patience, trainer = self.settings.early_stopping.patience, self.settings.trainer
        return (
            patience is not None
            and self.state.has_validated(step)
            and validations_since_gain(self.state.history, self.settings.checkpoint.monitor) >= patience
            and self.data.batches.epochs_done >= (trainer.min_epochs or 0)
            and step >= (trainer.min_steps or 0)
        )

    def divergence(self, what: str) -> UserError:
        """The error for a latest batch after which `what` is not finite."""
        if self.latest is None:
            return UserError(f"{what} not finite in the checkpoint.\nResume from an earlier one.")
        return divergence(self.latest, what, self.data, self.settings)

    def _set_rate(self, *, on_device: bool = False) -> float:
        optimizer, step = self.trainer.optimizers[0], self.global_step
        if self.trainer.lr_scheduler_configs:
            return max(float(group["lr"]) for group in optimizer.param_groups)
        epochs_done, share_done = self.data.batches.epochs_done, self.length.share_done(step)
        rate = learning_rate(
            self.settings.optim, peak=self._peak_rate, step=step, epochs_done=epochs_done, share_done=share_done
        )
        set_rate(optimizer, rate, self.device if on_device else None)
        return rate

    def _update_average(self) -> None:
        """Once for each optimiser step, whether a save or the batch's end comes first."""
        decay = self.settings.ema.decay
        if self.average is not None and decay is not None and self.global_step > self._averaged_step:
            skip = None if self._poison is None else self._poison.isnan()
            update_average(self.average, self.model, step=self.global_step, decay=decay, skip=skip)
        self._averaged_step = self.global_step

    def _seed(self, *position: int) -> None:
        """Randomness is a function of position, so there is no generator state to save.

        The model has a generator of its own, which other threads cannot disturb. The global one is for the user's code.
        """
        own, shared = np.random.SeedSequence([self.settings.seed, len(position), *position]).generate_state(2).tolist()
        self._generator = torch.Generator(self.device).manual_seed(own)
        torch.default_generator.manual_seed(shared)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(shared)

    # Validating, testing and predicting

    def detect(self, batch: Batch, *, with_loss: bool = False) -> list[Validated]:
        """Without autocast, so that the scores are those of `frcnn eval`."""
        with torch.autocast(self.device.type, enabled=False):
            # On a CPU an image on its own is no slower, and its last bits do not depend on the number of ranks.
            parts: list[Batch] = [[sample] for sample in batch] if self.device.type == "cpu" else [batch]
            found = [each for part in parts for each in self._detections(part)]
            found = [each._replace(features=each.features.new_empty(0)) for each in found]
            losses = [self._validation_loss(sample) if with_loss else None for sample in batch]
        return [*map(Validated, [sample.index for sample in batch], found, losses)]

    def _detections(self, batch: Batch) -> list[Detections]:
        if pictures := [sample.picture for sample in batch if sample.picture is not None]:
            return [self.detector().detections(picture.cpu()) for picture in pictures]
        images, sizes = [sample.image for sample in batch], [sample.original_size for sample in batch]
        return detect_within_memory(self._predictor, images, sizes)

    def _validation_loss(self, sample: Sample) -> float:
        self._seed(sample.index)
        pieces = [[Piece.whole(sample.image)]]
        terms = self._predictor.losses([sample.image], [sample.target], pieces, generator=self._generator)
        return sum(torch.stack(list(terms.values())).tolist())

    def on_validation_start(self) -> None:
        self.read_losses()
        self._validated = []

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> Any:
        validated = self.detect(
            batch, with_loss=self.settings.validation.loss and self.data.train.classes == self.classes
        )
        self._validated += validated
        return validated

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking:
            return
        scores = self._score("val", self.data.val)
        if self._stage == "fit":
            self.state.threshold, self.state.class_thresholds = scores.threshold, scores.class_thresholds
            epoch, (total, count) = self.data.batches.cursor.epoch, self.state.losses
            entry = {"epoch": epoch + 1, "step": self.global_step, "loss": total / count if count else None}
            if self.state.has_validated(self.global_step):  # a resumed run had nothing left to do but validate again
                entry = self.state.history.pop()
            self.state.history.append(entry | scores.overall)
            self.state.losses = (0.0, 0)
            self._log_agreed({"step": self.global_step, "epoch": epoch})

    def on_test_start(self) -> None:
        self._validated = []

    def test_step(self, batch: Batch, batch_idx: int = 0) -> Any:
        validated = self.detect(batch)
        self._validated += validated
        return validated

    def on_test_epoch_end(self) -> None:
        self._score("test", self.data.within_limit(self.data.test, self.trainer.limit_test_batches))

    def predict_step(self, batch: Any, batch_idx: int = 0) -> list[Prediction]:
        """A batch is a list of images, in any form that a Detector takes."""
        with torch.autocast(self.device.type, enabled=False):
            return self.detector()(list(batch))

    def _score(self, split: str, catalog: Catalog | None) -> Scores:
        assert catalog is not None, "Lightning skips a pass that is limited to no batch"
        validated, self._validated = self._validated, []
        self.scores = score_pass(catalog, validated, self.classes, max_detections=self.settings.model.max_detections)
        figures = self.scores.overall
        self._log_agreed({f"{split}/{name}": value for name, value in figures.items() if value is not None})
        return self.scores

    def _log_agreed(self, figures: Mapping[str, float]) -> None:
        """For figures that are the same on all ranks."""
        for name, value in figures.items():
            self.log(name, float(value), prog_bar=name == "val/AP", sync_dist=True, reduce_fx="max")

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        if self._stage == "fit":
            self.read_losses()
            self._update_average()
        if self._batches is not None:
            is_settled = self.state.has_validated(self.global_step) or self.state.finished
            self.state.cursor = asdict(resume.saved_cursor(self._batches, is_settled=is_settled))
        checkpoint["frcnn"] = self.state.state_dict()
        checkpoint |= resume.saved_weights(self, self.model, self.average)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        saved = RunState.of(as_checkpoint(checkpoint, Path("the checkpoint")))
        if self._keys is not None:
            self._keys.check_saved(self.state, saved, resumes=self._stage == "fit")
        self._take_model_of(saved)
        self.state.history, self.state.losses, self.state.best_step = list(saved.history), saved.losses, saved.best_step
        checkpoint["state_dict"] = resume.restored_weights(self, checkpoint)
        if self._stage == "fit":
            self._resume(checkpoint, saved)

    def _resume(self, checkpoint: Checkpoint, saved: RunState) -> None:
        if not checkpoint.get("optimizer_states") or saved.cursor is None:
            raise UserError(
                "this checkpoint holds weights but no training state, so it cannot be resumed.\n"
                "Start a new run from it with weights=FILE."
            )
        step, batches = checkpoint["global_step"], self.data.batches
        self.resumed_at = self._averaged_step = step
        batches.cursor = Cursor(**saved.cursor)
        # A run of ours that stopped before its final files were written validates once more on its way there.
        closes = self._keys is None and self.is_over(step) and self.data.val is not None
        validates = closes or (batches.batches_done > 0 and not self.state.has_validated(step))
        checkpoint["loops"] = {"fit_loop": resume.resume_loops(batches, step=step, validates=validates)}
        checkpoint.setdefault("lr_schedulers", [])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: Any = None,
        *,
        weights_only: bool = True,
        **keys: Any,
    ) -> Self:
        """The settings are the checkpoint's, except those in `keys`, which go to the constructor.

        Unlike Lightning's method, this never runs code from the file, whatever `weights_only` says.
        """
        checkpoint = read_checkpoint(Path(checkpoint_path).expanduser())
        module = cls(**keys)
        if module._keys is not None:
            module._keys.add_saved_settings(module.state, RunState.of(checkpoint))
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(map_location) if isinstance(map_location, str | torch.device) else module

    def get_extra_state(self) -> Tensor:
        """What it takes to build `model`. With that a module can load another's state dict, as after ddp_spawn."""
        return pack_model_state(self.state)

    def set_extra_state(self, state: Tensor) -> None:
        if (saved := unpack_model_state(state)).classes:
            self._take_model_of(saved)

    def _take_model_of(self, saved: RunState) -> None:
        self.state.threshold, self.state.class_thresholds = saved.threshold, saved.class_thresholds
        if self._keys is not None and (model := self._keys.model_for_saved(self.state, saved)) is not None:
            self._set_model(model)
