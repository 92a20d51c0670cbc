"""A run's folder: its name, its lock, config.yaml and train.log, and following it when it is moved."""

import errno
import itertools
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import yaml

from frcnn import shell, terminal
from frcnn.config.secrets import redacted
from frcnn.config.settings import TrainSettings
from frcnn.errors import UserError
from frcnn.files import beside_if_locked, explained_write, head, json_object, starts_with, write_file
from frcnn.model.tensor_file import peek
from frcnn.runs.checkpoint import CHECKPOINTS
from frcnn.runs.outputs import Guard
from frcnn.runs.trust import signature_line

_LOCK = ".lock"
_CONFIG_HEADER = (
    b"# A record of this run's settings. Resuming reads them from the checkpoint: editing this changes nothing.\n"
)
_PAGE = re.compile(rb"<!doctype html>.*img-src data:.*\nbody \{ font: 15px/1.5 system-ui", re.DOTALL)
_METRICS_FIELDS = {"AP", "AP50", "AP_small", "AR_large", "objects", "per_class"}
_LOG_LINE = re.compile(rb"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d Run folder: ", re.MULTILINE)
_FOLDERS = ("checkpoints", "tensorboard")
# The files beside those folders, each with the way to tell it from a user's file of that name.
_FILES: dict[str, Callable[[Path], bool]] = {
    "config.yaml": lambda file: starts_with(file, _CONFIG_HEADER),
    "train.log": lambda file: _LOG_LINE.search(head(file, 1 << 20)) is not None,
    "metrics.json": lambda file: json_object(file).keys() >= _METRICS_FIELDS,
    "report.html": lambda file: _PAGE.match(head(file)) is not None,
}
_held: list[os.stat_result] = []  # the lock files of this process
IN_TRAINING = "This was raised after training had begun."  # a note on an exception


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
    taken = [name for name, is_ours in _FILES.items() if is_ours(run_dir / name)]
    taken += [name for name in _FOLDERS if (run_dir / name).exists()]
    if taken:
        raise UserError(
            f"run_dir {run_dir} already holds a run ({', '.join(taken)}), and a new one would overwrite it.\n"
            "Choose another run_dir, or go on with that run: ckpt_path=last (auto if it has saved nothing yet)."
        )


