"""One walk over a dataset's folder. Paths are plain text here, since there may be millions."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from frcnn.datasets.images import is_image_name
from frcnn.datasets.vocabulary import is_dataset_part
from frcnn.errors import UserError
from frcnn.files import LEDGER, ledger_entries

ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
MAX_DEPTH = 12
MAX_FOLDERS = 200_000
_SKIPPED_FOLDERS = {"__macosx", "__pycache__", "node_modules", "@eadir", "segmentationclass", "segmentationobject"}
_SKIPPED_FOLDERS |= {"mlruns", "wandb", "lightning_logs"}
_PREDICTIONS = "predictions.jsonl"
_MARKS = {"pyvenv.cfg", "multirun.yaml", "check.json", _PREDICTIONS}


@dataclass
class Tree:
    """Sorted file names by folder."""

    root: Path
    images: dict[Path, list[str]] = field(default_factory=dict)
    others: dict[Path, list[str]] = field(default_factory=dict)
    unopened: dict[Path, str] = field(default_factory=dict)  # folders, each with the reason
    passed_over: list[Path] = field(default_factory=list)

    def files(self, *suffixes: str) -> Iterator[Path]:
        for folder, names in self.others.items():
            yield from (folder / name for name in names if name.lower().endswith(suffixes))

    def has_images_below(self, folder: Path) -> bool:
        return folder in self._above_images

    @cached_property
    def _above_images(self) -> set[Path]:
        return {each for folder in self.images for each in (folder, *folder.parents)}


def walk(root: Path, anchor: Path | None = None, enter: Callable[[Path], bool] = lambda _: True) -> Tree:
    """Everything below `root` but hidden files, and our own outputs unless the user points at them with `anchor`.

    Links are followed, each folder once.
    """
    anchor = anchor or root
    tree = _walk(root, anchor, enter, _listed_outputs(anchor))
    if not tree.has_images_below(anchor) and (anchor / LEDGER).is_file():  # there is nothing else to mean
        return _walk(root, anchor, enter, set())
    return tree


def _walk(root: Path, anchor: Path, enter: Callable[[Path], bool], hidden: set[str]) -> Tree:
    """`hidden` is what to leave out of `anchor` itself."""
    tree, seen = Tree(root), set()
    queue = deque([(root, 0)])
    while queue:
        folder, depth = queue.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = {entry.name: entry.is_dir() for entry in scan}
        except OSError as error:
            if folder == root:
                raise UserError(f"Cannot open the folder {root}: {error.strerror}.") from None
            tree.unopened[folder] = "cannot be opened"
            continue
        real = folder.resolve()
        listed = hidden if folder == anchor else _listed_outputs(folder) if LEDGER in entries else set()
        ours = {name for name in listed if not anchor.is_relative_to(folder / name)}
        names = sorted(name for name in entries if not name.startswith(".") and name not in ours)
        if real in seen or (_is_no_data(folder, names, bool(ours)) and not anchor.is_relative_to(folder)):
            tree.passed_over.append(folder)
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            raise UserError(f"{root} holds more than {MAX_FOLDERS:,} folders. Name the dataset's own folder.")
        tree.passed_over += [folder / name for name in ours]
        for name in names:
            if not entries[name]:
                (tree.images if is_image_name(name) else tree.others).setdefault(folder, []).append(name)
            elif depth == MAX_DEPTH:
                tree.unopened[folder / name] = f"lies more than {MAX_DEPTH} folders down"
            elif name.lower() not in _SKIPPED_FOLDERS and enter(folder / name):
                queue.append((folder / name, depth + 1))
    return tree


def _is_no_data(folder: Path, names: list[str], has_ledger: bool) -> bool:
    """A run, a sweep, a virtual environment or a command's `out`. `names` are those that no ledger lists."""
    if folder.name == "drawn" and (folder.parent / _PREDICTIONS).is_file():
        return True
    is_run = "checkpoints" in names and "config.yaml" in names and not any(map(is_dataset_part, names))
    # A command may have been told to write into a split's folder.
    return is_run or (has_ledger and not names) or not (_MARKS.isdisjoint(names) or is_dataset_part(folder.name))


def _listed_outputs(folder: Path) -> set[str]:
    """The files and sub-folders that the folder's ledger lists."""
    return {name.partition("/")[0] for name, _ in ledger_entries(folder)}


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def absolute(path: str | Path) -> Path:
    """Without `..`, but with links left in place, since their names may tell the split."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))
