"""A folder in which we look for labels, and the images and class names that go with them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from frcnn.data.findings import Findings, Kind
from frcnn.data.formats.names import ClassNames, is_name_list, read_class_names, read_darknet_settings
from frcnn.data.formats.text import peek
from frcnn.data.layout.finder import Finder, NotFound
from frcnn.data.layout.tree import Tree, walk
from frcnn.data.layout.vocabulary import is_structural

FORMATS = {"coco": "COCO", "voc": "VOC", "yolo": "YOLO", "lines": "image list"}
_ANY_OTHER = 4  # the rank of a file of names that no tool writes by default


class Item(NamedTuple):
    """An image of a format with one label file for each."""

    label: str | None
    image: str | NotFound


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """Labelled images that belong together: a label file, a folder of them, or those that a list names."""

    site: "Site"
    format: str
    location: Path
    home: Path  # the folder of the dataset that it is a part of
    name: str = ""  # the split, as the files call it
    role: str | None = None  # train, val, test or trainval
    items: tuple[Item, ...] = ()
    unlisted: tuple[str, ...] = ()  # label files of its dataset that no list names
    stale: tuple[tuple[Path, str], ...] = ()  # lists, each with a name in it that matches no file


class Site:
    """`anchor` and all below it. With `widen`, also the folders around it that look like parts of the same dataset."""

    def __init__(
        self,
        anchor: Path,
        findings: Findings,
        *,
        image_folders: Sequence[Path] = (),
        widen: bool = False,
        fallback: "Site | None" = None,
    ) -> None:
        self.anchor, self.findings, self.image_folders, self.fallback = anchor, findings, image_folders, fallback
        self.root = dataset_folder(anchor) if widen else anchor
        self.is_incidental = widen and not image_folders and fallback is None  # nobody said that images are here
        self.paired: set[str | NotFound] = set()  # the images that have a label file of their name
        self._names: dict[Path, ClassNames] = {}

    @cached_property
    def tree(self) -> Tree:
        tree = self._walk_from(self.root)
        for folder in tree.unopened:
            self.findings.notice(f"The folder {folder} cannot be opened and is left out.")
        return tree

    @cached_property
    def finder(self) -> Finder:
        if self.image_folders:
            images = {folder: names for given in self.image_folders for folder, names in walk(given).images.items()}
            return Finder(images, Path(os.path.commonpath(self.image_folders)).parent, self.image_folders)
        if self.fallback is not None:
            return Finder({**self.fallback.finder.files, **self.tree.images}, self.root)
        if self.tree.images:
            return Finder(self.tree.images, self.root)
        around = self._walk_from(min(dataset_folder(self.anchor), self.anchor.parent))
        return Finder(around.images, around.root)

    def covers(self, folder: Path) -> bool:
        return folder.is_relative_to(self.root) and not any(map(folder.is_relative_to, self.tree.passed_over))

    def _walk_from(self, top: Path) -> Tree:
        def enter(folder: Path) -> bool:
            branch = top / folder.relative_to(top).parts[0]
            return (
                folder.is_relative_to(self.anchor) or self.anchor.is_relative_to(folder) or is_structural(branch.name)
            )

        return walk(top, self.anchor, enter)

    def class_names(self, folder: Path) -> ClassNames:
        """From the file of names that lies nearest to these labels."""
        if folder not in self._names:
            self._names[folder] = self._nearest_names(folder)
        return self._names[folder]

    def _nearest_names(self, folder: Path) -> ClassNames:
        def distance(file: Path) -> tuple[int, int, int]:
            shared = len(Path(os.path.commonpath([file.parent, folder])).parts)
            return len(file.parent.parts) > shared, -shared, self._name_files[file]

        ranked = sorted(self._name_files, key=distance)
        if not ranked:
            self.findings.notice("No data.yaml, obj.names or classes.txt names the classes, so they are numbered.")
            return ClassNames(None, {})
        names = read_class_names(ranked[0])
        for other in ranked[1:]:
            in_reach = folder.is_relative_to(other.parent) and self._name_files[other] < _ANY_OTHER
            rivals = in_reach or distance(other) == distance(ranked[0])
            if rivals and read_class_names(other).by_number != names.by_number:
                self.findings.add(Kind.CONFLICTING_NAMES, other, f"{ranked[0]} is used for {folder}")
        return names

    @cached_property
    def _name_files(self) -> dict[Path, int]:
        """Each with its rank among those of its folder."""
        top = dataset_folder(self.anchor)
        above = [folder for folder in self.root.parents if folder.is_relative_to(top)]
        nearby = [file for folder in above for file in sorted(folder.glob("[!.]*.*"))]
        files = {}
        for file in [*self.tree.files(".yaml", ".yml"), *(each for each in nearby if each.suffix in (".yaml", ".yml"))]:
            if is_yolo_settings(file):
                files[file] = 0 if file.stem.lower() in ("data", "dataset") else 1
        settings = [read_darknet_settings(file) for file in self.tree.files(".data") if is_darknet_settings(file)]
        declared = {each.get("names", "").replace("\\", "/").rpartition("/")[2] for each in settings}
        inside = [folder / name for folder, names in self.tree.others.items() for name in filter(is_name_list, names)]
        for file in [*inside, *(each for each in nearby if is_name_list(each.name))]:
            is_usual = file.name.lower() in ("obj.names", "classes.txt")
            files[file] = 2 if file.name in declared else 3 if is_usual else _ANY_OTHER
        return files


def dataset_folder(folder: Path) -> Path:
    """The first folder, going up, whose name is not just that of a dataset's part."""
    return next((each for each in (folder, *folder.parents[:3]) if not is_structural(each.name)), folder)


def is_yolo_settings(file: Path) -> bool:
    return any(line.lstrip("\ufeff{ \"'").lower().startswith("names") for line in peek(file, 1 << 16).splitlines())


def is_darknet_settings(file: Path) -> bool:
    return any(line.partition("=")[0].strip().lower() in ("train", "names") for line in peek(file).splitlines())
