"""A folder in which we look for labels, and the images and class names that go with them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from frcnn.datasets.findings import Findings
from frcnn.datasets.formats.names import NameFiles, may_name_classes
from frcnn.datasets.formats.text import Decoder
from frcnn.datasets.layout.finder import Finder, NotFound
from frcnn.datasets.layout.tree import Tree, walk
from frcnn.datasets.vocabulary import is_structural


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
    part: str | None = None  # one of several splits in that file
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
        decoder: Decoder,
        *,
        image_folders: Sequence[Path] = (),
        widen: bool = False,
        fallback: "Site | None" = None,
    ) -> None:
        self.anchor, self.findings, self.decoder = anchor, findings, decoder
        self.image_folders, self.fallback = image_folders, fallback
        self.root = dataset_folder(anchor) if widen else anchor
        self.is_incidental = widen and not image_folders and fallback is None  # nobody said that images are here
        self.paired: set[str | NotFound] = set()  # the images that have a label file of their name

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

    @cached_property
    def name_files(self) -> NameFiles:
        above = [folder for folder in self.root.parents if folder.is_relative_to(dataset_folder(self.anchor))]
        listing = self.tree.others | {each: sorted(file.name for file in each.glob("[!.]*.*")) for each in above}
        files = (folder / name for folder, names in listing.items() for name in filter(may_name_classes, names))
        return NameFiles(files, self.decoder, self.findings)


def dataset_folder(folder: Path) -> Path:
    """The first folder, going up, whose name is not just that of a dataset's part."""
    return next((each for each in (folder, *folder.parents[:3]) if not is_structural(each.name)), folder)
