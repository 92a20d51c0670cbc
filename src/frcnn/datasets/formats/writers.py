"""Writing COCO, VOC or YOLO labels and copies of their images, which labelling tools and our own readers open."""

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Protocol
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import yaml
from PIL import Image

from frcnn import shell
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.formats.voc import OUR_DATABASE
from frcnn.datasets.images import opened, read_pil_image
from frcnn.files import UniqueNames, Write, write_file
from frcnn.terminal import Bar, plural

if TYPE_CHECKING:
    from frcnn.datasets.dataset import Dataset

# The kinds of image that all tools load, and the suffixes by which they find them.
_PORTABLE = {
    "JPEG": (".jpg", ".jpeg"),
    "MPO": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
}
_LOSSLESS = ("GIF", "PPM")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Output(Protocol):
    """A command's output folder, which guards the user's files."""

    path: Path

    def claim(self, *files: Path) -> None: ...
    def claim_empty(self, folder: Path, *, why: str) -> list[Path]: ...
    def write(self, file: Path, content: bytes) -> None: ...
    def remove(self, file: Path) -> None: ...


class LabelFolder:
    """What `labels=` writes: a dataset in `out`/coco, voc or yolo."""

    def __init__(self, out: Output, kind: str | None) -> None:
        """Refuses now if the folder is in use."""
        self._out, self.kind, self.path = out, kind or "images", out.path / (kind or "images")
        self._outdated = set(out.claim_empty(self.path, why="labels there may have been corrected by hand"))
        self._stems = UniqueNames()
        self.copies: dict[Path, Path] = {}  # where each of a dataset's images has gone

    def write(self, dataset: "Dataset") -> str:
        """All of its splits. Returns what there is to say."""
        self._out.claim(*self._outdated)  # again, now that the dataset's own files are known
        self.finish({split: self._copy_images(catalog, split) for split, catalog in dataset.splits.items()})
        lost = sum(int(catalog.ignored.sum()) for catalog in dataset.splits.values()) if self.kind == "yolo" else 0
        note = f", without {plural(lost, 'crowd or difficult box')}, which YOLO cannot mark" if lost else ""
        return f"Wrote the dataset as {self.kind.upper()} to {shell.short_path(self.path)}{note}."

    def add_image(self, stem: str, suffix: str, content: bytes, split: str = "") -> Path:
        """Into one flat folder, which is what the tools expect."""
        stem = self._stems.claim(Path(f"{stem}.jpeg")).stem  # a.jpg and a.png must not share a label file
        folder = {"voc": "JPEGImages", "images": ""}.get(self.kind, f"images/{split}")
        file = self.path / folder / f"{stem}{suffix}"
        self._write(file, content)
        return file

    def finish(self, splits: Mapping[str, Catalog]) -> None:
        """Write the labels of the images that were added. A dataset without splits has the one split ""."""
        for split, catalog in splits.items():
            if self.kind == "coco":
                name = f"annotations/instances_{split}.json" if split else "annotations.json"
                write_coco(catalog, self.path / name, write=self._write)
            elif self.kind == "yolo":
                write_yolo(catalog, self.path / "labels" / split, write=self._write)
            else:
                write_voc(catalog, self.path, write=self._write)
                if split:
                    stems = "".join(f"{Path(name).stem}\n" for name in catalog.names())
                    self._write(self.path / f"ImageSets/Main/{split}.txt", stems.encode(errors="surrogateescape"))
        if self.kind == "yolo":
            folders = {split or "train": f"images/{split}".rstrip("/") for split in splits}
            write_yolo_settings(next(iter(splits.values())).classes, folders, self.path, write=self._write)
        for file in self._outdated:
            self._out.remove(file)

    def _copy_images(self, catalog: Catalog, split: str) -> Catalog:
        paths = []
        with Bar(f"Copying {split}", total=len(catalog)) as bar:
            for index, name in enumerate(map(Path, catalog.names())):
                # No list or YAML file keeps spaces around a name.
                stem = "_".join(name.with_suffix("").parts).replace("\\", "_").strip().lstrip("#.") or "image"
                file = catalog.path(index)
                self.copies[file] = self.add_image(stem, *portable_copy(file, catalog.pixel_range), split)
                paths.append(os.fsencode(self.copies[file].absolute()))
                bar.advance()
        return replace(catalog, paths=np.array(paths))

    def _write(self, file: Path, content: bytes) -> None:
        self._out.write(file, content)
        self._outdated.discard(file)


