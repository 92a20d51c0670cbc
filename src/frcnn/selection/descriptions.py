"""What choosing needs to know of an image: the mean of a frozen transformer's tokens, and a thumbnail.

Shapes: I images, D the transformer's width.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from frcnn.config.settings import SelectSettings
from frcnn.datasets.images import ImageError, read_pil_image
from frcnn.datasets.inspection import Inspector
from frcnn.files import user_cache
from frcnn.hardware.devices import choose_accelerator, pick_device
from frcnn.model.feature_store import FeatureStore
from frcnn.model.pretrained import download_vit, load_vit
from frcnn.model.vit import ViT
from frcnn.ops.machine import usable_cores
from frcnn.terminal import Bar

THUMBNAIL = 48  # pixels
_SIDE, _CELL = 168, 14  # pixels. The input is square, so a copy that a tool has stretched gives the same
_MOST_THREADS = 16
_PIXELS_AT_ONCE = 200_000_000  # that all threads may be decoding

T = TypeVar("T")


class Descriptions(NamedTuple):
    checksums: list[str]  # of each file, or of a frame's pixels
    features: np.ndarray  # (I, D) float16
    thumbnails: np.ndarray  # (I, 48, 48, 3)


class Describer:
    """Collects the descriptions of all that it is given, in order. They are kept in the feature cache."""

    def __init__(self, settings: SelectSettings, inspector: Inspector) -> None:
        """`inspector` has opened every file that is to come."""
        accelerator = settings.trainer.accelerator
        if settings.labels:  # loading the model has said what `auto` chose
            accelerator, _ = choose_accelerator(accelerator, 1)
        self._device, self._inspector = pick_device(accelerator), inspector
        name, file = settings.model.vit.name, settings.model.vit.file
        self._vit = ViT(name, cell=_CELL, tuned=True).eval()
        load_vit(self._vit, file or str(download_vit(name, remedy="model.vit.file=FILE.")))
        self._vit.to(self._device)
        folder, limit = Path(settings.cache.dir or user_cache() / "features"), int(settings.cache.max_gb * 1e9)
        self._store = FeatureStore(folder, limit=limit, vit=self._vit) if limit else None
        self._width = self._vit.network.embed_dim
        self.pixel_range = inspector.pixel_range(inspector.headers)
        # Each core takes an image of its own.
        largest = max((header.height * header.width for header in inspector.headers.values()), default=1)
        self._threads = max(1, min(torch.get_num_threads(), usable_cores(), _MOST_THREADS, _PIXELS_AT_ONCE // largest))
        self._checksums: list[str] = []
        self._records = bytearray()

    @property
    def reused(self) -> int:
        """How many descriptions came from the cache."""
        return len(self._checksums) - self._store.computed if self._store else 0

    def add(self, images: Iterable[tuple[T, Path | Image.Image]], bar: Bar) -> tuple[list[T], dict[T, str]]:
        """Each image comes with a tag. Returns the tags of those that were added, and the faults of the others."""
        added, faults = [], {}
        with one_torch_thread(), ThreadPoolExecutor(self._threads) as pool:
            jobs = ((tag, pool.submit(self._describe, image)) for tag, image in images)
            for tag, job in _held_back(jobs, 2 * self._threads):
                try:
                    checksum, record = job.result()
                except ImageError as error:
                    faults[tag] = str(error)
                else:
                    added.append(tag)
                    self._checksums.append(checksum)
                    self._records += record.numpy().data
                bar.advance()
        return added, faults

    def descriptions(self) -> Descriptions:
        layout = [("features", np.float16, self._width), ("thumbnails", np.uint8, (THUMBNAIL, THUMBNAIL, 3))]
        records = np.frombuffer(self._records, np.dtype(layout))
        return Descriptions(self._checksums, records["features"], records["thumbnails"])

    def _describe(self, image: Path | Image.Image) -> tuple[str, Tensor]:
        """A file that the cache knows is not decoded."""
        pixel_range = None
        if isinstance(image, Path):
            if fault := self._inspector.faults.get(str(image)):
                raise ImageError(image, fault)
            checksum = _file_checksum(image)
            pixel_range = self.pixel_range if self._inspector.headers[str(image)].is_deep else None
        else:
            checksum = hashlib.sha256(image.tobytes()).hexdigest()

        def compute() -> Tensor:
            if isinstance(image, Path):
                return self._record(read_pil_image(image, at_least=(_SIDE, _SIDE), pixel_range=pixel_range))
            return self._record(image)

        key = repr(("description", checksum, pixel_range, _SIDE, THUMBNAIL, self._device.type))
        return checksum[:16], self._store.fetch(key.encode(), compute) if self._store else compute()

    @torch.no_grad()
    def _record(self, image: Image.Image) -> Tensor:
        """The bytes of its features, and then of its thumbnail."""
        small = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
        thumbnail = np.array(small.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR))
        tokens = self._vit(torch.from_numpy(np.array(small)).permute(2, 0, 1).to(self._device))
        features = (
            tokens[..., -self._width :].float().mean((0, 1))
        )  # the last block's, which know most of what it shows
        return torch.cat([features.half().cpu().view(torch.uint8), torch.from_numpy(thumbnail).flatten()])


def _held_back(items: Iterable[T], count: int) -> Iterator[T]:
    """The same items, each once `count` more have been made."""
    waiting: deque[T] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def _file_checksum(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise ImageError(file, error.strerror or str(error)) from None


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """For small operations, at each of which threads would wait for each other: on a busy machine, for long."""
    outer = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(outer)
