"""The ids by which COCO annotations refer to images and categories."""

import re

from frcnn.datasets.formats.labels import Id
from frcnn.datasets.formats.text import quoted


class IdTable:
    """Indices by id, where 7, 7.0 and "7" are one id. An id that stands for two things fails when it is used."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._indices: dict[Id, int] = {}
        self._spellings: dict[Id, Id] = {}
        self._clashes: dict[Id, str] = {}

    def add(self, value: object, index: int) -> int:
        declared = as_id(value)
        self._indices[declared] = index
        self._spellings.setdefault(_canonical(declared), declared)
        return index

    def clash(self, value: Id, one: str, other: str) -> None:
        self._clashes[value] = f"the {self._what} id {quoted(value)} stands for both {one!r} and {other!r}"

    def as_declared(self, value: object) -> Id:
        declared = as_id(value)
        return declared if declared in self._indices else self._spellings.get(_canonical(declared), declared)

    def sound(self) -> dict[Id, int]:
        """The ids that need no second look."""
        return {key: index for key, index in self._indices.items() if key not in self._clashes}

    def holder(self, declared: Id) -> int | None:
        return self._indices.get(declared)

    def get(self, value: object) -> int | None:
        declared = value if type(value) is int and value in self._indices else self.as_declared(value)
        if declared in self._clashes:
            raise ValueError(self._clashes[declared])
        return self._indices.get(declared)


def as_id(value: object) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int | str) and not isinstance(value, bool):
        return value
    raise ValueError("an id is missing" if value is None else f"{quoted(value)} is not an id")


def _canonical(value: Id) -> Id:
    if isinstance(value, int):
        return value
    return int(value.partition(".")[0]) if re.fullmatch(r"\s*-?\d{1,30}(\.0+)?\s*", value) else value.strip()
