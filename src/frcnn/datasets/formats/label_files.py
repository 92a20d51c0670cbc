"""A catalog as the label files of each format, with what the labelling tools need to import them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import yaml

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.formats import label_studio, voc
from frcnn.datasets.formats.names import OUR_LISTS
from frcnn.files import Write, write_file

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CONTROL, _IMAGE = "label", "image"  # the names of the tags in Label Studio's config


def write_coco(catalog: Catalog, file: Path, names: Sequence[str] | None = None, *, write: Write = write_file) -> None:
    """`names` replaces the images' file names, which are otherwise given from the folder that holds them all."""
    image_ids = catalog.image_ids.tolist()
    images = zip(image_ids, names or catalog.names(), catalog.sizes.tolist(), strict=True)
    classes = zip(catalog.class_ids, catalog.classes, strict=True)
    columns = (catalog.box_images(), catalog.labels, catalog.boxes, catalog.areas, catalog.ignored)
    boxes = zip(*(column.tolist() for column in columns), strict=True)
    content = {
        "info": {},
        "licenses": [],
        "images": [{"id": id_, "file_name": name, "width": w, "height": h} for id_, name, (h, w) in images],
        "categories": [{"id": id_, "name": name, "supercategory": ""} for id_, name in classes],
        "annotations": [
            {
                "id": number,
                "image_id": image_ids[image],
                "category_id": catalog.class_ids[label],
                "bbox": [round(value, 9) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": area,
                "segmentation": [],
                "iscrowd": int(ignored),
            }
            for number, (image, label, (x1, y1, x2, y2), area, ignored) in enumerate(boxes, 1)
        ],
    }
    write(file, json.dumps(content).encode())


def write_voc(catalog: Catalog, folder: Path, *, write: Write = write_file) -> None:
    """One file for each image under `folder`/Annotations. Corners count from 0, as CVAT and labelImg take them."""
    for index, name in enumerate(map(PurePosixPath, catalog.names())):
        root = Element("annotation")
        _add(root, filename=name.name, path=catalog.path(index).absolute())
        _add(SubElement(root, "source"), database=voc.OUR_MARK)
        height, width = catalog.sizes[index]
        _add(SubElement(root, "size"), width=width, height=height, depth=3)
        rows = catalog.rows(index)
        for box, label, ignored in zip(catalog.boxes[rows], catalog.labels[rows], catalog.ignored[rows], strict=True):
            element = SubElement(root, "object")
            _add(element, name=catalog.classes[label], difficult=int(ignored))
            xmin, ymin, xmax, ymax = (f"{value:.10g}" for value in box)
            _add(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
        write(folder / "Annotations" / name.with_suffix(".xml"), _xml(root))


def write_voc_label_map(classes: Sequence[str], folder: Path, *, write: Write = write_file) -> None:
    """Without it, Datumaro knows only the challenge's classes. Its own file takes the names that this one cannot."""
    plain = [name for name in classes if re.fullmatch("[^#:\r\n][^:\r\n]*", name)]
    write(folder / voc.LABEL_MAP, lines([f"# {voc.OUR_MARK}", *(f"{name}:::" for name in plain)]))
    if len(plain) < len(classes):
        write(folder / "dataset_meta.json", json.dumps({"labels": classes}).encode())


def write_yolo(catalog: Catalog, folder: Path, *, write: Write = write_file) -> None:
    """One file for each image in `folder`. YOLO cannot mark crowd and difficult boxes, so they are left out."""
    for index, name in enumerate(map(PurePosixPath, catalog.names())):
        rows = catalog.rows(index)
        objects = ~catalog.ignored[rows]
        boxes = catalog.boxes[rows][objects] / np.tile(catalog.sizes[index, ::-1], 2)
        numbers = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
        pairs = zip(catalog.labels[rows][objects], numbers, strict=True)
        content = lines(["{} {:.9f} {:.9f} {:.9f} {:.9f}".format(label, *box) for label, box in pairs])
        write(folder / name.with_suffix(".txt"), content)


def write_yolo_settings(
    classes: Sequence[str], images: Mapping[str, str], folder: Path, *, write: Write = write_file
) -> None:
    """data.yaml, with the folder or list of each split's `images`."""
    settings = {**images, "names": dict(enumerate(classes))}
    write(folder / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False, encoding="utf-8"))


def write_yolo_lists(catalog: Catalog, folder: Path, *, write: Write = write_file) -> Mapping[str, str]:
    """Train and val, for a dataset without splits. Ultralytics needs both; CVAT repeats an image that is in both."""
    paths = [f"./images/{name}" for name in catalog.names()]
    end = len(paths) - (len(paths) + 3) // 5
    write(folder / OUR_LISTS["train"], lines(paths[:end]))
    write(folder / OUR_LISTS["val"], lines(paths[end:]))
    return OUR_LISTS


def write_class_list(classes: Sequence[str], folder: Path, *, write: Write = write_file) -> None:
    """classes.txt, unless a name would not be read back from its line."""
    if all(name.splitlines() == [name] and not name.startswith("# ") for name in classes):
        write(folder / "classes.txt", lines(classes))


def write_labelme(catalog: Catalog, *, write: Write = write_file) -> None:
    """One file beside each image."""
    for index, (height, width) in enumerate(catalog.sizes.tolist()):
        image, rows = catalog.path(index), catalog.rows(index)
        objects = zip(catalog.boxes[rows], catalog.labels[rows], catalog.ignored[rows], strict=True)
        shapes = [
            {
                "label": catalog.classes[label],
                "points": box.round(9).reshape(2, 2).tolist(),
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {"difficult": True} if ignored else {},
            }
            for box, label, ignored in objects
        ]
        content = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        write(image.with_suffix(".json"), json.dumps(content, indent=2).encode())


def write_label_studio(
    catalog: Catalog,
    file: Path,
    document_root: Path,
    *,
    drafts: Mapping[Path, np.ndarray],
    unlabelled: Sequence[Path],
    write: Write = write_file,
) -> None:
    """A task for each image. Those in `drafts` get a prediction with these scores, and the others an annotation."""

    def task(image: Path) -> dict[str, Any]:
        path = os.path.relpath(image, document_root).replace(os.sep, "/")
        return {"data": {_IMAGE: f"/data/local-files/?d={quote(os.fsencode(path))}"}}

    tasks, objects = [], catalog.keep_boxes(~catalog.ignored)
    for index, (height, width) in enumerate(objects.sizes.tolist()):
        image, rows = objects.path(index), objects.rows(index)
        names = [objects.classes[label] for label in objects.labels[rows]]
        scores = drafts[image].tolist() if image in drafts else None
        result = label_studio.results(
            objects.boxes[rows].tolist(), names, scores, width=width, height=height, from_name=_CONTROL, to_name=_IMAGE
        )
        if scores is None:
            tasks.append(task(image) | {"annotations": [{"result": result}]})
        else:
            score = round(sum(scores) / max(len(scores), 1), 6)
            prediction = {"model_version": label_studio.OUR_MODEL, "score": score, "result": result}
            tasks.append(task(image) | {"predictions": [prediction]})
    write(file, json.dumps([*tasks, *map(task, unlabelled)]).encode())


def write_label_studio_config(classes: Sequence[str], file: Path, *, write: Write = write_file) -> None:
    view = Element("View")
    SubElement(view, "Image", name=_IMAGE, value=f"${_IMAGE}", zoom="true", zoomControl="true")
    control = SubElement(view, "RectangleLabels", name=_CONTROL, toName=_IMAGE)
    for name in classes or ["object"]:
        SubElement(control, "Label", value=_NOT_IN_XML.sub("?", name))
    write(file, _xml(view))


def lines(texts: Sequence[str]) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode(errors="replace")


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = _NOT_IN_XML.sub("?", str(value))


def _xml(root: Element) -> bytes:
    indent(root)
    return tostring(root, encoding="utf-8")