def portable_copy(file: Path, pixel_range: tuple[float, float] | None) -> tuple[str, bytes]:
    """A suffix and content that every tool loads: the file's own bytes, where they will do."""
    with opened(file) as image:
        kind = image.format
    if suffixes := _PORTABLE.get(kind or ""):
        return file.suffix if file.suffix.lower() in suffixes else suffixes[0], file.read_bytes()
    return encode_image(read_pil_image(file, pixel_range=pixel_range), lossless=kind in _LOSSLESS)


def encode_image(image: Image.Image, *, lossless: bool = False) -> tuple[str, bytes]:
    content = io.BytesIO()
    image.save(content, "PNG" if lossless else "JPEG", quality=95)
    return ".png" if lossless else ".jpg", content.getvalue()


def write_coco(catalog: Catalog, file: Path, names: Sequence[str] | None = None, *, write: Write = write_file) -> None:
    """`names` replaces the images' file names, which are otherwise given from the folder that holds them all."""
    image_ids = catalog.image_ids.tolist()
    images = zip(image_ids, names or catalog.names(), catalog.sizes.tolist(), strict=True)
    columns = (catalog.box_images(), catalog.labels, catalog.boxes, catalog.areas, catalog.ignored)
    boxes = zip(*(column.tolist() for column in columns), strict=True)
    content = {
        "info": {},
        "images": [{"id": id_, "file_name": name, "width": w, "height": h} for id_, name, (h, w) in images],
        "categories": [{"id": id_, "name": name} for id_, name in zip(catalog.class_ids, catalog.classes, strict=True)],
        "annotations": [
            {
                "id": number,
                "image_id": image_ids[image],
                "category_id": catalog.class_ids[label],
                "bbox": [round(value, 9) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": area,
                "iscrowd": int(ignored),
            }
            for number, (image, label, (x1, y1, x2, y2), area, ignored) in enumerate(boxes, 1)
        ],
    }
    write(file, json.dumps(content).encode())


def write_voc(catalog: Catalog, folder: Path, *, write: Write = write_file) -> None:
    """One file for each image under `folder`/Annotations."""
    for index, name in enumerate(map(PurePosixPath, catalog.names())):
        root = Element("annotation")
        _add(root, filename=name.name, path=catalog.path(index))
        _add(SubElement(root, "source"), database=OUR_DATABASE)
        height, width = catalog.sizes[index]
        _add(SubElement(root, "size"), width=width, height=height, depth=3)
        rows = catalog.rows(index)
        for box, label, ignored in zip(catalog.boxes[rows], catalog.labels[rows], catalog.ignored[rows], strict=True):
            element = SubElement(root, "object")
            _add(element, name=catalog.classes[label], difficult=int(ignored))
            xmin, ymin, xmax, ymax = (f"{value:.10g}" for value in box + (1, 1, 0, 0))  # noqa: RUF005
            _add(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        indent(root)
        write(folder / "Annotations" / name.with_suffix(".xml"), tostring(root, encoding="utf-8"))


def write_yolo(catalog: Catalog, folder: Path, *, write: Write = write_file) -> None:
    """One file for each image in `folder`. YOLO cannot mark crowd and difficult boxes, so they are left out."""
    for index, name in enumerate(map(PurePosixPath, catalog.names())):
        rows = catalog.rows(index)
        objects = ~catalog.ignored[rows]
        boxes = catalog.boxes[rows][objects] / np.tile(catalog.sizes[index, ::-1], 2)
        numbers = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
        lines = (
            "{} {:.9f} {:.9f} {:.9f} {:.9f}\n".format(label, *box)
            for label, box in zip(catalog.labels[rows][objects], numbers, strict=True)
        )
        write(folder / name.with_suffix(".txt"), "".join(lines).encode())


def write_yolo_settings(
    classes: Sequence[str], images: Mapping[str, str], folder: Path, *, write: Write = write_file
) -> None:
    """data.yaml, with the folder of each split's `images`."""
    settings = {**images, "names": dict(enumerate(classes))}
    write(folder / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False, encoding="utf-8"))


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = _NOT_IN_XML.sub("?", str(value))
