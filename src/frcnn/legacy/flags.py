"""From the flags of trainval_net.py, and the folders that it expects, to the settings of `frcnn train`.

One of its epochs shows each image twice, once mirrored, so it is two of ours.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from frcnn.config.dotted import Config
from frcnn.errors import UserError

_SEE_HELP = "`frcnn trainval_net --help` lists the flags."
_SUPPORTED = {
    "dataset": (("pascal_voc", "pascal_voc_0712", "coco"), "For other data, add data.root=DIR."),
    "net": (("vgg16", "res101"), "`frcnn train` has more, such as model=resnet50_c4 and model=resnet152_c4."),
    "o": (("sgd", "adam"), ""),
}
_DATA = Path("data")
_NETWORKS = {"res101": ("resnet101", "resnet101_c4"), "vgg16": ("vgg16", "vgg16")}  # their name for it, our model
_RATE = 0.001
PASSES = 2
DEFAULT_EPOCHS, DEFAULT_DECAY_STEP = 20, 5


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


@dataclass
class Translation:
    keys: Config = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def translate(flags: Flags) -> Translation:
    result = Translation()
    for part in (_add_resume if flags.r else _add_new_run, _add_data, _add_placement):
        part(flags, result)
    return result


def _add_new_run(flags: Flags, result: Translation) -> None:
    network, ours = _NETWORKS[flags.net]
    backbone = _DATA / "pretrained_model" / f"{network}_caffe.pth"
    if backbone.is_file():
        result.keys |= {"model": f"legacy_{network}", "model.pretrained": backbone}
    else:
        result.keys |= {"model": ours}
        result.notes.append(f"There is no {backbone}, so this uses model={ours} and its own ImageNet weights.")
    if flags.dataset == "coco":
        result.keys["model.anchor_sizes"] = [[64, 128, 256, 512]]
    _add_model(flags, result)

    first = flags.start_epoch or 1
    if first > flags.epochs:
        raise UserError(f"--start_epoch {first} is past --epochs {flags.epochs}, the last epoch.\nRaise --epochs.")
    drops = milestones(first_epoch=first, last_epoch=flags.epochs, decay_step=flags.lr_decay_step)
    drops = [drop - PASSES * (first - 1) for drop in drops]
    result.keys |= {
        "optim": "sgd_classic" if flags.o == "sgd" else "adamw",
        "optim.lr": float(f"{(flags.lr or _RATE) * (flags.lr_decay_gamma if 0 in drops else 1):.12g}"),
    }
    if flags.o == "adam":
        result.keys |= {"optim.backbone_lr_factor": 1, "optim.warmup_steps": 0, "optim.schedule": "step"}
        result.keys |= {"optim.weight_decay": 1e-4}
        result.notes.append("--o adam becomes AdamW, which decays the weights apart from the gradient.")
    if flags.net == "vgg16":
        result.keys |= {"optim.weight_decay": 5e-4, "optim.bias_lr_factor": 2}
    result.keys |= {"optim.milestones": [drop for drop in drops if drop], "optim.gamma": flags.lr_decay_gamma}
    _add_length(flags.epochs - first + 1, result)
    result.keys |= {"data/augment": "flip", "ema.decay": None}
    _note_idle(flags, result, ("checksession", "checkepoch", "checkpoint"), "without --r")


def _add_resume(flags: Flags, result: Translation) -> None:
    session, epoch = (1 if number is None else number for number in (flags.checksession, flags.checkepoch))
    if epoch >= flags.epochs:
        raise UserError(f"--checkepoch {epoch} leaves nothing to train up to --epochs {flags.epochs}.\nRaise --epochs.")
    name = f"faster_rcnn_{session}_{epoch}_{flags.checkpoint or 0}.pth"
    result.keys |= {
        "ckpt_path": Path(flags.save_dir or "models", flags.net, flags.dataset, name).expanduser(),
        "model": f"legacy_{_NETWORKS[flags.net][0]}",
    }
    _add_model(flags, result)
    result.keys |= {
        "optim.milestones": milestones(first_epoch=epoch + 1, last_epoch=flags.epochs, decay_step=flags.lr_decay_step),
        "optim.gamma": flags.lr_decay_gamma,
    }
    _add_length(flags.epochs, result)
    if flags.r.lower() in ("false", "0", "no"):
        result.notes.append(f"--r {flags.r} resumes, as any value did before. Leave it out to start a new run.")
    _note_idle(flags, result, ("lr", "start_epoch"), "on resume: the checkpoint has the rate and the epoch")
    if flags.o == "adam":
        result.notes.append("--o adam: on resume, the optimiser is the checkpoint's.")


def _add_model(flags: Flags, result: Translation) -> None:
    if flags.ls:
        result.keys |= {"model.min_size": 800, "model.rpn.test_proposals": 1000}
        result.keys |= {} if result.keys["model"].startswith("legacy") else {"model.max_size": 1200}
    if flags.cag:
        result.keys["model.roi.class_agnostic"] = True


def _add_length(epochs: int, result: Translation) -> None:
    result.keys["trainer.max_epochs"] = PASSES * epochs
    result.notes.append(
        f"An old epoch is {PASSES} passes over the data, so {epochs} of them are {PASSES * epochs} of ours."
    )


def _note_idle(flags: Flags, result: Translation, names: tuple[str, ...], when: str) -> None:
    if given := [f"--{name}" for name in names if getattr(flags, name) is not None]:
        result.notes.append(f"As before, {' and '.join(given)} {'have' if given[1:] else 'has'} no effect {when}.")


def _add_data(flags: Flags, result: Translation) -> None:
    if not any(override.lstrip("+").startswith(("data=", "data.root=")) for override in flags.overrides):
        result.keys |= _coco() if flags.dataset == "coco" else _voc(with_2012=flags.dataset == "pascal_voc_0712")
        if flags.dataset != "coco":  # or the test split would choose best.ckpt, and flatter its score
            result.keys["trainer.check_val_every_n_epoch"] = result.keys["trainer.max_epochs"]
    result.keys |= {"data.batch_size": flags.bs, "data.num_workers": flags.nw}


def _coco() -> Config:
    root = _DATA / "coco"
    train, extra, val = (f"annotations/instances_{split}2014.json" for split in ("train", "valminusminival", "minival"))
    if root.is_dir() and not (root / extra).is_file():  # such as COCO 2017, whose splits are found by name
        return {"data.root": root}
    return {"data.root": root, "data.train": [train, extra], "data.val": val}


def _voc(*, with_2012: bool) -> Config:
    def year(number: int) -> Path:
        places = [_DATA / kit / f"VOC{number}" for kit in (f"VOCdevkit{number}", "VOCdevkit")]
        return next((place for place in places if place.is_dir()), places[0])

    if not with_2012:
        return {"data.root": year(2007), "data.train": "trainval", "data.val": "test"}
    lists = [year(number) / "ImageSets" / "Main" / "trainval.txt" for number in (2007, 2012)]
    return {"data.train": lists, "data.val": lists[0].with_name("test.txt")}


def _add_placement(flags: Flags, result: Translation) -> None:
    result.keys |= {"trainer.accelerator": "gpu" if flags.cuda else "cpu"}
    result.keys |= {"trainer.devices": "auto"} if flags.mGPUs else {}
    result.keys["trainer.log_every_n_steps"] = flags.disp_interval
    if flags.checkpoint_interval is not None:
        result.keys["checkpoint.every_n_steps"] = flags.checkpoint_interval
    if flags.save_dir is not None or flags.s is not None:
        session = "" if flags.s is None else f"session_{flags.s}"
        result.keys["runs_dir"] = Path(flags.save_dir or "runs", session).expanduser()
    if flags.use_tfb:
        result.notes.append("--use_tfb needs no key: every run writes tensorboard/ in its folder.")


def milestones(*, first_epoch: int, last_epoch: int, decay_step: int) -> list[int]:
    """After how many of our epochs the rate drops, within a span of theirs, which count from 1."""
    return [PASSES * (epoch - 1) for epoch in range(first_epoch, last_epoch + 1) if epoch % (decay_step + 1) == 0]
