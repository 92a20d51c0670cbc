"""Follows a run's folder when the user renames or moves it in mid-run."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from frcnn import shell, terminal
from frcnn.files import explained_write
from frcnn.runs.folder import create_folder


class MovingFolder:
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
