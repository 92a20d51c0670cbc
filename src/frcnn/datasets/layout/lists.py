"""Splits that files declare: lists of names (ImageSets/Main, train.txt), data.yaml and obj.data."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from frcnn.datasets.formats.names import (
    is_darknet_settings,
    is_name_list,
    is_yolo_settings,
    read_darknet_settings,
    read_yaml,
)
from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, first_line, peek
from frcnn.datasets.layout.finder import Finder
from frcnn.datasets.layout.sources import Item, Site, Source, with_role_and_home
from frcnn.datasets.layout.tree import stem_of
from frcnn.datasets.vocabulary import caseless, is_dataset_part, is_plain_split, role_of
from frcnn.terminal import plural

_OTHER_TASKS = {"action", "layout", "segmentation"}
_MARKED = re.compile(r"(.*\S)\s+(-1|0|\+?1)")  # a line of a list for one class: the name, and whether it shows one


class DeclaredSplit(NamedTuple):
    name: str
    location: Path
    targets: tuple[Path, ...]  # lists, or folders of images


def _declared_splits(site: Site, format_name: str, taken: set[str | None]) -> Iterator[DeclaredSplit]:
    settled = list(dict.fromkeys(_from_settings(site))) if format_name == "yolo" else []
    yield from {(role_of(each.name), each.targets): each for each in settled}.values()
    used = {target for each in settled for target in each.targets}
    for folder, names in site.tree.others.items():
        parts = [caseless(part) for part in folder.parts[-2:]]
        if parts[0] == "imagesets" and parts[-1] in _OTHER_TASKS:
            continue
        roles = {role_of(each.name) for each in settled if folder.is_relative_to(each.location.parent)}
        for name in names:
            if not name.lower().endswith(".txt") or f"{folder}{os.sep}{name}" in taken or is_name_list(name):
                continue
            role, file = role_of(name) or role_of(stem_of(name).rpartition("_")[2]), folder / name
            is_list = (role and _may_be_list(site, file)) or "imagesets" in parts or caseless(name) == "default.txt"
            if is_list and file not in used and role not in roles:
                yield DeclaredSplit(stem_of(name), file, (file,))


def _may_be_list(site: Site, file: Path) -> bool:
    """Unless its name is plainly a split's, it must start with an image's: train_log.txt is no list."""
    line = first_line(peek(file)).replace("\\", "/").rpartition("/")[2]
    return is_plain_split(file.name) or any(site.finder.knows(name) for name in (line, line.rpartition(" ")[0].strip()))


def _from_settings(site: Site) -> Iterator[DeclaredSplit]:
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
                yield DeclaredSplit(key, found[0] if len(found) == 1 and found[0].is_file() else file, found)


def _nearest(written: str, folder: Path, root: Path) -> Path | None:
    """The longest end of a path from another machine that exists here."""
    parts = [part for part in written.replace("\\", "/").split("/") if part.strip(".") and ":" not in part]
    bases = [each for each in (folder, *folder.parents) if each.is_relative_to(root)]
    for start in range(len(parts)):
        if start and role_of(parts[start - 1]) and is_dataset_part(parts[start - 1]):
            break  # without its split's name, `valid/images` would be some other folder
        for base in bases:
            if os.path.exists(path := base.joinpath(*parts[start:])):  # noqa: PTH110 (Path.exists can raise)
                return path
    return None


def apply_lists(site: Site, sources: list[Source]) -> list[Source]:
    """The sources, with folders of label files replaced by the splits that are declared for them."""
    result = [source for source in sources if not source.items]
    taken = {str(source.location) for source in result} | {item.label for each in sources for item in each.items}
    warn = len({source.format for source in sources}) == 1
    for format_name, folders in _folders_by_format(sources).items():
        by_pool = defaultdict(list)
        for declared in _declared_splits(site, format_name, taken):
            base = _base_of(declared.location, sources)
            if any(source.location.is_relative_to(base) for source in folders):
                by_pool[base].append(declared)
        listed = [each for base, lists in by_pool.items() for each in _Pool(base, folders).split(lists, warn=warn)]
        result += _with_unlisted(listed, folders)
    return result


def from_list(file: Path, sources: list[Source]) -> list[Source]:
    """What a list that the user named selects, for each format in which it selects something."""
    base = _base_of(file, [source for source in sources if source.items])
    pools = _folders_by_format([each for each in sources if each.location.is_relative_to(base)]).values()
    declared = DeclaredSplit(file.stem, file, (file,))
    return [source for folders in pools for source in _Pool(base, folders).split([declared], warn=False)]


def _folders_by_format(sources: list[Source]) -> dict[str, list[Source]]:
    kinds = dict.fromkeys(source.format for source in sources if source.items)
    return {kind: [source for source in sources if source.items and source.format == kind] for kind in kinds}


def items_in(folder: Path, source: Source) -> list[Item]:
    """Those whose image or label file lies below the folder, and those among them whose image is missing."""
    prefix = f"{folder}{os.sep}"
    inside = {item for item in source.items if any(isinstance(path, str) and path.startswith(prefix) for path in item)}
    beside = {item.label.rpartition(os.sep)[0] for item in inside if item.label}

    def lacks_its_image(item: Item) -> bool:
        return not isinstance(item.image, str) and (item.label or "").rpartition(os.sep)[0] in beside

    return [item for item in source.items if item in inside or lacks_its_image(item)]


def _base_of(location: Path, folders: list[Source]) -> Path:
    """The nearest folder above a list that has labels below it."""
    above = (each for each in location.parents if any(source.location.is_relative_to(each) for source in folders))
    return next(above, location.parent)


class _Pool:
    """The labelled images below one folder, from which lists choose."""

    def __init__(self, base: Path, folders: list[Source]) -> None:
        self.base = base
        self.folders = [source for source in folders if source.location.is_relative_to(base)]
        self.site = self.folders[0].site
        items = [item for source in self.folders for item in source.items]
        self.by_path = {path: item for item in items for path in item if isinstance(path, str)}
        listing = defaultdict(list)
        for folder, _, name in (item.label.rpartition(os.sep) for item in items if item.label):
            listing[folder].append(name)
        self.labels = Finder({Path(folder): names for folder, names in listing.items()}, self.site.root)

    def split(self, lists: list[DeclaredSplit], *, warn: bool) -> Iterator[Source]:
        per_class = [each for each in lists if self._is_per_class(each)]
        plain = [each for each in lists if each not in per_class]
        roles = set()
        for declared in plain:
            items, stale = [], []
            for target in declared.targets:
                if target.is_dir():
                    items += self._items_in(target)
                else:
                    found = self._find(self._names(target), declared.name)
                    items += [item for item in found.values() if item]
                    stale += [(target, name) for name, item in found.items() if not item]
            if any(item.label for item in items):
                roles.add(role_of(declared.name))
                yield self._source(declared, items, stale)
            elif warn:
                where = ", ".join(map(str, declared.targets))
                self.site.findings.notice(f"The split list {where} matches no labelled file, so it is ignored.")
        if "train" not in roles and "trainval" not in roles:
            yield from self._merge([each for each in per_class if role_of(_split_of(each)) not in roles])

    def _items_in(self, folder: Path) -> list[Item]:
        """A declared folder without any labelled image holds backgrounds."""
        items = [item for source in self.folders for item in items_in(folder, source)]
        if any(item.label for item in items) or self.site.unlabelled == "beside":
            return items
        below = [each for each in self.site.finder.files if each.is_relative_to(folder)]
        return [Item(None, path) for path in self.site.images_in(below) if path not in self.site.paired]

    def _is_per_class(self, declared: DeclaredSplit) -> bool:
        if "_" not in declared.name or declared.targets != (declared.location,):
            return False
        lines = self._lines(declared.location)
        return bool(lines) and all(map(self._marked, lines[:20]))

    def _names(self, file: Path) -> list[str]:
        """Without what may follow a name: its label file, or its mark for a class."""
        lines = [re.sub(r"(?<=\.\w{3})\s+\S+\.(xml|txt)$", "", line).strip('"') for line in self._lines(file)]
        return list(dict.fromkeys(match[1] if (match := self._marked(line)) else line for line in lines))

    def _lines(self, file: Path) -> list[str]:
        lines = self.site.decoder.lines(file, MAX_DATASET_FILE_BYTES)
        return [
            line
            for line in lines
            if line and (not line.startswith("#") or self.site.finder.knows(line.rpartition("/")[2]))
        ]

    def _marked(self, line: str) -> re.Match[str] | None:
        match = _MARKED.fullmatch(line)
        return None if match is None or self.labels.knows(line.rpartition("/")[2]) else match

    def _merge(self, lists: list[DeclaredSplit]) -> Iterator[Source]:
        """VoTT splits each class apart, so lists may disagree. One that says the class is present has the say."""
        claims: dict[str, dict[str, bool]] = defaultdict(dict)
        for declared in lists:
            split = _split_of(declared)
            for match in filter(None, map(_MARKED.fullmatch, self._lines(declared.location))):
                claims[match[1]][split] = claims[match[1]].get(split, False) or match[2] != "-1"
        chosen, disputed = defaultdict(list), 0
        for name, splits in claims.items():
            rivals = [split for split in splits if role_of(split) in ("train", "val")]
            winner = max(rivals, key=lambda split: (splits[split], role_of(split) == "train"), default=None)
            disputed += len(rivals) > 1
            for split in (split for split in splits if split == winner or split not in rivals):
                chosen[split].append(name)
        if disputed:
            self.site.findings.notice(
                f"The lists by class put {plural(disputed, 'image')} in both train and val; each is kept on one side."
            )
        for split, names in chosen.items():
            location = next(each.location for each in lists if _split_of(each) == split)
            found = self._find(names, split)
            if any(item and item.label for item in found.values()):
                stale = [(location, name) for name, item in found.items() if not item]
                yield self._source(DeclaredSplit(split, location, ()), list(filter(None, found.values())), stale)
            else:
                self.site.findings.notice(f"The split list {location} matches no labelled file, so it is ignored.")

    def _find(self, names: Sequence[str], split: str) -> dict[str, Item | None]:
        def lookup(finder: Finder) -> list[object]:
            return list(finder.locate(names, near=self.base, role=role_of(split)))

        found: dict[str, Item | None] = {}
        for name, image, label in zip(names, lookup(self.site.finder), lookup(self.labels), strict=True):
            known = [self.by_path[path] for path in (image, label) if isinstance(path, str) and path in self.by_path]
            if known and isinstance(image, str) and role_of(split) == "test" and self._is_namesake(image, known[0]):
                known = []
            found[name] = known[0] if known else Item(None, image) if isinstance(image, str) else None
        return found

    def _is_namesake(self, image: str, item: Item) -> bool:
        """KITTI numbers its unlabelled test images like its training images."""
        folders = Path(image).parent.relative_to(self.base).parts if Path(image).is_relative_to(self.base) else ()
        return isinstance(item.image, str) and item.image != image and "test" in map(role_of, folders)

    def _source(self, declared: DeclaredSplit, items: list[Item], stale: list[tuple[Path, str]]) -> Source:
        around = with_role_and_home(replace(self.folders[0], location=self.base / "_"), self.site.root.parent)
        role = role_of(declared.name)
        if role is None and around.role is not None and is_dataset_part(self.base.name):  # train/ImageSets/Main/default
            name, role, home = around.name, around.role, around.home
        else:
            name, home = declared.name, around.home if is_dataset_part(self.base.name) else self.base
        if self.site.unlabelled == "skip":
            self.site.skipped.update(str(item.image) for item in items if not item.label)
            items = [item for item in items if item.label]
        source = replace(self.folders[0], location=declared.location, home=home, name=name, role=role)
        return replace(source, items=tuple(dict.fromkeys(items)), stale=tuple(stale))


def _split_of(declared: DeclaredSplit) -> str:
    return declared.name.rpartition("_")[2]


def _with_unlisted(listed: list[Source], folders: list[Source]) -> list[Source]:
    """Adds what no list names: as a split of its own if there is none like it, or else as `unlisted`."""
    named = {item for source in listed for item in source.items}
    kept = []
    unlisted: dict[Path, list[str]] = defaultdict(list)
    for folder in folders:
        rest = tuple(item for item in folder.items if item not in named)
        siblings = [source for source in listed if folder.location.is_relative_to(source.home)]
        roles = {source.role for source in siblings}
        trains = bool(roles & {"train", "trainval", None})
        untouched = len(rest) == len(folder.items)
        if not siblings or (untouched and folder.role is not None and folder.role not in roles):
            kept.append(folder)
        elif any(item.label for item in rest) and not trains and folder.role in (None, "train"):
            kept.append(replace(folder, items=rest, home=siblings[0].home))
        elif untouched and folder.home != siblings[0].home and folder.role is None:
            kept.append(folder)
        else:
            unlisted[siblings[0].home] += [item.label for item in rest if item.label]
    return [replace(source, unlisted=tuple(unlisted[source.home])) for source in listed] + kept
