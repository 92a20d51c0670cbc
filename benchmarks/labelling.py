"""Plays the labelling loop on public datasets, with their real labels as the corrections, and prints AP by round.

DATA holds a folder for each dataset (see docs/performance.md). A seed draws four fifths of the training split as the
unlabelled folder. Each round adds --count images, trains on all so far from the last round's weights, and is scored
once, on the validation split. Finished rounds under --out are not repeated. Strategies:

  random    any images
  coverage  those of `frcnn select`
  doubt     of three times as many by coverage, those whose drafts score closest to the model's threshold
  rare      of the same, those with drafts of the classes that have the fewest labels
  teacher   as coverage, and it also trains on the last model's confident boxes in as many unlabelled images

All but random have one first round. For equal lengths of training, give trainer.max_steps rather than epochs.
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

import frcnn
from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.formats.label_files import write_coco
from frcnn.evaluation.matching import overlaps
from frcnn.terminal import table

STRATEGIES = ("random", "coverage", "doubt", "rare", "teacher")
POOL_SHARE, SHORTLIST = 0.8, 3
RIGHT_IOU = 0.75  # a draft of the right class that overlaps its object so much needs no correction
CONFIDENT = 0.6  # a teacher's box below this score, and above half the threshold, is neither object nor background

Result = dict[str, Any]


@dataclass
class Loop:
    """One dataset and one seed."""

    train: Catalog
    val: Catalog
    seed: int
    count: int
    keys: dict[str, Any]
    folder: Path

    def play(self, strategy: str, rounds: int) -> list[Result]:
        results: list[Result] = []
        weights = None
        for number in range(1, rounds + 1):
            name = f"{'coverage' if number == 1 and strategy != 'random' else strategy}-{number}"
            record = self.folder / f"{name}.json"
            if not record.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                labelled = [row for result in results for row in result["rows"]]
                with record.with_suffix(".log").open("w", encoding="utf-8") as log, contextlib.redirect_stdout(log):
                    result = self._round(strategy, labelled, weights, record.with_suffix(".ckpt"))
                record.write_text(json.dumps(result), "utf-8")
                print(f"{self.folder.name} {name}: AP {result['AP']:.3f}, {result['CPU minutes']:.1f} min", flush=True)
                if weights and number > 2:  # the first is shared
                    weights.unlink()
            results.append(json.loads(record.read_text(encoding="utf-8")))
            weights = record.with_suffix(".ckpt")
        return results

    def _round(self, strategy: str, labelled: list[int], weights: Path | None, best: Path) -> Result:
        pool = random.Random(self.seed).sample(range(len(self.train)), round(POOL_SHARE * len(self.train)))
        rest = [row for row in pool if row not in labelled]
        detector = frcnn.Detector.load(weights, agnostic_nms=True) if weights else None
        if strategy == "random":
            rows = rest[: self.count]
        elif strategy in ("coverage", "teacher") or detector is None:
            rows = self._covering(rest, labelled, self.count)
        else:
            shortlist = self._covering(rest, labelled, SHORTLIST * self.count)
            counts = self.train.select(labelled).class_counts()
            worth = {row: _worth(strategy, detector, self.train.path(row), counts) for row in shortlist}
            rows = sorted(shortlist, key=lambda row: -worth[row])[: self.count]
        drafts = _judge_drafts(detector, self.train.select(rows)) if detector else {}
        data = self.train.select(labelled + rows)
        if strategy == "teacher" and detector:
            unlabelled = [row for row in reversed(rest) if row not in rows][: len(data)]
            data = join([data, *(_taught(detector, self.train.select([row])) for row in unlabelled)])
        return {"rows": rows, **drafts, **self._train(data, weights, best)}

    def _covering(self, rest: list[int], labelled: list[int], count: int) -> list[int]:
        files = self.train.files()
        settings = {"source": [files[row] for row in rest], "exclude": [files[row] for row in labelled] or None}
        with tempfile.TemporaryDirectory() as out:
            selection = frcnn.select(settings | {"count": count, "out": out})
        return [files.index(line["source"]) for line in selection.selected]

    def _train(self, data: Catalog, weights: Path | None, best: Path) -> Result:
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            scratch = Path(name).absolute()
            settings = {"seed": self.seed, "run_dir": scratch / "run", "weights": weights, "data.iscrowd": "crowd"}
            for split, catalog in {"train": data, "val": self.val}.items():
                settings[f"data.{split}"] = scratch / f"{split}.json"
                write_coco(catalog, scratch / f"{split}.json", catalog.files())
            # Validating only at the end keeps the split out of the choice of a checkpoint.
            settings |= {"trainer.check_val_every_n_epoch": 100_000, "logger": [], "data.num_workers": 0}
            start = time.process_time()
            run = frcnn.train(settings | self.keys)
            minutes = (time.process_time() - start) / 60
            shutil.move(str(run.best), best)
        return {"AP": run.metrics["AP"], "AP50": run.metrics["AP50"], "CPU minutes": minutes}


def _worth(strategy: str, detector: frcnn.Detector, file: Path, class_counts: np.ndarray) -> float:
    threshold = detector.threshold
    found = detector(file, threshold=threshold / 2)
    if strategy == "doubt":
        return float(np.sort(1 - np.abs(found.scores.numpy() - threshold) / threshold).clip(0)[-3:].sum())
    return float((found.scores.numpy() / (1 + class_counts[found.labels.numpy()])).sum())


def _judge_drafts(detector: frcnn.Detector, truth: Catalog) -> dict[str, int]:
    drafted = right = 0
    for index in range(len(truth)):
        found, rows = detector(truth.path(index)), truth.rows(index)
        is_right = overlaps(found.boxes.double().numpy(), truth.boxes[rows]) >= RIGHT_IOU
        is_right &= found.labels.numpy()[:, None] == truth.labels[rows]
        drafted, right = drafted + len(found), right + int(min(is_right.any(0).sum(), is_right.any(1).sum()))
    return {"drafted": drafted, "right": right, "objects": len(truth.boxes)}


def _taught(teacher: frcnn.Detector, image: Catalog) -> Catalog:
    """The one image with the teacher's boxes in place of its labels."""
    found = teacher(image.path(0), threshold=teacher.threshold / 2)
    boxes = found.boxes.double().numpy()
    return replace(
        image,
        offsets=np.array([0, len(found)]),
        boxes=boxes,
        labels=found.labels.numpy(),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1),
        ignored=found.scores.numpy() < max(CONFIDENT, teacher.threshold),
    )


