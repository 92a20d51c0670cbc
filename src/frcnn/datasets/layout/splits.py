"""Choosing the sources of each split: by the layout, or by what data.train, data.val and data.test name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from frcnn import shell
from frcnn.config.dotted import listed
from frcnn.datasets.findings import Findings, abridged
from frcnn.datasets.formats.table import EXPORTS, FORMATS, format_of
from frcnn.datasets.formats.text import Decoder
from frcnn.datasets.layout.lists import apply_lists, from_list, items_in
from frcnn.datasets.layout.sources import (
    Item,
    LabelSurvey,
    Site,
    Source,
    file_sources,
    find_sources,
    with_role_and_home,
)
from frcnn.datasets.layout.tree import ARCHIVES, absolute
from frcnn.datasets.layout.unlabelled import folders_of, report_unused, with_backgrounds
from frcnn.datasets.vocabulary import caseless, is_plain_split, role_of, roles_clash
from frcnn.errors import UserError

SPLITS = ("train", "val", "test")
_OTHER_TITLES = ", ".join(each.title for name, each in FORMATS.items() if name not in EXPORTS)
_ANY_LABELS = f"COCO, VOC or YOLO labels, nor any of these formats: {_OTHER_TITLES}"


class Layout:
    def __init__(self, config: dict[str, Any], findings: Findings) -> None:
        self.findings = findings
        chosen = {key: value for key, value in config.items() if value != "auto"}
        self.format = chosen.get("format")
        if self.format not in (None, *FORMATS):
            raise UserError(f"data.format={self.format} is not valid: it must be auto or one of {', '.join(FORMATS)}.")
        self.decoder = Decoder(chosen.get("encoding"))
        self.given = {split: [*map(str, listed(config.get(split)))] for split in SPLITS}
        self.root = _folder("data.root", config["root"], None) if config.get("root") is not None else None
        self.image_folders = [_folder("data.images", each, self.root) for each in listed(config.get("images"))]
        self._new_site = partial(
            Site,
            findings=findings,
            decoder=self.decoder,
            image_folders=self.image_folders,
            unlabelled=config.get("unlabelled", "auto"),
        )
        self.site = self._new_site(self.root) if self.root else None
        self._sites: dict[Path, Site] = {}
        self._surveys: dict[Site, LabelSurvey] = {}
        self._found: dict[tuple[Site, bool], list[Source]] = {}
        self._nested: list[Source] = []
        self._chosen: dict[str, list[Source]] = {}

    def sources(self, split: str) -> list[Source]:
        """Empty if there is no such split."""
        if split not in self._chosen:
            named = [source for each in self.given[split] for source in self._resolve(split, each)]
            self._chosen[split] = _without_repeats(named) or self._from_layout(split)
        return self._chosen[split]

    def sources_if_any(self, *splits: str) -> list[Source]:
        """Of those splits that can be found. Whoever opens another hears of its fault."""
        found = []
        for split in splits:
            with suppress(UserError):
                found += self.sources(split)
        return list(dict.fromkeys(found))

    def holds(self, split: str, entry: str) -> bool:
        """Whether an entry of data.train, data.val or data.test means labels under the root."""
        assert self.site is not None
        path = existing_path(entry, self.root)
        if path is not None and self.site.covers(path):
            return True
        try:
            return all(source.site is self.site for source in self._resolve(split, entry))
        except UserError:
            return False

    def label_files(self, site: Site) -> list[Source]:
        """Every file that holds many images, whether or not a split uses it."""
        return [each for exports in (True, False) for each in self._sources_in(site, exports=exports) if not each.items]

    def available(self) -> str:
        names = [_qualified(source, self._listed) for source in self._listed]
        return f"{self.root} has: {abridged(names, 12)}." if names else ""

    def mention_unlabelled_val(self) -> None:
        """Before validation is held out, say why a folder that looks like it is not used."""
        if self.site is not None and not self.given["train"] and all(each.role != "val" for each in self._listed):
            for folder in self.site.tree.images:
                if "val" in map(role_of, filter(is_plain_split, folder.relative_to(self.site.root).parts)):
                    self.findings.notice(f"{folder} holds images, but no labels were found that make them a split.")
                    return

    def mention_left_out(self, read: list[Source], seen: set[str], *, is_everything: bool) -> None:
        """Name the images that no split has. `seen` are those of the sources that were `read`."""
        self._mention_sources([each for each in self._nested if not _is_among(each, read)])
        surveyed = self._listed if self.site in self._surveys else []
        found = (item for each in self._found.values() for source in each for item in source.items if item.label)
        known = seen.union(str(item.image) for item in chain(found, *(source.items for source in surveyed)))
        folders = set(folders_of(seen))
        # A label file that was not read, such as the test split's, may name any image but those in a split's folder.
        is_complete = bool(surveyed) and all(each.items or _is_among(each, read) for each in surveyed)
        if not (is_everything or any(each.items for each in read)):
            folders = {folder for folder in folders if any(map(is_plain_split, folder.parts[-2:]))}
        has_lists = any(each.items and each.location.suffix == ".txt" for each in read)
        for site in dict.fromkeys(source.site for source in read):
            judged = [each for each in site.finder.files if each in folders or (is_complete and site is self.site)]
            report_unused(site, judged, known, has_lists=has_lists)

    def _from_layout(self, split: str) -> list[Source]:
        if self.site is None:
            return []
        dataset = self._dataset_for(split)
        found = [self._only(split, options) for options in self._options(dataset, split)]
        if split == "val" and self.given["train"]:
            trained = self.sources("train")
            if any(each.role in ("val", "trainval") or _is_among(each, found) for each in trained):
                return []
            found = [each for each in found if each.home in {source.home for source in trained}] or found
        if split == "train" and found:
            self._mention_unused(found, dataset)
        return found

    def _options(self, dataset: list[Source], split: str) -> Iterator[list[Source]]:
        """The candidates for a split in each of a dataset's homes."""
        for home in dict.fromkeys(source.home for source in dataset):
            members = [each for each in dataset if each.home == home and not self._named_elsewhere(each, split)]
            for role in ("train", "trainval", None) if split == "train" else (split,):
                if options := [each for each in members if each.role == role]:
                    yield options
                    break

    def _named_elsewhere(self, source: Source, split: str) -> bool:
        others = [other for other in SPLITS if other != split and self.given[other] and source.role is None]
        return any(_is_among(source, self.sources(other)) for other in others)

    def _only(self, split: str, options: list[Source]) -> Source:
        plain = [each for each in options if is_plain_split(each.name)]
        if len(options) > 1 and len(plain) != 1:
            raise _choice_error(f"candidates for {split}", split, [[each] for each in options], self.root)
        return (plain or options)[0]

    def _mention_unused(self, train: list[Source], dataset: list[Source]) -> None:
        unused = [each for each in dataset if each not in train and not is_plain_split(each.name)]
        self._mention_sources(
            [each for each in unused if each.role in (None, "train") and not self._named_elsewhere(each, "train")]
        )
        if self.site is not None and self.format is None and train[0].format in EXPORTS:
            survey = self._surveys[self.site]
            for kind in sorted({*survey.folders, *survey.files.values()}.difference(EXPORTS)):
                self.findings.notice(f"Not used: the {FORMATS[kind].title} labels, which data.format={kind} reads.")

    def _mention_sources(self, unused: list[Source]) -> None:
        if unused:
            where = abridged([each.part or _relative(self.root, each.location) for each in unused])
            self.findings.notice(f"Not used: {where}. Name it in data.train, data.val or data.test to use it.")

    @cached_property
    def _listed(self) -> list[Source]:
        return apply_lists(self.site, self._all_in(self.site)) if self.site else []

    def _all_in(self, site: Site) -> list[Source]:
        return self._sources_in(site, exports=True) or self._sources_in(site, exports=False)

    def _sources_in(self, site: Site, *, exports: bool) -> list[Source]:
        if site not in self._surveys:
            self._surveys[site] = LabelSurvey(site, self.format)
        if (site, exports) not in self._found:
            is_wanted = self.format is None or (self.format in EXPORTS) == exports
            found = find_sources(site, self._surveys[site], exports=exports) if is_wanted else []
            found = with_backgrounds(found, self._surveys[site])
            self._found[site, exports] = [each for each in found if self.format in (None, each.format)]
        return self._found[site, exports]

    @cached_property
    def _datasets(self) -> dict[tuple[str, Path | None], list[Source]]:
        grouped = defaultdict(list)
        for source in self._listed:
            grouped[dataset_key(source)].append(source)
        return {key: _with_default_as_val(members) for key, members in grouped.items()}

    def _dataset_for(self, split: str) -> list[Source]:
        """The sources of the one dataset under the root. Of several, a named split's own, or else one around it."""
        assert self.site is not None
        named = [source for each in SPLITS if self.given[each] for source in self.sources(each)]
        keys = {dataset_key(source) for source in named if source.site is self.site}
        offering = {key: members for key, members in self._datasets.items() if any(self._options(members, split))}
        own = [members for key, members in offering.items() if key in keys]
        is_elsewhere = not all(self.site.covers(each.location) for each in named)
        around = [
            members
            for members in offering.values()
            if is_elsewhere or any(each.location.is_relative_to(members[0].home) for each in named)
        ]
        if self.given["train"]:
            return [each for members in own or (around if len(around) == 1 else []) for each in members]
        related = [members for key, members in self._datasets.items() if key in keys]
        chosen = own or around or related or list(self._datasets.values())
        if not chosen:
            wanted = f"{FORMATS[self.format].title} labels" if self.format else _ANY_LABELS
            raise UserError(f"data.root: {self.root} holds no {wanted}.\n{self._surveys[self.site].explain_absence()}")
        if len(chosen) > 1:
            chosen = [option for members in chosen for option in _alternatives(members)]
            raise _choice_error("datasets", "train", chosen, self.root)
        return chosen[0]

    def _resolve(self, split: str, text: str) -> list[Source]:
        path = existing_path(text, self.root)
        if path is not None and path.is_file():
            return self._from_file(split, path)
        outside = path is not None and not (self.root and path.is_relative_to(self.root))
        if (not outside or len(Path(text).parts) == 1) and (named := self._by_name(split, text)):
            return named
        if path is None:
            nor = f", nor a split. {self.available()}" if self.available() else "."
            raise UserError(f"data.{split}: there is no file or folder {text}{nor}")
        return self._from_folder(split, path)

    def _by_name(self, split: str, text: str) -> list[Source]:
        """`val`, `val2017`, `minival` or `VOC2007/test`."""
        home, _, name = caseless(text.replace("\\", "/").rstrip("/")).rpartition("/")
        among = [each for each in self._listed if not home or caseless(each.home.name) == home]
        found = (
            [each for each in among if caseless(each.name) == name]
            or [each for each in among if caseless(each.name).rstrip("0123456789") == name]
            or [each for each in among if name.isalpha() and is_plain_split(name) and each.role == role_of(name)]
        )
        years = {caseless(each.home.name) for each in found if _is_voc_year(each)}
        if len(found) > 1 and len(years) < len(found):
            raise _choice_error(f"splits called {text}", split, [[each] for each in found], self.root)
        return found

    def _from_file(self, split: str, file: Path) -> list[Source]:
        site, suffix = self._site_of(file.parent), file.suffix.lower()
        kind = format_of(file)
        if suffix in (".txt", ".list", ".lst") and kind != "lines":
            dataset = self.site or site  # a list may be kept apart from it
            found = from_list(file, self._all_in(site)) or from_list(file, self._all_in(dataset))
            if not found:
                raise UserError(f"data.{split}: no name in {file} matches a label file under {dataset.root}.")
            if len(found) > 1:
                choices = " or ".join(f"data.format={each.format}" for each in found)
                raise UserError(f"data.{split}: {file} fits labels in {len(found)} formats.\nAdd {choices}.")
            return found
        usual = "csv" if suffix in (".csv", ".tsv") else "voc" if suffix == ".xml" else "coco"
        kind = kind or (self.format if self.format and suffix in FORMATS[self.format].suffixes else usual)
        if suffix in (".yaml", ".yml", ".data") or "split" not in FORMATS[kind].holds:
            raise UserError(f"data.{split}: {file} is only a part of a dataset.\nName its folder with data.root.")
        found = [with_role_and_home(each, site.root) for each in file_sources(site, kind, file)]
        return [each for each in found if each.role == split] or found

    def _below(self, folder: Path, everything: list[Source]) -> list[Source]:
        site = self._site_of(folder)
        is_usual = site is self.site and everything is self._all_in(site)
        splits = self._listed if is_usual else apply_lists(site, everything)
        found = [each for each in splits if each.location.is_relative_to(folder)]
        if any(each.location.is_file() for each in found):
            return found
        parts = [replace(each, items=tuple(items_in(folder, each))) for each in everything]
        return [each for each in parts if each.items] or [each for each in splits if each.name == folder.name]

    def _from_folder(self, split: str, folder: Path) -> list[Source]:
        site = self._site_of(folder)
        found = self._below(folder, self._all_in(site)) or self._below(folder, self._sources_in(site, exports=False))
        if not found:
            raise UserError(f"data.{split}: {folder} holds no labels, and no labels belong to its images.")
        if any(each.home == folder for each in found):  # not the datasets that lie inside this one
            self._nested += [each for each in found if each.home != folder]
            found = [each for each in found if each.home == folder]
        if len({each.role for each in found}) > 1:
            fitting = [each for each in found if each.role and not roles_clash(each.role, split)]
            found = [each for each in fitting if each.role == split] or fitting or found
        joinable = len({(each.format, each.role) for each in found}) == 1 and all(each.items for each in found)
        if len(found) > 1 and not joinable:
            raise _choice_error(f"candidates for {split}", split, [[each] for each in found], self.root, folder)
        return found

    def _site_of(self, folder: Path) -> Site:
        if self.site is not None and self.site.covers(folder):
            return self.site
        if folder not in self._sites:
            self._sites[folder] = self._new_site(folder, widen=True, fallback=self.site)
        return self._sites[folder]


