"""The files that name the class numbers of YOLO labels: data.yaml, obj.names, classes.txt and their like."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from frcnn.datasets.findings import Findings, Kind
from frcnn.datasets.formats.text import Decoder, LabelError, is_number, number, peek, quoted
from frcnn.datasets.ledger import Ledgers

# What data.yaml gives other programs as the splits of a dataset that has none. We hold out whole scenes instead.
OUR_LISTS = {"train": "frcnn-first80.txt", "val": "frcnn-last20.txt"}
_MAX_YAML_BYTES = 4 << 20
_MAX_CLASS_NUMBER = 100_000
_NAME_LIST = re.compile(r".*\.(names|labels)|(.*[_-])?(classes|class_?names|class_list)\.txt|(labels|names)\.txt", re.I)
_NOTES = "notes.json"  # Label Studio's, which has each class's number
_ANY_OTHER = 4  # the rank of a file of names that no tool writes by default


class ClassNames(NamedTuple):
    file: Path | None  # None: the classes go by their numbers
    by_number: dict[int, str]
    has_keypoints: bool = False

    def look_up(self, field: str) -> tuple[str, int]:
        """The name and the number of the class in a row."""
        value = number(field)
        if not (0 <= value < _MAX_CLASS_NUMBER and value.is_integer()):
            raise ValueError(f"{quoted(field)} is not a class number")
        class_id = int(value)
        if self.file is not None and class_id not in self.by_number:
            raise ValueError(f"class {class_id} has no name in {self.file}, which ends at class {max(self.by_number)}")
        return self.by_number.get(class_id, str(class_id)), class_id


class NameFiles:
    """Chooses among `files`, which are those in and around a dataset for which `may_name_classes` holds."""

    def __init__(self, files: Iterable[Path], decoder: Decoder, findings: Findings) -> None:
        self._decoder, self._findings = decoder, findings
        self._chosen: dict[Path, ClassNames] = {}
        self._ledgers = Ledgers()
        files = list(files)
        settings = [read_darknet_settings(file, decoder) for file in files if is_darknet_settings(file)]
        declared = {each.get("names", "").replace("\\", "/").rpartition("/")[2] for each in settings}
        self._ranks: dict[Path, int] = {}  # among those of one folder
        for file in files:
            if is_yolo_settings(file):
                self._ranks[file] = 0 if file.stem.lower() in ("data", "dataset") else 1
            elif is_name_list(file.name):
                is_usual = file.name.lower() in ("obj.names", "classes.txt")
                self._ranks[file] = 2 if file.name in declared else 3 if is_usual else _ANY_OTHER

    def nearest(self, folder: Path) -> ClassNames:
        if folder not in self._chosen:
            self._chosen[folder] = self._choose(folder)
        return self._chosen[folder]

    def _choose(self, folder: Path) -> ClassNames:
        def distance(file: Path) -> tuple[int, int, int]:
            shared = len(Path(os.path.commonpath([file.parent, folder])).parts)
            return len(file.parent.parts) > shared, -shared, self._ranks[file]

        ranked = sorted(self._ranks, key=distance)
        if not ranked:
            self._findings.notice("No data.yaml, obj.names or classes.txt names the classes, so they are numbered.")
            return ClassNames(None, {})
        in_reach = [file for file in ranked if folder.is_relative_to(file.parent)]
        if len(in_reach) > 1 and len(edited := list(filter(self._ledgers.is_edited, in_reach))) == 1:
            return self._read(edited[0])  # we write both data.yaml and classes.txt, and each tool changes only one
        names = self._read(ranked[0])
        for other in ranked[1:]:
            rivals = (other in in_reach and self._ranks[other] < _ANY_OTHER) or distance(other) == distance(ranked[0])
            if rivals and self._read(other).by_number != names.by_number:
                self._findings.add(Kind.CONFLICTING_NAMES, other, f"{ranked[0]} is used for {folder}")
        return names

    def _read(self, file: Path) -> ClassNames:
        names = _from_list(file, self._decoder) if is_name_list(file.name) else self._from_yaml(file)
        if not names.by_number:
            raise LabelError(file, "it names no class")
        notes = file.with_name(_NOTES)
        noted = _from_notes(notes, self._decoder) if file.name == "classes.txt" else {}
        if noted and noted != names.by_number:
            if sorted(noted.values()) == sorted(names.by_number.values()):
                self._findings.notice(f"The class numbers are those in {notes}, not the lines of {file}.")
                return ClassNames(notes, noted)
            self._findings.add(Kind.CONFLICTING_NAMES, notes, f"{file} is used")
        return names

    def _from_yaml(self, file: Path) -> ClassNames:
        settings = read_yaml(file, self._decoder)
        names = settings.get("names")
        if isinstance(names, str) and is_name_list(Path(names).name):
            return _from_list(file.parent / Path(names).name, self._decoder)
        pairs = names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ()
        by_number = {}
        for key, name in pairs:
            if not re.fullmatch(r"\d{1,9}", str(key).strip()) or not isinstance(name, str):
                raise LabelError(file, "`names` is neither a list of names nor lines of `number: name`")
            by_number[int(key)] = name.strip() or str(key)
        if isinstance(count := settings.get("nc"), str) and is_number(count) and number(count) != len(by_number):
            detail = f"nc is {count}, but `names` has {len(by_number)}. Is a name or a comma missing?"
            self._findings.add(Kind.CONFLICTING_NAMES, file, detail)
        return ClassNames(file, dict(sorted(by_number.items())), "kpt_shape" in settings)


class _Loader(yaml.BaseLoader):
    """Refuses a class number that is given twice, of which YAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value.isdecimal():
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"class {key.value} is named twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def may_name_classes(file_name: str) -> bool:
    return file_name.lower().endswith((".yaml", ".yml", ".data")) or is_name_list(file_name)


