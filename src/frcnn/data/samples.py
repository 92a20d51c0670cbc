"""From a catalog's entry to what the model sees, with the caches of decoded images and tiles."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from frcnn.data.sampler import CROPS_SHUFFLED
from frcnn.data.tiles import Crops
from frcnn.data.transforms import LEAST_VISIBLE, Augment, Resize, Transform, View, transformed
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.images import read_image, read_pil_image, to_rgb_tensor
from frcnn.model.structures import Piece, Size, Target

Frame = tuple[int, int, int, int]

_GREATEST_REDUCTION = 8  # a JPEG decodes at 1/1, 1/2, 1/4 or 1/8 of its size


class Sample(NamedTuple):
    index: int  # type: ignore[assignment]  # in the catalog
    image: Tensor  # (3, h, w), resized
    target: Target  # in the resized image's pixels
    original_size: Size
    pieces: tuple[Piece, ...] = ()  # for a model with a frozen transformer
    picture: Tensor | None = None  # (3, H, W) as decoded, for a model that searches it in tiles


class _Source(NamedTuple):
    """A picture or a tile of it, before augmentation."""

    picture: int  # its index in the catalog
    size: Size
    boxes: np.ndarray  # all the picture's, in the source's pixels
    shares: np.ndarray | float  # of each box, that the source shows
    read: Callable[..., Tensor]  # its pixels, perhaps reduced to no less than `at_least`


class TrainSamples(Dataset[Sample]):
    """Augmented samples. Each is a function of seed, epoch and index alone, so there is no state to save."""

    def __init__(
        self,
        catalog: Catalog,
        resize: Resize,
        augment: Mapping[str, Any],
        seed: int,
        *,
        cache_bytes: int = 0,
        with_pieces: bool = False,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self.images, self.transforms = ImageCache(cache_bytes, catalog.pixel_range), transforms
        self.with_pieces = with_pieces and not transforms  # what the user's do cannot be replayed on features
        self.catalog, self.resize, self.augment, self.seed = catalog, resize, Augment(**augment), seed

    def __len__(self) -> int:
        return len(self.catalog)

    def __getitem__(self, key: tuple[int, int]) -> Sample:
        epoch, index = key
        random = np.random.default_rng([self.seed, epoch, index])
        sample = self._augmented(epoch, index, random)
        if not self.transforms:
            return sample
        seed, file = int(random.integers(2**32)), self.catalog.path(sample.index)
        image, target = transformed(sample.image, sample.target, self.transforms, seed=seed, file=file)
        return sample._replace(image=image, target=target)

    def _source(self, epoch: int, index: int) -> _Source:
        size = _size(self.catalog, index)
        read = functools.partial(self.images.read, self.catalog.path(index), size)
        return _Source(index, size, self.catalog.boxes[self.catalog.rows(index)], 1.0, read)

    def _companions(self, index: int, random: np.random.Generator) -> list[int]:
        """The other three of a mosaic."""
        return random.integers(len(self), size=3).tolist()

    def _augmented(self, epoch: int, index: int, random: np.random.Generator) -> Sample:
        first = self._source(epoch, index)
        view = self.augment.draw(first.size, self.resize, random)
        quarters = self.augment.quarters(view.window, random)
        if not quarters:
            return self._seen(first, view, left=0, top=0)

        image, parts = torch.empty(3, *view.window, dtype=torch.uint8), []
        sources = [first, *(self._source(epoch, other) for other in self._companions(index, random))]
        for source, (left, top, right, bottom) in zip(sources, quarters, strict=True):
            view = self.augment.draw(source.size, self.resize, random, (bottom - top, right - left))
            parts.append(self._seen(source, view, left=left, top=top))
            image[:, top:bottom, left:right] = parts[-1].image
        target = Target(*map(torch.cat, zip(*(part.target for part in parts), strict=True)))
        return Sample(first.picture, image, target, first.size, tuple(piece for part in parts for piece in part.pieces))

    def _seen(self, source: _Source, view: View, *, left: int, top: int) -> Sample:
        """One source through a view, with boxes for an image in which that view lies at `left` and `top`."""
        catalog, rows, size = self.catalog, self.catalog.rows(source.picture), source.size
        image = view.image(source.read(at_least=view.scaled))
        boxes, enough = view.boxes(source.boxes, size, source.shares)
        corner = np.array([left, top])
        # What is left of a mostly hidden object is neither object nor background. One of no share is not there.
        boxes = (boxes + np.tile(corner, 2)) * np.reshape(np.greater(source.shares, 0), (-1, 1))
        target = _target(boxes, catalog.labels[rows], catalog.ignored[rows] | ~enough)
        if not self.with_pieces:
            return Sample(source.picture, image, target, size)
        plain = self.resize(source.read(at_least=self.resize.size_for(*size)))
        matrix = view.matrix()
        matrix[:, 2] -= matrix[:, :2] @ corner
        region = torch.tensor([*corner, *(corner + view.window[::-1])], dtype=torch.float32)
        return Sample(source.picture, image, target, size, (Piece(plain, torch.from_numpy(matrix).float(), region),))


class CropSamples(TrainSamples):
    """The same for an epoch's crops. A tile is augmented as a picture is, so its frozen features can be stored."""

    def __init__(self, crops: Crops, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.crops, self.tiles = crops, TileCache(self.catalog, crops, self.resize, self.seed)

    def __len__(self) -> int:
        return len(self.crops)

    def _source(self, epoch: int, index: int) -> _Source:
        picture = int(self.crops.pictures[index])
        frame, pixels = self.tiles.read(epoch, index)
        boxes, shares = _within(self.catalog.boxes[self.catalog.rows(picture)], frame)
        return _Source(picture, (frame[3] - frame[1], frame[2] - frame[0]), boxes, shares, lambda at_least: pixels)

    def _companions(self, index: int, random: np.random.Generator) -> list[int]:
        """Of the same picture, which is decoded already."""
        picture = self.crops.pictures[index]
        return random.integers(self.crops.offsets[picture], self.crops.offsets[picture + 1], size=3).tolist()


class EvalSamples(Dataset[Sample]):
    """With `tile`, a sample brings its whole picture to be searched. Its image is one crop `with_loss`, else empty."""

    def __init__(self, catalog: Catalog, resize: Resize, tile: int | None = None, *, with_loss: bool = False) -> None:
        self.catalog, self.resize, self.tile = catalog, resize, tile
        self._crops = Crops(catalog, tile) if tile is not None and with_loss else None

    def __len__(self) -> int:
        return len(self.catalog)

    def __getitem__(self, index: int) -> Sample:
        catalog, rows, size = self.catalog, self.catalog.rows(index), _size(self.catalog, index)
        picture = read_image(catalog.path(index), pixel_range=catalog.pixel_range)
        seen, boxes, labels, ignored = picture, catalog.boxes[rows], catalog.labels[rows], catalog.ignored[rows]
        if self._crops is not None:
            left, top, right, bottom = frame = self._crops.frames(index, np.random.default_rng(index))[0].tolist()
            seen, (boxes, shares) = picture[:, top:bottom, left:right], _within(boxes, frame)
            ignored = ignored | (shares <= LEAST_VISIBLE)
        elif self.tile is not None:
            nothing = _target(boxes[:0], labels[:0], ignored[:0])
            return Sample(index, picture.new_empty(3, 0, 0), nothing, size, picture=picture)
        image = self.resize(seen)
        boxes = boxes * np.tile([image.shape[2] / seen.shape[2], image.shape[1] / seen.shape[1]], 2)
        return Sample(index, image, _target(boxes, labels, ignored), size, picture=picture if self.tile else None)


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
        decoded = read_pil_image(self._catalog.path(picture), pixel_range=self._catalog.pixel_range)
        tiles = {}
        for frame in dict.fromkeys(frames):
            pixels = to_rgb_tensor(decoded.crop(frame))
            is_shrunk = self._resize.size_for(*pixels.shape[1:])[0] < pixels.shape[1]
            tiles[frame] = self._resize(pixels) if is_shrunk else pixels
        return [(frame, tiles[frame]) for frame in frames]


def _within(boxes: np.ndarray, frame: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The boxes as far as a frame shows them, in its pixels, and the share of each that this is."""
    low, high = np.tile(frame[:2], 2), np.tile(frame[2:], 2)
    shown = boxes.clip(low, high) - low
    return shown, (shown[:, 2:] - shown[:, :2]).prod(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1).clip(min=1e-9)


def _size(catalog: Catalog, index: int) -> Size:
    height, width = catalog.sizes[index].tolist()
    return height, width


def _target(boxes: np.ndarray, labels: np.ndarray, ignored: np.ndarray) -> Target:
    boxes = boxes.astype(np.float32)
    visible = (boxes[:, 2:] > boxes[:, :2]).all(1)
    objects = visible & ~ignored
    return Target(*map(torch.from_numpy, (boxes[objects], labels[objects].astype(np.int64), boxes[visible & ignored])))
