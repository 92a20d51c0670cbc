"""Decoded training images and tiles, kept in memory: decoding a picture can take longer than a step."""

from pathlib import Path

import numpy as np
from torch import Tensor

from frcnn.data.sampler import CROPS_SHUFFLED
from frcnn.data.tiles import Crops
from frcnn.data.transforms import Resize
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.images import read_image, read_picture, to_rgb_tensor
from frcnn.model.structures import Size

Frame = tuple[int, int, int, int]

_GREATEST_REDUCTION = 8  # a JPEG decodes at 1/1, 1/2, 1/4 or 1/8 of its size


class ImageCache:
    """Keeps what comes first until it is full, which suits shuffled epochs as well as any eviction would."""

    def __init__(self, capacity: int, pixel_range: PixelRange | None = None) -> None:
        self._pixel_range = pixel_range
        self._room = capacity  # bytes
        self._images: dict[tuple[Path, int], Tensor] = {}

    def read(self, path: Path, size: Size, *, at_least: Size) -> Tensor:
        """Exactly `read_image(path, at_least=at_least)`, for an image of `size`. The result must not be changed."""
        spare = min(_GREATEST_REDUCTION, size[0] // at_least[0], size[1] // at_least[1])
        key = path, max(1, spare).bit_length()
        if (image := self._images.get(key)) is None:
            image = read_image(path, at_least=at_least, pixel_range=self._pixel_range)
            if image.nbytes <= self._room:
                self._images[key] = image
                self._room -= image.nbytes
        return image


class TileCache:
    """Decodes a picture once an epoch, and keeps only the tiles that the epoch's crops take from it."""

    def __init__(self, catalog: Catalog, crops: Crops, resize: Resize, seed: int) -> None:
        self._catalog, self._crops, self._resize, self._seed = catalog, crops, resize, seed
        self._cut: dict[tuple[int, int], list[tuple[Frame, Tensor]]] = {}  # by epoch and picture, oldest first

    def read(self, epoch: int, crop: int) -> tuple[Frame, Tensor]:
        """A crop's frame and its pixels, reduced if the input is smaller. They must not be changed."""
        picture = int(self._crops.pictures[crop])
        if (epoch, picture) not in self._cut:
            self._cut[epoch, picture] = self._tiles(epoch, picture)
            # The crops that are shuffled together pass their number by at most one picture's.
            while sum(counts := [len(tiles) for tiles in self._cut.values()]) - max(counts) > CROPS_SHUFFLED:
                del self._cut[next(iter(self._cut))]
        return self._cut[epoch, picture][crop - self._crops.offsets[picture]]

    def _tiles(self, epoch: int, picture: int) -> list[tuple[Frame, Tensor]]:
        random = np.random.default_rng([self._seed, epoch, picture, 1])
        frames = [tuple(frame) for frame in self._crops.frames(picture, random).tolist()]
        decoded = read_picture(self._catalog.path(picture), pixel_range=self._catalog.pixel_range)
        tiles = {}
        for frame in dict.fromkeys(frames):
            pixels = to_rgb_tensor(decoded.crop(frame))
            is_shrunk = self._resize.size_for(*pixels.shape[1:])[0] < pixels.shape[1]
            tiles[frame] = self._resize(pixels) if is_shrunk else pixels
        return [(frame, tiles[frame]) for frame in frames]
