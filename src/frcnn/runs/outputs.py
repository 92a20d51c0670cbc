"""The one rule for all that we write: replace only what frcnn wrote, and never an input or a resumable checkpoint."""

import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from frcnn import shell
from frcnn.config.settings import FindsRun, WritesOut
from frcnn.errors import RunError, UserError
from frcnn.files import LEDGER, explained_write, ledger_entries, replacing, starts_with, write_file
from frcnn.runs.checkpoint import is_resumable

_LEDGER_HEADER = b"# The files that frcnn wrote here, with their checksums. It replaces no others.\n"
_GROWING = "growing"  # in place of the checksum of a file that is still being written


class Guard:
    """Refuses what is in a command's way. `key` is the setting that chose the place."""

    def __init__(self, *, overwrite: bool, key: str = "out") -> None:
        self._overwrite, self._key = overwrite, key
        self._inputs: set[tuple[int, int]] = set()
        self._unread_inputs: list[Iterable[Path]] = []

    def add_inputs(self, paths: Iterable[Path]) -> None:
        """Files, or folders of labels. They are only looked at once something is in the way."""
        self._unread_inputs.append(paths)

    def check(self, file: Path, is_ours: Callable[[Path], bool], *, why: str = "frcnn did not write it") -> None:
        """Raise a UserError unless `file` may be written."""
        if not os.path.lexists(file):
            holder = next(parent for parent in file.absolute().parents if os.path.lexists(parent))
            if not holder.is_dir():
                raise UserError(f"{shell.short_path(holder)} is not a folder.\nA file is in the way: {self._remedy}.")
            return
        name = shell.short_path(file)
        if file.is_dir():
            raise UserError(f"{name} is a folder, where a file is to be written.\nTo go on, {self._remedy}.")
        is_input = self._is_input(file)
        if not is_input and file.is_file() and not file.is_symlink() and is_ours(file):
            return
        if is_resumable(file):
            raise UserError(
                f"writing {name} would overwrite a checkpoint that a run can resume from.\nChoose another {self._key}."
            )
        if is_input:
            raise UserError(f"the input {name} lies where the output would be written.\nChoose another {self._key}.")
        if not self._overwrite:
            raise UserError(
                f"{name} is in the way: {why}.\nTo keep it, {self._remedy}; to replace it, add overwrite=true."
            )
        if self._is_input(file.parent) and file.suffix != ".html":
            raise UserError(f"{name} lies among the input's labels, and may be one.\nChoose another {self._key}.")

    @property
    def _remedy(self) -> str:
        return f"move it or choose another {self._key}"

    def _is_input(self, path: Path) -> bool:
        while self._unread_inputs:
            self._inputs.update(filter(None, map(_identity, self._unread_inputs.pop())))
        return _identity(path) in self._inputs


