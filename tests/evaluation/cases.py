"""Small catalogs and results, written out or drawn at random."""

import dataclasses

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.results import Results


def catalog_of(images, *, classes=("a", "b"), is_voc=False, paths=None, size=(400, 400)):
    """`images` has, for each image, rows of (label, x1, y1, x2, y2) with a sixth value of 1 for an ignored box."""
    rows = np.array([(*row, 0)[:6] for image in images for row in image], float).reshape(-1, 6)
    names = np.array([str(path).encode() for path in paths or (f"{index}.png" for index in range(len(images)))])
    return Catalog(
        classes=tuple(classes),
        class_ids=tuple(range(1, len(classes) + 1)),
        is_voc=is_voc,
        image_ids=np.arange(1, len(images) + 1),
        paths=names,
        sizes=np.tile(size, (len(images), 1)),
        offsets=np.cumsum([0, *map(len, images)]),
        boxes=rows[:, 1:5],
        labels=rows[:, 0].astype(int),
        areas=(rows[:, 3] - rows[:, 1]) * (rows[:, 4] - rows[:, 2]),
        ignored=rows[:, 5].astype(bool),
    )


def results_of(*rows):
    """Each row is (image, label, x1, y1, x2, y2, score)."""
    table = np.array(rows, float).reshape(-1, 7)
    return Results(
        images=table[:, 0].astype(int), labels=table[:, 1].astype(int), boxes=table[:, 2:6], scores=table[:, 6]
    )


def truth_as_results(catalog):
    scores = np.ones(len(catalog.labels))
    return Results(images=catalog.box_images(), boxes=catalog.boxes, scores=scores, labels=catalog.labels)


def random_case(seed, *, classes=3, images=6):
    """Boxes on a coarse grid, so that scores and overlaps tie; with crowds, empty images and ids out of order."""
    rng = np.random.default_rng(seed)

    def box():
        corner = rng.integers(0, 6, 2) * 16
        return np.concatenate([corner, corner + rng.choice([24, 32, 64, 96, 128]) + rng.integers(0, 3, 2) * 8])

    truth = [
        [(rng.integers(classes), *box(), rng.random() < 0.15) for _ in range(rng.integers(9))] for _ in range(images)
    ]
    rows = [(rng.integers(images), rng.integers(classes), *box(), rng.integers(1, 10) / 10) for _ in range(4 * images)]
    for image, boxes in enumerate(truth):
        for label, *corners, _ in boxes * 2:
            label = label if rng.random() < 0.8 else rng.integers(classes)
            rows += [(image, label, *(corners + rng.integers(-2, 3, 4) * 4), rng.integers(1, 10) / 10)] * rng.integers(
                2
            )
    catalog = catalog_of(truth, classes=[f"class {label}" for label in range(classes)])
    return dataclasses.replace(catalog, image_ids=rng.permutation(images) + 1), results_of(*rows)
