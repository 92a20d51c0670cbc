"""Which file a name means, when it was written on another machine, with backslashes or without its extension."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from frcnn.datasets.images import is_camera_name, is_image_name
from frcnn.datasets.layout.tree import stem_of
from frcnn.datasets.vocabulary import (
    caseless,
    innermost_role,
    is_image_folder,
    is_label_folder,
    is_plain_split,
    roles_clash,
)


class NotFound(NamedTuple):
    reason: str = ""
    rivals: tuple[str, ...] = ()  # files that fit equally well


class _Folder:
    def __init__(self, path: Path, root: Path, trusted: bool) -> None:
        self.path, self.trusted = path, trusted
        self.prefix = str(path).rstrip(os.sep) + os.sep
        self.parts = [caseless(part) for part in path.parts]
        inside = path.relative_to(root if path.is_relative_to(root) else path.parent).parts
        self.role = innermost_role(inside)
        self.is_split = any(map(is_plain_split, inside))
        self.distinctive = _distinctive(self.parts)
        self.named_for_images = any(map(is_image_folder, inside))


_File = tuple[_Folder, str]
_FEW = 8
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)")  # which Label Studio puts before a file's name


class Finder:
    """Looks files up by name. Among namesakes it goes by the folders in the name, then the split, then nearness.

    A namesake that evidently belongs to another folder, split or dataset never stands in for a missing file,
    unless its folder is `trusted`: the user named it.
    """

    def __init__(self, files: Mapping[Path, list[str]], root: Path, trusted: Iterable[Path] = ()) -> None:
        self.files = files
        self._folders = [_Folder(path, root, path in trusted) for path in files]
        self._by_folder: dict[int, dict[str, list[_File]]] = {}
        self._folder_names = {folder.parts[-1] for folder in self._folders if not is_image_folder(folder.parts[-1])}

    @cached_property
    def _by_name(self) -> dict[str, list[_File]]:
        return self._index(caseless)

    @cached_property
    def _by_stem(self) -> dict[str, list[_File]]:
        return self._index(lambda name: caseless(stem_of(name)))

    @cached_property
    def _by_upload(self) -> dict[str, list[_File]]:
        return self._index(lambda name: _as_uploaded(stem_of(name)))

    def _index(self, key: Callable[[str], str]) -> dict[str, list[_File]]:
        index: dict[str, list[_File]] = {}
        for folder in self._folders:
            for name in self.files[folder.path]:
                index.setdefault(key(name), []).append((folder, name))
        return index

    def knows(self, name: str) -> bool:
        return bool(self._namesakes(name))

    def locate(self, references: Sequence[str], *, near: Path, role: str | None) -> list[str | NotFound]:
        """The file for each name in a label file that lies in the folder `near` and holds the split `role`."""
        search = _Search(near, role, self._folder_names)
        written = [self._parted(reference) for reference in references]
        choices = [search.best(folders, name, self._likely(folders, name, near)) for folders, _, name in written]
        search.learn_from(choice[0][0] for choice in choices if len(choice) == 1)
        found = [
            search.verdict(folders, name, choice) for (folders, _, name), choice in zip(written, choices, strict=True)
        ]
        _resolve_collisions(found, written)
        return found

    def _parted(self, reference: str) -> tuple[str, str, str]:
        """Folders, slash and name. Spaces around a name and backslashes in it stay if a file is called just that."""
        tidy = reference.strip().replace("\\", "/")
        folders, slash, name = reference.rpartition("/")
        if tidy != reference and (caseless(name) in self._by_name or caseless(name) in self._by_stem):
            return folders.strip().replace("\\", "/"), slash, name
        return tidy.rpartition("/")

    def _likely(self, written: str, name: str, near: Path) -> list[_File]:
        """The namesakes, but of very many (a frame's name in each video's folder) only those whose folders agree."""
        files = self._namesakes(name)
        if len(files) <= _FEW:
            return files
        if id(files) not in self._by_folder:
            index = self._by_folder[id(files)] = defaultdict(list)
            for file in files:
                for key in _folder_keys(str(file[0].path), file[0].distinctive):
                    index[key].append(file)
        keys = _folder_keys(os.path.normpath(f"{near}/{written}"), _distinctive(caseless(written).split("/")))
        return next((self._by_folder[id(files)][key] for key in keys if key in self._by_folder[id(files)]), files)

    def _namesakes(self, name: str) -> list[_File]:
        for spelling in (name, unquote(name).rpartition("/")[2]) if "%" in name else (name,):
            key = caseless(spelling)
            if not is_image_name(key):
                found = self._by_stem.get(key) or self._by_name.get(key)
            else:
                found = self._by_name.get(key) or self._by_stem.get(key) or self._by_stem.get(stem_of(key))
            if found:
                return found
        prefix = _UPLOAD_PREFIX.match(name)
        if prefix is None:
            return []
        key = _as_uploaded(name[prefix.end() :])
        return self._by_upload.get(stem_of(key) if is_image_name(key) else key, [])


class _Search:
    """The lookups for one label file or folder."""

    def __init__(self, near: Path, role: str | None, folder_names: set[str]) -> None:
        self.near, self.role, self.folder_names = near, role, folder_names
        self.near_parts = [caseless(part) for part in near.parts]
        self.usual_nearness, self.has_own_images = 0, False
        self._doubts: dict[tuple[str, _Folder], str] = {}
        self._ranks: dict[tuple[str, _Folder], tuple[int, ...]] = {}

    def best(self, written: str, name: str, files: list[_File]) -> list[_File]:
        if len(files) <= 1:
            return files
        ranks = [
            (*self._rank(written, folder), name in (each, stem_of(each)), not is_camera_name(each))
            for folder, each in files
        ]
        top = max(ranks)
        tied = [file for file, rank in zip(files, ranks, strict=True) if rank == top]
        outermost = min((folder.prefix for folder, _ in tied), key=len)
        if all(folder.prefix.startswith(outermost) for folder, _ in tied):
            return [file for file in tied if file[0].prefix == outermost]
        return tied

    def learn_from(self, folders: Iterable[_Folder]) -> None:
        """Most names are right, so they show where this label file's images lie."""
        nearness: Counter[int] = Counter()
        for folder, count in Counter(folders).items():
            nearness[self._nearness(folder)] += count
            self.has_own_images |= folder.role is not None and folder.role == self.role
        self.usual_nearness = max(nearness, key=lambda each: (nearness[each], each), default=0)

    def verdict(self, written: str, name: str, choice: list[_File]) -> str | NotFound:
        paths, reason = [], ""
        for folder, each in choice:
            if (written, folder) not in self._doubts:
                self._doubts[written, folder] = self._doubt(written, folder)
            doubt = self._doubts[written, folder]
            if doubt and f"_{folder.parts[-1]}_" not in name:  # COCO_val2014_1.jpg says where it belongs
                reason = f"{folder.prefix}{each} has that name but {doubt}"
            else:
                paths.append(folder.prefix + each)
        if len(paths) > 1:
            return NotFound(f"{paths[0]} and {paths[1]} fit equally well", tuple(paths))
        if paths:
            return paths[0]
        if os.path.isfile(literal := os.path.normpath(self.near / written / name)):  # noqa: PTH113
            return literal
        return NotFound(reason)

    def _doubt(self, written: str, folder: _Folder) -> str:
        distinctive = _distinctive(caseless(written).split("/"))
        if _common_length(distinctive[::-1], folder.distinctive[::-1]):
            return ""
        if distinctive and distinctive[-1] in self.folder_names:
            return "lies in another folder"
        if folder.trusted:
            return ""
        if self.has_own_images and folder.is_split and roles_clash(self.role, folder.role):
            return "belongs to another split (to allow that, list both folders in data.images)"
        return "lies apart from the other images" if self._nearness(folder) < self.usual_nearness else ""

    def _rank(self, written: str, folder: _Folder) -> tuple[int, ...]:
        if (written, folder) not in self._ranks:
            parts = caseless(written).split("/")
            self._ranks[written, folder] = (
                Path(os.path.normpath(self.near / written)) == folder.path,
                _common_length(_distinctive(parts)[::-1], folder.distinctive[::-1]),
                not roles_clash(self.role, folder.role),
                self._nearness(folder),
                folder.role == self.role,
                _common_length(parts[::-1], folder.parts[::-1]),
                folder.parts[-1] == self.near_parts[-1],
                folder.named_for_images,
            )
        return self._ranks[written, folder]

    def _nearness(self, folder: _Folder) -> int:
        return _common_length(self.near_parts, folder.parts)


