"""Files: where the cache is, a look at a file's start, and writing so that a crash leaves the old or the new one."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from frcnn import terminal
from frcnn.errors import RunError, UserError

Write = Callable[[Path, bytes], None]

LEDGER = ".frcnn-outputs"  # marks a folder of our outputs: see runs/outputs.py
_LONGEST_NAME = 255  # bytes, on all common file systems
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.75, 1.5)  # seconds between attempts on a locked file; a virus scanner soon lets go


class Locked(UserError):
    """Another program holds a file open, which on Windows keeps it from being replaced. `spare` has the new content."""

    spare: Path


def user_cache() -> Path:
    """Where frcnn keeps what it can make again."""
    return platformdirs.user_cache_path("frcnn", appauthor=False, opinion=False)


def head(file: Path, size: int = 4096) -> bytes:
    """Empty for what is not a readable file."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(size)
    return b""


def ledger_entries(folder: Path) -> Iterator[tuple[str, str]]:
    """The name and the checksum of each file that we wrote below it, oldest first."""
    for line in head(folder / LEDGER, -1).splitlines()[1:]:
        with suppress(ValueError, TypeError):  # a full disk may have cut the last line
            name, checksum = json.loads(line)
            yield str(name), str(checksum)


def starts_with(file: Path, start: bytes) -> bool:
    return head(file, len(start)) == start


def json_object(file: Path) -> dict[str, Any]:
    """Empty for any other file."""
    with suppress(OSError, ValueError, RecursionError):
        if starts_with(file, b"{"):
            return json.loads(file.read_bytes())
    return {}


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, *, keep_old_as: Path | None = None, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on the disk. `path` is never absent.

    Without `sync` it is safe from all but a power cut. If `path` stays locked, the file is kept beside it: see Locked.
    """
    partial = _partial(path)
    try:
        with explained_write(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            retry_while_locked(
                lambda: partial.unlink(missing_ok=True)
            )  # a kill may have left it as a link to another file
            with partial.open("xb") as file:
                yield file
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            if keep_old_as and path.exists():
                with suppress(PermissionError):  # it stays an older file, which must not cost the new one
                    _duplicate(newest(path), keep_old_as)
            try:
                retry_while_locked(lambda: partial.replace(path))
            except PermissionError:  # not the folder's fault, in which we have just written
                raise _put_aside(partial, path) from None
            finally:
                if sync:
                    _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def beside_if_locked(path: Path) -> Iterator[None]:
    """For writing a file of a run, which goes on if `path` is locked. Readers ask `newest` for it."""
    kept = None
    try:
        yield
    except Locked as locked:
        kept = locked.spare
        if _spares(path) == [kept]:  # the first time
            terminal.warn(f"another program holds {path} open, so it is saved beside it for now, as {kept.name}.")
    for spare in _spares(path):
        if spare != kept:
            with suppress(OSError):
                spare.unlink()


def newest(path: Path) -> Path:
    """`path`, or what was saved beside it while it was locked."""
    spares = _spares(path)
    with suppress(FileNotFoundError):  # the run has just put the spare in its place
        if spares and not (path.exists() and path.stat().st_mtime_ns > spares[-1].stat().st_mtime_ns):
            return spares[-1]
    return path


def move_spare_into_place(path: Path) -> None:
    """What was saved beside `path`, if that is free by now."""
    if (spare := newest(path)) != path:
        with suppress(OSError), beside_if_locked(path):
            spare.replace(path)


def retry_while_locked(action: Callable[[], object]) -> None:
    """Rename or delete a file that another program may have open for a moment."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            action()
            return
        time.sleep(pause)
    action()


@contextmanager
def explained_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_failure(path, error) from None


def _fitting_name(name: str) -> str:
    """`name` or, if that is too long for a file, its end after a checksum of the whole."""
    encoded = os.fsencode(name)
    if len(encoded) <= _LONGEST_NAME:
        return name
    checksum = hashlib.sha256(encoded).hexdigest()[:12]
    return f"{checksum}-{encoded[-200:].decode(errors='ignore')}"


class UniqueNames:
    """Hands out each name once, also where the file system ignores case; a repeat gets a number, a long name is cut."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def claim(self, name: Path) -> Path:
        unique, number = name.with_name(_fitting_name(name.name)), 1
        while str(unique).casefold() in self._taken:
            number += 1
            unique = name.with_name(_fitting_name(f"{name.stem}-{number}{name.suffix}"))
        self._taken.add(str(unique).casefold())
        return unique


def write_failure(path: Path, error: OSError) -> UserError | RunError:
    cause = f"cannot write {path}: {error.strerror or error}. The files written before are intact."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST):
        return UserError(f"{cause}\nThe folder must be writable: change its permissions, or use another place.")
    if error.errno == errno.ENAMETOOLONG:
        return UserError(f"{cause}\nChoose a shorter name.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(f"{cause}\nThe disk is full, or a quota is reached: free some space, or use another disk.")
    return RunError(f"{cause}\nCheck the disk, or use another one.")


def _partial(path: Path) -> Path:
    return path.with_name("." + _fitting_name(f".{path.name}.partial").removeprefix("."))


def _spares(path: Path) -> list[Path]:
    """The oldest first. They are numbered, since a reader may lock one of them too."""
    pattern = re.compile(rf"{re.escape(path.stem)}\.pending-(\d+){re.escape(path.suffix)}")
    try:
        matches = [match for file in path.parent.iterdir() if (match := pattern.fullmatch(file.name))]
    except OSError:
        return []
    return [path.with_name(match[0]) for match in sorted(matches, key=lambda match: int(match[1]))]


def _put_aside(partial: Path, path: Path) -> Locked:
    taken = [int(spare.name.removesuffix(path.suffix).rpartition("-")[2]) for spare in _spares(path)]
    spare = path.with_name(f"{path.stem}.pending-{max(taken, default=0) + 1}{path.suffix}")
    try:
        partial.replace(spare)
    except PermissionError:  # it is the new file that is held, which still lets it be read
        shutil.copyfile(partial, spare)
    locked = Locked(
        f"{path} cannot be replaced: another program holds it open, or it is read-only.\n"
        f"The new file is {spare.name}, beside it. Close that program, and rename the file or try again."
    )
    locked.spare = spare
    return locked


def _duplicate(source: Path, target: Path) -> None:
    partial = _partial(target)
    partial.unlink(missing_ok=True)
    try:
        try:
            os.link(source, partial)
        except OSError:  # FAT and many network drives have no hard links
            with source.open("rb") as old, partial.open("xb") as copy:
                shutil.copyfileobj(old, copy)
                copy.flush()
                os.fsync(copy.fileno())
        retry_while_locked(lambda: partial.replace(target))
    finally:
        partial.unlink(missing_ok=True)  # renaming does nothing when both names already are the same file


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network drives cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
