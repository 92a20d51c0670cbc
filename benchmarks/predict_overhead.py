"""What `frcnn predict draw=false` takes from start to exit, beyond the model's own time on the same pictures."""

import argparse
import itertools
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from frcnn import Detector
from frcnn.datasets.images import IMAGE_SUFFIXES, read_image
from frcnn.ops.machine import keep_freed_memory


def children_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def model_seconds(detector: Detector, files: list[Path], clock) -> float:
    total = 0.0
    for pixels in map(read_image, files):
        start = clock()
        detector.detections(pixels)
        total += clock() - start
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a checkpoint or an .onnx file")
    parser.add_argument("pictures", type=Path, help="a folder; its pictures are repeated if there are too few")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--sample", type=int, default=100, help="on so many of them the model alone is timed")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu counts all threads' work")
    options = parser.parse_args()
    is_wall = options.clock == "wall"
    own_clock, command_clock = (time.perf_counter,) * 2 if is_wall else (time.process_time, children_cpu_time)

    keep_freed_memory()
    found = sorted(file for file in options.pictures.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES)
    files = list(itertools.islice(itertools.cycle(found), options.count))
    sample = files[:: max(1, options.count // options.sample)]
    detector = Detector.load(options.model, device="cpu")
    model_seconds(detector, files[:2], own_clock)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "pictures")
        source.mkdir()
        for number, file in enumerate(files):
            shutil.copy(file, source / f"{number}{file.suffix}")
        keys = [f"ckpt_path={options.model}", f"source={source}", f"out={folder}/out", "trainer.accelerator=cpu"]
        # Half before and half after, so that a drift of the machine's speed cancels.
        alone, start = model_seconds(detector, sample[::2], own_clock), command_clock()
        subprocess.run([sys.executable, "-m", "frcnn", "predict", *keys, "draw=false"], check=True)
        whole = command_clock() - start
        alone = (alone + model_seconds(detector, sample[1::2], own_clock)) * len(files) / len(sample)
    print(
        f"{len(files)} pictures, {torch.get_num_threads()} threads, {options.clock} time: "
        f"the model {alone:.1f} s, the command {whole:.1f} s, {whole / alone - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
