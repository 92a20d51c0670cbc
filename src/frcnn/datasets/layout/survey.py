"""Which files below a folder hold labels, and in which format."""

import re
from collections import defaultdict
from pathlib import Path

from frcnn.datasets.formats.documents import read_json, read_xml
from frcnn.datasets.formats.names import is_name_list
from frcnn.datasets.formats.table import EXPORTS, FORMATS, IMAGE, SUFFIXES, format_of
from frcnn.datasets.formats.text import first_line, peek, quoted, read_bytes
from frcnn.datasets.layout.site import Site
from frcnn.datasets.layout.tree import ARCHIVES, stem_of
from frcnn.datasets.vocabulary import is_label_folder, role_of, without_split

_SAMPLE = 200  # files of a folder that are looked into to tell its format
_TELLING_NAME = re.compile(r"instances|coco|annotation|label|^result\.", re.I)
_UNREAD = {'"asset"': "VoTT's own JSON", '"vid"': "a project of VIA 3"}


class Survey:
    def __init__(self, site: Site, expected: str | None) -> None:
        """`expected` is the format that the user has named."""
        self._site = site
        self.folders: dict[str, dict[Path, list[str]]] = defaultdict(dict)  # by format, with a file for each image
        self.files: dict[Path, str] = {}  # that hold many images, with their format
        self._unknown: list[Path] = []
        self._unknown_folders: list[tuple[Path, list[str]]] = []  # of files that have an image's name
        for folder, names in site.tree.others.items():
            for suffix in SUFFIXES:
                if group := [name for name in names if name.lower().endswith(suffix) and not is_name_list(name)]:
                    self._look_into(folder, group)
        self._adopt_damaged(expected)

    def _look_into(self, folder: Path, names: list[str]) -> None:
        paired = [name for name in names if self._site.finder.knows(stem_of(name))]
        others = sorted(set(names).difference(paired))
        kinds: dict[str, str | None] = {}
        for name in (paired + others)[:_SAMPLE]:
            kind = kinds[name] = format_of(folder / name)
            if kind and "image" in FORMATS[kind].holds and (FORMATS[kind].holds == IMAGE or name not in others):
                orphans = [each for each in others if FORMATS[kind].holds == IMAGE and format_of(folder / each) == kind]
                self.folders[kind][folder] = sorted(paired + orphans)
                names = sorted(set(others).difference(orphans))
                break
        else:
            self._unknown_folders += [(folder, paired)] * bool(paired)
        if len(names) > _SAMPLE:
            names = [name for name in names if _TELLING_NAME.search(name) or role_of(name)][:_SAMPLE]
        for name in names:
            kind = kinds[name] if name in kinds else format_of(folder / name)
            if kind and "split" in FORMATS[kind].holds:
                self.files[folder / name] = kind
            else:
                self._unknown.append(folder / name)

    def _adopt_damaged(self, expected: str | None) -> None:
        """A split's damaged or empty files must be read and reported. They are known by another split's sound ones."""
        by_name = {file.name: kind for file, kind in self.files.items() if kind != "coco"}
        by_pattern = {without_split(file.name): kind for file, kind in self.files.items() if kind not in EXPORTS}
        for file in self._unknown:
            if any(map(role_of, file.parent.parts[-2:])) and file.name in by_name:
                self.files[file] = by_name[file.name]
            elif role_of(file.name) in ("train", "val") and without_split(file.name) in by_pattern:
                self.files[file] = by_pattern[without_split(file.name)]
        for folder, names in self._unknown_folders:
            is_blank = not any(first_line(peek(folder / name)) for name in names)
            likely = [*filter(None, [expected]), *self.folders, *["yolo"] * is_blank]
            suffix = Path(names[0]).suffix.lower()
            kinds = [kind for kind in likely if "image" in FORMATS[kind].holds and suffix in FORMATS[kind].suffixes]
            has_labels = any(folder in each for each in self.folders.values())
            if kinds and (is_blank or (any(map(is_label_folder, folder.parts[-2:])) and not has_labels)):
                self.folders[kinds[0]][folder] = names

    def explain_absence(self) -> str:
        """Why a folder without labels may have seemed to hold some. Raises the fault of a damaged file."""
        paired = [folder / names[0] for folder, names in self._unknown_folders]
        for file in [*paired, *self._unknown][:20]:
            suffix, start = file.suffix.lower(), peek(file, 1 << 16)
            if kind := next((kind for sign, kind in _UNREAD.items() if sign in start), None):
                return f"{file} looks like {kind}, which is not read: export the labels as COCO, VOC or YOLO."
            if suffix == ".xml":
                read_xml(file, self._site.decoder)
            elif suffix == ".json":
                read_json(file, self._site.decoder, object, "JSON")
            elif len(start) < 200:
                read_bytes(file)  # which names a Git LFS pointer
            if file in paired or suffix == ".csv":
                return f"{file} starts with {quoted(first_line(start))}, which fits none. {_expectation(suffix)}"
        if archive := next(self._site.tree.files(*ARCHIVES), None):
            return f"Unpack {archive} first."
        return "Name the folder that holds both the images and their labels."


def _expectation(suffix: str) -> str:
    if suffix == ".csv":
        return "A table needs a header such as filename,class,xmin,ymin,xmax,ymax."
    if suffix == ".txt":
        return "Convert its rows to `class x y width height`: the box's centre and size, normalised (0 to 1)."
    return "Export the labels in one of them."
