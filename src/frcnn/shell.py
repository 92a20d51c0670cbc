"""Commands that we print for the user to paste: into a POSIX shell or, on Windows, into PowerShell or cmd."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

_PLAIN = re.compile(r"[A-Za-z0-9_./+@%:-]+")
_PLAIN_ON_WINDOWS = re.compile(r"[\w./\\+=:-]+")
_LIVE_IN_DOUBLE_QUOTES = re.compile('[$`"“”„]')  # for PowerShell, which takes typographic quotes for plain ones


def command(*words: str, **overrides: object) -> str:
    """`command("eval", ckpt_path=file)` is `frcnn eval ckpt_path=...`, quoted for both the shell and Hydra."""
    return join(*program("frcnn", module="frcnn"), *words, *(override(key, value) for key, value in overrides.items()))


def program(name: str, *, module: str) -> list[str]:
    """Just `name` if the shell would find this environment's by it; `make train` activates no environment."""
    installed = shutil.which(name, path=sysconfig.get_path("scripts"))
    if installed is None:
        return [sys.executable, "-m", module]
    on_path = shutil.which(name)
    if on_path and Path(on_path).samefile(installed):
        return [name]
    return [short_path(Path(installed)) if Path(installed).parent != Path.cwd() else installed]


def join(*words: str) -> str:
    """A command, or some of its KEY=VALUE arguments."""
    if not _is_windows():
        return shlex.join(words)
    line = " ".join(map(_windows_word, words))
    starts_with_quoted_program = line.startswith(("'", '"')) and "=" not in words[0]
    return f"& {line}" if starts_with_quoted_program else line  # or PowerShell would take it for a string


def argument(key: str, value: object) -> str:
    """One KEY=VALUE, quoted for both the shell and Hydra."""
    return join(override(key, value))


def override(key: str, value: object) -> str:
    """KEY=VALUE as Hydra's grammar wants it."""
    return f"{key}={literal(value)}"


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~").strip()


def quoted(text: str) -> str:
    """A string in Hydra's grammar, where backslashes are special only before a quote."""
    mark = "'" if '"' in text or _is_windows() else '"'  # no escape of a double quote suits all of Windows' shells
    escaped = re.sub(rf"(\\*)({mark}|\Z)", lambda found: found[1] * 2 + (found[2] and "\\" + mark), text)
    return mark + escaped + mark


def uninterpolated(text: str) -> str:
    """Keep OmegaConf from reading `${` as the start of an interpolation."""
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + "\\${", text)


def short_path(path: Path) -> str:
    """Relative to the working directory when it lies inside it."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def literal(value: object) -> str:
    """A value as Hydra's grammar wants it."""
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_key(str(key))}:{_mapped(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(literal, value)) + "]"
    text = short_path(value).replace(os.sep, "/") if isinstance(value, Path) else str(value)  # / needs no quotes
    return text if _PLAIN.fullmatch(text) else quoted(uninterpolated(text))


def _is_windows() -> bool:
    return os.name == "nt"


def _windows_word(word: str) -> str:
    """PowerShell and cmd agree on double quotes. Where those do not protect a word, it is written for PowerShell."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if not _LIVE_IN_DOUBLE_QUOTES.search(word):
        return f'"{word}"'
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"


def _key(text: str) -> str:
    return text if _is_word(text) else quoted(text)


def _mapped(value: object) -> str:
    return quoted(uninterpolated(value)) if isinstance(value, str) and not _is_word(value) else literal(value)


def _is_word(text: str) -> bool:
    """Whether it is safe in a mapping, where a colon or comma ends it and `007` or `null` are no longer text."""
    return bool(re.fullmatch(r"[^\W\d][\w-]*", text)) and text.lower() not in ("null", "true", "false", "inf", "nan")
