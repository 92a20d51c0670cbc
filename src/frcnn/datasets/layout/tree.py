"""One walk over a dataset's folder. Paths are plain text here, since there may be millions."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from frcnn.datasets.images import CAMERA_SUFFIXES, IMAGE_SUFFIXES
from frcnn.datasets.vocabulary import is_structural
from frcnn.errors import UserError

ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
MAX_DEPTH = 12
MAX_FOLDERS = 200_000
_SKIPPED_FOLDERS = {"__macosx", "__pycache__", "node_modules", "@eadir", "segmentationclass", "segmentationobject"}
_NOT_DATA = {"check.json", "pyvenv.cfg"}  # the marks of a check's output and of a venv
_PREDICTIONS = "predictions.jsonl"


@dataclass
class Tree:
    """Sorted file names by folder."""

    root: Path
    images: dict[Path, list[str]] = field(default_factory=dict)
    others: dict[Path, list[str]] = field(default_factory=dict)
    unopened: list[Path] = field(default_factory=list)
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
    """Everything below `root` but hidden files, and our own outputs unless they hold `anchor`.

    Links are followed, each folder once.
    """
    tree, seen = Tree(root), set()
    queue = deque([(root, 0)])
    while queue:
        folder, depth = queue.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = [(entry.name, entry.is_dir()) for entry in scan if not entry.name.startswith(".")]
        except OSError as error:
            if folder == root:
                raise UserError(f"Cannot open the folder {root}: {error.strerror}.") from None
            tree.unopened.append(folder)
            continue
        names = sorted(name for name, is_folder in entries if not is_folder)
        real = folder.resolve()
        if real in seen or _is_no_data(folder, names, anchor or root):
            tree.passed_over.append(folder)
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            raise UserError(f"{root} holds more than {MAX_FOLDERS:,} folders. Name the dataset's own folder.")
        for name in names:
            (tree.images if is_image_name(name) else tree.others).setdefault(folder, []).append(name)
        if depth < MAX_DEPTH:
            below = sorted(name for name, is_folder in entries if is_folder and name.lower() not in _SKIPPED_FOLDERS)
            queue.extend((folder / name, depth + 1) for name in below if enter(folder / name))
    return tree


def _is_no_data(folder: Path, names: list[str], anchor: Path) -> bool:
    if anchor.is_relative_to(folder):
        return False
    if _PREDICTIONS in names and not is_structural(folder.name):  # a prediction may be written into a split's folder
        return True
    return not _NOT_DATA.isdisjoint(names) or (folder.name == "drawn" and (folder.parent / _PREDICTIONS).is_file())


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_camera_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in CAMERA_SUFFIXES


def stem_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def absolute(path: str | Path) -> Path:
    """Without `..`, but with links left in place, since their names may tell the split."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))
