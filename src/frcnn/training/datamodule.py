"""The LightningDataModule: catalogs in, batches out."""

import functools
import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from frcnn import terminal
from frcnn.config.composing import compose_job
from frcnn.config.settings import TrainData
from frcnn.data.loader import Loader
from frcnn.data.padded import PaddedBatch
from frcnn.data.sampler import Cursor, TrainBatches, limited, validation_batches
from frcnn.data.samples import CropSamples, EvalSamples, Sample, TrainSamples
from frcnn.data.tiles import training_crops
from frcnn.data.transforms import Resize, Transform, listed_transforms, transforms_as_setting, transforms_from_setting
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import Dataset, open_dataset
from frcnn.datasets.depth import PixelRange
from frcnn.errors import UserError
from frcnn.hardware.ranks import RankFlags
from frcnn.hardware.resources import loader_workers
from frcnn.model.padding import Buckets
from frcnn.runs.checkpoint import RunState, read_checkpoint

_BATCHES_PER_WORKER = 3  # two read ahead, one in use
_CACHE_BYTES = 2**28  # of decoded images, where no worker decodes them beside the training


class Inputs(NamedTuple):
    """How a model wants its samples."""

    resize: Resize
    tile: int | None = None
    pixel_range: PixelRange | str | None = "auto"
    with_pieces: bool = False  # for a frozen transformer
    seed: int = 0
    with_loss: bool = False  # in validation, which for a tiled model takes a crop
    buckets: Buckets | None = None  # for the static step


