"""Optional dependencies, and the command that installs them."""

import importlib
import importlib.metadata
import sys
from types import ModuleType

from frcnn import shell
from frcnn.errors import UserError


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
