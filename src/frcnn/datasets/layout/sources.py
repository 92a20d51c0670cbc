"""From a folder to the sources of labels in it, each with its format, its images and its split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from frcnn.datasets.findings import Findings
from frcnn.datasets.formats.names import NameFiles, is_name_list, may_name_classes
from frcnn.datasets.formats.table import EXPORTS, FORMATS, IMAGE, SUFFIXES, format_of
from frcnn.datasets.formats.text import Decoder, first_line, peek, quoted, read_bytes, read_json, read_xml
from frcnn.datasets.images import is_camera_name
from frcnn.datasets.layout.finder import Finder, NotFound
from frcnn.datasets.layout.tree import ARCHIVES, Tree, stem_of, walk
from frcnn.datasets.ledger import Ledgers
from frcnn.datasets.vocabulary import (
    caseless,
    innermost_role,
    is_dataset_part,
    is_label_folder,
    is_plain_split,
    role_of,
    without_split,
)

_SAMPLE = 200  # files of a folder that are looked into to tell its format
_LABEL_FILE_NAME = re.compile(r"instances|coco|annotation|label|^result\.", re.I)
_UNREAD = {'"asset"': "VoTT's own JSON", '"vid"': "a project of VIA 3"}
_AFFIXES = re.compile(rf"^instances_|(\.coco)?({'|'.join(map(re.escape, SUFFIXES))})$", re.I)


class Item(NamedTuple):
    """An image of a format with one label file for each."""

    label: str | None
    image: str | NotFound


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """Labelled images that belong together: a label file, a folder of them, or those that a list names."""

    site: "Site"
    format: str
    location: Path
    part: str | None = None  # one of several splits in that file
    home: Path  # the folder of the dataset that it is a part of
    name: str = ""  # the split, as the files call it
    role: str | None = None  # train, val, test or trainval
    items: tuple[Item, ...] = ()
    unlisted: tuple[str, ...] = ()  # label files of its dataset that no list names
    stale: tuple[tuple[Path, str], ...] = ()  # lists, each with a name in it that matches no file


class Site:
    """`anchor` and all below it. With `widen`, also the folders around it that look like parts of the same dataset."""

    def __init__(
        self,
        anchor: Path,
        findings: Findings,
        decoder: Decoder,
        *,
        image_folders: Sequence[Path] = (),
        unlabelled: str = "auto",
        widen: bool = False,
        fallback: "Site | None" = None,
    ) -> None:
        self.anchor, self.findings, self.decoder = anchor, findings, decoder
        self.image_folders, self.unlabelled, self.fallback = image_folders, unlabelled, fallback
        self.root = dataset_folder(anchor) if widen else anchor
        self.may_lack_images = widen and not image_folders and fallback is None  # nobody said that images are here
        self.paired: set[str | NotFound] = set()  # the images that have a label file of their name
        self.skipped: set[str] = set()  # those without one that data.unlabelled=background would use

    @cached_property
    def tree(self) -> Tree:
        tree = self._walk_from(self.root)
        for folder, reason in tree.unopened.items():
            self.findings.notice(f"The folder {folder} {reason} and is left out.")
        return tree

    @cached_property
    def finder(self) -> Finder:
        if self.image_folders:
            images = {folder: names for given in self.image_folders for folder, names in walk(given).images.items()}
            return Finder(images, Path(os.path.commonpath(self.image_folders)).parent, self.image_folders)
        if self.fallback is not None:
            return Finder({**self.fallback.finder.files, **self.tree.images}, self.root)
        if self.tree.images:
            return Finder(self.tree.images, self.root)
        around = self._walk_from(min(dataset_folder(self.anchor), self.anchor.parent))
        return Finder(around.images, around.root)

    def images_in(self, folders: Iterable[Path]) -> list[str]:
        """Without a camera's originals, which usually lie beside their JPEG copies."""
        names = ((folder, name) for folder in folders for name in self.finder.files.get(folder, ()))
        return [f"{folder}{os.sep}{name}" for folder, name in names if not is_camera_name(name)]

    def steps_up(self, path: Path) -> list[Path]:
        """The path and the folders above it that lie below the root, innermost first."""
        return [each for each in (path, *path.parents) if each != self.root and each.is_relative_to(self.root)]

    def covers(self, folder: Path) -> bool:
        return folder.is_relative_to(self.root) and not any(map(folder.is_relative_to, self.tree.passed_over))

    def _walk_from(self, top: Path) -> Tree:
        def enter(folder: Path) -> bool:
            branch = top / folder.relative_to(top).parts[0]
            return (
                folder.is_relative_to(self.anchor) or self.anchor.is_relative_to(folder) or is_dataset_part(branch.name)
            )

        return walk(top, self.anchor, enter)

    @cached_property
    def name_files(self) -> NameFiles:
        above = [folder for folder in self.root.parents if folder.is_relative_to(dataset_folder(self.anchor))]
        listing = self.tree.others | {each: sorted(file.name for file in each.glob("[!.]*.*")) for each in above}
        files = (folder / name for folder, names in listing.items() for name in filter(may_name_classes, names))
        return NameFiles(files, self.decoder, self.findings)


def dataset_folder(folder: Path) -> Path:
    """The first folder, going up, whose name is not just that of a dataset's part."""
    return next((each for each in (folder, *folder.parents[:3]) if not is_dataset_part(each.name)), folder)


