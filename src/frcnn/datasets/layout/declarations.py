"""Finding the files that declare splits: lists of names (ImageSets/Main, train.txt), data.yaml and obj.data."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from frcnn.datasets.formats.names import (
    is_darknet_settings,
    is_name_list,
    is_yolo_settings,
    read_darknet_settings,
    read_yaml,
)
from frcnn.datasets.formats.text import first_line, peek
from frcnn.datasets.layout.site import Site
from frcnn.datasets.layout.tree import stem_of
from frcnn.datasets.vocabulary import fold, is_plain_split, is_structural, role_of

_OTHER_TASKS = {"action", "layout", "segmentation"}


class Declaration(NamedTuple):
    name: str
    location: Path
    targets: tuple[Path, ...]  # lists, or folders of images


def declarations(site: Site, format_name: str, taken: set[str | None]) -> Iterator[Declaration]:
    settled = list(dict.fromkeys(_from_settings(site))) if format_name == "yolo" else []
    yield from {(role_of(each.name), each.targets): each for each in settled}.values()
    used = {target for each in settled for target in each.targets}
    for folder, names in site.tree.others.items():
        parts = [fold(part) for part in folder.parts[-2:]]
        if parts[0] == "imagesets" and parts[-1] in _OTHER_TASKS:
            continue
        roles = {role_of(each.name) for each in settled if folder.is_relative_to(each.location.parent)}
        for name in names:
            if not name.lower().endswith(".txt") or f"{folder}{os.sep}{name}" in taken or is_name_list(name):
                continue
            role, file = role_of(name) or role_of(stem_of(name).rpartition("_")[2]), folder / name
            is_list = (role and _may_be_list(site, file)) or "imagesets" in parts or fold(name) == "default.txt"
            if is_list and file not in used and role not in roles:
                yield Declaration(stem_of(name), file, (file,))


def _may_be_list(site: Site, file: Path) -> bool:
    """Unless its name is plainly a split's, it must start with an image's: train_log.txt is no list."""
    line = first_line(peek(file)).replace("\\", "/").rpartition("/")[2]
    return is_plain_split(file.name) or any(site.finder.knows(name) for name in (line, line.rpartition(" ")[0].strip()))


def _from_settings(site: Site) -> Iterator[Declaration]:
    files = [(file, read_yaml) for file in site.tree.files(".yaml", ".yml") if is_yolo_settings(file)]
    files += [(file, read_darknet_settings) for file in site.tree.files(".data") if is_darknet_settings(file)]
    for file, read in files:
        settings = read(file, site.decoder)
        path = settings.get("path")
        start = (isinstance(path, str) and _nearest(path, file.parent, site.root)) or file.parent
        for key, value in settings.items():
            written = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
            written = [each for each in written if each not in ("", "null", "~", "None")]
            if not role_of(key) or not written:
                continue
            targets = {each: _nearest(each, start, site.root) for each in written}
            for missing in (each for each, target in targets.items() if target is None):
                site.findings.notice(f"{file} gives `{key}: {missing}`, which is not there, so that is ignored.")
            if found := tuple(target for target in targets.values() if target is not None):
                yield Declaration(key, found[0] if len(found) == 1 and found[0].is_file() else file, found)


def _nearest(written: str, folder: Path, root: Path) -> Path | None:
    """The longest end of a path from another machine that exists here."""
    parts = [part for part in written.replace("\\", "/").split("/") if part.strip(".") and ":" not in part]
    bases = [each for each in (folder, *folder.parents) if each.is_relative_to(root)]
    for start in range(len(parts)):
        if start and role_of(parts[start - 1]) and is_structural(parts[start - 1]):
            break  # without its split's name, `valid/images` would be some other folder
        for base in bases:
            if os.path.exists(path := base.joinpath(*parts[start:])):  # noqa: PTH110 (Path.exists can raise)
                return path
    return None
