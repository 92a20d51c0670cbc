"""The time and the GPU memory that the default model will need under some settings, before a run is started."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from frcnn.config.settings import TrainSettings
from frcnn.data.tiles import epoch_images, tile_count
from frcnn.data.transforms import Resize
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import Dataset
from frcnn.hardware.devices import devices_of
from frcnn.inference.pipeline import build_model, build_resize
from frcnn.model.detector import FasterRCNN
from frcnn.model.padding import Buckets
from frcnn.model.structures import Piece, Target
from frcnn.training.derive import derive_settings, typical_size

_WITH_VALIDATION = 1.25
# Upper bounds on the tensors that are alive at once in a float32 step of experiment=accurate. A test measures them.
_STATE_BYTES = 420 * 2**20  # weights, average, gradients and momentum
_IMAGE_BYTES, _PIXEL_BYTES = 16 * 2**20, 220
_CANVAS_MULTIPLE = 32


def step_bytes(settings: TrainSettings, train: Catalog, batch_size: int) -> int:
    """The peak of one device's tensors, for a batch on the largest canvas. `settings` has nothing left to derive."""
    model, tile = settings.model, settings.data.tile
    resize = Resize(max([model.min_size, *settings.data.augment.min_sizes]), model.max_size)
    sizes = np.unique(train.sizes, axis=0).tolist() if tile is None else [(tile, tile)]
    largest = torch.empty(3, *np.max([resize.size_for(*size) for size in sizes], axis=0).tolist(), device="meta")
    pixels = math.prod(_buckets(settings).canvas_for([largest]))
    pictures = 4 if settings.data.augment.mosaic else 1  # the transformer looks at each, and its share is the largest
    return _STATE_BYTES + batch_size * (_IMAGE_BYTES + _PIXEL_BYTES * pixels * pictures)


def _buckets(settings: TrainSettings) -> Buckets:
    return Buckets(settings.model.min_size, settings.model.max_size, _CANVAS_MULTIPLE)


def needed_seconds(runs: Sequence[TrainSettings], dataset: Dataset) -> Iterator[float]:
    """For each run's derived number of epochs, from the time that random weights take on blank images.

    The runs have one transformer, which is slow to build, so all are timed with the last one's model.
    """
    train = dataset.splits["train"]
    runs = [run.updated({"trainer.max_epochs": "auto"}) for run in runs]
    runs = [run.updated(derive_settings(run, train)) for run in runs]
    model = build_model(runs[-1].model, len(train.classes), load_pretrained=False).to(devices_of(runs[-1].trainer)[0])
    for run in runs:
        model.backbone.body.requires_grad_(True)
        model.backbone.body.freeze(run.model.frozen_stages)
        yield _run_seconds(run, dataset, model)


def _run_seconds(settings: TrainSettings, dataset: Dataset, model: FasterRCNN) -> float:
    train, val, device = dataset.splits["train"], dataset.splits["val"], devices_of(settings.trainer)[0]
    tile, size, epochs = settings.data.tile, typical_size(train), settings.trainer.max_epochs or 1
    shape = size if tile is None else np.minimum(size, tile).tolist()
    image = build_resize(settings.model)(torch.zeros(3, *shape, dtype=torch.uint8)).to(device)
    box = torch.tensor([[0.0, 0, 32, 32]], device=device)
    target = Target(box, torch.zeros(1, dtype=torch.int64, device=device), box[:0])
    images, precision = epoch_images(train, tile), settings.trainer.precision
    half = torch.float16 if precision == "16-mixed" else torch.bfloat16

    def step(count: int) -> torch.Tensor:
        batch = [image] * count, [target] * count, [[Piece.whole(image)]] * count
        generator = torch.Generator(device)
        with torch.autocast(device.type, half, enabled=precision.endswith("mixed")):
            if device.type == "cuda":
                losses = model.losses(_buckets(settings).padded(*batch), generator=generator)
            else:
                losses = model.losses(*batch, generator=generator)
        loss = torch.stack([*losses.values()]).sum()
        loss.backward()
        return loss.detach()

    if device.type == "cuda":  # one image would leave it idle
        count = settings.data.batch_size // settings.trainer.num_nodes
        seconds = min(_seconds(lambda: step(count)) for _ in range(3))
        return epochs * images / settings.data.batch_size * seconds * _WITH_VALIDATION

    vit = model.vit
    assert vit is not None
    vit.feature_cache = None
    tokens = vit(image)  # the first call is slower
    features = _seconds(lambda: vit(image).sum())
    vit.feature_cache = lambda *_: tokens
    heads = min(_seconds(lambda: step(1)) for _ in range(2))
    views = len(val) * (1 if tile is None else tile_count(*size, tile) + 1)
    is_stored = device.type == "cpu" and settings.cache.max_gb > 0 and tile is None
    return epochs * images * heads * _WITH_VALIDATION + (1 if is_stored else epochs) * (images + views) * features


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    work().item()  # which waits for a GPU
    return time.perf_counter() - start