def _resolve_collisions(found: list[str | NotFound], written: list[tuple[str, str, str]]) -> None:
    """Different names must not lead to one file: the name that spells it best keeps it."""
    counts = Counter(found)
    claims = defaultdict(list)
    for index, path in enumerate(found):
        if isinstance(path, str) and counts[path] > 1:
            claims[path].append(index)
    for path, indices in claims.items():
        parts = Path(path).parts[::-1]
        names = {index: Path("".join(written[index])).parts[::-1] for index in indices}
        fit = {name: (_common_length(name, parts), _common_length(name[1:], parts[1:])) for name in names.values()}
        winners = [name for name in fit if fit[name] == max(fit.values())]
        for index in indices:
            if winners != [names[index]]:
                found[index] = NotFound(f"{path} would have to serve for several different names")


def _as_uploaded(name: str) -> str:
    """An upload's name has underscores for spaces, and no other punctuation than dots and hyphens."""
    return re.sub(r"[^-\w.]", "", caseless(unquote(name)).replace(" ", "_"))


def _folder_keys(path: str, distinctive: list[str]) -> list[str]:
    """The most exact first."""
    return [path, *("/".join(distinctive[-count:]) for count in (3, 2, 1) if count <= len(distinctive))]


def _distinctive(parts: Sequence[str]) -> list[str]:
    """The folder names that tell files apart; `images` and `labels` do not."""
    return [part for part in parts if part.strip(".") and not is_image_folder(part) and not is_label_folder(part)]


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    """The length of the common start."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
