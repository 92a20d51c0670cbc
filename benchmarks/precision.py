"""A checkpoint's forward and backward pass on a CPU, in float32 and under bf16-mixed, tuned and not."""

import argparse
import statistics
from pathlib import Path

import torch

from benchmarks.runtimes import CLOCKS
from frcnn.config.settings import Model
from frcnn.data.samples import EvalSamples
from frcnn.datasets.dataset import open_dataset
from frcnn.inference.pipeline import build_model, build_resize
from frcnn.ops.machine import keep_freed_memory
from frcnn.runs.checkpoint import model_weights, read_checkpoint
from frcnn.terminal import table

CONTENDERS = {"32-true": (True, False), "bf16-mixed, model.tuned=false": (False, True), "bf16-mixed": (True, True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", help="the dataset that it was trained on")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine")
    options = parser.parse_args()

    keep_freed_memory()
    checkpoint, clock = read_checkpoint(options.checkpoint), CLOCKS[options.clock]
    settings, classes = Model(checkpoint["frcnn"]["config"]["model"]), len(checkpoint["frcnn"]["classes"])
    samples = EvalSamples(open_dataset({"root": options.data}).splits["train"], build_resize(settings))
    models = {
        tuned: build_model(settings.updated({"tuned": tuned}), classes, load_pretrained=False)
        for tuned in (True, False)
    }
    for model in models.values():
        model.load_state_dict(model_weights(checkpoint))

    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for turn in range(1 + options.rounds):
        batch = [samples[2 * turn], samples[2 * turn + 1]]
        for name, (tuned, mixed) in CONTENDERS.items():
            models[tuned].zero_grad()
            start = clock()
            with torch.autocast("cpu", enabled=mixed):
                losses = models[tuned].losses([each.image for each in batch], [each.target for each in batch])
            torch.stack(list(losses.values())).sum().backward()
            seconds[name].append(clock() - start)
    print(f"{settings.name} at {settings.min_size}, batch 2, {torch.get_num_threads()} threads, {options.clock} time")
    print(table(["", "median s"], [[name, f"{statistics.median(each[1:]):.3f}"] for name, each in seconds.items()]))


if __name__ == "__main__":
    main()
