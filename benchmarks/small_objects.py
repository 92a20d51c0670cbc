"""Training on tiles: how a tiled model is best searched with, what merging costs, and loading from large pictures."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor

from frcnn import Detector, shell
from frcnn.data.transforms import Resize
from frcnn.datasets.dataset import open_dataset
from frcnn.evaluation.metrics import score
from frcnn.inference.evaluator import detect_in_catalog
from frcnn.inference.model_card import ModelCard
from frcnn.inference.pipeline import Pipeline
from frcnn.inference.tiling import detect_in_tiles
from frcnn.model.structures import Detections
from frcnn.reporting.summary import format_figure
from frcnn.runs.checkpoint import read_checkpoint
from frcnn.terminal import table


def search(options: argparse.Namespace) -> None:
    """A checkpoint's own tiles against one pass over each picture at the same scale. The pictures have one size."""
    catalog = open_dataset({"root": options.data}, splits=[options.split]).splits[options.split]
    catalog = catalog.select(range(0, len(catalog), options.every))
    checkpoint = read_checkpoint(options.checkpoint)
    card, pipeline = ModelCard.from_checkpoint(checkpoint), Pipeline.from_checkpoint(checkpoint)
    scale = checkpoint["frcnn"]["config"]["model"]["min_size"] / card.tile
    whole = Pipeline(pipeline.model, Resize(*(round(side * scale) for side in sorted(catalog.sizes[0].tolist()))))
    rows = []
    for name, model, tile in (("tiles", pipeline, None), ("one pass", whole, 0)):
        start = time.perf_counter()
        results = detect_in_catalog(Detector(model, card), catalog, tile=tile)
        seconds = (time.perf_counter() - start) / len(catalog)
        metrics = score(catalog, results, max_detections=card.max_detections)
        rows.append([name, format_figure(metrics["AP50"]), format_figure(metrics["AP"]), f"{seconds:.1f}"])
    print(table([f"{len(catalog)} pictures", "AP50", "AP", "seconds each"], rows))


def merging(_: argparse.Namespace) -> None:
    """All of a tiled search but the model."""
    rows = []
    for across, count in ((10, 100), (32, 100), (104, 0)):

        def detect(_: Tensor, count: int = count) -> Detections:
            corners = torch.rand(count, 2) * 110
            boxes = torch.cat([corners, corners + 16], 1)
            return Detections(boxes, torch.rand(count), torch.zeros(count, dtype=torch.int64), torch.zeros(count, 0))

        side, start = 96 * across + 32, time.perf_counter()
        blank = torch.zeros(()).expand(3, side, side)
        detect_in_tiles(lambda parts, one=detect: map(one, parts), blank, tile=128, overlap=0.25, nms_iou=0.5)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        rows.append([f"{across**2:,}", count, f"{time.perf_counter() - start:.2f}", peak])
    print(table(["tiles", "boxes each", "seconds", "process's peak MB"], rows))


def loading(options: argparse.Namespace) -> None:
    """An epoch on 20-megapixel JPEGs with ten small objects each. Its last line gives the wait and the memory."""
    random = np.random.default_rng(0)
    noise = Image.fromarray(random.integers(256, size=(912, 1368, 3), dtype=np.uint8)).filter(ImageFilter.SMOOTH)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(options.pictures + 1):
            split, picture = Path(folder, "data", "train" if index else "val"), noise.resize((5472, 3648))
            centres = random.integers(20, 3600, (10, 2)).tolist()
            for x, y in centres:
                picture.paste("red", (x - 8, y - 8, x + 8, y + 8))
            split.mkdir(parents=True, exist_ok=True)
            picture.save(split / f"{index}.jpg", quality=95)
            rows = [f"0 {x / 5472} {y / 3648} {16 / 5472} {16 / 3648}" for x, y in centres]
            (split / f"{index}.txt").write_text("\n".join(rows), encoding="utf-8")
        keys = {"data.root": Path(folder, "data"), "runs_dir": Path(folder, "runs"), "model": options.model}
        keys |= {"trainer.max_epochs": 1, "trainer.limit_val_batches": 0, "cache.max_gb": 0}
        subprocess.run([sys.executable, "-m", "frcnn", "train", *map(shell.override, keys, keys.values())], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    commands = {part: parts.add_parser(part.__name__, help=part.__doc__) for part in (search, merging, loading)}
    for part, command in commands.items():
        command.set_defaults(run=part)
    commands[search].add_argument("checkpoint", type=Path)
    commands[search].add_argument("data")
    commands[search].add_argument("--split", default="val")
    commands[search].add_argument("--every", type=int, default=1, help="take only every Nth picture")
    commands[loading].add_argument("--pictures", type=int, default=16)
    commands[loading].add_argument("--model", default="resnet18_lite")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
