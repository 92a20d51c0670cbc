"""Time and memory to open a COCO-size dataset, against pycocotools; and a loader worker's memory over an epoch.

    python -m benchmarks.annotations [--folder DIR] [--images N] [--only open|tenfold|worker]

The data is generated (6 GB with the tenfold file), and is kept for the next run if a folder is given. Linux only.
"""

import argparse
import io
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn import terminal

COCO_IMAGES, COCO_BOXES = 118_287, 860_001
WIDTH, HEIGHT = 640, 480
CHECKPOINTS = 5  # times in the epoch at which the worker is measured


def write_images(folder: Path, count: int) -> None:
    """Distinct files of one grey picture."""
    buffer = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT), "grey").save(buffer, "JPEG", comment=b"#" * 12)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        (folder / f"{index:012}.jpg").write_bytes(buffer.getvalue().replace(b"#" * 12, b"%012d" % index, 1))


def write_labels(file: Path, images: int, boxes: int) -> None:
    rng = np.random.default_rng(0)
    polygons = [json.dumps([rng.uniform(0, HEIGHT, 2 * rng.integers(4, 42)).round(2).tolist()]) for _ in range(1000)]
    entries = [
        {"file_name": f"{index:012}.jpg", "coco_url": f"train2017/{index:012}.jpg", "id": index}
        | {"height": HEIGHT, "width": WIDTH, "date_captured": "2013-11-14 11:18:45", "license": 1}
        for index in range(images)
    ]
    categories = [{"id": index, "name": f"class {index}"} for index in range(1, 81)]
    with file.open("w") as out:
        out.write(json.dumps({"images": entries, "categories": categories})[:-1] + ', "annotations": [')
        for start in range(0, boxes, 100_000):
            count = min(100_000, boxes - start)
            shapes = rng.uniform([0, 0, 8, 8], [WIDTH / 2, HEIGHT / 2] * 2, (count, 4)).round(2).tolist()
            owners = rng.integers(images, size=count).tolist()
            for index, (box, image) in enumerate(zip(shapes, owners, strict=True), start):
                out.write(
                    f'{"," if index else ""}{{"segmentation": {polygons[index % 1000]}, "area": {box[2] * box[3] / 2}, '
                    f'"iscrowd": 0, "image_id": {image}, "bbox": {box}, '
                    f'"category_id": {index % 80 + 1}, "id": {index}}}'
                )
        out.write("]}")


def megabytes(file: str, field: str) -> float:
    return next(int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(field)) / 1024


def open_training_data(file: Path):
    """All that training does before its first step: find and open every image, clean, check and fingerprint."""
    from frcnn.datasets.dataset import open_dataset

    config = {"root": str(file.parent), "train": file.name, "val": "val.json"}
    dataset = open_dataset(config)
    dataset.describe()
    dataset.splits["train"].fingerprint()
    return dataset.splits["train"]


def measure_opening(reader: str, file: Path) -> tuple[float, float, float]:
    """Wall seconds, processor seconds and peak megabytes."""
    from pycocotools.coco import COCO

    wall, processor = time.perf_counter(), time.process_time()
    opened = COCO(str(file)) if reader == "pycocotools" else open_training_data(file)
    figures = time.perf_counter() - wall, time.process_time() - processor, megabytes("/proc/self/status", "VmHWM")
    del opened
    return figures


def measure_worker(file: Path) -> list[float]:
    """The private megabytes of one forked worker, as it goes through a shuffled epoch."""
    from frcnn.data.loader import Loader
    from frcnn.data.samples import TrainSamples
    from frcnn.data.transforms import Resize

    multiprocessing.set_start_method("fork", force=True)
    catalog = open_training_data(file)
    augment = {"flip": 0.5, "vertical_flip": 0, "min_sizes": [], "zoom": 1, "shift": 0, "colour": 0}
    order = np.random.default_rng(0).permutation(len(catalog)).tolist()
    batches = [[(0, index) for index in order[start : start + 16]] for start in range(0, len(order), 16)]
    samples = TrainSamples(catalog, Resize(32, 64), augment, seed=0)
    loader = Loader(samples, batches, phase="training", workers=1, timeout=600, pinned=False)
    moments = np.linspace(len(batches) // 100, len(batches) - 1, CHECKPOINTS).astype(int)
    readings = []
    for step, _ in enumerate(loader):
        if step in moments:
            worker = multiprocessing.active_children()[0]
            readings.append(megabytes(f"/proc/{worker.pid}/smaps_rollup", "Private_Dirty"))
    loader.close()
    return readings


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(folder: Path, images: int, parts: list[str]) -> None:
    boxes = COCO_BOXES * images // COCO_IMAGES
    if not (folder / "val.json").exists():
        write_images(folder / "images", images + 1)
        write_labels(folder / "train.json", images, boxes)
        val = {"images": [{"id": 0, "file_name": f"{images:012}.jpg"}], "annotations": [], "categories": []}
        (folder / "val.json").write_text(json.dumps(val))
    cases = [("pycocotools", "train.json", boxes), ("frcnn", "train.json", boxes)] if "open" in parts else []
    if "tenfold" in parts:
        cases.append(("frcnn", "tenfold.json", 10 * boxes))
        if not (folder / "tenfold.json").exists():
            write_labels(folder / "tenfold.json", images, 10 * boxes)
    rows = []
    for reader, name, count in cases:
        wall, processor, peak = in_new_process(measure_opening, reader, folder / name)
        size = (folder / name).stat().st_size / 1e6
        rows.append((reader, f"{count:,}", f"{size:,.0f}", f"{wall:.1f}", f"{processor:.1f}", f"{peak:,.0f}"))
    if rows:
        terminal.say(terminal.table(("reader", "boxes", "file MB", "seconds", "CPU seconds", "peak MiB"), rows))
    if "worker" in parts:
        readings = ", ".join(f"{each:.1f}" for each in in_new_process(measure_worker, folder / "train.json"))
        terminal.say(f"A worker's private MiB from 1% of the epoch to its end: {readings}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--images", type=int, default=COCO_IMAGES)
    parser.add_argument("--only", choices=("open", "tenfold", "worker"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        parts = [arguments.only] if arguments.only else ["open", "tenfold", "worker"]
        run((arguments.folder or Path(temporary)).absolute(), arguments.images, parts)


if __name__ == "__main__":
    main()
