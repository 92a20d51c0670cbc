"""From what the user typed after source= to the files to read, each with a name of its own for its outputs."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from frcnn.addresses import Address
from frcnn.datasets.images import IMAGE_SUFFIXES
from frcnn.errors import UserError
from frcnn.inference.video import VIDEO_SUFFIXES

_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES

LeaveOut = Callable[[Path], set[Path]]  # from a folder that is searched to the files below it that are not wanted


class Source(NamedTuple):
    place: Path | Address | int  # an int is a camera's index
    name: Path  # relative to the folder that holds all the sources

    @property
    def is_video(self) -> bool:
        return not isinstance(self.place, Path) or self.place.suffix.lower() in VIDEO_SUFFIXES


def find_sources(patterns: Sequence[str], *, leave_out: LeaveOut = lambda _: set()) -> list[Source]:
    """Files, folder trees and globs, in order, and then addresses; or one camera."""
    leave_out = functools.cache(leave_out)
    if len(patterns) == 1 and patterns[0].isdecimal() and not Path(patterns[0]).exists():
        return [Source(int(patterns[0]), Path(f"camera{patterns[0]}"))]
    if not patterns:
        raise UserError("the list of sources is empty.\nGive an image, a video, a folder, a glob or an address.")
    local = [pattern for pattern in patterns if "://" not in pattern]
    addresses = [Address(pattern) for pattern in dict.fromkeys(patterns) if "://" in pattern]
    files = _local_sources(local, leave_out) if local else []
    return [*files, *(Source(address, Path(address.file_name)) for address in addresses)]


def _local_sources(patterns: Sequence[str], leave_out: LeaveOut) -> list[Source]:
    files = {os.path.abspath(file): file for pattern in patterns for file in _files(pattern, leave_out)}  # noqa: PTH100
    try:
        root = Path(os.path.commonpath([Path(absolute).parent for absolute in files]))
    except ValueError:
        raise UserError("the sources lie on different drives.\nPredict on one drive at a time.") from None
    return [Source(file, Path(absolute).relative_to(root)) for absolute, file in files.items()]


def _files(pattern: str, leave_out: LeaveOut) -> list[Path]:
    path = Path(pattern)
    if path.is_dir():
        if files := _without(leave_out, path, _walk(path, set())):
            return files
        raise UserError(f"there are no images or videos in {path}.\nThese are read: {' '.join(sorted(_SUFFIXES))}.")
    if path.exists():
        return [path]
    if re.match(r"(rtsp|http)s?:", pattern):  # not shown, since it may hold a password
        raise UserError("the source is not a valid address.\nGive it as text that starts as in rtsp://, not as a Path.")
    if glob.escape(pattern) == pattern:
        raise UserError(
            f"source {path.absolute()} does not exist.\nGive an image, a video, a folder, a glob or a camera's index."
        )
    # Brackets in the name of a folder that exists are part of that name.
    base = next(parent for parent in path.parents if parent.is_dir())
    files = []
    for name in sorted(glob.iglob(str(path.relative_to(base)), root_dir=base, recursive=True)):  # noqa: PTH207
        match = base / name
        files += _without(leave_out, base, _walk(match, set()) if match.is_dir() else [match] * _is_wanted(match))
    if not files:
        raise UserError(f"no image or video matches {pattern}.\n* matches within a folder, and ** across folders.")
    return files


def _without(leave_out: LeaveOut, base: Path, files: Iterable[Path]) -> list[Path]:
    def is_left_out(file: Path) -> bool:
        return any(file in leave_out(base / step) for step in file.relative_to(base).parents)

    return [file for file in files if not is_left_out(file)]


def _walk(folder: Path, above: set[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link may lead back up
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        yield folder  # to be named and skipped like any other input that cannot be read
        return
    for entry in entries:
        if not entry.is_dir():
            yield from [entry] * _is_wanted(entry)
        elif not entry.name.startswith("."):
            yield from _walk(entry, above | {real})


def _is_wanted(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")
