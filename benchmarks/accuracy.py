"""Trains on small public datasets with `frcnn train`, scores each best checkpoint once, and prints the table.

DATA holds a folder for each dataset (see docs/models.md). Each run starts with an empty feature store, so its time
includes the features. Finished runs under --out are not repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from frcnn import shell
from frcnn.terminal import table


class Row(NamedTuple):
    dataset: str
    split: str
    seeds: int
    overrides: tuple[str, ...] = ()


ROWS = {
    "road-traffic": Row("road-traffic", "test", 2),
    "vehicles": Row("vehicles", "test", 2),
    "bccd": Row("bccd", "test", 2),
    "chess": Row("chess", "test", 2),
    "raccoon": Row("raccoon", "val", 2),  # it has no splits, so this is the part that training holds out
    "football": Row("football", "test", 1),
    "football-untiled": Row("football", "test", 1, ("data.tile=null",)),
    "road-traffic-accurate": Row("road-traffic", "val", 1, ("experiment=cpu_accurate",)),
}


def frcnn(command: str, *words: str, **overrides: object) -> None:
    arguments = [*words, *(shell.override(key, value) for key, value in overrides.items()), "trainer.accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "frcnn", command, *arguments], check=True, stdout=subprocess.DEVNULL)


def measure(row: Row, seed: int, data: Path, folder: Path) -> dict[str, float]:
    record = folder / "result.json"
    if not record.exists():
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as store:
            places = {"data.root": data / row.dataset, "cache.dir": store, "run_dir": folder / "run"}
            frcnn("train", *row.overrides, **places, seed=seed)
        minutes = (time.perf_counter() - start) / 60
        frcnn("eval", ckpt_path=folder / "run/checkpoints/best.ckpt", split=row.split, out=folder / row.split)
        metrics = json.loads((folder / row.split / "metrics.json").read_text(encoding="utf-8"))
        record.write_text(json.dumps({"minutes": minutes, "AP50": metrics["AP50"], "AP": metrics["AP"]}), "utf-8")
    return json.loads(record.read_text(encoding="utf-8"))


def spread(values: list[float], digits: int) -> str:
    mean = f"{statistics.mean(values):.{digits}f}"
    return mean if len(values) == 1 else f"{mean} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, help="at most this many for each row")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/accuracy"))
    options = parser.parse_args()
    lines = []
    for name in options.rows:
        row = ROWS[name]
        seeds = range(min(row.seeds, options.seeds or row.seeds))
        results = [measure(row, seed, options.data, options.out / f"{name}-{seed}") for seed in seeds]
        figures = [
            spread([r[key] for r in results], digits) for key, digits in [("minutes", 1), ("AP50", 3), ("AP", 3)]
        ]
        lines.append([name, row.split, len(results), *figures])
    print(table(["", "split", "seeds", "minutes", "AP50", "AP"], lines))


if __name__ == "__main__":
    main()
