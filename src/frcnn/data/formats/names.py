"""The files that name the class numbers of YOLO labels: data.yaml, obj.names, classes.txt and their like."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from frcnn.data.formats.text import LabelError, decode, read_bytes, read_lines

_MAX_YAML_BYTES = 4 << 20
_NAME_LIST = re.compile(r".*\.(names|labels)|(.*[_-])?(classes|class_?names|class_list)\.txt|(labels|names)\.txt", re.I)


class ClassNames(NamedTuple):
    file: Path | None  # None: the classes go by their numbers
    by_number: dict[int, str]
    has_keypoints: bool = False


def is_name_list(file_name: str) -> bool:
    return bool(_NAME_LIST.fullmatch(file_name))


def read_yaml(file: Path) -> dict[str, Any]:
    """Every value stays text, so that classes called `no`, `007` or `1.10` keep their names."""
    text = decode(read_bytes(file, _MAX_YAML_BYTES), file)
    try:
        content = yaml.load(text.replace("\t", " "), Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "invalid characters"
        raise LabelError(file, f"malformed YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}") from None
    except RecursionError:
        raise LabelError(file, "it is nested too deeply") from None
    return {key.strip().lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def read_darknet_settings(file: Path) -> dict[str, str]:
    """The `key = value` lines of obj.data."""
    pairs = (line.partition("=") for line in read_lines(file) if "=" in line and not line.startswith("#"))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def read_class_names(file: Path) -> ClassNames:
    names = _from_list(file) if is_name_list(file.name) else _from_yaml(file)
    if not names.by_number:
        raise LabelError(file, "it names no class")
    return names


def _from_list(file: Path) -> ClassNames:
    lines = read_lines(file)
    while lines and not lines[-1]:
        lines.pop()
    if "" in lines:
        reason = f"line {lines.index('') + 1} is empty, so the numbers of the classes below it are uncertain"
        raise LabelError(file, reason, "Remove the line, or give it a name.")
    return ClassNames(file, dict(enumerate(lines)))


def _from_yaml(file: Path) -> ClassNames:
    settings = read_yaml(file)
    names = settings.get("names")
    if isinstance(names, str) and is_name_list(Path(names).name):
        return _from_list(file.parent / Path(names).name)
    pairs = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else None
    by_number = {}
    for key, name in pairs or ():
        if not re.fullmatch(r"\d{1,9}", str(key).strip()) or not isinstance(name, str):
            raise LabelError(file, "`names` is neither a list of names nor lines of `number: name`")
        by_number[int(key)] = name.strip() or str(key)
    return ClassNames(file, dict(sorted(by_number.items())), "kpt_shape" in settings)
