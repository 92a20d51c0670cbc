"""How well and how fast the hold-out keeps scenes together, on the thumbnails of generated panned scenes.

python -m benchmarks.scenes --images 12000 120000
"""

import argparse
import hashlib
import time
from collections.abc import Callable

import numpy as np
from PIL import Image

from frcnn import terminal
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.holdout import held_scenes
from frcnn.datasets.scenes import Scenes

FRAMES, STEP = 10, 3  # of a scene, and the pixels of 64 by which the camera moves between two
NAMINGS: dict[str, Callable[[int], str]] = {
    "clips": lambda index: f"take{index // FRAMES}_{index % FRAMES:03}",
    "film": lambda index: f"{index:06}",
    "meaningless": lambda index: hashlib.sha256(str(index).encode()).hexdigest()[:12],
}


def panned_thumbnails(scenes: int) -> np.ndarray:
    random, thumbnails = np.random.default_rng(0), np.zeros((scenes * FRAMES, 16, 16, 3), np.uint8)
    for frames in thumbnails.reshape(scenes, FRAMES, 16, 16, 3):
        layers = [Image.fromarray(random.integers(0, 256, (rows, 2 * rows, 3), dtype=np.uint8)) for rows in (3, 10)]
        coarse, fine = (layer.resize((128, 64), Image.Resampling.BICUBIC) for layer in layers)
        landscape = Image.blend(coarse, fine, 0.3)
        frames[:] = [landscape.reduce(4, box=(left, 0, left + 64, 64)) for left in range(0, FRAMES * STEP, STEP)]
    return thumbnails


def catalog_of(names: list[str]) -> Catalog:
    """With one object in each image."""
    count = len(names)
    return Catalog(
        classes=("object",),
        class_ids=(1,),
        is_voc=False,
        image_ids=np.arange(count),
        paths=np.array([f"{name}.jpg".encode() for name in names]),
        sizes=np.full((count, 2), 64),
        offsets=np.arange(count + 1),
        boxes=np.tile([0.0, 0, 8, 8], (count, 1)),
        labels=np.zeros(count, int),
        areas=np.full(count, 64.0),
        ignored=np.zeros(count, bool),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[12_000, 120_000])
    parser.add_argument("--names", choices=NAMINGS, nargs="+", default=list(NAMINGS))
    arguments, rows = parser.parse_args(), []
    for count in arguments.images:
        thumbnails = panned_thumbnails(count // FRAMES)
        truth = np.arange(len(thumbnails)) // FRAMES
        for naming in arguments.names:
            names = list(map(NAMINGS[naming], range(len(truth))))
            catalog, started = catalog_of(names), time.process_time()
            held = held_scenes(catalog, 0.2, Scenes(names, thumbnails))
            seconds, leak = time.process_time() - started, np.isin(truth[held], truth[~held]).mean()
            rows.append([naming, f"{len(truth):,}", f"{seconds:.1f}", f"{held.mean():.1%}", f"{leak:.1%}"])
    print(terminal.table(["names", "images", "CPU s", "held out", "of them with their scene in train"], rows))


if __name__ == "__main__":
    main()
