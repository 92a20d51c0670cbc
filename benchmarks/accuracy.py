"""Trains on small public datasets with `frcnn train`, scores each best checkpoint once, and prints the table.

DATA holds a folder for each dataset (see docs/performance.md). Each run starts with an empty feature cache, so its time
includes the features. Finished runs under --out are not repeated. Memory is measured as Linux counts it.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from frcnn import shell
from frcnn.datasets.dataset import open_dataset
from frcnn.terminal import table

DIGITS = {"minutes": 1, "CPU minutes": 1, "GiB": 1, "val AP50": 3, "val AP": 3, "AP50": 3, "AP": 3}


class Row(NamedTuple):
    dataset: str
    split: str
    seeds: int
    overrides: tuple[str, ...] = ()
    images: int | None = None  # to train on, drawn anew for each seed


ROWS = {
    "vehicles-30": Row("vehicles", "val", 3, images=30),
    "vehicles": Row("vehicles", "test", 2),
    "road-traffic": Row("road-traffic", "test", 2),
    "bccd": Row("bccd", "test", 2),
    "chess": Row("chess", "test", 2),
    "raccoon": Row("raccoon", "val", 2),  # it has no splits, so this is the part that training holds out
    "football": Row("football", "test", 1),
    "football-untiled": Row("football", "test", 1, ("data.tile=null",)),
    "road-traffic-cpu-accurate": Row("road-traffic", "val", 1, ("experiment=cpu_accurate",)),
    "road-traffic-accurate": Row("road-traffic", "test", 1, ("experiment=accurate",)),
    "vehicles-accurate": Row("vehicles", "test", 1, ("experiment=accurate",)),
}


def frcnn(command: str, *words: str, **overrides: object) -> dict[str, float]:
    """Runs it, and returns what it cost."""
    arguments = [*words, *(shell.override(key, value) for key, value in overrides.items()), "trainer.accelerator=cpu"]
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "frcnn", command, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"frcnn {command} {' '.join(arguments)} failed")
    minutes, cpu_minutes = (time.perf_counter() - start) / 60, (usage.ru_utime + usage.ru_stime) / 60
    return {"minutes": minutes, "CPU minutes": cpu_minutes, "GiB": usage.ru_maxrss / 2**20}


def drawn_list(root: Path, images: int, seed: int, file: Path) -> Path:
    paths = sorted(open_dataset({"root": str(root.absolute())}).splits["train"].files())
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(random.Random(seed).sample(paths, images)), "utf-8")
    return file.absolute()


def scores(folder: Path, prefix: str = "") -> dict[str, float]:
    metrics = json.loads((folder / "metrics.json").read_text(encoding="utf-8"))
    return {prefix + name: metrics[name] for name in ("AP50", "AP")}


def measure(row: Row, seed: int, data: Path, folder: Path, keys: list[str]) -> dict[str, float]:
    record, root, run = folder / "result.json", data / row.dataset, folder / "run"
    if not record.exists():
        with tempfile.TemporaryDirectory() as cache:
            places = {"data.root": root, "cache.dir": cache, "run_dir": run}
            if row.images:
                places |= {"data.train": drawn_list(root, row.images, seed, folder / "drawn.txt"), "data.val": "val"}
            result = frcnn("train", *row.overrides, *keys, **places, seed=seed)
        if row.split != "val":
            frcnn("eval", ckpt_path=run / "checkpoints/best.ckpt", split=row.split, out=folder / row.split)
        result |= scores(run, "val ") | scores(run if row.split == "val" else folder / row.split)
        record.write_text(json.dumps(result), "utf-8")
    return json.loads(record.read_text(encoding="utf-8"))


def spread(values: list[float], digits: int) -> str:
    mean = f"{statistics.mean(values):.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="more keys of `frcnn train`")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, help="at most this many for each row")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/accuracy"))
    options = parser.parse_args()
    lines = []
    for name in options.rows:
        row = ROWS[name]
        seeds = range(min(row.seeds, options.seeds or row.seeds))
        results = [measure(row, seed, options.data, options.out / f"{name}-{seed}", options.keys) for seed in seeds]
        figures = [spread([each[key] for each in results], digits) for key, digits in DIGITS.items()]
        lines.append([name, row.split, len(results), *figures])
    print(table(["", "split", "seeds", *DIGITS], lines))


if __name__ == "__main__":
    main()
