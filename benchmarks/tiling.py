"""Scores a checkpoint on its test images one by one, and on mosaics of the same images with and without tiles."""

import argparse
import dataclasses
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn import Detector
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.images import read_pil_image
from frcnn.evaluation.metrics import score
from frcnn.inference.evaluator import detect_in_catalog
from frcnn.reporting.summary import format_figure
from frcnn.terminal import table

MOSAIC_CAP = 1000  # detections an image, so that the cap holds neither method back


def mosaics(catalog: Catalog, side: int, folder: Path) -> Catalog:
    """Each `side` × `side` images, all of one size, as one."""
    (height, width), each = catalog.sizes[0].tolist(), side * side
    corners = np.array([(index % side * width, index % each // side * height) for index in range(len(catalog))])
    paths = [folder / f"{number}.bmp" for number in range(len(catalog) // each)]
    for number, path in enumerate(paths):
        mosaic = Image.new("RGB", (side * width, side * height))
        for index in range(number * each, (number + 1) * each):
            mosaic.paste(read_pil_image(catalog.path(index)), tuple(corners[index].tolist()))
        mosaic.save(path)
    return dataclasses.replace(
        catalog,
        image_ids=np.arange(len(paths)),
        paths=np.array([os.fsencode(path) for path in paths]),
        sizes=np.tile([side * height, side * width], (len(paths), 1)),
        offsets=catalog.offsets[::each],
        boxes=catalog.boxes + np.tile(corners, 2)[catalog.box_images()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", help="a dataset whose test images all have one size, such as BCCD")
    parser.add_argument("--side", type=int, default=6, help="images along each side of a mosaic")
    parser.add_argument("--split", default="test")
    options = parser.parse_args()

    singles = open_dataset({"root": options.data}, splits=[options.split]).splits[options.split]
    singles = singles.select(range(len(singles) - len(singles) % options.side**2))
    usual, roomy = Detector.load(options.checkpoint), Detector.load(options.checkpoint, max_detections=MOSAIC_CAP)
    tile, rows = int(singles.sizes[0].min()), []
    with tempfile.TemporaryDirectory() as folder:
        joined = mosaics(singles, options.side, Path(folder))
        for name, detector, catalog, size in [
            (f"{len(singles)} images, one by one", usual, singles, None),
            (f"{len(joined)} mosaics, resized", roomy, joined, None),
            (f"{len(joined)} mosaics, tile={tile}", usual, joined, tile),
        ]:
            start = time.perf_counter()
            results = detect_in_catalog(detector, catalog, tile=size, tile_overlap=0.25)
            seconds = time.perf_counter() - start
            metrics = score(catalog, results, max_detections=MOSAIC_CAP)
            rows.append([name, format_figure(metrics["AP50"]), format_figure(metrics["AP"]), f"{seconds:.1f}"])
    print(table(["input", "AP50", "AP", "seconds"], rows))


if __name__ == "__main__":
    main()