class LabelSurvey:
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
        self._leave_out_drafts(expected)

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
            names = [name for name in names if _LABEL_FILE_NAME.search(name) or role_of(name)][:_SAMPLE]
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
            is_for_labels = any(map(is_label_folder, (*folder.parts[-2:], *folder.relative_to(self._site.root).parts)))
            if kinds and (is_blank or (is_for_labels and not has_labels)):
                self.folders[kinds[0]][folder] = names

    def _leave_out_drafts(self, expected: str | None) -> None:
        """Drafts that nobody has touched give way to any other labels, such as a tool's export of their corrections."""
        groups: dict[tuple[str, Path], Iterable[Path]] = {(kind, file): [file] for file, kind in self.files.items()}
        for kind, folders in self.folders.items():
            groups |= {(kind, folder): map(folder.joinpath, names) for folder, names in folders.items()}
        rivals, ledgers = [(kind, place) for kind, place in groups if expected in (None, kind)], Ledgers()
        drafts = [each for each in rivals if len(rivals) > 1 and all(map(ledgers.is_draft, groups[each]))]
        if len(drafts) == len(rivals):
            return
        for kind, place in drafts:
            self._site.findings.notice(f"Not used: the drafts in {place}, since there are other labels.")
            self.files.pop(place, None)
            self.folders[kind].pop(place, None)
            if not self.folders[kind]:
                del self.folders[kind]

    def unread_stems(self) -> set[str]:
        """Of the images that have a file of their name in no known format."""
        return {stem_of(name) for _, names in self._unknown_folders for name in names}

    def stems_in_other_formats(self, format_name: str) -> set[str]:
        others = (folders for kind, folders in self.folders.items() if kind != format_name)
        return {stem_of(name) for folders in others for names in folders.values() for name in names}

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


def find_sources(site: Site, survey: LabelSurvey, *, exports: bool) -> list[Source]:
    """Every label file that holds many images, and every folder of label files. Split lists are not applied."""
    sources = []
    for kind in EXPORTS if exports else [kind for kind in FORMATS if kind not in EXPORTS]:
        files = [file for file, its_kind in survey.files.items() if its_kind == kind]
        sources += [source for file in files for source in file_sources(site, kind, file)]
        sources += _folder_sources(site, kind, survey.folders.get(kind, {}))
    shared = Path(os.path.commonpath([source.location for source in sources])) if sources else site.root
    return [with_role_and_home(source, shared) for source in sources]


def file_sources(site: Site, format_name: str, file: Path) -> list[Source]:
    """One, or one for each of the splits that the file itself names."""
    whole = Source(site=site, format=format_name, location=file, home=file.parent)
    list_parts = FORMATS[format_name].parts
    parts = list_parts(file, site.decoder) if list_parts else []
    return [replace(whole, part=part) for part in parts] if any(map(role_of, parts)) else [whole]


def with_role_and_home(source: Source, shared: Path) -> Source:
    """With the split and the home that its path shows.

    Within `shared`, the path that all sources have in common, only a plain name is a split: `test-project` is not.
    """
    root, location = source.site.root, source.location
    named = [
        step
        for step in source.site.steps_up(location)
        if role_of(step.name)
        and (is_plain_split(step.name) or not shared.is_relative_to(step))
        and not _is_devkit(step)
    ]
    role = role_of(named[0].name) if named else None
    home = [step for step in named if role_of(step.name) == role][-1].parent if named else location
    if not named and (location.is_file() or not (location == root or source.site.tree.has_images_below(location))):
        home = location.parent
    while home != root and home.is_relative_to(root) and is_dataset_part(home.name):
        home = home.parent
    if source.part is not None:
        return replace(source, role=role_of(source.part), home=home, name=source.part)
    return replace(source, role=role, home=home, name=_AFFIXES.sub("", (named[0] if named else location).name))


def _is_devkit(folder: Path) -> bool:
    """The VOC archives unpack into folders such as VOCtrainval_06-Nov-2007, which name no one split."""
    return caseless(folder.name).startswith(("voctrainval", "voctest"))


def _folder_sources(site: Site, format_name: str, files: dict[Path, list[str]]) -> Iterator[Source]:
    groups: dict[Path, list[tuple[Path, str]]] = defaultdict(list)
    for folder, names in files.items():
        groups[_top_of(folder, site, FORMATS[format_name].project_file)] += [(folder, name) for name in names]
    for top, members in groups.items():
        below = {folder: folder.relative_to(top).as_posix() for folder in {folder for folder, _ in members}}
        references = [f"{below[folder]}/{stem_of(name)}" for folder, name in members]
        images = site.finder.locate(references, near=top, role=innermost_role(top.relative_to(site.root).parts))
        site.paired.update(images)
        items = (Item(f"{folder}{os.sep}{name}", image) for (folder, name), image in zip(members, images, strict=True))
        yield Source(site=site, format=format_name, location=top, home=top, items=tuple(items))


def _top_of(folder: Path, site: Site, project_file: str | None) -> Path:
    """The folder whose sub-folders only sort one split's labels."""
    steps = site.steps_up(folder)
    for depth, above in enumerate(folder.parents if project_file else (), 1):
        if project_file in site.tree.others.get(above, ()) and not any(map(role_of, folder.parts[-depth:])):
            return above
    for step in steps:
        if is_label_folder(step.name) or is_plain_split(step.name) or (step == folder and role_of(step.name)):
            return step
    return next((step for step in reversed(steps) if not site.tree.has_images_below(step)), folder)
