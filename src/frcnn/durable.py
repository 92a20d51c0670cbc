"""Writing a file so that a crash or a full disk leaves either the old one or the new one, whole."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from frcnn.errors import RunError, UserError


@contextmanager
def replacing(path: Path, *, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on the disk. `path` is never absent."""
    partial = _partial(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            _duplicate(path, keep_old_as)
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise write_failure(path, error) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def write_failure(path: Path, error: OSError) -> UserError | RunError:
    cause = f"cannot write {path}: {error.strerror or error}. The files written before are intact."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.EEXIST):
        return UserError(f"{cause}\nThe folder must be writable: change its permissions, or use another place.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(f"{cause}\nThe disk is full, or a quota is reached: free some space, or use another disk.")
    return RunError(f"{cause}\nCheck the disk, or use another one.")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _duplicate(source: Path, target: Path) -> None:
    partial = _partial(target)
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError:  # FAT and many network drives have no hard links
        with source.open("rb") as old, replacing(target) as copy:
            shutil.copyfileobj(old, copy)
    else:
        partial.replace(target)
        partial.unlink(missing_ok=True)  # renaming does nothing when both names already are the same file


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network drives cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
