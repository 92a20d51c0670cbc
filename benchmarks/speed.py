"""Training and inference speed and peak memory, against torchvision with the same weights, images and threads.

Each contender lives in a process of its own. They take turns, so that a noisy machine slows all alike. A turn is two
steps, of which the second is timed: as in a training script, it follows a step and not a pause. In a pause, a virtual
machine may hand the memory that stock has freed back to its host, and getting it again is slow.
"""

import argparse
import json
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contenders import KINDS, Batch, Contender, train_config
from frcnn.data.samples import EvalSamples
from frcnn.data.transforms import Resize
from frcnn.datasets.dataset import open_dataset
from frcnn.hardware.devices import total_memory
from frcnn.ops.machine import usable_cores
from frcnn.terminal import table


class Step(NamedTuple):
    """Seconds."""

    wall: float
    cpu: float  # of all threads
    kernel: float  # the part of that which is mostly page faults


@dataclass(frozen=True)
class Case:
    preset: str
    min_size: int
    batch_size: int
    device: str
    autocast: bool
    data: Path | None
    cache: Path
    training_steps: int  # for weights that propose and detect as trained ones do

    def batches(self, count: int, min_size: int | None = None) -> tuple[list[Batch], int]:
        data = train_config()["data"] | {"root": self.data and str(self.data)}
        catalog = open_dataset(data).splits["train"]
        samples = EvalSamples(catalog, Resize(min_size or self.min_size, 1333))
        indices = torch.arange(count * self.batch_size).view(count, -1) % len(catalog)
        return [[samples[index] for index in batch] for batch in indices.tolist()], len(catalog.classes)

    def weights_file(self) -> Path:
        return self.cache / f"{self.preset}-{self.data.name if self.data else 'demo'}-{self.training_steps}.pt"


def train_briefly(case: Case) -> None:
    from frcnn.model.assembly import assemble

    batches, classes = case.batches(case.training_steps, min_size=320)
    torch.manual_seed(0)
    start = assemble(train_config(f"model={case.preset}")["model"], classes, load_pretrained=True).state_dict()
    contender = Contender("frcnn", case.preset, 320, start, torch.device(case.device), mixed=False)
    contender.optimizer = torch.optim.AdamW(contender.optimizer.param_groups[0]["params"], fused=True)
    for step, batch in enumerate(batches, 1):
        contender.optimizer.param_groups[0]["lr"] = 2e-4 * min(1, step / 10)
        contender.train(contender.load(batch))
    case.cache.mkdir(parents=True, exist_ok=True)
    torch.save(
        {name: tensor.cpu().contiguous() for name, tensor in contender.model.state_dict().items()}, case.weights_file()
    )


def serve(pipe: Connection, kind: str, case: Case, steps: int) -> None:
    """Answers "train" and "infer" with one Step, "memory" with the peak in MB, "flops" with a step's."""
    torch.set_num_threads(usable_cores())
    torch.manual_seed(0)
    device = torch.device(case.device)
    weights = torch.load(case.weights_file(), weights_only=True)
    contender = Contender(kind, case.preset, case.min_size, weights, device, mixed=case.autocast)
    del weights
    batches = [contender.load(batch) for batch in case.batches(steps)[0]]
    if device.type == "cuda":  # a turn's first step has the second's shapes, for which cuDNN has then made its plans
        batches[::2] = batches[1::2]
    pipe.send(0)
    while request := pipe.recv():
        work, step = request
        if work == "memory":
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            pipe.send(torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else host)
        elif work.endswith("flops"):
            with FlopCounterMode(display=False) as counter:
                getattr(contender, work.removesuffix(" flops"))(batches[step])
            pipe.send(counter.get_total_flops())
        else:
            start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
            getattr(contender, work)(batches[step])
            if device.type == "cuda":
                torch.cuda.synchronize()
            after = resource.getrusage(resource.RUSAGE_SELF)
            user, kernel = after.ru_utime - before.ru_utime, after.ru_stime - before.ru_stime
            pipe.send(Step(time.perf_counter() - start, user + kernel, kernel))


