"""Splits a command's arguments into Hydra's flags and overrides, forgiving what has only one meaning."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from frcnn import shell
from frcnn.cli.arguments import for_hydra
from frcnn.config.composing import as_run_key, is_group, picks_runs
from frcnn.config.rules import Rule
from frcnn.errors import UserError
from frcnn.shell import key_of

_SHORT_FLAGS = {"-m": "--multirun", "-c": "--cfg", "-p": "--package", "-i": "--info", "-r": "--run"}
_SHORT_FLAGS |= {"-cp": "--config-path", "-cd": "--config-dir", "-cn": "--config-name"}
_SWITCHES = ("--multirun", "--run", "--resolve", "--hydra-help")
_FOLDER_FLAGS = ("--config-path", "--config-dir")
_VALUE_FLAGS = {"--cfg": "job", "--info": "all", "--package": None, "--config-name": None} | dict.fromkeys(
    _FOLDER_FLAGS
)


@dataclass(frozen=True)
class CommandLine:
    flags: dict[str, str | None]
    overrides: list[str]

    @property
    def is_sweep(self) -> bool:
        return "--multirun" in self.flags

    def flag_words(self) -> list[str]:
        return [flag if value is None else f"{flag}={value}" for flag, value in self.flags.items()]


def read_command_line(
    name: str, arguments: list[str], rules: Mapping[str, Rule], own_keys: Collection[str]
) -> CommandLine:
    """`own_keys` are those of the command's own file in conf/."""
    flags, settings = _split(name, arguments)
    sweeping = "--multirun" in flags or "hydra.mode=MULTIRUN" in settings
    flags |= {"--multirun": None} if sweeping else {}
    overrides = [for_hydra(setting, rules, sweeping=sweeping) for setting in settings if setting != "experiment=null"]
    if picks_runs(name):
        overrides = [_as_run_key(override, own_keys) for override in overrides]
    return CommandLine(flags, [_without_plus(override) for override in overrides])


def _split(name: str, arguments: list[str]) -> tuple[dict[str, str | None], list[str]]:
    flags: dict[str, str | None] = {}
    settings = []
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        flag = _SHORT_FLAGS.get(flag, flag)
        if flag in _SWITCHES and not equals:
            flags[flag] = None
        elif flag in _VALUE_FLAGS:
            if not equals and rest and not rest[0].startswith("-") and (flag in _FOLDER_FLAGS or "=" not in rest[0]):
                value = rest.pop(0)
            if not (given := value or _VALUE_FLAGS[flag]):
                raise UserError(f"{flag} needs a value.\n`frcnn {name} --hydra-help` lists Hydra's flags.")
            flags[flag] = str(Path(given).expanduser().absolute()) if flag in _FOLDER_FLAGS else given
        elif word.startswith("-"):
            value = value or (rest[0] if rest and "=" not in rest[0] and not rest[0].startswith("--") else "VALUE")
            raise UserError(
                f"{flag} is not a flag of `frcnn {name}`.\nSettings are written KEY=VALUE, without dashes, as in "
                f"{flag.lstrip('-').replace('-', '_')}={value}; `frcnn {name} --help` lists the keys."
            )
        elif (equals and flag.strip("+~ ")) or (word.startswith("~") and not word.startswith("~/")):
            settings.append(word)
        else:
            joined = shell.join(f"{settings[-1]} {word}") if settings else None
            hint = f"If it belongs to the value before it, quote the two: {joined}\n" if joined and not equals else ""
            raise UserError(f"'{word}' is not of the form KEY=VALUE.\n{hint}`frcnn {name} --help` lists the keys.")
    if sum(flag in flags for flag in ("--multirun", "--run", "--cfg", "--info")) > 1:
        raise UserError("--multirun, --run, --cfg and --info exclude each other.\nGive one of them.")
    if "--resolve" in flags and "--cfg" not in flags:
        raise UserError("--resolve goes with --cfg.\nUse --cfg job --resolve.")
    return flags, settings


def _as_run_key(override: str, own_keys: Collection[str]) -> str:
    key, equals, value = key_of(override), *override.partition("=")[1:]
    moved = as_run_key(key, own_keys) if equals else None
    return f"{moved}={value}" if moved else override


def _as_options(value: str) -> str:
    """A group's option is a file's name, even if it looks like a number or null."""
    if value.startswith("{"):
        return shell.quoted(value)
    return re.sub(r"(?i)(?<![^,])(null|true|false|inf|nan|[-+.\d_e]+)(?![^,])", r'"\1"', value)


def _without_plus(override: str) -> str:
    """No key needs a `+` and none minds one: whether a key exists is checked after composing, with suggestions."""
    key, equals, value = key_of(override), *override.partition("=")[1:]
    if override.startswith("~") or not equals or key.startswith("hydra") or "@" in key:
        return override
    if is_group(group := key.replace(".", "/")):
        return "logger=[]" if override in ("logger=null", "logger=false") else f"{group}={_as_options(value)}"
    return override if "/" in key else f"++{key}={value}"
