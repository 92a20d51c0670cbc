"""From a folder to the sources of labels in it, each with its split and the dataset that it belongs to."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from frcnn.datasets.formats.table import EXPORTS, FORMATS, SUFFIXES
from frcnn.datasets.layout.site import Item, Site, Source
from frcnn.datasets.layout.survey import Survey
from frcnn.datasets.layout.tree import is_camera_name, stem_of
from frcnn.datasets.vocabulary import fold, is_label_folder, is_plain_split, is_structural, role_of

_AFFIXES = re.compile(rf"^instances_|(\.coco)?({'|'.join(map(re.escape, SUFFIXES))})$", re.I)


def find_sources(site: Site, survey: Survey, *, exports: bool) -> list[Source]:
    """Every label file that holds many images, and every folder of label files. Split lists are not applied."""
    sources = []
    for kind in EXPORTS if exports else [kind for kind in FORMATS if kind not in EXPORTS]:
        files = [file for file, its_kind in survey.files.items() if its_kind == kind]
        sources += [source for file in files for source in file_sources(site, kind, file)]
        folders = list(_folder_sources(site, kind, survey.folders.get(kind, {})))
        sources += _with_backgrounds(folders) if kind == "yolo" else folders
    shared = Path(os.path.commonpath([source.location for source in sources])) if sources else site.root
    return [placed(source, shared) for source in sources]


def file_sources(site: Site, format_name: str, file: Path) -> list[Source]:
    """One, or one for each of the splits that the file itself names."""
    whole = Source(site=site, format=format_name, location=file, home=file.parent)
    list_parts = FORMATS[format_name].parts
    parts = list_parts(file, site.decoder) if list_parts else []
    return [replace(whole, part=part) for part in parts] if any(map(role_of, parts)) else [whole]


def placed(source: Source, shared: Path) -> Source:
    """With the split and the home that its path shows.

    Within `shared`, the path that all sources have in common, only a plain name is a split: `test-project` is not.
    """
    root, location = source.site.root, source.location
    steps = [each for each in (location, *location.parents) if each != root and each.is_relative_to(root)]
    named = [
        step
        for step in steps
        if role_of(step.name)
        and (is_plain_split(step.name) or not shared.is_relative_to(step))
        and not _is_devkit(step)
    ]
    role = role_of(named[0].name) if named else None
    home = [step for step in named if role_of(step.name) == role][-1].parent if named else location
    if not named and (location.is_file() or not (location == root or _beside_images(source))):
        home = location.parent
    while home != root and home.is_relative_to(root) and is_structural(home.name):
        home = home.parent
    if source.part is not None:
        return replace(source, role=role_of(source.part), home=home, name=source.part)
    return replace(source, role=role, home=home, name=_AFFIXES.sub("", (named[0] if named else location).name))


def _is_devkit(folder: Path) -> bool:
    """The VOC archives unpack into folders such as VOCtrainval_06-Nov-2007, which name no one split."""
    return fold(folder.name).startswith(("voctrainval", "voctest"))


def _beside_images(source: Source) -> bool:
    return source.site.tree.has_images_below(source.location)


def _folder_sources(site: Site, format_name: str, files: dict[Path, list[str]]) -> Iterator[Source]:
    groups: dict[Path, list[tuple[Path, str]]] = defaultdict(list)
    for folder, names in files.items():
        groups[_top_of(folder, site, FORMATS[format_name].project_file)] += [(folder, name) for name in names]
    for top, members in groups.items():
        below = {folder: folder.relative_to(top).as_posix() for folder in {folder for folder, _ in members}}
        inside = top.relative_to(site.root).parts
        role = next((role_of(part) for part in reversed(inside) if role_of(part)), None)
        references = [f"{below[folder]}/{stem_of(name)}" for folder, name in members]
        images = site.finder.locate(references, near=top, role=role)
        site.paired.update(images)
        items = (Item(f"{folder}{os.sep}{name}", image) for (folder, name), image in zip(members, images, strict=True))
        yield Source(site=site, format=format_name, location=top, home=top, items=tuple(items))


def _top_of(folder: Path, site: Site, project_file: str | None) -> Path:
    """The folder whose sub-folders only sort one split's labels."""
    steps = [each for each in (folder, *folder.parents) if each != site.root and each.is_relative_to(site.root)]
    for depth, above in enumerate(folder.parents if project_file else (), 1):
        if project_file in site.tree.others.get(above, ()) and not any(map(role_of, folder.parts[-depth:])):
            return above
    for step in steps:
        if is_label_folder(step.name) or is_plain_split(step.name) or (step == folder and role_of(step.name)):
            return step
    return next((step for step in reversed(steps) if not site.tree.has_images_below(step)), folder)


def _with_backgrounds(sources: list[Source]) -> Iterator[Source]:
    """In YOLO data, an image without a label file shows no object, if its folder is one source's alone."""
    claimed = {item.image for source in sources for item in source.items}
    folders = [image_folders(source) for source in sources]
    users = Counter(folder for each in folders for folder in each)
    for source, own in zip(sources, folders, strict=True):
        listing = source.site.finder.files
        paths = [f"{each}{os.sep}{name}" for each in own if users[each] == 1 for name in listing.get(each, ())]
        labelled = {stem_of(path) for path in paths if path in claimed}
        extra = tuple(Item(None, path) for path in paths if stem_of(path) not in labelled and not is_camera_name(path))
        yield replace(source, items=source.items + extra)


def image_folders(source: Source) -> list[Path]:
    paths = (item.image for item in source.items if isinstance(item.image, str))
    return [Path(folder) for folder in sorted({path.rpartition(os.sep)[0] for path in paths})]