def compare(case: Case, kinds: list[str], rounds: int, clock: str) -> tuple[str, float]:
    """The table, and how many times as fast as stock's our training step is."""
    context = multiprocessing.get_context("spawn")
    if not case.weights_file().exists():
        print(f"Training {case.preset} for {case.training_steps} steps, once, into {case.weights_file()}", flush=True)
        trainer = context.Process(target=train_briefly, args=(case,))
        trainer.start()
        trainer.join()
        if trainer.exitcode:
            sys.exit("That failed, so there is nothing to time.")
    pipes = {}
    for kind in kinds:
        pipes[kind], far_end = context.Pipe()
        context.Process(target=serve, args=(far_end, kind, case, 2 * rounds), daemon=True).start()
        far_end.close()
        pipes[kind].recv()

    def ask(kind: str, work: str, step: int = 0) -> Any:
        time.sleep(0.05)  # the last contender's threads spin for a moment before they sleep
        pipes[kind].send((work, step))
        return pipes[kind].recv()

    def timings(work: str) -> dict[str, list[Step]]:
        turns = [[[ask(kind, work, 2 * turn + each) for each in (0, 1)] for kind in kinds] for turn in range(rounds)]
        return {kind: [turn[place][1] for turn in turns] for place, kind in enumerate(kinds)}

    steps = {"train": timings("train")}
    memory = {kind: ask(kind, "memory") for kind in kinds}
    steps["infer"] = timings("infer")
    flops = {work: ask("stock", f"{work} flops") for work in steps}
    for pipe in pipes.values():
        pipe.send(None)

    def gains(kind: str, work: str) -> list[float]:
        turns = zip(steps[work]["stock"], steps[work][kind], strict=True)
        return [getattr(theirs, clock) / getattr(ours, clock) for theirs, ours in turns]

    def figures(kind: str, work: str) -> list[str]:
        ratios, median = gains(kind, work), statistics.median(getattr(step, clock) for step in steps[work][kind])
        in_kernel = statistics.median(step.kernel / max(step.cpu, 1e-9) for step in steps[work][kind])
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.1f}-{max(ratios):.1f})"
        return [f"{median:.3f}", ratio, f"{flops[work] / median / 1e9:.0f}", f"{in_kernel:.0%}"]

    header = [
        f"{case.preset} at {case.min_size}",
        "train s",
        "x stock",
        "GFLOP/s",
        "in kernel",
        "infer s",
        "x stock",
        "GFLOP/s",
        "in kernel",
        "peak MB",
    ]
    rows = [[kind, *figures(kind, "train"), *figures(kind, "infer"), f"{memory[kind]:.0f}"] for kind in kinds]
    return table(header, rows), statistics.median(gains("frcnn", "train"))


def peak_gflops(device: str) -> float:
    """The best of several runs of a large float32 convolution."""
    x, weight = (
        torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
        for shape in [(2, 256, 96, 96), (256, 256, 3, 3)]
    )
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        torch.nn.functional.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * x.numel() * weight[0].numel() / min(seconds) / 1e9


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a dataset folder (default: the demo)")
    parser.add_argument("--device", default="cuda" if gpu else "cpu")
    parser.add_argument("--cases", nargs="+", metavar="PRESET:SIZE:BATCH")
    parser.add_argument("--against", nargs="*", choices=KINDS, default=["stock-channels-last", "frcnn-untuned"])
    parser.add_argument("--autocast", action="store_true", help="mixed precision for every contender")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits one core of a busy machine")
    parser.add_argument("--training-steps", type=int, default=100, help="of the weights that all contenders get")
    parser.add_argument("--cache", type=Path, default=Path("runs/benchmarks"), help="where trained weights are kept")
    parser.add_argument("--out", type=Path, help="a JSON file for each case's ratio of training steps")
    options = parser.parse_args()
    usual = ["resnet18_fpn:320:2", "resnet50_fpn:600:2"]
    if options.device == "cuda":  # all contenders hold their memory at once
        usual = [f"resnet50_fpn:800:{8 if total_memory(torch.device('cuda', 0)) > 20 * 2**30 else 2}"]

    torch.set_num_threads(usable_cores())
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {usable_cores()} threads"
    name = torch.cuda.get_device_name() if options.device == "cuda" else cpu
    print(f"{name}, torch {torch.__version__}, peak {peak_gflops(options.device):.0f} GFLOP/s", flush=True)
    print("GFLOP/s is stock's work for a step over each contender's time, so skipped work counts as done.", flush=True)
    ratios = {}
    for case in options.cases or usual:
        preset, size, batch = case.split(":")
        settings = options.device, options.autocast, options.data, options.cache, options.training_steps
        kinds = list(dict.fromkeys(["stock", *options.against, "frcnn"]))
        shown, ratios[case] = compare(
            Case(preset, int(size), int(batch), *settings), kinds, options.rounds, options.clock
        )
        print(f"\n{shown}", flush=True)
    if options.out:
        options.out.write_text(json.dumps(ratios), "utf-8")


if __name__ == "__main__":
    main()
