"""The user's code in settings: named by `_target_`, or noted under `_object_` if a Python call gave the object.

A saved run's values reach `instantiate` only by way of runs/trust.py.
"""

import functools
import re
import sys
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.errors import HydraException

from frcnn import shell
from frcnn.config.dotted import Config
from frcnn.config.secrets import redacted, revealed
from frcnn.errors import UserError

TARGET, OBJECT = "_target_", "_object_"

T = TypeVar("T")


def is_code(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get(TARGET, value.get(OBJECT)), str)


def is_object(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {OBJECT}


def entries(value: Any) -> Config:
    """Those of a list or mapping that are not switched off by null, by name. One entry may also stand alone."""
    if is_code(value):
        return {"0": value}
    named = value.items() if isinstance(value, dict) else enumerate(value or ())
    return {str(name): entry for name, entry in named if entry is not None}


def named(part: Any) -> Config:
    """The note on an object or a class: its class's name."""
    while isinstance(part, functools.partial):
        part = part.func
    return {OBJECT: getattr(part, "__qualname__", type(part).__qualname__)}


def described(part: Any) -> Config:
    """The note on an object that shows its arguments, as a transform does."""
    if hasattr(part, "__qualname__"):
        return named(part)
    return {OBJECT: re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(part).split()))}


def instantiate(key: str, value: Config, wanted: type[T], *, partial: bool = False) -> T:
    """With `partial`, `value` names a subclass of `wanted`, and the result is a function that calls it."""
    if TARGET not in value:
        raise UserError(
            f"this run needs an object that a Python call gave it as {key}: {value[OBJECT]}.\n"
            f"Pass it again, as `{key.rpartition('.')[2]}=`; or name it with {key}.{TARGET}."
        )
    if str(Path.cwd()) not in sys.path:  # as for `python script.py`, but installed packages come first
        sys.path.append(str(Path.cwd()))
    try:
        part = hydra.utils.instantiate(_literal(revealed(key, value)), _convert_="all", _partial_=partial)
    except HydraException as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise UserError(
            f"{key}: cannot make {value[TARGET]}: {type(cause).__name__}: {redacted(str(cause))}\n"
            "Check its name and arguments. Its module must be installed, on PYTHONPATH or in the working directory."
        ) from error
    fits = isinstance(part.func, type) and issubclass(part.func, wanted) if partial else isinstance(part, wanted)
    if not fits:
        raise UserError(f"{key}: {value[TARGET]} is not a {wanted.__name__}.\nName a class that is derived from that.")
    return part


def _literal(value: Any) -> Any:
    """Settings are resolved already, so a `${` that is left in them is text."""
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return shell.uninterpolated(value) if isinstance(value, str) else value
