"""`frcnn check labels=...`: the cleaned dataset in another format, with copies of its images."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn import shell
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import Dataset
from frcnn.datasets.formats.writers import write_coco, write_voc, write_yolo, write_yolo_settings
from frcnn.files import UniqueNames
from frcnn.runs.outputs import OutputFolder
from frcnn.terminal import Bar, plural


class Conversion:
    def __init__(self, out: OutputFolder, kind: str) -> None:
        """Refuses now if the folder is in use."""
        self._out, self._kind, self._folder = out, kind, out.path / kind
        self._outdated = set(out.claim_empty(self._folder, why="labels there may have been corrected by hand"))
        self._stems = UniqueNames()
        self.copies: dict[Path, Path] = {}  # where each picture has gone

    def write(self, dataset: Dataset) -> str:
        """Returns what there is to say."""
        self._out.claim(*self._outdated)  # again, now that the dataset's own files are known
        for split, catalog in dataset.splits.items():
            images = self._folder / ("JPEGImages" if self._kind == "voc" else f"images/{split}")
            self._write_labels(split, self._copied(catalog, images, split))
        if self._kind == "yolo":
            folders = {split: f"images/{split}" for split in dataset.splits}
            write_yolo_settings(dataset.classes, folders, self._folder, write=self._write)
        for file in self._outdated:
            self._out.remove(file)
        lost = sum(int(catalog.ignored.sum()) for catalog in dataset.splits.values()) if self._kind == "yolo" else 0
        note = f", without {plural(lost, 'crowd or difficult box')}, which YOLO cannot mark" if lost else ""
        return f"Wrote the dataset as {self._kind.upper()} to {shell.short_path(self._folder)}{note}."

    def _copied(self, catalog: Catalog, folder: Path, split: str) -> Catalog:
        """The catalog with its images in one flat folder, which is what the tools expect."""
        paths = []
        with Bar(f"Copying {split}", total=len(catalog)) as bar:
            for index, name in enumerate(map(Path, catalog.names())):
                # No list or YAML file keeps spaces around a name, and a.jpg and a.png must not share a label file.
                stem = "_".join(name.with_suffix("").parts).replace("\\", "_").strip().lstrip("#.") or "image"
                file = folder / (self._stems.claim(Path(f"{stem}.jpeg")).stem + name.suffix)
                self._write(file, catalog.path(index).read_bytes())
                self.copies[catalog.path(index)] = file
                paths.append(os.fsencode(file.absolute()))
                bar.advance()
        return replace(catalog, paths=np.array(paths))

    def _write_labels(self, split: str, catalog: Catalog) -> None:
        if self._kind == "coco":
            write_coco(catalog, self._folder / "annotations" / f"instances_{split}.json", write=self._write)
        elif self._kind == "yolo":
            write_yolo(catalog, self._folder / "labels" / split, write=self._write)
        else:
            write_voc(catalog, self._folder, write=self._write)
            stems = "".join(f"{Path(name).stem}\n" for name in catalog.names())
            self._write(self._folder / "ImageSets" / "Main" / f"{split}.txt", stems.encode(errors="surrogateescape"))

    def _write(self, file: Path, content: bytes) -> None:
        self._out.write(file, content)
        self._outdated.discard(file)
