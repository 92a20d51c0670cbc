"""Which files of a folder hold labels, told by their first lines."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from frcnn.data.formats.names import is_name_list
from frcnn.data.formats.text import LabelError, decode, peek, read_bytes
from frcnn.data.formats.voc import parse_xml
from frcnn.data.formats.yolo import is_listed_image, is_yolo_line
from frcnn.data.layout.site import Site
from frcnn.data.layout.tree import Tree, stem_of
from frcnn.data.layout.vocabulary import is_label_folder, role_of

_SAMPLE = 200  # files of a folder that are looked into to tell its format
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
_COCO_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_COCO_NAME = re.compile(r"instances|coco|annotation|^labels\.|^result\.", re.I)
_FOREIGN = {
    "<annotations": "CVAT's own XML",
    '"shapes"': "LabelMe's JSON",
    '"regions"': "VoTT's or VIA's own JSON",
    '"rectanglelabels"': "Label Studio's own JSON",
    '"coordinates"': "Create ML's JSON",
    "xmin": "a table of boxes",
}


def coco_files(site: Site) -> Iterator[Path]:
    for folder, names in site.tree.others.items():
        found = [name for name in names if name.lower().endswith(".json")]
        if any(name.lower().startswith("instances_") for name in found):
            found = [name for name in found if not name.lower().startswith(_OTHER_COCO_TASKS)]
        if len(found) > _SAMPLE:  # a file for each image, so not COCO, unless the name says so
            found = [name for name in found if _COCO_NAME.search(name) or role_of(name)][:_SAMPLE]
        yield from (folder / name for name in found if _is_coco(folder / name))


def _is_coco(file: Path) -> bool:
    if re.search(r"^instances_|\.coco\.json$", file.name, re.I):
        return True
    size = 1 << 20
    start = peek(file, size)
    keys = set(_COCO_KEY.findall(start)) if start.lstrip().startswith("{") else set()
    if "images" in keys and len(keys) > 1:
        return True
    if len(start) >= size // 4:  # too long to see whole
        return bool(keys - {"categories"}) or (bool(keys) and bool(_COCO_NAME.search(file.name)))
    # A damaged file must be reported, not passed over as something else.
    named_so = bool(_COCO_NAME.search(file.name) or role_of(file.name))
    return ("images" in keys or named_so) and (bool(keys & {"images", "annotations"}) or _json_fault(start) is not None)


def _json_fault(text: str) -> str | None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg}"
    except (RecursionError, ValueError):
        return "it is nested too deeply, or holds an endless number"
    return None


def voc_files(site: Site, folder: Path) -> list[str]:
    names = [name for name in site.tree.others[folder] if name.lower().endswith(".xml")]
    if not any(_is_voc(folder / name) for name in names[:_SAMPLE]):
        is_damaged = bool(names) and site.finder.knows(stem_of(names[0])) and _is_malformed_xml(folder / names[0])
        if not is_damaged:
            return []
    return [name for name in names if site.finder.knows(stem_of(name)) or _is_voc(folder / name)]


def _is_voc(file: Path) -> bool:
    return bool(re.search(r"<(\w+:)?(annotation|bndbox)[\s>/]", peek(file), re.I))


def _is_malformed_xml(file: Path) -> bool:
    try:
        parse_xml(str(file))
    except LabelError:
        return True
    return False


def yolo_files(site: Site, folder: Path) -> list[str]:
    names = [name for name in site.tree.others[folder] if name.lower().endswith(".txt") and not is_name_list(name)]
    paired = {name for name in names if site.finder.knows(stem_of(name))}
    sample = sorted(names, key=lambda name: name not in paired)[:_SAMPLE]
    if not any(map(is_yolo_line, (first_line(folder / name) for name in sample))):
        labelled_so = any(map(is_label_folder, folder.parts[-2:])) and not voc_files(site, folder)
        if not paired or not (labelled_so or not any(first_line(folder / name) for name in paired)):
            return []
    return [name for name in names if name in paired or is_yolo_line(first_line(folder / name))]


def is_image_list(file: Path) -> bool:
    """Whether it has lines of `path x1,y1,x2,y2,class ...`."""
    return any(map(is_listed_image, peek(file, 1 << 16).splitlines()))


def first_line(file: Path) -> str:
    lines = (line.strip() for line in peek(file).splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def explain_absence(tree: Tree) -> str:
    """Why a folder without labels may have seemed to hold some. Raises the fault of a damaged file."""
    for file in islice(tree.files(".json", ".xml", ".csv"), 20):
        start = peek(file, 1 << 16).lower()
        if file.suffix.lower() == ".xml":
            parse_xml(str(file))
        for sign, kind in _FOREIGN.items():
            if sign in start:
                return f"{file} looks like {kind}, which is not read: export the labels as COCO, VOC or YOLO."
        if file.suffix.lower() == ".json" and (fault := _json_fault(decode(read_bytes(file), file))):
            raise LabelError(file, fault)
    if archive := next(tree.files(".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"), None):
        return f"Unpack {archive} first."
    return "Name the folder that holds both the images and their labels."
