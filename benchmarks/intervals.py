"""How often the 95% intervals of `frcnn eval` and `frcnn compare` hold the truth, on simulated splits.

Two simulated models, the second a little better, see the same images, some of which are harder than others. The truth
is their AP on 60,000 objects.
"""

import argparse
from typing import NamedTuple

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.intervals import FIGURES, ap_interval, difference_interval, resampled_ap
from frcnn.evaluation.results import Results
from frcnn.terminal import table

_OBJECTS_IN_TRUTH = 60_000
_SIDE = 60  # pixels


class World(NamedTuple):
    images: int
    class_shares: tuple[float, ...]
    objects_an_image: float
    skill: float


_UNEVEN = (0.5, 0.25, 0.15, 0.05, 0.05)
WORLDS = {
    "1 class": World(30, (1,), 1.2, 1.2),
    "2 classes, nearly all found": World(30, (0.5, 0.5), 2, 3),
    "12 classes, crowded": World(30, (1 / 12,) * 12, 10, 2.5),
    "5 uneven classes": World(30, _UNEVEN, 2, 1.2),
    "5 uneven classes, a weak model": World(60, _UNEVEN, 2, -0.3),
    "5 uneven classes, more images": World(130, _UNEVEN, 2, 1.2),
}


def simulate(world: World, random: np.random.Generator) -> tuple[Catalog, list[Results]]:
    counts = random.poisson(world.objects_an_image, world.images)
    images = np.repeat(np.arange(world.images), counts)

    def placed(count: int) -> tuple[np.ndarray, np.ndarray]:
        corners = random.uniform(0, 2000, (count, 2))
        labels = random.choice(len(world.class_shares), count, p=world.class_shares)
        return np.hstack([corners, corners + _SIDE]), labels

    boxes, labels = placed(len(images))
    hardness = random.normal(0, 0.7, world.images)[images] + random.normal(0, 0.7, len(images))

    def detected(skill: float) -> Results:
        logits = skill - hardness + random.normal(0, 0.5, len(images))
        moved = boxes + random.normal(0, 3, boxes.shape) * np.exp(hardness / 3)[:, None]
        seen = logits > -0.5
        false_boxes, false_labels = placed(int(world.images * world.objects_an_image))
        return Results(
            images=np.append(images[seen], random.integers(world.images, size=len(false_labels))),
            boxes=np.vstack([moved[seen], false_boxes]),
            scores=1 / (1 + np.exp(-np.append(logits[seen], random.normal(-0.5, 1, len(false_labels))))),
            labels=np.append(labels[seen], false_labels),
        )

    catalog = Catalog(
        classes=tuple(map(str, range(len(world.class_shares)))),
        class_ids=tuple(range(len(world.class_shares))),
        is_voc=False,
        image_ids=np.arange(world.images),
        paths=np.zeros(world.images, "S1"),
        sizes=np.full((world.images, 2), 2000 + _SIDE),
        offsets=np.append(0, counts.cumsum()),
        boxes=boxes,
        labels=labels,
        areas=np.full(len(images), _SIDE**2),
        ignored=np.zeros(len(images), bool),
    )
    return catalog, [detected(world.skill), detected(world.skill + 0.3)]


def coverage(world: World, splits: int, *, objects_in_truth: int = _OBJECTS_IN_TRUTH) -> dict[str, float]:
    """The true AP, and the share of the splits in which each interval holds its truth."""
    random = np.random.default_rng(0)
    everything = world._replace(images=round(objects_in_truth / world.objects_an_image))
    first, second = resampled_ap(*simulate(everything, random), max_detections=100, resamples=0)
    truths = {name: first[name].mean() for name in FIGURES}
    truths |= {f"{name} difference": (second[name] - first[name]).mean() for name in FIGURES}
    held = dict.fromkeys(truths, 0)
    for _ in range(splits):
        catalog, models = simulate(world, random)
        first, second = resampled_ap(catalog, models, max_detections=100)
        intervals = [ap_interval(first[name], catalog, len(catalog)) for name in FIGURES]
        intervals += [difference_interval(second[name] - first[name], len(catalog)) for name in FIGURES]
        for (name, truth), interval in zip(truths.items(), intervals, strict=True):
            held[name] += interval["low"] <= truth <= interval["high"]
    return {"true AP": truths["AP"]} | {name: count / splits for name, count in held.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=200, help="simulated for each row")
    splits = parser.parse_args().splits
    measured = {name: coverage(world, splits) for name, world in WORLDS.items()}
    rows = [[name, WORLDS[name].images, *(f"{each:.2f}" for each in row.values())] for name, row in measured.items()]
    print(table(["", "images", *next(iter(measured.values()))], rows))


if __name__ == "__main__":
    main()
