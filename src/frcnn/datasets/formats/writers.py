"""Writing a catalog as COCO, VOC or YOLO labels, which labelling tools and our own readers open."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import yaml

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.formats.voc import OUR_DATABASE
from frcnn.files import Write, write_file

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_coco(catalog: Catalog, names: Sequence[str] | None = None) -> dict[str, Any]:
    """`names` replaces the images' file names, which are otherwise given from the folder that holds them all."""
    image_ids = catalog.image_ids.tolist()
    images = zip(image_ids, names or catalog.names(), catalog.sizes.tolist(), strict=True)
    columns = (catalog.box_images(), catalog.labels, catalog.boxes, catalog.areas, catalog.ignored)
    boxes = zip(*(column.tolist() for column in columns), strict=True)
    return {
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


def write_coco(catalog: Catalog, file: Path, names: Sequence[str] | None = None, *, write: Write = write_file) -> None:
    write(file, json.dumps(to_coco(catalog, names)).encode())


def write_voc(catalog: Catalog, folder: Path, names: Sequence[str] | None = None, *, write: Write = write_file) -> None:
    """One file for each image under `folder`/Annotations, in sub-folders like the images'."""
    names = names or catalog.names()
    for index, (name, stem) in enumerate(zip(map(PurePosixPath, names), _stems(names), strict=True)):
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
        write(folder / "Annotations" / f"{stem}.xml", tostring(root, encoding="utf-8"))


def write_yolo(catalog: Catalog, folder: Path, *, write: Write = write_file) -> None:
    """One file for each image in `folder`. YOLO cannot mark crowd and difficult boxes, so they are left out."""
    for index, stem in enumerate(_stems(catalog.names())):
        rows = catalog.rows(index)
        objects = ~catalog.ignored[rows]
        boxes = catalog.boxes[rows][objects] / np.tile(catalog.sizes[index, ::-1], 2)
        numbers = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
        lines = (
            "{} {:.9f} {:.9f} {:.9f} {:.9f}\n".format(label, *box)
            for label, box in zip(catalog.labels[rows][objects], numbers, strict=True)
        )
        write(folder / f"{stem}.txt", "".join(lines).encode())


def write_yolo_settings(
    classes: Sequence[str], images: Mapping[str, str], folder: Path, *, write: Write = write_file
) -> None:
    """data.yaml, with the folder of each split's `images`."""
    settings = {**images, "names": dict(enumerate(classes))}
    write(folder / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False, encoding="utf-8"))


def _stems(names: Sequence[str]) -> list[str]:
    """Without the extension, except where a.jpg and a.png would share a label file."""
    stems, taken = [], set()
    for name in names:
        stem = str(PurePosixPath(name).with_suffix(""))
        stems.append(name if stem.lower() in taken else stem)
        taken.add(stem.lower())
    return stems


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = _NOT_IN_XML.sub("?", str(value))
