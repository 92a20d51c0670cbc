"""Nested config dicts, addressed by dotted keys as on the command line."""

import copy
from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]


def lookup(config: Mapping[str, Any], key: str) -> Any:
    """The value or section at a dotted key; None if there is none."""
    found: Any = config
    for part in key.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    return found


def updated(config: Config, changes: Mapping[str, Any]) -> Config:
    """A copy of `config` with the dotted keys of `changes` set."""
    config = copy.deepcopy(config)
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[name] = copy.deepcopy(value)
    return config


def with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """With the dotted keys of `defaults` that it lacks. A section that is switched off by null lacks nothing."""
    for key, value in defaults.items():
        config = updated(config, {key: value}) if lacks(config, key) else config
    return config


def lacks(config: Any, key: str) -> bool:
    name, _, rest = key.partition(".")
    return isinstance(config, dict) and (name not in config or (bool(rest) and lacks(config[name], rest)))


def within(key: str, *sections: str) -> bool:
    """Whether a dotted key is one of `sections` or lies below one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def listed(value: Any) -> list[Any]:
    """The value of a key that takes one item, a list or null."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