def claim(run_dir: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse if a run in this folder would replace a file of the user's. This changes nothing on the disk."""
    guard = Guard(overwrite=overwrite, key="run_dir")
    guard.add_inputs(inputs)
    for name in _FILES:
        guard.check(run_dir / name, _is_ours)
    for file in (run_dir / "checkpoints" / name for name in CHECKPOINTS):
        if (content := peek(file)) and "frcnn" not in content:  # one that cannot be read counts as ours, damaged
            guard.check(file, lambda _: False)


def take_over(run_dir: Path, settings: TrainSettings) -> None:
    """Write config.yaml, and remove what `claim` has allowed to be replaced, so that it cannot hold up a resume."""
    for file in (run_dir / name for name in _FILES):
        if settings.overwrite and (file.is_symlink() or (file.exists() and not _is_ours(file))):
            file.unlink()
    write_config(run_dir, settings)


def write_config(run_dir: Path, settings: TrainSettings) -> None:
    text = yaml.safe_dump(settings.plain, sort_keys=False, allow_unicode=True)
    with beside_if_locked(run_dir / "config.yaml"):
        write_file(run_dir / "config.yaml", _CONFIG_HEADER + (signature_line(settings.plain) + text).encode())


def has_config(folder: Path) -> bool:
    return starts_with(folder / "config.yaml", _CONFIG_HEADER)


def _is_ours(file: Path) -> bool:
    status = file.stat()
    with suppress(OSError):  # a shell or a scheduler may send this very command's output to train.log
        if file.name == "train.log" and os.path.samestat(status, os.fstat(1)):
            return True
    return status.st_size == 0 or _FILES[file.name](file)  # a full disk can leave the log empty


def existing_names(run_dir: Path | None) -> set[str]:
    """Which of the names that a start creates are there already; "." is the folder itself."""
    return {name for name in (".", *_FILES, _LOCK) if run_dir is not None and (run_dir / name).exists()}


@contextmanager
def discarded_if_refused(run_dir: Path, *, keep: set[str]) -> Iterator[None]:
    """A new run that is refused before its first step leaves nothing, so the mended command can use the same folder."""
    try:
        yield
    except UserError as refusal:
        has_begun = IN_TRAINING in getattr(refusal, "__notes__", ())
        if not has_begun and not any((run_dir / name).exists() for name in _FOLDERS):
            with suppress(OSError):
                for name in {"config.yaml", "train.log", _LOCK} - keep:
                    (run_dir / name).unlink(missing_ok=True)
                if "." not in keep:
                    run_dir.rmdir()
        raise


@contextmanager
def locked(run_dir: Path, *, overwrite: bool = False) -> Iterator[None]:
    """The system drops this lock when its process dies, and forked loader workers do not inherit it."""
    # Not in `claim`: once the lock is held, reading its file would release it.
    Guard(overwrite=overwrite, key="run_dir").check(run_dir / _LOCK, lambda file: (head(file) or b"0").isdigit())
    if (run_dir / _LOCK).is_symlink():
        (run_dir / _LOCK).unlink()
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
            terminal.warn(f"{run_dir} cannot be locked ({error.strerror}): see that no other process trains in it.")
        file.truncate(0)
        file.write(str(os.getpid()).encode())
        _held.append(status := os.fstat(file.fileno()))
        try:
            yield
        finally:
            _held.remove(status)


def is_in_use(run_dir: Path) -> bool:
    """Whether a process holds the folder's lock. Asking does not take it; Windows has no way to ask."""
    file = run_dir / _LOCK
    with suppress(OSError):
        if any(os.path.samestat(file.stat(), own) for own in _held):  # opening our own would release it
            return True
        if sys.platform != "win32" and file.is_file():
            with file.open("rb") as lock:
                try:
                    os.lockf(lock.fileno(), os.F_TEST, 0)
                except (BlockingIOError, PermissionError):
                    return True
    return False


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


class Transcript(logging.Handler):
    """Keeps what is said in train.log, including what was said before the run had a folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._file: BinaryIO | None = None
        self._unwritten = bytearray()

    def __enter__(self) -> "Transcript":
        terminal.log.addHandler(self)
        return self

    def __exit__(self, kind: object, failure: BaseException | None, trace: object) -> None:
        if isinstance(failure, Exception):
            terminal.log.error("error: %s", terminal.printable(str(failure)))
        terminal.log.removeHandler(self)
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            self._file = None

    def keep_in(self, run_dir: Path) -> None:
        with suppress(OSError):
            self._file = (run_dir / "train.log").open("ab", buffering=0)  # open, it follows a folder that is renamed
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._unwritten += (redacted(self.format(record)) + "\n").encode(errors="backslashreplace")
        self.flush()

    def flush(self) -> None:
        if self._file is not None and self._unwritten:
            with suppress(OSError):  # on a full disk the lines wait; it is the next checkpoint that reports the fault
                del self._unwritten[: self._file.write(self._unwritten)]


class MovingFolder:
    """Follows a run's folder when the user renames or moves it in mid-run."""

    def __init__(self, path: Path) -> None:
        self._path = self._announced = path
        self._handle: int | None = None
        self._lock = threading.RLock()  # loggers write from threads of their own

    def __enter__(self) -> "MovingFolder":
        self._hold()
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    @property
    def path(self) -> Path:
        """Where the folder is now or, if it is lost, where it was last seen."""
        with self._lock:
            self._path = next(filter(self._is_at, self._places()), self._path)
            return self._path

    def for_saving(self) -> Path:
        """Like `path`, but a change is announced, and a lost folder is made anew."""
        with self._lock:
            if self._handle is not None and not self._is_at(self.path):
                with explained_write(self._path):
                    if self._path.exists() and not self._path.is_symlink():  # another run may have taken the name
                        self._path = create_folder(self._path.parent, self._path.name)
                    self._path.mkdir(parents=True, exist_ok=True)
                self._hold()
                place = shell.short_path(self._path)
                terminal.warn(f"the run's folder is gone, with its checkpoints. Saving in {place}.")
            elif self._path != self._announced:
                terminal.say(f"The run's folder is now {shell.short_path(self._path)}.")
            self._announced = self._path
            return self._path

    def _hold(self) -> None:
        self._release()
        with suppress(OSError):  # Windows opens no folder, but neither does it rename one with open files
            self._handle = os.open(self._path, os.O_RDONLY)

    def _release(self) -> None:
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None

    def _places(self) -> Iterator[Path]:
        if self._handle is not None:
            yield self._path
            with suppress(OSError):
                yield Path(f"/proc/self/fd/{self._handle}").readlink()
            with suppress(OSError):  # without /proc, or when another machine has renamed it
                yield from self._path.parent.iterdir()

    def _is_at(self, place: Path) -> bool:
        try:
            return self._handle is not None and os.path.samestat(os.fstat(self._handle), place.stat())
        except OSError:
            return False
