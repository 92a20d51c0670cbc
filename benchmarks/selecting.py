"""The CPU time and memory of `frcnn select`: on a folder of images, and of its choosing alone on generated features.

  python -m benchmarks.selecting --source FOLDER     with an empty cache, and then with a full one
  python -m benchmarks.selecting --sizes 10000 100000

Memory is the process's peak so far, as Linux counts it.
"""

import argparse
import contextlib
import io
import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import frcnn
from frcnn.selection.coverage import choose
from frcnn.selection.descriptions import THUMBNAIL, Descriptions
from frcnn.terminal import table

KINDS, WIDTH, COPIES, LABELLED = 200, 384, 0.2, 90


def generated(size: int) -> Descriptions:
    """Images of 200 kinds, of which a fifth are copies."""
    random = np.random.default_rng(0)
    views = np.where(random.random(size) < COPIES, random.integers(size, size=size), np.arange(size))
    kinds = random.standard_normal((KINDS, WIDTH), np.float32)[random.zipf(1.3, size) % KINDS]
    features = (kinds + random.standard_normal((size, WIDTH), np.float32)).astype(np.float16)
    blotches = random.integers(0, 256, (size, 6, 1, 6, 1, 3), np.uint8)[views]
    thumbnails = np.broadcast_to(blotches, (size, 6, THUMBNAIL // 6, 6, THUMBNAIL // 6, 3))
    return Descriptions([], features[views], thumbnails.reshape(size, THUMBNAIL, THUMBNAIL, 3))


def cost(work: Callable[[], object]) -> list[str]:
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return [f"{time.process_time() - start:.1f}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[])
    parser.add_argument("--count", type=int, default=30)
    options, lines = parser.parse_args(), []
    if options.source:
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"count": options.count, "runs_dir": scratch, "cache.dir": Path(scratch, "cache")}
            first = sorted(options.source.iterdir())[0]
            sources = {
                "start-up": first,
                "one image": first,
                "empty cache": options.source,
                "full cache": options.source,
            }
            for name, source in sources.items():
                lines.append([name, *cost(lambda source=source: frcnn.select(settings | {"source": source}))])
    for size in options.sizes:
        work = partial(choose, generated(size), np.arange(size) < LABELLED, np.ones(size, int), options.count)
        lines.append([f"{size:,} generated", *cost(work)])
    print(table(["", "CPU seconds", "GiB"], lines))


if __name__ == "__main__":
    main()
