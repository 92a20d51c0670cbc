"""From arguments as people type them to overrides that Hydra's grammar accepts."""

import json
import os
import re
from collections.abc import Mapping

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from frcnn import shell
from frcnn.config.rules import Rule
from frcnn.errors import UserError

MAPPING_RESOLVER = "frcnn.mapping"

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ITEM = re.compile(rf"\s*(?:{_QUOTED})\s*(?=,|\Z)|[^,]+", re.DOTALL)
_WORD = re.compile(rf"{_QUOTED}|[^\s\[\]{{}},:][^\[\]{{}},:]*")
_PAIR = re.compile(rf"\s*({_QUOTED}|[^,\s][^,]*)\s*:\s*({_QUOTED}|[^,:\s][^,:]*)\s*(?:,(?!\Z)|\}}\Z)", re.DOTALL)
_INTERPOLATION = re.compile(r"\$\{[^{}]+\}")


def for_hydra(override: str, rules: Mapping[str, Rule], *, sweeping: bool) -> str:
    """Quote what needs it in one KEY=VALUE; commas make a sweep only when `sweeping`."""
    left, equals, value = override.partition("=")
    if not equals:
        return override
    rule = rules.get(shell.key_of(override))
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


def read_mapping(encoded: str) -> dict[str, str | None]:
    """The resolver for what `for_hydra` has encoded."""
    return json.loads(bytes.fromhex(encoded.removeprefix("x")))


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
    if not re.fullmatch(_QUOTED, text, re.DOTALL):
        return text
    return str(OverridesParser.create().parse_overrides([f"key={text}"])[0].value())


def _paths(value: str, rule: Rule, sweeping: bool) -> str:
    if not _exists(value):
        if value.startswith("[") and value.endswith("]") and rule.accepts(["a list"]):
            if sweeping and "],[" in value:
                return ",".join(_paths(f"[{part}]", rule, False) for part in value[1:-1].split("],["))
            return "[" + ",".join(_path(item.strip(), rule) for item in _ITEM.findall(value[1:-1])) + "]"
        if sweeping and value:
            return ",".join(_path(item, rule) for item in _ITEM.findall(value))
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
