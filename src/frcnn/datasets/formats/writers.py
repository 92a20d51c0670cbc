"""What `labels=` writes: labels and copies of their images, laid out as labelling tools expect them."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from frcnn import shell
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.formats.copies import claim_stem, flat_stems, portable_copy
from frcnn.datasets.formats.label_files import (
    lines,
    write_class_list,
    write_coco,
    write_label_studio,
    write_label_studio_config,
    write_labelme,
    write_voc,
    write_voc_label_map,
    write_yolo,
    write_yolo_lists,
    write_yolo_settings,
)
from frcnn.datasets.formats.table import FORMATS
from frcnn.datasets.ledger import OWN_LIST
from frcnn.files import UniqueNames
from frcnn.terminal import Bar, plural

if TYPE_CHECKING:
    from frcnn.datasets.dataset import Dataset

# Where each kind keeps its images. All but VOC have a folder for each split below that.
IMAGE_FOLDERS = {"coco": "images", "voc": "JPEGImages", "yolo": "images", "labelstudio": "images", "labelme": ""}
_WITHOUT_CROWDS = ("yolo", "labelstudio")
_CONFIG = "label_config.xml"


class Output(Protocol):
    """A command's output folder, which guards the user's files."""

    path: Path

    def claim(self, *files: Path) -> None: ...
    def claim_empty(self, folder: Path, *, why: str) -> list[Path]: ...
    def write(self, file: Path, content: bytes) -> None: ...
    def remove(self, file: Path) -> None: ...


class LabelFolder:
    """`out`/KIND or, for images without labels, `out`/images."""

    def __init__(self, out: Output, kind: str | None) -> None:
        """Refuses now if the folder is in use."""
        self._out, self.kind, self.path = out, kind, out.path / (kind or "images")
        self._images = self.path / (IMAGE_FOLDERS[kind] if kind else "")
        self._outdated = set(out.claim_empty(self.path, why="labels there may have been corrected by hand"))
        self._stems: defaultdict[Path, UniqueNames] = defaultdict(UniqueNames)
        self.copies: dict[Path, Path] = {}  # where each of a dataset's images has gone

    def write(self, dataset: "Dataset") -> str:
        """All of its splits. Returns what there is to say."""
        assert self.kind is not None
        self._out.claim(*self._outdated)  # again, now that the dataset's own files are known
        names = {split: [Path(name) for name in catalog.names()] for split, catalog in dataset.splits.items()}
        if self.kind == "voc":  # its splits share a folder
            shared = iter(flat_stems([split / name for split in names for name in names[split]]))
            stems = {split: [next(shared) for _ in names[split]] for split in names}
        else:
            stems = {split: flat_stems(names[split]) for split in names}
        notes = self.finish({split: self._copy_images(dataset.splits[split], split, stems[split]) for split in stems})
        return "\n".join([f"Wrote the dataset as {FORMATS[self.kind].title} to {shell.short_path(self.path)}.", *notes])

    def add_image(self, stem: str, suffix: str, content: bytes, split: str = "") -> Path:
        folder = self._images if self.kind == "voc" else self._images / split
        file = folder / f"{claim_stem(self._stems[folder], stem)}{suffix}"
        self._write(file, content)
        return file

    def add_copy(
        self, stem: str, file: Path, pixel_range: PixelRange | None, split: str = "", *, upright: bool = False
    ) -> Path:
        suffix, content = portable_copy(file, pixel_range, upright=upright, for_browser=self.kind == "labelstudio")
        return self.add_image(stem, suffix, content, split)

    def finish(
        self,
        splits: Mapping[str, Catalog],
        *,
        drafts: Mapping[Path, np.ndarray] | None = None,
        unlabelled: Sequence[Path] = (),
    ) -> list[str]:
        """Write the labels of the images that were added, and return what the user should know of them.

        A dataset without splits has the one split "". `drafts` has the scores of the images that a model labelled.
        """
        notes = []
        if self.kind == "labelstudio":
            notes.append(self._write_label_studio(splits, drafts or {}, unlabelled))
        elif self.kind and any(map(len, splits.values())):
            write = {
                "coco": self._write_coco,
                "voc": self._write_voc,
                "yolo": self._write_yolo,
                "labelme": self._write_labelme,
            }
            write[self.kind](splits)
        if self.kind in _WITHOUT_CROWDS and (lost := sum(int(each.ignored.sum()) for each in splits.values())):
            notes.append(f"Left out {plural(lost, 'crowd or difficult box')}, which this format cannot mark.")
        if drafts is not None and (own := [each for each in _first(splits).files() if Path(each) not in drafts]):
            self._write(self.path / OWN_LIST, lines([Path(each).name for each in own]))
        for file in self._outdated:
            self._out.remove(file)
        return notes

    def _copy_images(self, catalog: Catalog, split: str, stems: Sequence[str]) -> Catalog:
        paths = []
        with Bar(f"Copying {split}", total=len(catalog)) as bar:
            for index, stem in enumerate(stems):
                file = catalog.path(index)
                self.copies[file] = self.add_copy(stem, file, catalog.pixel_range, split)
                paths.append(os.fsencode(self.copies[file]))
                bar.advance()
        return replace(catalog, paths=np.array(paths, dtype=bytes))

    def _write_coco(self, splits: Mapping[str, Catalog]) -> None:
        """CVAT takes only whole numbers as ids, and category 0 for "no class"."""
        given = _first(splits).class_ids
        ids = [each for each in given if isinstance(each, int)]
        if len(ids) < len(given):
            ids = list(range(len(given)))
        class_ids = tuple(each + max(0, 1 - min(ids)) for each in ids)
        for split, catalog in splits.items():
            image_ids = catalog.image_ids if catalog.image_ids.dtype.kind == "i" else np.arange(1, len(catalog) + 1)
            file = self.path / (f"annotations/instances_{split}.json" if split else "annotations.json")
            write_coco(replace(catalog, class_ids=class_ids, image_ids=image_ids), file, write=self._write)

    def _write_voc(self, splits: Mapping[str, Catalog]) -> None:
        for split, catalog in splits.items():
            write_voc(catalog, self.path, write=self._write)
            stems = [Path(name).stem for name in catalog.names()]
            self._write(self.path / f"ImageSets/Main/{split or 'default'}.txt", lines(stems))
        write_voc_label_map(_first(splits).classes, self.path, write=self._write)
        write_class_list(_first(splits).classes, self.path, write=self._write)

    def _write_yolo(self, splits: Mapping[str, Catalog]) -> None:
        for split, catalog in splits.items():
            write_yolo(catalog, self.path / "labels" / split, write=self._write)
            write_class_list(catalog.classes, self.path / "labels" / split, write=self._write)
        if "" in splits:
            images = write_yolo_lists(splits[""], self.path, write=self._write)
        else:
            images = {split: f"images/{split}" for split in splits}
        write_yolo_settings(_first(splits).classes, images, self.path, write=self._write)

    def _write_labelme(self, splits: Mapping[str, Catalog]) -> None:
        for catalog in splits.values():
            write_labelme(catalog, write=self._write)
        write_class_list(_first(splits).classes, self.path, write=self._write)

    def _write_label_studio(
        self, splits: Mapping[str, Catalog], drafts: Mapping[Path, np.ndarray], unlabelled: Sequence[Path]
    ) -> str:
        """Images are named from the folder that holds `out`, so that one server shows all the rounds in it."""
        root = Path(os.path.abspath(self._out.path / os.pardir))  # noqa: PTH100 (links stay, as in Label Studio)
        files = [self.path / f"{split or 'tasks'}.json" for split in splits]
        for file, catalog in zip(files, splits.values(), strict=True):
            write_label_studio(catalog, file, root, drafts=drafts, unlabelled=unlabelled, write=self._write)
        write_label_studio_config(_first(splits).classes, self.path / _CONFIG, write=self._write)
        return (
            "Start Label Studio with these environment variables:\n"
            "  LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true\n"
            f"  {shell.join(f'LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={root}')}\n"
            "In a new project:\n"
            f"  1. Paste {shell.short_path(self.path / _CONFIG)} as the code of the labelling interface.\n"
            f"  2. Add Local Files as a source storage, without syncing: {root / os.path.relpath(self._images, root)}\n"
            f"  3. Import {', '.join(map(shell.short_path, files))}."
        )

    def _write(self, file: Path, content: bytes) -> None:
        self._out.write(file, content)
        self._outdated.discard(file)


def _first(splits: Mapping[str, Catalog]) -> Catalog:
    return next(iter(splits.values()))
