"""From arguments as people type them to Hydra's flags and overrides, forgiving what has only one meaning."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from frcnn import shell
from frcnn.config.composing import destination, is_group
from frcnn.config.keys import rules_of
from frcnn.config.rules import PATH, Rule
from frcnn.config.secrets import concealed
from frcnn.errors import UserError
from frcnn.shell import key_of

MAPPING_RESOLVER = "frcnn.mapping"
HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")

_SHORT_FLAGS = {"-m": "--multirun", "-c": "--cfg", "-p": "--package", "-i": "--info", "-r": "--run"}
_SHORT_FLAGS |= {"-cp": "--config-path", "-cd": "--config-dir", "-cn": "--config-name"}
_SWITCHES = ("--multirun", "--run", "--resolve", "--hydra-help")
_FOLDER_FLAGS = ("--config-path", "--config-dir")
_VALUE_FLAGS: dict[str, str | None] = dict.fromkeys(("--package", "--config-name", *_FOLDER_FLAGS))
_VALUE_FLAGS |= {"--cfg": "job", "--info": "all"}  # their defaults
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ITEM = re.compile(rf"\s*(?:{_QUOTED})\s*(?=,|\Z)|[^,]+", re.DOTALL)
_LIST_OR_ITEM = re.compile(rf"\[(?:\[[^\[\]]*\]|[^\[\]])*\](?=,|\Z)|{_ITEM.pattern}", re.DOTALL)
_WORD = re.compile(rf"{_QUOTED}|[^\s\[\]{{}},:][^\[\]{{}},:]*")
_PAIR = re.compile(rf"\s*({_QUOTED}|[^,\s][^,]*)\s*:\s*({_QUOTED}|[^,:\s][^,:]*)\s*(?:,(?!\Z)|\}}\Z)", re.DOTALL)
_INTERPOLATION = re.compile(r"\$\{[^{}]+\}")
_ADDRESS_OR_QUOTED = re.compile(rf"{_QUOTED}|\b\w[\w+]*://(?:\$\{{[^{{}}]*\}}|[^,\]}})])*", re.DOTALL)


@dataclass(frozen=True)
class CommandLine:
    flags: dict[str, str | None]
    overrides: list[str]

    @property
    def is_sweep(self) -> bool:
        return "--multirun" in self.flags

    def flag_words(self) -> list[str]:
        return [flag if value is None else f"{flag}={value}" for flag, value in self.flags.items()]


def read_command_line(name: str, arguments: list[str]) -> CommandLine:
    flags, settings = _split(name, arguments)
    sweeping = "--multirun" in flags or "hydra.mode=MULTIRUN" in settings
    flags |= {"--multirun": None} if sweeping else {}
    rules = rules_of("train") | rules_of(name) | dict.fromkeys(HYDRA_FOLDERS, PATH)  # training's keys pick a run
    overrides = [_quoted(setting, rules, sweeping=sweeping) for setting in settings if setting != "experiment=null"]
    return CommandLine(flags, [without_secrets(_routed(name, override)) for override in overrides])


def without_secrets(override: str) -> str:
    """Hydra, its plugins and W&B print and store the command line, so they get references to its credentials."""
    key, (left, equals, value) = key_of(override), override.partition("=")
    for place, word in enumerate(_ADDRESS_OR_QUOTED.findall(value) or _ITEM.findall(value)):
        if concealed(key, word, remember=False) == word:
            continue
        text = parsed_value(word) if _parses(f"key={word}") else word
        if isinstance(text, str) and not re.search(r"\$\{(?!oc\.env:\w+\})", text):  # which only Hydra can resolve
            reference = concealed(f"{place}.{key}" if place else key, text, remember=True)
            value = value if reference == text else value.replace(word, shell.quoted(reference), 1)
    return left + equals + value


def parsed_value(text: str) -> Any:
    return OverridesParser.create().parse_overrides([f"key={text}"])[0].value()


def read_mapping(encoded: str) -> dict[str, str | None]:
    """The resolver for what `_quoted` has encoded."""
    return json.loads(bytes.fromhex(encoded.removeprefix("x")))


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


def _routed(name: str, override: str) -> str:
    """No key needs a `+` and none minds one: whether a key exists is checked after composing, with suggestions."""
    key, equals, value = key_of(override), *override.partition("=")[1:]
    if override.startswith("~") or not equals or key.startswith("hydra") or "@" in key:
        return override
    if is_group(key := destination(name, key)):
        return "logger=[]" if override in ("logger=null", "logger=false") else f"{key}={_as_options(value)}"
    return override if "/" in key else f"++{key}={value}"


def _as_options(value: str) -> str:
    """A group's option is a file's name, even if it looks like a number or null."""
    if value.startswith("{"):
        return shell.quoted(value)
    return re.sub(r"(?i)(?<![^,])(null|true|false|inf|nan|[-+.\d_e]+)(?![^,])", r'"\1"', value)


def _quoted(override: str, rules: Mapping[str, Rule], *, sweeping: bool) -> str:
    """Quote what needs it in one KEY=VALUE; commas make a sweep only when `sweeping`."""
    left, equals, value = override.partition("=")
    if not equals:
        return override
    rule = rules.get(key_of(override))
    if rule is not None and rule.is_path:
        return f"{left}={_paths(value, rule, sweeping)}"
    if _parses(override):
        return override
    if value.startswith("{"):
        # Hydra's grammar has no quotes for a mapping's keys, so class names such as Käfer go round it.
        encoded = json.dumps(_mapping(left, value)).encode().hex()
        return f"{left}=${{{MAPPING_RESOLVER}:x{encoded}}}"
    if value.startswith("["):
        return f"{left}={_WORD.sub(lambda word: _word(word[0]), value)}"
    return f"{left}={','.join(map(_word, _ITEM.findall(value)))}"


def _mapping(key: str, text: str) -> dict[str, str | None]:
    mapping, position = {}, 1
    while position < len(text):
        pair = _PAIR.match(text, position)
        if pair is None or not text.endswith("}"):
            raise UserError(f"cannot read '{key}={text}'.\nA mapping is written {key}={{old:new,other:new}}.")
        old, new = pair[1].strip(), pair[2].strip()
        mapping[_unquoted(old)] = None if new == "null" else _unquoted(new)
        position = pair.end()
    return mapping


def _unquoted(text: str) -> str:
    return str(parsed_value(text)) if re.fullmatch(_QUOTED, text, re.DOTALL) else text


def _paths(value: str, rule: Rule, sweeping: bool) -> str:
    if not _exists(value):
        takes_list = rule.accepts(["a list"])
        if sweeping and value:
            options = (_LIST_OR_ITEM if takes_list else _ITEM).findall(value)
            return ",".join(_paths(option, rule, False) for option in options)
        if value.startswith("[") and value.endswith("]") and takes_list:
            return "[" + ",".join(_path(item.strip(), rule) for item in _ITEM.findall(value[1:-1])) + "]"
    return _path(value, rule)


def _path(text: str, rule: Rule) -> str:
    if text == "null" or (text.lower() in ("true", "false") and rule.accepts(True)):
        return text
    if not _exists(text) and re.fullmatch(_QUOTED, text, re.DOTALL):
        return text
    text = os.path.expanduser(text)  # noqa: PTH111 (now, because Hydra puts a sweep's folder below runs_dir)
    if not _exists(text) and _INTERPOLATION.search(text):
        return shell.quoted(text)
    return shell.quoted(shell.uninterpolated(text))


def _word(text: str) -> str:
    return text if _parses(f"key={text}") else shell.quoted(text.strip())


def _exists(text: str) -> bool:
    return os.path.lexists(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown ~name)


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
