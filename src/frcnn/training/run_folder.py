"""A run's folder: its name, its lock, config.yaml and train.log."""

import errno
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import yaml

from frcnn import console, shell
from frcnn.dotted import Config
from frcnn.durable import replacing
from frcnn.errors import UserError

_LOCK = ".lock"
_RUN_FILES = ("config.yaml", "train.log", "metrics.json", "report.html", "checkpoints", "tensorboard")


def create_folder(runs_dir: Path, label: str) -> Path:
    """A folder that did not exist, even if another process starts in the same second."""
    runs_dir.mkdir(parents=True, exist_ok=True)
    words = re.sub(r"[^\w.]+", "-", label)[:40].strip("-.")
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{words}".rstrip("_")
    for attempt in itertools.count(1):
        folder = runs_dir / (name if attempt == 1 else f"{name}_{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def refuse_if_occupied(run_dir: Path) -> None:
    if taken := [name for name in _RUN_FILES if (run_dir / name).exists()]:
        raise UserError(
            f"run_dir {run_dir} already holds a run ({', '.join(taken)}), and a new one would overwrite it.\n"
            "Choose another run_dir, or go on with that run: ckpt_path=last (auto if it has saved nothing yet)."
        )


@contextmanager
def discarded_if_refused(run_dir: Path) -> Iterator[None]:
    """A new run that is refused before its first step leaves nothing, so the mended command can use the same folder."""
    try:
        yield
    except UserError:
        if not any((run_dir / name).exists() for name in ("checkpoints", "tensorboard")):
            with suppress(OSError):
                for name in ("config.yaml", "train.log", _LOCK):
                    (run_dir / name).unlink(missing_ok=True)
                run_dir.rmdir()
        raise


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """The system drops this lock when its process dies, and forked loader workers do not inherit it."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        file = (run_dir / _LOCK).open("a+b", buffering=0)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise UserError(
            f"cannot write to {run_dir}: {error.strerror}. Nothing in it was changed.\n"
            "Make it writable, or give another run_dir (after copying the run there, to resume it)."
        ) from error
    with file:
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            raise UserError(
                f"{shell.short_path(run_dir)} is in use by another process{_holder(file)}.\n"
                "Wait for it or stop it; or leave out ckpt_path and run_dir to start a new run."
            ) from None
        except OSError as error:
            console.warn(f"{run_dir} cannot be locked ({error.strerror}): see that no other process trains in it.")
        file.truncate(0)
        file.write(str(os.getpid()).encode())
        yield


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        file.seek(1 << 20)  # past the content, which stays readable
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _holder(file: BinaryIO) -> str:
    file.seek(0)
    process = file.read(20)
    return f" (process {int(process)})" if process.isdigit() else ""


def write_config(run_dir: Path, config: Config) -> None:
    header = (
        "# A record of this run's settings. Resuming reads them from the checkpoint: editing this changes nothing.\n"
    )
    with replacing(run_dir / "config.yaml") as file:
        file.write((header + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)).encode())


class Transcript(logging.Handler):
    """Keeps what is said in train.log, including what was said before the run had a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._file: Path | None = None
        self._unwritten: list[str] = []

    def __enter__(self) -> "Transcript":
        console.log.addHandler(self)
        return self

    def __exit__(self, kind: object, failure: BaseException | None, trace: object) -> None:
        if isinstance(failure, Exception):
            console.log.error("error: %s", console.printable(str(failure)))
        console.log.removeHandler(self)

    def keep_in(self, run_dir: Path) -> None:
        self._file = run_dir / "train.log"
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._unwritten.append(self.format(record) + "\n")
        self.flush()

    def flush(self) -> None:
        if self._file is not None and self._unwritten:
            # On a full disk the lines wait; it is the next checkpoint that reports the fault.
            with suppress(OSError), self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._unwritten)
                file.flush()
                self._unwritten.clear()
