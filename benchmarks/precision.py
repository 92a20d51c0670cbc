"""The accuracy of a GPU's recipe on a CPU: with static shapes in bfloat16, beside the usual step in float32.

DATA holds a folder for each dataset, as for benchmarks/accuracy.py, which trains and scores. Each KEY=VALUE counts as
the user's own, so the recipe is chosen round it. Finished runs under --out are not repeated.
"""

import argparse
from pathlib import Path
from unittest import mock

from omegaconf import OmegaConf

from benchmarks.accuracy import DIGITS, ROWS, measure, spread
from frcnn.config.composing import compose_job
from frcnn.config.dotted import within
from frcnn.datasets.dataset import open_dataset
from frcnn.runs.finding import as_typed
from frcnn.runs.identity import as_requested
from frcnn.terminal import table
from frcnn.training import recipes

CONTENDERS = {
    "float32": ("trainer.precision=32-true", "trainer.static_shapes=false"),
    "bfloat16": ("trainer.precision=bf16-mixed", "trainer.static_shapes=true"),
}


def gpu_recipe(root: Path, keys: list[str], gib: float) -> list[str]:
    """The overrides that a GPU of this size would get."""
    given = OmegaConf.to_container(OmegaConf.from_dotlist(keys))
    settings = as_requested(compose_job("train", given)).settings.updated({"trainer.accelerator": "cuda"})
    if not recipes.gets_gpu_recipe(settings):
        raise SystemExit("With a model, an experiment or weights of your own, a GPU has no recipe. Leave that out.")
    with mock.patch.multiple(recipes, total_memory=lambda _: gib * 2**30, describe=lambda _: f"a GPU of {gib:g} GiB"):
        recipe = recipes.choose_recipe(settings, open_dataset({"root": str(root)}), started=0)
    return [as_typed(key, value) for key, value in recipe.items() if not within(key, "data.augment")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument(
        "keys", nargs="*", metavar="KEY=VALUE", help="such as derive.size_limit=256 trainer.max_epochs=3"
    )
    parser.add_argument("--rows", nargs="+", choices=["bccd", "vehicles"], default=["bccd", "vehicles"])
    parser.add_argument("--seeds", type=int, default=2, help="their spread is the noise")
    parser.add_argument("--gib", type=float, default=16, help="the memory of the GPU whose recipe is trained")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/precision"))
    options = parser.parse_args()
    lines = []
    for name in options.rows:
        row = ROWS[name]
        keys = [*gpu_recipe(options.data / row.dataset, options.keys, options.gib), *options.keys]
        for contender, own in CONTENDERS.items():
            folders = [options.out / f"{name}-{contender}-{seed}" for seed in range(options.seeds)]
            results = [measure(row, seed, options.data, folder, [*keys, *own]) for seed, folder in enumerate(folders)]
            figures = [spread([each[key] for each in results], digits) for key, digits in DIGITS.items()]
            lines.append([f"{name}, {contender}", row.split, len(results), *figures])
    print(table(["", "split", "seeds", *DIGITS], lines))


if __name__ == "__main__":
    main()
