"""The flags of trainval_net.py."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from frcnn.errors import UserError
from frcnn.legacy.schedule import DEFAULT_DECAY_STEP, DEFAULT_EPOCHS

_SEE_HELP = "`frcnn trainval_net --help` lists the flags."
_SUPPORTED = {
    "dataset": (("pascal_voc", "pascal_voc_0712", "coco"), "For other data, add data.root=DIR."),
    "net": (("vgg16", "res101"), "`frcnn train` has more, such as model=resnet50_c4 and model=resnet152_c4."),
    "o": (("sgd", "adam"), ""),
}


class Flags(argparse.Namespace):
    """Under the flags' own names. One that is missing and has no default to pass on is None."""

    overrides: list[str]  # our own KEY=VALUE settings, given beside them


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.\n{_SEE_HELP}")


def parse_flags(arguments: Sequence[str]) -> Flags:
    flags, rest = _parser().parse_known_args(arguments, Flags())
    if unknown := [word.partition("=")[0] for word in rest if word.startswith("-")]:
        raise UserError(f"{', '.join(unknown)}: not supported, as trainval_net.py has no such flag.\n{_SEE_HELP}")
    if stray := [word for word in rest if "=" not in word]:
        raise UserError(f"'{stray[0]}' is neither a flag's value nor of the form KEY=VALUE.\n{_SEE_HELP}")
    flags.overrides = rest
    for name, (choices, remedy) in _SUPPORTED.items():
        if (value := getattr(flags, name)) not in choices:
            raise UserError(f"--{name} {value} is not supported.\nUse one of {', '.join(choices)}. {remedy}".strip())
    if flags.ls and flags.net != "res101":
        raise UserError(f"--ls is not supported with --net {flags.net}.\nLeave it out, or use --net res101.")
    if flags.mGPUs and not flags.cuda:
        raise UserError("--mGPUs needs --cuda.\nAdd --cuda, or leave out both to train on the CPU.")
    return flags


def _parser() -> _Parser:
    count, index = _number(int, "a whole number from 1", 1), _number(int, "a whole number from 0", 0)
    positive = _number(float, "a number above 0", math.ulp(0))
    valued: dict[str, tuple[Callable[[str], Any], Any]] = {
        "dataset": (str, "pascal_voc"),
        "net": (str, "vgg16"),
        "start_epoch": (count, None),
        "epochs": (count, DEFAULT_EPOCHS),
        "disp_interval": (count, 100),
        "checkpoint_interval": (count, None),
        "save_dir": (str, None),
        "nw": (index, 0),
        "bs": (count, 1),
        "o": (str, "sgd"),
        "lr": (positive, None),
        "lr_decay_step": (count, DEFAULT_DECAY_STEP),
        "lr_decay_gamma": (positive, 0.1),
        "s": (index, None),
        "r": (str, ""),
        "checksession": (index, None),
        "checkepoch": (index, None),
        "checkpoint": (index, None),
    }
    parser = _Parser(add_help=False)
    for name, (kind, default) in valued.items():
        parser.add_argument(f"--{name}", type=kind, default=default)
    for name in ("cuda", "ls", "mGPUs", "cag", "dry-run"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--use_tfb", "--use_tfboard", action="store_true")
    return parser


def _number(kind: Callable[[str], float], wanted: str, least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"'{text}' is not {wanted}")

    return parse
