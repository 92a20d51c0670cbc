"""A saved run may be a stranger's. Its code, loggers and cache folder are used only if this user has named them.

A run signs those settings in its config.yaml, with a key that stays in the user's home. So its folder can move.
"""

import hmac
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from frcnn import shell, terminal
from frcnn.config.code import entries, is_code, is_object
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, lookup
from frcnn.config.keys import CODE_KEYS, is_identity
from frcnn.config.rules import KNOWN_LOGGERS
from frcnn.config.secrets import is_typed, redacted, unset_variables
from frcnn.errors import UserError
from frcnn.files import head

_GUARDED_KEYS = (*CODE_KEYS, "cache.dir", "cache.max_gb")
_LOCAL_LOGGERS: list[tuple[str, str, Config]] = [("logger", "tensorboard", {}), ("logger", "csv", {})]
_KEY_BYTES = 32


def signature_line(config: Config) -> str:
    """For config.yaml. All that `config` names has come from the user, or has passed `substitutes`."""
    values = {key: lookup(config, key) for key in _GUARDED_KEYS}
    signatures = [_signature(key, value) for key, value in values.items() if not _is_harmless(key, value)]
    return f"# Signed for the user who ran it: {' '.join(filter(None, signatures))}\n"


def substitutes(saved: Config, given: Config, checkpoint: Path) -> Config:
    """What a resumed run gets for the saved values that it cannot use. A UserError if it needs one of them."""
    instead = {}
    for key in _GUARDED_KEYS:
        value, own = lookup(saved, key), lookup(given, key)
        if value == own or not (refusal := _refusal(checkpoint, key, value, typed_as=key)):
            continue
        cause, remedy = refusal
        if is_identity(key):
            raise UserError(f"{cause}\nThe run needs it. {remedy}")
        terminal.warn(f"{cause} The run goes on without it. {remedy}")
        instead[key] = own
    return instead


def check_backbone(checkpoint: Path, backbone: Config) -> None:
    """For the commands that only load a model."""
    if refusal := _refusal(checkpoint, "model.backbone", backbone, typed_as="backbone"):
        raise UserError("\nThe model needs it. ".join(refusal))


def _refusal(checkpoint: Path, key: str, value: Any, *, typed_as: str) -> tuple[str, str] | None:
    """Cause and remedy, if the saved value cannot be used."""
    if _is_harmless(key, value):
        return None
    name, unset, keys = shell.short_path(checkpoint), unset_variables(value), _overrides(typed_as, value)
    lacks_credential = any(map(is_typed, unset))
    fill_in = ", with your value in place of ***" if lacks_credential else ""
    if not _is_signed(checkpoint, key, value):
        cause = f"{name} sets {key}, which you have not named on this machine, and a checkpoint's word is not enough."
        return cause, f"If you trust it{fill_in}, add {keys}"
    if lacks_credential:
        return f"{name} holds no credential that was typed into {key}.", f"To give it again{fill_in}, add {keys}"
    if unset:
        return f"{key} needs the environment variable {unset[0]}.", f"Set that, and add {keys}"
    if key in CODE_KEYS:
        terminal.say(f"As you named it for this run: {keys}")
    return None


def _is_harmless(key: str, value: Any) -> bool:
    """Notes on objects name nothing to import, and two loggers only write into the run's folder."""
    if key not in CODE_KEYS or not isinstance(value, dict | list):
        return key in CODE_KEYS or value in (None, lookup(composed("train")[0], key))
    return all(is_object(each) or (key, name, each) in _LOCAL_LOGGERS for name, each in entries(value).items())


def _overrides(key: str, value: Any) -> str:
    """The keys to paste."""

    def leaves(key: str, value: Any) -> list[str]:
        if isinstance(value, dict) and value:
            return [word for name, item in value.items() for word in leaves(f"{key}.{name}", item)]
        return [shell.override(key, redacted(value) if isinstance(value, str) else value)]

    if key != "logger":
        return shell.join(*leaves(key, value))
    named = entries(value)
    known = [name for name, each in named.items() if name in KNOWN_LOGGERS and not is_code(each)]
    arguments = [word for name, each in named.items() if each for word in leaves(f"logger.{name}", each)]
    return shell.join(shell.override("logger", known), *arguments)


def _is_signed(checkpoint: Path, key: str, value: Any) -> bool:
    folder, signature = checkpoint.absolute().parent, _signature(key, value)
    record = head(folder.parent / "config.yaml", 1 << 20) if folder.name == "checkpoints" else b""
    return signature is not None and signature.encode() in record


def _signature(key: str, value: Any) -> str | None:
    """None where the user's home cannot be written: the keys are then asked for again."""
    file = platformdirs.user_state_path("frcnn", appauthor=False) / "signing-key"
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as new:
            new.write(os.urandom(_KEY_BYTES))
    if len(secret := head(file)) != _KEY_BYTES:
        return None
    return hmac.new(secret, json.dumps([key, value], default=repr).encode(), "sha256").hexdigest()[:32]
