"""What values a key accepts."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from frcnn import shell
from frcnn.config.code import entries, is_code
from frcnn.errors import UserError

_UNITS = (86400, 3600, 60, 1)  # the seconds of a day, an hour, a minute and a second
_WITH_UNITS = re.compile("".join(rf"(?:(\d{{1,6}}(?:\.\d+)?){unit} ?)?" for unit in ("d", "h", "m(?:in)?", "s")))


@dataclass(frozen=True)
class Rule:
    wanted: str  # completes "KEY must be ..."
    accepts: Callable[[Any], bool]
    words: tuple[str, ...] = ()  # to suggest for a mistyped value
    is_path: bool = False  # taken as typed, with ~ expanded
    takes_mapping: bool = False  # as one value, and not as a section of keys
    names_code: bool = False  # so a checkpoint's value is not to be trusted
    remedy: str | None = None  # for a key that is refused

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.wanted}, or {other.wanted}",
            lambda value: self.accepts(value) or other.accepts(value),
            self.words + other.words,
            self.is_path or other.is_path,
            self.takes_mapping or other.takes_mapping,
            self.names_code or other.names_code,
        )


def whole(low: int, high: float = math.inf) -> Rule:
    span = f"from {low}" + (f" to {high}" if high < math.inf else "")
    return Rule(f"a whole number {span}", lambda value: type(value) is int and low <= value <= high)


def number(low: float, high: float = math.inf, *, strictly: bool = False) -> Rule:
    """A finite number in a range; `strictly` leaves out both ends."""
    start, end = ("above", "and below") if strictly else ("from", "to")
    return Rule(
        f"a number {start} {low}" + (f" {end} {high}" if high < math.inf else ""),
        lambda value: NUMBER.accepts(value) and (low < value < high if strictly else low <= value <= high),
    )


def one_of(*words: str) -> Rule:
    return Rule(words[0] if len(words) == 1 else f"one of {', '.join(words)}", lambda value: value in words, words)


def list_of(item: Rule, *, at_least: int = 1) -> Rule:
    return Rule(
        f"a list [a,b] of which each is {item.wanted}",
        lambda value: isinstance(value, list) and len(value) >= at_least and all(map(item.accepts, value)),
        is_path=item.is_path,
    )


def refused(remedy: str) -> Rule:
    return Rule("left out", lambda value: not value, remedy=remedy)


def budget_seconds(budget: Any) -> float:
    """0 for anything but a time with units: a bare 10, or 1:30, could be meant in two ways."""
    found = _WITH_UNITS.fullmatch(str(budget))
    if found is None:
        return 0
    return sum(float(count or 0) * unit for count, unit in zip(found.groups(), _UNITS, strict=True))


def seconds(max_time: Any) -> float:
    """Read Lightning's forms, DD:HH:MM:SS and {hours: 2}, and also HH:MM:SS, MM:SS, 10m and plain seconds."""
    if with_units := budget_seconds(max_time):
        return with_units
    try:
        if isinstance(max_time, dict):
            return timedelta(**max_time).total_seconds()
        parts = [float(part) for part in str(max_time).split(":")]
        if all(part >= 0 for part in parts):
            return sum(part * unit for part, unit in zip(parts, _UNITS[-len(parts) :], strict=True))
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(
        f"trainer.max_time={max_time} is not a length of time.\n"
        "Give days, hours, minutes and seconds, as in trainer.max_time=00:02:30:00."
    )


def _is_encoding(name: Any) -> bool:
    try:
        b"a".decode(name, errors="replace")
    except (LookupError, TypeError, ValueError):
        return False
    return True


