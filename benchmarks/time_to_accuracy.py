"""Wall time until validation AP50 first reaches a goal: `frcnn train` against torchvision's recipe.

That recipe is its fine-tuning tutorial's: stock FPN on ResNet-18 at a short side of 320, batch 2, flips, SGD at 0.005
with momentum 0.9 and decay 5e-4, one epoch of warm-up, and a tenth of the rate every three epochs. Both sides start
from the same ImageNet weights, are timed from the start of their process, and validate after each epoch.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from frcnn import shell

EPOCH_LINE = re.compile(r"epoch (\d+)\S* .*AP50 ([\d.]+)")


def train_stock(data: Path, seed: int) -> None:
    import torch

    from benchmarks.contenders import stock_detector, stock_inputs, train_config
    from frcnn.data.samples import EvalSamples, TrainSamples
    from frcnn.data.transforms import Resize
    from frcnn.datasets.dataset import open_dataset
    from frcnn.evaluation.metrics import score
    from frcnn.evaluation.results import Results
    from frcnn.model.boxes import BoxCoder
    from frcnn.model.pretrained import load_imagenet
    from frcnn.model.structures import Detections

    torch.manual_seed(seed)
    config, cpu, resize = train_config("data/augment=flip"), torch.device("cpu"), Resize(320, 1333)
    splits = open_dataset(config["data"] | {"root": str(data)}).splits
    train, val = (
        TrainSamples(splits["train"], resize, config["data"]["augment"], seed),
        EvalSamples(splits["val"], resize),
    )
    model = stock_detector("resnet18_fpn", len(val.catalog.classes), 320)
    load_imagenet(model.backbone.body, "resnet18.a1_in1k", None)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.005, 0.9, weight_decay=5e-4)
    for epoch in range(10):
        batches = torch.randperm(len(train)).split(2)
        for step, indices in enumerate(batches):
            warm_up = max(1e-3, step / (len(batches) - 1)) if epoch == 0 else 1
            optimizer.param_groups[0]["lr"] = 0.005 * warm_up * 0.1 ** (epoch // 3)
            losses = model.train()(*stock_inputs([train[epoch, index] for index in indices.tolist()], cpu))
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
        found = {}
        for sample in (val[index] for index in range(len(val))):
            with torch.no_grad():
                output = model.eval()(stock_inputs([sample], cpu)[0])[0]
            boxes = BoxCoder().rescale(output["boxes"], sample.image.shape[1:], sample.original_size)
            found[sample.index] = Detections(boxes, output["scores"], output["labels"] - 1, torch.empty(0))
        metrics = score(val.catalog, Results.from_detections(found), max_detections=100)
        print(f"epoch {epoch + 1}  AP {metrics['AP']:.3f}  AP50 {metrics['AP50']:.3f}", flush=True)


def seconds_to(goal: float, name: str, arguments: list[str]) -> float | None:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        for match in filter(None, map(EPOCH_LINE.search, process.stdout)):
            seconds = time.perf_counter() - start
            print(f"{name}: AP50 {match[2]} after epoch {match[1]}, {seconds:.0f} s", flush=True)
            if float(match[2]) >= goal:
                process.kill()
                return seconds
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset folder")
    parser.add_argument("--goal", type=float, default=0.88)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="resnet18_lite", help="our preset; the feature store starts empty")
    parser.add_argument("--stock-only", action="store_true", help="just train by torchvision's recipe, for ten epochs")
    options = parser.parse_args()
    if options.stock_only:
        train_stock(options.data, options.seed)
        return
    with tempfile.TemporaryDirectory() as runs:
        keys = {"data.root": options.data, "seed": options.seed, "runs_dir": runs, "trainer.accelerator": "cpu"}
        keys |= {"model": options.model, "cache.dir": Path(runs, "features")}
        ours = seconds_to(options.goal, "frcnn", ["-m", "frcnn", "train", *map(shell.override, keys, keys.values())])
    stock = seconds_to(options.goal, "stock", ["-m", __spec__.name, *sys.argv[1:], "--stock-only"])
    print(f"{stock / ours:.1f} times sooner" if ours and stock else "One side did not reach the goal.")


if __name__ == "__main__":
    main()
