"""A model's detections for a whole catalog, as flat arrays. Shapes: D detections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

import numpy as np

from frcnn import shell, terminal
from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError

if TYPE_CHECKING:  # scoring a results file does not wait for torch to load
    from frcnn.model.structures import Detections

_ABSENT = -1


@dataclass(frozen=True, kw_only=True, eq=False)
class Results:
    images: np.ndarray  # (D,) indices into the catalog
    boxes: np.ndarray  # (D, 4) float64 x1, y1, x2, y2 in the upright image's pixels
    scores: np.ndarray  # (D,) float64
    labels: np.ndarray  # (D,) from 0, into the catalog's classes

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def from_detections(cls, by_image: Mapping[int, Detections]) -> Results:
        """Join the detections of each image index. The order in which images arrived makes no difference."""
        indices = sorted(by_image)
        found = [by_image[index] for index in indices]
        return cls(
            images=np.repeat(np.array(indices, np.int64), [len(each.scores) for each in found]),
            boxes=np.concatenate([np.zeros((0, 4)), *(each.boxes.cpu().double().numpy() for each in found)]),
            scores=np.concatenate([np.zeros(0), *(each.scores.cpu().double().numpy() for each in found)]),
            labels=np.concatenate([np.zeros(0, np.int64), *(each.labels.cpu().numpy() for each in found)]),
        )

    def select(self, rows: np.ndarray) -> Results:
        return Results(
            images=self.images[rows], boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows]
        )

    def best_first(self, catalog: Catalog | None = None) -> Results:
        """With a catalog, equal scores are ranked by image id, as in COCO."""
        ties = [] if catalog is None else [catalog.image_ids[self.images]]
        return self.select(np.lexsort([*ties, -self.scores]))

    def ranks(self) -> np.ndarray:
        """(D,) how many better detections of its class each one's image has."""
        groups = self.images * (self.labels.max(initial=0) + 1) + self.labels
        order = np.lexsort((-self.scores, groups))
        ranks = np.empty(len(self), int)
        ranks[order] = np.arange(len(self)) - np.searchsorted(groups[order], groups[order])
        return ranks

    def capped(self, max_detections: int) -> Results:
        """Those that COCO scores: its cap is for each class in each image."""
        return self.select(self.ranks() < max_detections)


def joined(shards: list[Results]) -> Results:
    """In the order of their images."""
    columns = {
        field.name: np.concatenate([getattr(shard, field.name) for shard in shards]) for field in fields(Results)
    }
    return Results(**columns).select(np.argsort(columns["images"], kind="stable"))


def group_rows(keys: np.ndarray) -> dict[int, np.ndarray]:
    """For each value in `keys`, the rows that hold it, in their order."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts)[1:], strict=True))


def class_places(model_classes: Sequence[str], data_classes: Sequence[str]) -> np.ndarray:
    """For each of the model's classes, its place among the data's, by name. Says which have no partner."""
    places = {name: place for place, name in enumerate(data_classes)}
    unknown = [name for name in data_classes if name not in model_classes]
    absent = [name for name in model_classes if name not in places]
    renaming = shell.join(shell.override("data.classes", dict(zip(unknown[:1], absent[:1], strict=False))))
    if len(absent) == len(model_classes):
        raise UserError(
            f"the data has none of the model's classes: it has {some_names(unknown)}, "
            f"and the model knows {some_names(absent)}.\n"
            f"Classes are matched by name. Where two names mean the same, rename the data's, as in {renaming}"
        )
    if unknown:
        terminal.warn(
            f"the model does not know {some_names(unknown)}; objects of such a class score 0 and lower the means. "
            "data.classes selects or renames classes."
        )
    if absent:
        terminal.say(f"The data has no class {some_names(absent)}; detections of such a class are left out.")
    return np.array([places.get(name, _ABSENT) for name in model_classes])


def relabelled(results: Results, places: np.ndarray) -> Results:
    labels = places[results.labels]
    return replace(results, labels=labels).select(labels != _ABSENT)


def some_names(names: Sequence[str]) -> str:
    return terminal.first_few([repr(name) for name in names], 6)