NULL = Rule("null", lambda value: value is None)
AUTO = one_of("auto")
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("text", lambda value: isinstance(value, str))
PATH = Rule("a path", lambda value: isinstance(value, str) and value != "" and "\0" not in value, is_path=True)
NUMBER = Rule("a number", lambda value: type(value) is int or (type(value) is float and math.isfinite(value)))
SECTION = Rule("a section of keys", lambda value: isinstance(value, dict))
POSITIVE = number(0, strictly=True)
FRACTION = number(0, 1)
COUNT = whole(1)
PATHS = PATH | list_of(PATH) | NULL
RANGE = Rule(
    "two numbers [low,high], the lower first",
    lambda value: list_of(NUMBER).accepts(value) and len(value) == 2 and value[0] < value[1],
)
BETAS = Rule(
    "two numbers [a,b], each from 0 to below 1",
    lambda value: list_of(FRACTION).accepts(value) and len(value) == 2 and max(value) < 1,
)
THRESHOLD = (
    FRACTION
    | one_of("per_class")
    | Rule("a mapping by class such as {cat:0.3,dog:0.6}", SECTION.accepts, takes_mapping=True)  # judged with the model
)
ENCODING = Rule("an encoding such as shift_jis, big5 or cp1250", _is_encoding)
CLASSES = Rule("names, or a mapping of names", lambda value: True, takes_mapping=True)  # judged against the data

NO_LIMIT = Rule("-1", lambda value: type(value) is int and value == -1)
NONE = Rule("0 for none", lambda value: type(value) is int and value == 0)
BATCHES = whole(0) | Rule("a fraction of them up to 1.0", lambda value: type(value) is float and 0 <= value <= 1)
SOME_BATCHES = Rule(BATCHES.wanted.replace("from 0", "from 1"), lambda value: BATCHES.accepts(value) and value > 0)
DEVICES = Rule(
    "a count from 1, a list of GPU indices such as [0,2], or auto for all GPUs",
    lambda value: (
        (COUNT | list_of(whole(0)) | AUTO | NO_LIMIT).accepts(value)
        or (isinstance(value, str) and re.fullmatch(r"-1|[1-9]\d*|(\d+, ?)+\d*", value) is not None)
    ),
)
DURATION = Rule("a time with its unit, such as 90s, 10m, 2h or 1h30m", lambda value: budget_seconds(value) > 0)
TIME_UNITS = Rule("a mapping such as {hours:2}", SECTION.accepts, takes_mapping=True)
_PRECISIONS = one_of("32-true", "16-mixed", "bf16-mixed")
PRECISION = Rule(
    _PRECISIONS.wanted,
    lambda value: _PRECISIONS.accepts(value) or str(value) in ("32", "16", "bf16"),
    _PRECISIONS.words,
)

CODE = Rule(
    "a mapping with a _target_, such as {_target_:my_module.MyClass}", is_code, takes_mapping=True, names_code=True
)
CODES = Rule(
    "a list or mapping of which each entry has a _target_, such as {mine:{_target_:my_module.MyClass}}",
    lambda value: isinstance(value, dict | list) and all(map(is_code, entries(value).values())),
    takes_mapping=True,
    names_code=True,
)
KNOWN_LOGGERS = ("tensorboard", "csv", "mlflow", "wandb")
LOGGERS = Rule(
    f"chosen from {', '.join(KNOWN_LOGGERS)}, with arguments as in logger.wandb.project=cells; any other logger "
    "needs logger.NAME._target_",
    lambda value: (
        isinstance(value, dict)
        and all(
            is_code(each) or (name in KNOWN_LOGGERS and isinstance(each, dict)) for name, each in entries(value).items()
        )
    ),
    takes_mapping=True,
    names_code=True,
)


def check_values(values: Iterable[tuple[str, Any]], rules: Mapping[str, Rule]) -> None:
    """Refuse all wrong values together."""
    faults = [_fault(key, value, rules[key]) for key, value in values if key in rules and not rules[key].accepts(value)]
    if faults:
        raise UserError("\n".join(faults))


def _fault(key: str, value: Any, rule: Rule) -> str:
    if rule.remedy:
        return f"{key} is not supported.\n{rule.remedy}"
    close = difflib.get_close_matches(str(value).lower(), rule.words, n=1)
    hint = f" Did you mean {key}={close[0]}?" if close else ""
    return f"{shell.override(key, value)} is not valid: {key} must be {rule.wanted}.{hint}"
