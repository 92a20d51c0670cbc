"""Large pictures as tiles: the grid, and which of its tiles an epoch trains on. A frame is a tile's x1, y1, x2, y2."""

import functools
import math

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError

SMALLEST_TILE = 32  # pixels
MOST_TILES = 20_000  # of one picture
OVERLAP = 0.125  # of a tile's side, in the grid that a model is trained on
_EMPTY_SHARE = 0.15  # of the crops of a picture with objects
_CROPS_PER_EMPTY = 4  # an epoch has at least this many crops of pictures with objects for each of one without
_PIXELS_PER_CROP = 10**6  # at most, so that decoding a picture costs each of its crops little


def tile_starts(length: int, tile: int, overlap: float) -> list[int]:
    """Along one axis: evenly spread, and sharing at least `overlap` of their side."""
    if length <= tile:
        return [0]
    steps = math.ceil((length - tile) / max(1.0, tile * (1 - overlap)))
    return [round(step * (length - tile) / steps) for step in range(steps + 1)]


def tile_count(height: int, width: int, tile: int, overlap: float = OVERLAP) -> int:
    return len(tile_starts(height, tile, overlap)) * len(tile_starts(width, tile, overlap))


def check_tile_count(height: int, width: int, tile: int, overlap: float = OVERLAP) -> None:
    if (count := tile_count(height, width, tile, overlap)) > MOST_TILES:
        raise UserError(
            f"tiles of {tile} px that overlap by {overlap:g} cut an image of {width}×{height} into {count:,}, and the "
            f"limit is {MOST_TILES:,}.\nUse larger tiles or less overlap, or cut the image into several."
        )


class Crops:
    """An epoch's crops. Each has its picture for the whole run, and a new frame in each epoch.

    A crop is drawn for an object. The chance of an object falls with the square root of its class's count.
    """

    def __init__(self, catalog: Catalog, tile: int) -> None:
        self.catalog, self.tile = catalog, tile
        self._chances = ~catalog.ignored / np.sqrt(np.maximum(catalog.class_counts(), 1))[catalog.labels]
        by_picture = np.bincount(catalog.box_images(), self._chances, minlength=len(catalog))
        least = np.ceil(catalog.sizes.prod(1) / _PIXELS_PER_CROP)
        places = np.column_stack([catalog.box_images(), (catalog.boxes[:, :2] + catalog.boxes[:, 2:]) / 2 // tile])
        occupied = len(np.unique(places[~catalog.ignored], axis=0))
        total = max(occupied / 2, _CROPS_PER_EMPTY * least[by_picture == 0].sum())
        counts = np.maximum(least, (total * by_picture / max(by_picture.sum(), 1e-9)).round()).astype(np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(counts)])  # picture i owns crops offsets[i]:offsets[i + 1]
        self.pictures = np.repeat(np.arange(len(catalog)), counts)  # of each crop

    def __len__(self) -> int:
        return len(self.pictures)

    def frames(self, picture: int, random: np.random.Generator) -> np.ndarray:
        """(crops, 4) for one picture. An object larger than a tile gets the whole picture, as it does in a search."""
        rows, count = self.catalog.rows(picture), self.offsets[picture + 1] - self.offsets[picture]
        boxes, chances = self.catalog.boxes[rows], self._chances[rows]
        height, width = self.catalog.sizes[picture].tolist()
        xs, ys = (np.array(tile_starts(length, self.tile, OVERLAP)) for length in (width, height))
        across, down = self._shown(xs, boxes[:, 0::2]), self._shown(ys, boxes[:, 1::2])
        empty = np.argwhere((across > 0).T.astype(np.float32) @ (down > 0).astype(np.float32) == 0)

        def frame() -> list[int]:
            if len(empty) and random.uniform() < _EMPTY_SHARE:
                column, row = random.choice(empty)
            elif not chances.any():
                column, row = random.integers(len(xs)), random.integers(len(ys))
            else:
                box = random.choice(len(boxes), p=chances / chances.sum())
                if (boxes[box, 2:] - boxes[box, :2]).max() > self.tile:
                    return [0, 0, width, height]
                column, row = (random.choice(np.flatnonzero(each == each.max())) for each in (across[box], down[box]))
            return [xs[column], ys[row], min(xs[column] + self.tile, width), min(ys[row] + self.tile, height)]

        return np.array([frame() for _ in range(count)])

    def _shown(self, starts: np.ndarray, sides: np.ndarray) -> np.ndarray:
        """(boxes, tiles) how far along one axis each tile shows each box."""
        return np.minimum(sides[:, 1:], starts + self.tile) - np.maximum(sides[:, :1], starts)


@functools.lru_cache(maxsize=1)
def training_crops(catalog: Catalog, tile: int) -> Crops:
    """Drawn up once, for all that derive a run's settings from their number, and for the sampler."""
    return Crops(catalog, tile)


def epoch_images(catalog: Catalog, tile: int | None) -> int:
    """How many images or crops an epoch trains on."""
    return len(catalog) if tile is None else len(training_crops(catalog, tile))