def is_yolo_settings(file: Path) -> bool:
    lines = peek(file, 1 << 16).splitlines() if file.suffix.lower() in (".yaml", ".yml") else []
    return any(line.lstrip("\ufeff{ \"'").lower().startswith("names") for line in lines)


def is_darknet_settings(file: Path) -> bool:
    lines = peek(file).splitlines() if file.suffix.lower() == ".data" else []
    return any(line.partition("=")[0].strip().lower() in ("train", "names") for line in lines)


def is_name_list(file_name: str) -> bool:
    return bool(_NAME_LIST.fullmatch(file_name))


def read_yaml(file: Path, decoder: Decoder) -> dict[str, Any]:
    """Every value stays text, so that classes called `no`, `007` or `1.10` keep their names."""
    text = decoder.read(file, _MAX_YAML_BYTES)
    try:
        content = yaml.load(text.replace("\t", " "), Loader=_Loader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "invalid characters"
        raise LabelError(file, f"malformed YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}") from None
    except RecursionError:
        raise LabelError(file, "it is nested too deeply") from None
    pairs = content.items() if isinstance(content, dict) else ()
    return {key.strip().lower(): value for key, value in pairs if value not in OUR_LISTS.values()}


def read_darknet_settings(file: Path, decoder: Decoder) -> dict[str, str]:
    """The `key = value` lines of obj.data."""
    pairs = (line.partition("=") for line in decoder.lines(file) if "=" in line and not line.startswith("#"))
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _from_notes(file: Path, decoder: Decoder) -> dict[int, str]:
    """Empty unless the file is there, and is Label Studio's."""
    with suppress(LabelError, msgspec.DecodeError, RecursionError, ValueError, LookupError, TypeError):
        categories = msgspec.json.decode(decoder.read(file))["categories"]
        return dict(sorted((int(each["id"]), str(each["name"]).strip()) for each in categories))
    return {}


def _from_list(file: Path, decoder: Decoder) -> ClassNames:
    """A class's number is its line. Tools differ on whether an empty line or a comment counts."""
    lines = decoder.lines(file)
    while lines and (not lines[-1] or lines[-1].startswith("# ")):
        lines.pop()
    for position, line in enumerate(lines, 1):
        if not line or line.startswith("# "):
            what = f"line {position} is {'a comment' if line else 'empty'}"
            reason = f"{what}, so the numbers of the classes below it are uncertain"
            raise LabelError(file, reason, "Remove the line, or make it a name.")
    return ClassNames(file, dict(enumerate(lines)))
