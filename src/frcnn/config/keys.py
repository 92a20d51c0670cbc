"""What follows from the declarations in settings.py, for code that handles keys by their dotted names."""

import inspect
from collections.abc import Mapping
from typing import Any

from frcnn.config.dotted import Config, updated, within
from frcnn.config.rules import Rule
from frcnn.config.secrets import concealed
from frcnn.config.settings import SETTINGS, Key, Kind, Section, TrainSettings


def declared(settings: type[Section]) -> dict[str, Key]:
    """Keys and sections."""
    keys = {}
    for name, key in inspect.getmembers(settings, lambda member: isinstance(member, Key)):
        keys[name] = key
        if key.section is not None:
            keys |= {f"{name}.{inner}": each for inner, each in declared(key.section).items()}
    return keys


def rules_of(command: str) -> dict[str, Rule]:
    return {name: key.rule for name, key in declared(SETTINGS[command]).items() if key.rule is not None}


def optional_keys(command: str) -> list[str]:
    """Those that may be set although conf/ does not list them."""
    return [name for name, key in declared(SETTINGS[command]).items() if key.is_optional]


def kind_of(name: str) -> Kind:
    while name:
        key = _TRAINING_KEYS.get(name)
        if key is not None and key.kind is not None:
            return key.kind
        name = name.rpartition(".")[0]
    return Kind.IDENTITY


def is_identity(name: str) -> bool:
    return kind_of(name) in (Kind.IDENTITY, Kind.FIXED)


_TRAINING_KEYS = declared(TrainSettings)
_RULES = rules_of("train")
LENGTH_KEYS = tuple(name for name in _RULES if kind_of(name) is Kind.LENGTH)
CODE_KEYS = tuple(name for name, rule in _RULES.items() if rule.names_code)
PATH_KEYS = tuple(name for name, rule in _RULES.items() if rule.is_path and kind_of(name) is not Kind.COMMAND)
DATA_PATH_KEYS = tuple(name for name in PATH_KEYS if within(name, "data"))
_MAPPING_KEYS = {name for command in SETTINGS for name, rule in rules_of(command).items() if rule.takes_mapping}


def flatten(config: Mapping[str, Any], prefix: str = "") -> Config:
    """Each key's value, by its dotted name."""
    flat: Config = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value and f"{prefix}{key}" not in _MAPPING_KEYS:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_free_text(name: str) -> bool:
    """Whether its value may hold a secret. The others are numbers, fixed words and paths, which say what a run is."""
    return within(name, *CODE_KEYS, "backbone", "data.download")


def without_credentials(config: Config, *, remember: bool) -> Config:
    free_text = {key: value for key, value in flatten(config).items() if is_free_text(key)}
    return updated(config, {key: concealed(key, value, remember=remember) for key, value in free_text.items()})


def whole_key(name: str) -> str:
    """`callbacks.mine.patience` is a part of the value of `callbacks`."""
    return next((key for key in _MAPPING_KEYS if within(name, key)), name)
