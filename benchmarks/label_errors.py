"""How many planted label errors `frcnn review` ranks near the top.

Errors are planted in 5% of a split's boxes: half are deleted and half get another class. With K planted, the figure is
the share of them among the first 2K suspects.

--detections takes those of `frcnn eval` on a split that the model never saw, and they serve every draw of the errors.
With --folds the models are trained on the labels with the errors in them, once for each draw. Training's keys may
follow.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

import frcnn
from frcnn import terminal
from frcnn.config.composing import compose_job
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.formats.label_files import write_coco
from frcnn.evaluation.matching import overlaps
from frcnn.evaluation.results_file import read_results
from frcnn.evaluation.suspects import find_suspects

_SHARE = 0.05


class Planted(NamedTuple):
    source: str
    box: np.ndarray
    kind: str
    true_class: str


def plant(catalog: Catalog, seed: int) -> tuple[Catalog, list[Planted]]:
    random = np.random.default_rng(seed)
    objects = np.flatnonzero(~catalog.ignored)
    rows = random.choice(objects, round(_SHARE * len(objects)), replace=False)
    deleted, changed = np.array_split(rows, 2)
    labels, classes = catalog.labels.copy(), len(catalog.classes)
    labels[changed] = (labels[changed] + random.integers(1, classes, len(changed))) % classes
    images = catalog.box_images()
    errors = [
        Planted(str(catalog.path(images[row])), catalog.boxes[row], kind, catalog.classes[catalog.labels[row]])
        for kind, some in (("missing", deleted), ("wrong_class", changed))
        for row in some
    ]
    return replace(catalog, labels=labels).keep_boxes(~np.isin(np.arange(len(labels)), deleted)), errors


def shares(errors: list[Planted], suspects: list[dict[str, Any]]) -> dict[str, float]:
    """An error is found by a suspect in its picture whose box has an IoU of 0.5 or more with it."""

    def finders(error: Planted) -> list[dict[str, Any]]:
        peers = [each for each in suspects[: 2 * len(errors)] if each["source"] == error.source]
        return [each for each in peers if overlaps(np.array([each["box"]]), error.box[None])[0, 0] >= 0.5]

    def is_mended(error: Planted) -> bool:
        return any((each["kind"], each["suggestion"]) == (error.kind, error.true_class) for each in finders(error))

    return {
        "found": float(np.mean([bool(finders(error)) for error in errors])),
        "deleted": float(np.mean([bool(finders(error)) for error in errors if error.kind == "missing"])),
        "changed": float(np.mean([bool(finders(error)) for error in errors if error.kind != "missing"])),
        "rightly suggested": float(np.mean([is_mended(error) for error in errors])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    judge = parser.add_mutually_exclusive_group(required=True)
    judge.add_argument("--detections", type=Path)
    judge.add_argument("--folds", type=int)
    parser.add_argument("--split", help="default: test, or train with --folds")
    parser.add_argument("--draws", type=int, help="default: 100, or 1 with --folds")
    parser.add_argument("--out", type=Path, help="keeps the folds, so that the benchmark resumes")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_intermixed_args()
    split, draws = ("train", 1) if options.folds else ("test", 100)
    split, draws = options.split or split, options.draws or draws
    data = {"data.root": options.data.absolute()}
    keys = {key: yaml.safe_load(value) for key, _, value in (each.partition("=") for each in options.keys)}
    catalog = open_dataset(compose_job("eval", data).settings.data.plain, splits=(split,)).splits[split]

    results = options.detections and read_results(options.detections, catalog)
    measured = []
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        for seed in range(draws):
            spoiled, errors = plant(catalog, seed)
            if results is not None:
                suspects = [each.as_json() for each in find_suspects(spoiled, results)]
            else:
                labels = out / f"planted-{seed}.json"
                write_coco(spoiled, labels, [str(spoiled.path(index)) for index in range(len(spoiled))])
                settings = {"data.train": labels, "folds": options.folds, "out": out / str(seed)}
                suspects = frcnn.review(keys | settings).suspects
            measured.append(shares(errors, suspects))
    columns = {name: [each[name] for each in measured] for name in measured[0]}
    rows = [[name, *(f"{f(values):.2f}" for f in (np.mean, min, max))] for name, values in columns.items()]
    print(f"\n{len(errors)} errors in the {split} split, {draws} draws. Among the first {2 * len(errors)} suspects:")
    print(terminal.table(["", "mean", "least", "most"], rows))


if __name__ == "__main__":
    main()