def summary(seeds: Sequence[Result]) -> list[str]:
    """Of one round."""

    def spread(name: str) -> str:
        values = [result[name] for result in seeds]
        return f"{statistics.mean(values):.3f}" + f" ({min(values):.3f}-{max(values):.3f})" * (len(values) > 1)

    def share_of(whole: str) -> str:
        total = sum(result.get(whole, 0) for result in seeds)
        return f"{sum(result['right'] for result in seeds) / total:.0%}" if total else ""

    minutes = statistics.mean(result["CPU minutes"] for result in seeds)
    return [spread("AP"), spread("AP50"), share_of("drafted"), share_of("objects"), f"{minutes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="more keys of `frcnn train`; give them first")
    parser.add_argument("--datasets", nargs="+", default=["vehicles", "road-traffic"])
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=["random", "coverage"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--count", type=int, default=30, help="images a round")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/labelling"))
    options = parser.parse_args()
    keys = {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in options.keys)}
    recipe, record = json.dumps({"count": options.count, **keys}, sort_keys=True), options.out / "recipe.json"
    if record.exists() and record.read_text(encoding="utf-8") != recipe:
        parser.error(f"the results in {options.out} are of the keys in {record}. Choose another --out.")
    options.out.mkdir(parents=True, exist_ok=True)
    record.write_text(recipe, "utf-8")

    lines = []
    for name in options.datasets:
        splits = open_dataset({"root": str((options.data / name).absolute())}).splits
        played: dict[str, list[list[Result]]] = {strategy: [] for strategy in options.strategies}
        for seed in range(options.seeds):
            loop = Loop(splits["train"], splits["val"], seed, options.count, keys, options.out / f"{name}-{seed}")
            for strategy, seeds in played.items():
                seeds.append(loop.play(strategy, options.rounds))
        for strategy, seeds in played.items():
            for number, results in enumerate(zip(*seeds, strict=True), 1):
                lines.append([name, strategy, number * options.count, *summary(results)])
    print(table(["", "strategy", "images", "AP", "AP50", "drafts right", "of the objects", "CPU minutes"], lines))


if __name__ == "__main__":
    main()