def _without_repeats(sources: list[Source]) -> list[Source]:
    """Folders and lists that overlap give each image once."""
    kept: list[Source] = []
    taken: set[Item] = set()
    for source in sources:
        items = tuple(item for item in source.items if item not in taken)
        taken.update(items)
        if items or not (source.items or _is_among(source, kept)):
            kept.append(source if len(items) == len(source.items) else replace(source, items=items))
    return kept


def _qualified(source: Source, among: Sequence[Source]) -> str:
    several = len({each.home for each in among}) > 1
    return f"{source.home.name}/{source.name}" if several and source.location != source.home else source.name


def _is_among(source: Source, others: Sequence[Source]) -> bool:
    return any((each.location, each.part) == (source.location, source.part) for each in others)


def existing_path(text: str, root: Path | None) -> Path | None:
    """Relative to the root, or else to the working directory."""
    options = [absolute(text)] if root is None or text.startswith("~") else [absolute(root / text), absolute(text)]
    return next(filter(os.path.exists, options), None)


def _folder(key: str, text: object, root: Path | None) -> Path:
    if not str(text).strip():
        raise UserError(f"{key} is empty.\nName a folder; `.` is the working directory.")
    path = existing_path(str(text), root)
    if path is None:
        parts = [part.strip() for part in Path(str(text)).name.split(",")]
        are_folders = all(part and existing_path(part, root) for part in parts)
        remedy = f"For several folders, write {shell.argument(key, parts)}" if are_folders else "Check the path."
        raise UserError(f"{key}: the folder {absolute(str(text))} does not exist.\n{remedy}")
    if not path.is_dir():
        remedy = shell.join(shell.override(key, path.parent))
        packed = path.suffix.lower() in ARCHIVES
        raise UserError(
            f"{key}: {path} is a file, not a folder.\n" + ("Unpack it first." if packed else f"Use {remedy}.")
        )
    return path