class OutputFolder:
    """A command's `out`. A hidden ledger tells our files in it from the user's, which include those that they edited.

    Claim every file before the work starts. Then each is written whole or not at all.
    """

    def __init__(self, path: Path, *, overwrite: bool = False, key: str = "out") -> None:
        self.path = path
        self.guard = Guard(overwrite=overwrite, key=key)
        self._is_open = False

    def claim(self, *files: Path) -> None:
        """Refuse if one of these may not be written. This changes nothing on the disk."""
        self.guard.check(self.path / LEDGER, _is_ledger)
        for file in files:
            self.guard.check(file, self.wrote, why="frcnn did not write it, or it was changed since")

    def claim_empty(self, folder: Path, *, why: str) -> list[Path]:
        """Like `claim`, for a folder in which even our own files are in the way. Returns those that are there."""
        self.claim(folder / LEDGER)
        files = sorted(file for file in folder.rglob("*") if not file.is_dir())
        for file in files:
            self.guard.check(file, lambda _: False, why=why)
        return files

    def wrote(self, file: Path) -> bool:
        known = self._checksums.get(self._name(file))
        if not known or not file.is_file():
            return False
        if _GROWING in known:
            return True
        checksum = _checksum(file)
        if checksum in known:
            known.intersection_update({checksum})
        return checksum in known

    def listed(self) -> list[Path]:
        """The files that frcnn once wrote here; `wrote` tells whether one is still the same."""
        return [self.path / name for name in self._checksums]

    def open(self) -> None:
        """Make the folder and its ledger. Writing does so too; call this to learn earlier that it cannot be done."""
        if not self._is_open:
            self.claim()
            kept = {name: known for name, known in self._checksums.items() if (self.path / name).exists()}
            lines = (_entry(name, checksum) for name, known in kept.items() for checksum in sorted(known))
            write_file(self.path / LEDGER, _LEDGER_HEADER + b"".join(lines))
            self._is_open = True

    def write(self, file: Path, content: bytes) -> None:
        with self.writing(file) as stream:
            stream.write(content)

    def write_json(self, name: str, content: object) -> None:
        self.write(self.path / name, json.dumps(content, indent=2).encode() + b"\n")

    @contextmanager
    def writing(self, file: Path) -> Iterator[BinaryIO]:
        self.claim(file)
        self.open()
        # Sub-folders hold a file for each picture, and waiting for the disk would take longer than detecting.
        with replacing(file, sync=file.parent == self.path) as stream:
            yield stream
            stream.flush()
            self._record(file, _checksum(Path(stream.name)))  # first, so that a kill leaves no file unlisted

    @contextmanager
    def lines(self, file: Path) -> Iterator[Callable[[str], None]]:
        """For a file that is read while it grows. Yields the function that adds a line, whole or not at all."""
        self.write(file, b"")
        self._record(file, _GROWING)

        def add(line: str) -> None:
            size = file.stat().st_size
            with explained_write(file):
                try:
                    with file.open("ab") as stream:
                        stream.write(line.encode() + b"\n")
                except OSError:
                    os.truncate(file, size)
                    raise

        try:
            yield add
        finally:
            with suppress(OSError, RunError):  # on a full disk it stays listed as growing
                self._record(file, _checksum(file))

    def remove(self, file: Path) -> None:
        """Delete an outdated file if it is ours. One that is the user's, or an input, stays."""
        if self.wrote(file) and not file.is_symlink():
            with suppress(UserError):
                self.claim(file)
                file.unlink()

    @cached_property
    def _checksums(self) -> dict[str, set[str]]:
        """By name. A kill may have come between listing a file and replacing it, so earlier checksums count too."""
        checksums: dict[str, set[str]] = defaultdict(set)
        if not _is_ledger(self.path / LEDGER):
            return checksums
        for name, checksum in ledger_entries(self.path):
            checksums[name] = checksums[name] - {_GROWING} | {checksum}
        return checksums

    def _record(self, file: Path, checksum: str) -> None:
        name = self._name(file)
        with explained_write(file), (self.path / LEDGER).open("ab") as ledger:
            ledger.write(_entry(name, checksum))
        self._checksums[name] = self._checksums[name] - {_GROWING} | {checksum}

    def _name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()


def _is_ledger(file: Path) -> bool:
    return starts_with(file, _LEDGER_HEADER)


def _entry(name: str, checksum: str) -> bytes:
    return json.dumps([name, checksum]).encode() + b"\n"


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every spelling of a path, and for links to it."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def output_folder(settings: WritesOut, name: str) -> OutputFolder:
    """`out`, or else the first of runs/NAME, runs/NAME-2, ... that is free."""
    if settings.out is None:
        assert isinstance(settings, FindsRun), "only a command with runs_dir may leave `out` open"
        names = (f"{name}-{count}" if count > 1 else name for count in itertools.count(1))
        out = next(folder for each in names if not os.path.lexists(folder := Path(settings.runs_dir, each)))
    else:
        out = Path(settings.out)
    is_run = (out / "checkpoints").is_dir() and (out / "config.yaml").is_file()
    if is_run and name != "predict" and not settings.overwrite:
        raise UserError(
            f"out={out} is a run's folder, whose own report and scores must stay.\n"
            f"Use a folder of its own, such as {shell.argument('out', out / name)}"
        )
    return OutputFolder(out, overwrite=settings.overwrite)


def output_file(out: str | None, usual: Path) -> Path:
    """`out`, which may also name the folder for a file with the usual name."""
    if out is None:
        return usual
    return Path(out, usual.name) if Path(out).is_dir() or out.endswith(("/", "\\")) else Path(out)
