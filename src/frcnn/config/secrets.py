"""Settings hold no secret, so whatever stores or prints them is safe.

A value from `${oc.env:NAME}` stays that reference. A credential that is typed in moves to a variable of this process,
and becomes a reference too. `revealed` gives the real values to the code that needs them.
"""

import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from frcnn.addresses import MASK, masked
from frcnn.errors import UserError

_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_TYPED = "FRCNN_SECRET_"  # starts the variables that hold typed credentials, which ranks and a sweep's jobs inherit
_SECRET_KEY = re.compile(r"(?i)(password|secret|token|api_?key)$")
_DISTINCTIVE = 8  # characters, from which a value does not occur in another text by chance
_revealed: set[str] = set()


def with_references(config: DictConfig | ListConfig, key: str, keeps: Callable[[str], bool]) -> Any:
    """The plain, resolved value of `key`. Where it `keeps` a key, what comes from the environment stays a reference."""
    unresolved = OmegaConf.to_container(config)
    names = set(re.findall(r"oc\.env:\s*(\w+)", str(unresolved)))

    def stored(key: str, raw: Any, value: Any) -> Any:
        if isinstance(value, dict):
            raws = raw if isinstance(raw, dict) else dict.fromkeys(value, raw)
            return {name: stored(f"{key}.{name}".lstrip("."), raws[name], item) for name, item in value.items()}
        if isinstance(value, list):
            return [stored(key, raw[at] if isinstance(raw, list) else raw, item) for at, item in enumerate(value)]
        if not isinstance(value, str) or raw == value or not keeps(key):
            return value
        return _referring(value, {name for name in names if name in raw or _is_distinctive(name)})  # or by another key

    return stored(key, unresolved, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def concealed(key: str, value: Any, *, remember: bool) -> Any:
    """With references in place of credentials. Without `remember`, the credentials are dropped."""

    def conceal(key: str, text: str) -> str:
        if not _is_secret(key, text):
            return text
        name = _TYPED + hashlib.sha256(f"{key}={_shown(text)}".encode(errors="replace")).hexdigest()[:8].upper()
        if remember:
            os.environ[name] = revealed(key, text)
        return _reference(name)

    return _map_texts(conceal, key, value)


def revealed(key: str, value: Any) -> Any:
    """With the real values, which `redacted` keeps out of messages from now on."""
    if unset := unset_variables(value):
        raise UserError(f"{key} needs the environment variable {unset[0]}.\nSet it, or give the key again.")
    _revealed.update(_REFERENCE.findall(str(value)))
    return _map_texts(lambda _, text: _REFERENCE.sub(lambda found: os.environ[found[1]], text), key, value)


def unset_variables(value: Any) -> list[str]:
    return [name for name in _REFERENCE.findall(str(value)) if name not in os.environ]


def is_typed(variable: str) -> bool:
    return variable.startswith(_TYPED)


def redacted(text: str) -> str:
    """A message without secrets: a library's error may repeat its arguments. The user's own references stay."""

    def shown(found: re.Match[str]) -> str:
        return _shown(os.environ.get(found[1], "")) if is_typed(found[1]) else found[0]

    text = _REFERENCE.sub(shown, _referring(text, set(filter(_is_distinctive, _revealed))))
    return masked(text) if _is_secret("", text) else text


def _is_secret(key: str, text: str) -> bool:
    if _SECRET_KEY.search(key):
        return bool(text) and not _REFERENCE.search(text)
    # A reference may stand for the host, or for the password or a query's value.
    text = re.sub(rf"[^/:@\s]*:{_REFERENCE.pattern}@", "", text)
    return all(masked(each) != each for each in (_REFERENCE.sub("x", text), _REFERENCE.sub(MASK, text)))


def _shown(secret: str) -> str:
    return masked(secret) if masked(secret) != secret else MASK


def _is_distinctive(name: str) -> bool:
    return len(os.environ.get(name, "")) >= _DISTINCTIVE


def _reference(name: str) -> str:
    return f"${{oc.env:{name}}}"


def _referring(text: str, names: set[str]) -> str:
    """`text` with a reference in place of each of these variables' values."""
    by_value = {value: name for name in sorted(names) if (value := os.environ.get(name))}
    values = "|".join(map(re.escape, sorted(by_value, key=len, reverse=True)))
    return re.sub(values, lambda found: _reference(by_value[found[0]]), text) if values else text


def _map_texts(change: Callable[[str, str], str], key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_texts(change, f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, f"{key}.{at}", item) for at, item in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value
