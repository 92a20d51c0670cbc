"""Peak memory of `frcnn train` against the number of pictures: one epoch of generated ones, from an empty store.

The peak is the whole command's, report included, as Linux counts it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from frcnn import shell
from frcnn.datasets.demo import write_shapes
from frcnn.terminal import table


def measure(pictures: int, size: int, overrides: list[str]) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        data, store = Path(folder, "data"), Path(folder, "store")
        write_shapes(data, counts={"train": pictures * 9 // 10, "val": pictures // 10}, size=size)
        keys = {"data.root": data, "runs_dir": Path(folder, "runs"), "cache.dir": store, "model.min_size": size}
        keys |= {"trainer.max_epochs": 1, "trainer.accelerator": "cpu"}
        command = [sys.executable, "-m", "frcnn", "train", *map(shell.override, keys, keys.values()), *overrides]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Training on {pictures} pictures failed.")
        stored = sum(entry.stat().st_size for entry in store.glob("*"))
    return [pictures, f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB", f"{stored / 1e9:.2f} GB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="more keys of `frcnn train`")
    parser.add_argument("--pictures", type=int, nargs="+", default=[500, 5000], help="a tenth of them validate")
    parser.add_argument("--size", type=int, default=448, help="the short side of the pictures and of the input")
    options = parser.parse_args()
    rows = [measure(pictures, options.size, options.overrides) for pictures in options.pictures]
    print(table(["pictures", "peak memory", "stored features"], rows))


if __name__ == "__main__":
    main()
