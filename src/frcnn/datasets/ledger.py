"""Which label files frcnn wrote, and whether someone has changed them since. runs/outputs.py keeps the ledger."""

import hashlib
import os
from collections import defaultdict
from pathlib import Path

from frcnn.files import head, ledger_entries

_DRAFTING = ("predictions.jsonl", "selected.jsonl")  # what `predict` and `select` write beside their drafts
OWN_LIST = ".frcnn-own-labels"  # in a folder of drafts: the names of the images that have the user's labels instead
_DEEPEST = 4  # folders from a label file up to `out`, as in yolo/labels/train/classes.txt


class Ledgers:
    """Reads each once."""

    def __init__(self) -> None:
        self._checksums: dict[Path, dict[str, set[str]]] = {}
        self._own: dict[Path, set[bytes]] = {}

    def is_edited(self, file: Path) -> bool:
        """It is ours, but no longer as we wrote it."""
        checksums, name = self._entry(file)
        return name in checksums and not _matches(file, checksums[name])

    def is_draft(self, file: Path) -> bool:
        """It is still as `predict` or `select` wrote it."""
        checksums, name = self._entry(file)
        return name in checksums and any(each in checksums for each in _DRAFTING) and _matches(file, checksums[name])

    def covers(self, file: Path) -> bool:
        """It lies in a folder that frcnn has written to."""
        return bool(self._entry(file)[0])

    def has_own_labels(self, image: Path) -> bool:
        """The user's labels were copied with it, so they are no draft though we wrote their file."""
        if image.parent not in self._own:
            lists = (head(folder / OWN_LIST, -1) for folder in image.parents[:2])
            self._own[image.parent] = {name for each in lists for name in each.splitlines()}
        return os.fsencode(image.name) in self._own[image.parent]

    def _entry(self, file: Path) -> tuple[dict[str, set[str]], str]:
        for out in file.parents[:_DEEPEST]:
            if out not in self._checksums:
                self._checksums[out] = _read(out)
            if self._checksums[out]:
                return self._checksums[out], file.relative_to(out).as_posix()
        return {}, ""


def _read(out: Path) -> dict[str, set[str]]:
    checksums = defaultdict(set)
    for name, checksum in ledger_entries(out):
        checksums[name].add(checksum)
    return checksums


def _matches(file: Path, checksums: set[str]) -> bool:
    return hashlib.sha256(head(file, -1)).hexdigest().startswith(tuple(checksums))
