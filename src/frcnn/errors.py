"""The failures that we explain instead of showing a traceback, missing dependencies among them."""

import errno
import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from signal import Signals
from types import ModuleType

from frcnn import shell

# System errors that a path on the command line causes, with their remedies. Any other is the machine's fault.
_PATH_REMEDIES = {
    errno.EACCES: "Change its permissions, or choose another place.",
    errno.EPERM: "Change its permissions, or choose another place.",
    errno.EROFS: "Choose a place that can be written to.",
    errno.EEXIST: "A file is in the way: move it, or choose another name.",
    errno.ENOTDIR: "A file is in the way: move it, or choose another name.",
    errno.EISDIR: "Give the name of a file.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ENOENT: "Check the path.",
}


class UserError(Exception):
    """The user's input is at fault (exit status 2). The message gives cause, place and remedy in a few lines."""


class RunError(Exception):
    """The run cannot go on, through no fault of the input (exit status 1): a full disk, a dead worker."""


class Stopped(BaseException):
    """Takes a run out of Lightning's loop. Not a KeyboardInterrupt, at which Lightning would exit the process."""

    def __init__(self, signal: int | None, *, saved: bool = True, after_batch: bool = False) -> None:
        """Without a signal, it is trainer.max_time."""
        super().__init__(signal)
        self.signal, self.saved, self.after_batch = signal, saved, after_batch


class Interrupted(KeyboardInterrupt):
    """A signal has stopped a run (exit status 128 + N)."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal

    def __str__(self) -> str:
        return f"the run was stopped by {Signals(self.signal).name}"


def explained(error: OSError) -> UserError | RunError:
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.filename and error.errno in _PATH_REMEDIES:
        return UserError(f"{cause}.\n{_PATH_REMEDIES[error.errno]}")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(f"{cause}.\nFree some space, or write to another disk.")
    return RunError(cause)


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def import_extra(module: str, *, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # The packages by name, because that works wherever frcnn itself was installed from.
        requirements = [line.partition(";") for line in importlib.metadata.requires("frcnn") or []]
        packages = [package.strip() for package, _, marker in requirements if f"'{extra}'" in marker.replace('"', "'")]
        install = shell.join(sys.executable, "-m", "pip", "install", *packages)
        raise UserError(
            f"this needs {module}, from the extra frcnn[{extra}], which cannot be imported ({error}).\n"
            f"Install it with: {install}"
        ) from None


def require_torchvision() -> None:
    """Importing it is what fails when it was built for another PyTorch."""
    try:
        import torchvision  # noqa: F401
    except Exception as error:
        try:
            found = f"torchvision {importlib.metadata.version('torchvision')}"
        except importlib.metadata.PackageNotFoundError:
            found = "torchvision"
        install = shell.join(sys.executable, "-m", "pip", "install", "--force-reinstall", "torch", "torchvision")
        raise UserError(
            f"{found} does not work with torch {sys.modules['torch'].__version__}: {first_line(error)}\n"
            f"Install the two together, from one source: {install}"
        ) from error


@contextmanager
def explained_torchvision() -> Iterator[None]:
    try:
        yield
    except (ImportError, RuntimeError, AttributeError):
        if "torch" in sys.modules and "torchvision" not in sys.modules:  # perhaps because importing it failed
            require_torchvision()
        raise