class DetectionDataModule(LightningDataModule):
    """A dataset, for a DetectorModule. `keys` are the command line's `data.*`, without that prefix.

    >>> DetectionDataModule(root="my/data", batch_size=2, augment="strong")

    `frcnn train` has checked the `settings` and opened the `dataset` already, and passes those instead.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        *,
        transforms: Transform | Sequence[Transform] = (),
        settings: TrainData | None = None,
        dataset: Dataset | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        self.transforms = listed_transforms(transforms)
        if settings is None:
            given = {"data": {"root": root, **keys}} | transforms_as_setting(self.transforms)
            settings = compose_job("train", given).settings.data
            self.transforms = self.transforms or transforms_from_setting(settings.transforms)
        self.settings: TrainData = settings
        self._dataset = dataset
        self._test: Catalog | None = None
        self._batches: TrainBatches | None = None
        self.val: Catalog | None = None  # as far as the Trainer's limit goes; None if it does not validate
        self.loaders: dict[str, Loader] = {}
        self.flags = RankFlags()
        self.workers = 0

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | os.PathLike[str], **keys: Any) -> Self:  # type: ignore[override]
        """The data that a checkpoint was trained on; `keys` go to the constructor. No code that it names is run."""
        saved = dict(RunState.of(read_checkpoint(Path(checkpoint_path).expanduser())).config.get("data", {}))
        if (transforms := saved.pop("transforms", None)) and "transforms" not in keys:
            raise UserError(
                f"{checkpoint_path} was trained with transforms that a checkpoint cannot bring: {transforms}.\n"
                "Pass them again as `transforms=`, or transforms=[] for none."
            )
        return cls(**saved | keys)

    @property
    def dataset(self) -> Dataset:
        """Train and val, read at the first use."""
        if self._dataset is None:
            self._dataset = self._open("train", "val")
        return self._dataset

    @property
    def train(self) -> Catalog:
        return self.dataset.splits["train"]

    @property
    def test(self) -> Catalog:
        if self._test is None:
            self._test = self._open("test").splits["test"]
        return self._test

    def setup(self, stage: str) -> None:
        self.teardown(stage)
        self.loaders, self.flags, trainer = {}, RankFlags(), self.trainer
        on_cpu = trainer is None or trainer.strategy.root_device.type == "cpu"
        asked = self.settings.num_workers
        self.workers = (
            asked if isinstance(asked, int) else loader_workers(trainer.num_devices if trainer else 1, on_cpu=on_cpu)
        )
        if stage in ("fit", "validate"):
            self.val = self.within_limit(self.dataset.splits["val"], trainer.limit_val_batches if trainer else None)
        if stage == "fit":
            self._batches = None

    @property
    def inputs(self) -> Inputs:
        """Those of the Trainer's DetectorModule. They are known only once it has its model, after `setup`."""
        return getattr(self.trainer and self.trainer.lightning_module, "inputs", None) or Inputs(Resize(800, 1333))

    @property
    def batches(self) -> TrainBatches:
        """The order of the training images, and the position in it."""
        if self._batches is None:
            inputs, trainer = self.inputs, self.trainer
            self._batches = TrainBatches(
                self.train.sizes,
                batch_size=self.settings.batch_size,
                seed=inputs.seed,
                limit=trainer.limit_train_batches if trainer else None,
                crops=None if inputs.tile is None else training_crops(self.train, inputs.tile),
            )
            self._batches.rank, self._batches.ranks = self._place()
            self._batches.cursor = Cursor(trainer.current_epoch if trainer else 0)
        return self._batches

    def train_dataloader(self) -> Loader:
        if "training" not in self.loaders:
            self._fit_workers_to_shared_memory(pools=1 if self.val is None else 2)
            crops = self.batches.crops
            samples = (TrainSamples if crops is None else functools.partial(CropSamples, crops))(
                self._as_the_model_sees(self.train),
                self.inputs.resize,
                self.settings.augment.plain,
                self.inputs.seed,
                cache_bytes=0 if self.workers else _CACHE_BYTES,
                with_pieces=self.inputs.with_pieces,
                transforms=self.transforms,
            )
            self._add_loader("training", samples, self.batches)
        return self.loaders["training"]

    def val_dataloader(self) -> Loader:
        return self._scoring_loader("validation", self.dataset.splits["val"])

    def test_dataloader(self) -> Loader:
        return self._scoring_loader("testing", self.test)

    def predict_dataloader(self) -> DataLoader[Any]:
        """The paths of the test images or, if there is no such split, of the validation images."""
        try:
            catalog = self.test
        except UserError:
            if self.settings.test is not None:
                raise
            catalog = self.dataset.splits["val"]
        paths: Any = [catalog.path(index) for index in range(len(catalog))]
        return DataLoader(paths, batch_size=self.settings.batch_size, collate_fn=list)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """A picture that is searched in tiles stays on the host, which cuts them. The other copies do not block."""
        if isinstance(batch, PaddedBatch):
            return batch.to(device)
        if not any(isinstance(sample, Sample) and sample.picture is not None for sample in batch):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        moved = super().transfer_batch_to_device([each._replace(picture=None) for each in batch], device, 0)
        return [each._replace(picture=sample.picture) for each, sample in zip(moved, batch, strict=True)]

    def teardown(self, stage: str) -> None:
        for loader in self.loaders.values():
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")  # which Lightning skips then

    def within_limit(self, catalog: Catalog, limit: int | float | None) -> Catalog | None:
        """The images of its first `limit` batches; None for none."""
        images = limited(len(catalog), self.settings.batch_size, limit)
        return catalog.select(np.arange(images)) if images else None

    def scoring_samples(self, catalog: Catalog) -> EvalSamples:
        inputs = self.inputs
        return EvalSamples(self._as_the_model_sees(catalog), inputs.resize, inputs.tile, with_loss=inputs.with_loss)

    def _open(self, *splits: str) -> Dataset:
        dataset = open_dataset(self.settings.plain, splits=splits)
        if self._place()[0] == 0:
            terminal.say(dataset.describe())
        return dataset

    def _place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _as_the_model_sees(self, catalog: Catalog) -> Catalog:
        if isinstance(self.inputs.pixel_range, str) or self.settings.pixel_range != "auto":
            return catalog
        return replace(catalog, pixel_range=self.inputs.pixel_range)

    def _scoring_loader(self, phase: str, catalog: Catalog) -> Loader:
        if phase not in self.loaders:
            rank, ranks = self._place()
            batches = validation_batches(len(catalog), batch_size=self.settings.batch_size, rank=rank, ranks=ranks)
            self._add_loader(phase, self.scoring_samples(catalog), batches)
        return self.loaders[phase]

    def _add_loader(self, phase: str, samples: TrainSamples | EvalSamples, batches: Any) -> None:
        is_on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        self.loaders[phase] = Loader(
            samples,
            batches,
            phase=phase,
            workers=self.workers,
            timeout=self.settings.worker_timeout,
            pinned=is_on_gpu and (phase == "training" or self.inputs.tile is None),
            length=math.ceil(len(samples) / self.settings.batch_size),
            flags=self.flags if phase == "training" else None,
            buckets=self.inputs.buckets if phase == "training" else None,
        )

    def _fit_workers_to_shared_memory(self, pools: int) -> None:
        """Workers hand batches over in shared memory, of which a container often has only 64 MB."""
        with suppress(OSError):  # only Linux has this limit
            free = shutil.disk_usage("/dev/shm").free
            resize, sizes = self.inputs.resize, np.unique(self.train.sizes, axis=0).tolist()
            image_bytes = 3 * max(height * width for height, width in (resize.size_for(*size) for size in sizes))
            if self.inputs.with_pieces:  # each sample comes with its plain images
                image_bytes *= 5 if self.settings.augment.mosaic else 2
            if self.inputs.tile is not None and self.val is not None:  # validation hands over whole images
                image_bytes += 3 * int(self.val.sizes.prod(1).max()) // pools
            per_worker = pools * _BATCHES_PER_WORKER * self.batches.batch_size * image_bytes
            if self.workers * per_worker > free:
                terminal.warn(
                    f"shared memory (/dev/shm) has {free / 1e6:.0f} MB free, and {self.workers} loader workers need "
                    f"about {self.workers * per_worker / 1e6:.0f} MB. Using data.num_workers={free // per_worker}; "
                    "to use more, enlarge it (docker run --shm-size=2g)."
                )
                self.workers = free // per_worker
