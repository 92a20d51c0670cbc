"""The labels that the user has already made for some images: beside them, or in the dataset that they lie in."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from frcnn.config.dotted import Config, listed
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.findings import Findings, Kind
from frcnn.datasets.formats.text import Decoder
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.sources import LabelSurvey, Site, Source, dataset_folder, find_sources
from frcnn.datasets.layout.splits import SPLITS, Layout
from frcnn.datasets.layout.tree import Tree, absolute, walk
from frcnn.datasets.ledger import Ledgers
from frcnn.datasets.reading import READING_KEYS, Reader
from frcnn.datasets.vocabulary import is_dataset_part
from frcnn.errors import UserError


class OwnLabels:
    """They are read as training would read them. Drafts that nobody has touched are not the user's."""

    def __init__(self, images: Iterable[Path], trained_on: Config | None = None) -> None:
        """`trained_on` are a model's `data` settings, whose conventions hold for the images of its own dataset."""
        self.formats: list[str] = []  # that the labels are in
        self.classes: dict[str, None] = {}  # of all boxes in those labels, in order
        self.faults: list[str] = []  # why some labels could not be read
        self._found: dict[str, tuple[Catalog, slice]] = {}
        self._wanted = {str(absolute(image)) for image in images}
        self._ledgers = Ledgers()
        if self._wanted:
            with self._noting_faults():
                self._read(_conventions_for(self._wanted, trained_on or {}))

    def of(self, image: Path) -> tuple[Catalog, slice] | None:
        """A catalog, and the rows of this image's boxes in it."""
        return self._found.get(str(absolute(image)))

    def _read(self, config: Config) -> None:
        layout = Layout(config, Findings())
        reader = Reader(layout, config, inspector=Inspector(decode=False), need_images=True)
        files: set[str | None] = {*self._wanted}
        copied = {image for image in self._wanted if self._ledgers.has_own_labels(Path(image))}
        for source in _sources_around(self._wanted, layout.decoder):
            files.update(item.label for item in source.items if item.image in self._wanted)
            if source.items:
                items = tuple(each for each in source.items if each.image in copied or not self._is_draft(each.label))
                if items:
                    self._add(reader, replace(source, items=items), self._wanted)
            elif wanted := copied if self._is_draft(source.location) else self._wanted:
                self._add(reader, source, wanted)
        for fault in layout.findings.items:
            if fault.kind.concerns_one_image and fault.kind != Kind.UNREADABLE_IMAGE and fault.file in files:
                self.faults.append(f"{fault.file}: {fault.detail or fault.kind.headline}")

    def _is_draft(self, file: Path | str | None) -> bool:
        return self._ledgers.is_draft(Path(str(file)))

    def _add(self, reader: Reader, source: Source, wanted: set[str]) -> None:
        with self._noting_faults():
            catalog = reader.catalog(source)
            indices = {file: index for index, file in enumerate(catalog.files()) if file in wanted}
            if new := indices.keys() - self._found.keys():
                self._found |= {file: (catalog, catalog.rows(indices[file])) for file in new}
                self.formats.append(source.format)
                self.classes |= dict.fromkeys(catalog.classes[label] for label in sorted(set(catalog.labels.tolist())))

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """A damaged file nearby may have nothing to do with these images, so it stops nothing."""
        try:
            yield
        except UserError as error:
            self.faults.append(str(error).partition("\n")[0])


def _conventions_for(images: set[str], data: Config) -> Config:
    places = [absolute(place) for key in ("root", "images", *SPLITS) for place in listed(data.get(key))]
    folders = tuple(f"{place.parent if place.is_file() else place}{os.sep}" for place in places)
    is_its_own = any(image.startswith(folders) for image in images)
    return {key: data[key] for key in READING_KEYS if key in data} if is_its_own else {}


def _sources_around(images: set[str], decoder: Decoder) -> Iterator[Source]:
    near = _Surroundings({Path(folder) for folder in set(map(os.path.dirname, images))}, decoder)
    whole = Site(near.root, near.findings, decoder)  # a file for many images may mean namesakes in any folder
    survey = LabelSurvey(near, None)
    for source in (*find_sources(near, survey, exports=True), *find_sources(near, survey, exports=False)):
        if not source.items:
            yield replace(source, site=whole)
        elif any(item.image in images for item in source.items):
            yield source


class _Surroundings(Site):
    """Some folders, and those around them that are named as a dataset's parts. An image may lie in a home folder."""

    def __init__(self, folders: set[Path], decoder: Decoder) -> None:
        anchor = Path(os.path.commonpath(list(folders)))
        super().__init__(anchor, Findings(), decoder)
        self.root = dataset_folder(anchor.parent if is_dataset_part(anchor.parent.name) else anchor)  # images/batch1
        self._way = folders.union(*(folder.parents for folder in folders))

    @cached_property
    def tree(self) -> Tree:
        def enter(folder: Path) -> bool:
            return folder in self._way or any(map(is_dataset_part, folder.relative_to(self.root).parts))

        return walk(self.root, self.anchor, enter)