def _with_default_as_val(members: list[Source]) -> list[Source]:
    """CVAT calls the images that were given no split `default`. Beside train, and without val, they are val."""
    roles = {each.role for each in members}
    if "train" not in roles or "val" in roles:
        return members
    return [
        replace(each, role="val") if each.role is None and caseless(each.name) == "default" else each
        for each in members
    ]


def _alternatives(members: list[Source]) -> list[list[Source]]:
    """Several sources, none of which is a split, are as many datasets."""
    return [members] if any(each.role for each in members) else [[each] for each in members]


def dataset_key(source: Source) -> tuple[str, Path | None]:
    """The years of the VOC challenge are one dataset."""
    return source.format, None if _is_voc_year(source) else source.home


def _is_voc_year(source: Source) -> bool:
    return source.format == "voc" and bool(re.fullmatch(r"voc20\d\d", caseless(source.home.name)))


def _choice_error(
    what: str, split: str, options: list[list[Source]], root: Path | None, where: Path | None = None
) -> UserError:
    lines = [f"{where or root} holds {len(options)} {what}. Choose with one of these:"]
    for members in options[:20]:
        first = next((each for each in members if each.role == split), members[0])
        others = [each for option in options if option is not members for each in option]
        if first.site.tree.has_images_below(first.home) and not any(
            each.location.is_relative_to(first.home) for each in others
        ):
            key, value = "data.root", shell.short_path(first.home)
        elif all(each.format != first.format for each in others):
            key, value = "data.format", first.format
        else:
            key, value = f"data.{split}", first.part or _relative(root, first.location)
        holds = abridged([_relative(root, each.location) for each in members], 3)
        lines.append(f"  {shell.join(shell.override(key, value))}  ({FORMATS[first.format].title}: {holds})")
    if len({each.format for option in options for each in option}) == 1 and all(len(o) == 1 for o in options):
        both = [option[0].part or _relative(root, option[0].location) for option in options[:20]]
        lines.append(f"If they belong together, join them: {shell.join(shell.override(f'data.{split}', both))}")
    if not any(each.role for option in options for each in option):
        lines.append("If they are splits of one dataset, name them in data.train, data.val and data.test.")
    return UserError("\n".join(lines))


def _relative(root: Path | None, path: Path) -> str:
    return path.relative_to(root).as_posix() if root and path.is_relative_to(root) else str(path)
