"""CPU time and peak memory of `frcnn eval`, `review` and `compare` as images get more crowded.

Each scores results files with two detections for each object, in a fresh process. Start-up, measured on one object an
image, is taken off. Ten times the objects should cost about ten times as much.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn.terminal import table

_SIDE, _CLASSES = 1600, 2
COMMANDS = {
    "eval": ["detections=a.json"],
    "review": ["detections=a.json"],
    "compare": ["detections=[a.json,b.json]"],
}


def write_case(folder: Path, images: int, objects: int) -> None:
    """Objects shrink as they get more, so that each overlaps about as many others."""
    random, size = np.random.default_rng(0), 0.6 * _SIDE / max(objects, 10) ** 0.5
    count = images * objects
    boxes = np.hstack([random.uniform(0, _SIDE - 1.5 * size, (count, 2)), random.uniform(0.7, 1.3, (count, 2)) * size])
    labels = random.integers(1, _CLASSES + 1, count).tolist()

    def entries(noise: float, scores: np.ndarray) -> list[dict]:
        moved = np.abs(boxes + random.normal(0, noise * size, boxes.shape)).tolist()
        return [
            {"image_id": row // objects, "category_id": labels[row], "bbox": moved[row], "score": scores[row]}
            for row in range(count)
        ]

    for name in ("a", "b"):
        results = entries(0.08, random.uniform(0.3, 1, count)) + entries(0.4, random.uniform(0, 0.6, count))
        (folder / f"{name}.json").write_text(json.dumps(results))
    truth = {
        "images": [{"id": each, "file_name": f"{each}.jpg", "width": _SIDE, "height": _SIDE} for each in range(images)],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(1, _CLASSES + 1)],
        "annotations": [entry | {"id": row} for row, entry in enumerate(entries(0, np.ones(count)))],
    }
    (folder / "truth.json").write_text(json.dumps(truth))
    for image in range(images):
        Image.new("RGB", (_SIDE, _SIDE), (image % 256, 90, 90)).save(folder / f"{image}.jpg")


def measure(folder: Path, command: str) -> np.ndarray:
    """CPU seconds and peak MiB."""
    arguments = [sys.executable, "-m", "frcnn", command, *COMMANDS[command], "data.val=truth.json", f"out={command}"]
    process = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"frcnn {command} failed")
    return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20)
    parser.add_argument("--objects", type=int, nargs="+", default=[300, 3000], help="in each image")
    options = parser.parse_args()
    costs = {}
    for objects in (1, *options.objects):
        with tempfile.TemporaryDirectory() as folder:
            write_case(Path(folder), options.images, objects)
            costs[objects] = {command: measure(Path(folder), command) for command in COMMANDS}
    rows = [
        [command, objects, *(f"{value:.1f}" for value in (*cost, *(cost - costs[1][command])))]
        for command in COMMANDS
        for objects in options.objects
        for cost in [costs[objects][command]]
    ]
    print(table(["command", "objects an image", "CPU s", "peak MiB", "s after start-up", "MiB after start-up"], rows))


if __name__ == "__main__":
    main()
