"""One list of classes for all splits, matched by name, after `data.classes` has selected, renamed or merged them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.findings import Findings, abridged
from frcnn.datasets.formats.labels import Id, Labels
from frcnn.errors import UserError
from frcnn.terminal import plural

_FORMS = "Select with data.classes=[cat,dog]; rename or merge with data.classes={kitten:cat,puppy:dog}."


class SourceClasses(NamedTuple):
    """The classes of one source."""

    ids: dict[str, Id | None]
    boxes: Counter[str]  # of each class that has any
    category_zero: str | None
    zero_is_placeholder: bool

    @classmethod
    def of(cls, labels: Labels) -> "SourceClasses":
        ids = dict(zip(labels.classes, labels.class_ids, strict=True))
        boxes = +Counter(dict(zip(labels.classes, np.bincount(labels.labels).tolist(), strict=False)))
        return cls(ids, boxes, labels.category_zero, labels.zero_is_placeholder)


class Classes:
    def __init__(self, declared: Mapping[str, Sequence[SourceClasses]], setting: object, findings: Findings) -> None:
        """`declared` has the sources of each split, training's first."""
        sources = [source for each in declared.values() for source in each]
        self._ids = _all_ids(declared)
        used = sum((source.boxes for source in sources), Counter[str]())
        # Without the training labels, being unused says little: a small split lacks many a real class.
        zeros = {each.category_zero for each in sources if each.zero_is_placeholder or "train" in declared}
        for name in [name for name in self._ids if name in zeros and name not in used]:
            findings.notice(f"Category 0 ({name}) is a placeholder without boxes, so it is no class.")
            del self._ids[name]
        self._renamed = _renaming(setting, list(self._ids), strict="train" in declared)
        self.names = tuple(dict.fromkeys(self._renamed.values()))
        if dropped := [f"{name} ({plural(boxes, 'box')})" for name, boxes in used.items() if name not in self._renamed]:
            findings.notice(f"data.classes leaves out {abridged(dropped)}.")

    def follow(self, order: Sequence[str]) -> None:
        """Take an imported model's classes, if they include these: its rows cannot move to suit the data."""
        if order and set(self.names) <= set(order):
            self.names = tuple(order)

    def apply(self, catalog: Catalog, sources: Sequence[SourceClasses]) -> Catalog:
        """The catalog with the common classes, under the ids that its split's `sources` give them."""
        index = {name: position for position, name in enumerate(self.names)}
        lookup = np.array(
            [index[self._renamed[each]] if each in self._renamed else -1 for each in catalog.classes], int
        )
        result = replace(catalog, classes=self.names, class_ids=self._ids_in(sources), labels=lookup[catalog.labels])
        return result if (result.labels >= 0).all() else result.keep_boxes(result.labels >= 0)

    def _ids_in(self, sources: Sequence[SourceClasses]) -> tuple[Id, ...]:
        ids: dict[str, Id] = {}
        taken: set[Id] = set()
        own = [(name, each) for source in sources for name, each in source.ids.items()]
        reserved = {each for _, each in own}
        borrowed = [(name, each) for name, each in self._ids.items() if each not in reserved]
        for name, class_id in [*sorted(own, key=lambda pair: self._renamed.get(pair[0]) != pair[0]), *borrowed]:
            new_name = self._renamed.get(name)
            if new_name is not None and new_name not in ids and class_id is not None and class_id not in taken:
                ids[new_name] = class_id
                taken.add(class_id)
        fresh = count(1 + max((each for each in (*reserved, *taken) if isinstance(each, int)), default=0))
        return tuple(ids[name] if name in ids else next(fresh) for name in self.names)


def _all_ids(declared: Mapping[str, Sequence[SourceClasses]]) -> dict[str, Id]:
    """In the order of their ids. Classes without one are sorted by name and numbered from 1, the test split's last."""
    ids: dict[str, Id] = {}
    for splits in (("train", "val"), ("test",)):
        sources = [source for split in splits for source in declared.get(split, ())]
        for source in sources:
            given = [(name, each) for name, each in source.ids.items() if each is not None]
            if all(str(each).isdecimal() for _, each in given):
                given.sort(key=lambda pair: int(pair[1]))
            ids |= {name: each for name, each in given if name not in ids}
        if all(name == str(each) and isinstance(each, int) for name, each in ids.items()):
            ids = dict(sorted(ids.items(), key=lambda pair: pair[1]))
        first = 1 + max((each for each in ids.values() if isinstance(each, int)), default=0)
        ids |= zip(sorted({name for source in sources for name in source.ids} - set(ids)), count(first))
    return ids


def _renaming(setting: object, names: list[str], *, strict: bool) -> dict[str, str]:
    """The new name of each class that is kept, in the new order."""
    if setting is None:
        return {name: name for name in names}
    entries = setting if isinstance(setting, list | tuple) else [setting]
    pairs: list[tuple[object, object]] = []
    for entry in entries:
        if isinstance(entry, Mapping):
            pairs += entry.items()
        elif isinstance(entry, str) and entry not in names and ":" in entry:
            pairs.append((entry.rpartition(":")[0].strip(), entry.rpartition(":")[2].strip()))
        else:
            pairs.append((entry, entry))
    if any(isinstance(new, Mapping | list | tuple) or new == "" for _, new in pairs):
        raise UserError(f"data.classes: each class takes one new name.\n{_FORMS}")
    changes = {str(old): None if new is None else str(new) for old, new in pairs}
    unknown = [name for name in changes if name not in names]
    if unknown and (strict or len(unknown) == len(changes)):
        raise UserError(
            f"data.classes: the data has no class {abridged(unknown)}. It has: {abridged(names, 100)}.\n{_FORMS}"
        )
    if isinstance(setting, Mapping):
        changes = {name: changes.get(name, name) for name in names}
    kept = {old: new for old, new in changes.items() if new is not None}
    if not kept:
        raise UserError(f"data.classes leaves no class.\n{_FORMS}")
    return kept
