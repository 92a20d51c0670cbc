"""Every format that is read. To add one, write its module and give it a row here: docs/formats.md has an example."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from frcnn.datasets.formats import (
    coco,
    create_ml,
    csv_table,
    cvat,
    dota,
    image_list,
    kitti,
    label_studio,
    labelme,
    supervisely,
    via,
    voc,
    yolo,
)
from frcnn.datasets.formats.labels import Evidence, Labels, Reading, Verdict
from frcnn.datasets.formats.text import Decoder, peek

IMAGE, SPLIT, EITHER = {"image"}, {"split"}, {"image", "split"}  # what one file holds


class Format(NamedTuple):
    title: str
    suffixes: str
    holds: set[str]
    recognises: Callable[[Path, str], bool]  # from a file's path and the start of its text
    read: Callable[[Reading], Labels]
    settle: Callable[[Evidence], Verdict | None] | None = None  # a convention that its files leave open
    parts: Callable[[Path, Decoder], list[str]] | None = None  # the splits that one file may name
    project_file: str | None = None  # marks a folder whose sub-folders belong together


# Of the formats that recognise a file, the first has it.
FORMATS = {
    "coco": Format("COCO", ".json", SPLIT, coco.recognises, coco.read, settle=coco.settle),
    "voc": Format("VOC", ".xml", IMAGE, voc.recognises, voc.read, settle=voc.settle),
    "kitti": Format("KITTI", ".txt", IMAGE, kitti.recognises, kitti.read),
    "dota": Format("DOTA", ".txt", IMAGE, dota.recognises, dota.read),
    "yolo": Format("YOLO", ".txt", IMAGE, yolo.recognises, yolo.read, settle=yolo.settle),
    "lines": Format("image list", ".txt .list .lst", SPLIT, image_list.recognises, image_list.read),
    "labelme": Format("LabelMe", ".json", IMAGE, labelme.recognises, labelme.read),
    "cvat": Format("CVAT", ".xml", SPLIT, cvat.recognises, cvat.read, parts=cvat.parts),
    "labelstudio": Format("Label Studio", ".json", SPLIT, label_studio.recognises, label_studio.read),
    "via": Format("VIA", ".json .csv", SPLIT, via.recognises, via.read),
    "createml": Format("Create ML", ".json", EITHER, create_ml.recognises, create_ml.read),
    "csv": Format("CSV", ".csv .tsv", SPLIT, csv_table.recognises, csv_table.read, csv_table.settle, csv_table.parts),
    "supervisely": Format(
        "Supervisely", ".json", IMAGE, supervisely.recognises, supervisely.read, project_file="meta.json"
    ),
}
# A folder that has one of these is read by it, whatever else lies there: an export beside the tool's own files.
EXPORTS = ("coco", "lines", "voc", "yolo")
SUFFIXES = tuple(dict.fromkeys(suffix for each in FORMATS.values() for suffix in each.suffixes.split()))


def format_of(file: Path) -> str | None:
    suffix = file.suffix.lower()
    start = peek(file, 1 << 20 if suffix == ".json" else 1 << 16)
    fitting = (name for name, each in FORMATS.items() if suffix in each.suffixes.split())
    return next((name for name in fitting if FORMATS[name].recognises(file, start)), None)
