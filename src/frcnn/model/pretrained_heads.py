"""The heads that ship in the package, fitted to another model's levels, anchors and classes. See docs/heads.md.

Shapes: A anchors a cell, K classes with the background, F features.
"""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from frcnn.model.detector import PUBLISHED, FasterRCNN
from frcnn.model.rpn import Anchors
from frcnn.terminal import say

FILE = Path(__file__).with_name("heads.safetensors")
FIRST_LAYER = "backbone.adapter.reduce.0."  # it reads the tokens, so the file has one for each transformer
_PYRAMID, _RPN, _PREDICTOR = "backbone.", "rpn.head.", "roi_heads.box_predictor."
_MIX = "backbone.adapter.mix."
_PARTS = {
    "pyramid": (_PYRAMID,),
    "proposal head": (_RPN,),
    "box head": ("roi_heads.box_head.", _PREDICTOR),
    "edge head": ("roi_heads.edge_head.",),
}

Weights = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class HeadsCard:
    """What the heads were trained with."""

    transformers: list[str]
    backbone: str
    strides: list[int]
    anchor_sizes: list[list[float]]
    anchor_ratios: list[float]
    classes: list[str]
    trained_on: str  # the images' keys, packed
    trained_on_names: str  # likewise by name and size, for copies that were saved again


@functools.cache
def heads_card() -> HeadsCard:
    with safe_open(FILE, "pt") as file:
        return HeadsCard(**json.loads(file.metadata()["card"]))


def has_heads(settings: Mapping[str, Any]) -> bool:
    vit, fpn = settings["vit"], settings["fpn"]
    is_known = bool(vit and fpn) and vit["pretrained_heads"] and vit["name"] in heads_card().transformers
    return is_known and [fpn["channels"], vit["width"]] == _pyramid_widths()


def _pyramid_widths() -> list[int]:
    with safe_open(FILE, "pt") as file:
        return file.get_slice(f"{_PYRAMID}adapter.whole.weight").get_shape()[:2]


def known_share(settings: Mapping[str, Any], classes: Sequence[str]) -> float | None:
    """Of the classes, those that the model's heads were pre-trained on. None for heads that were not."""
    if not has_heads(settings):
        return None
    return sum(_row_of(name, heads_card().classes) is not None for name in classes) / len(classes)


def load_heads(model: FasterRCNN, settings: Mapping[str, Any], classes: Sequence[str]) -> list[int]:
    """Fill each part that fits, and say what is left random. Returns the labels whose rows only mean "some object"."""
    card, name = heads_card(), settings["vit"]["name"]
    if not has_heads(settings):
        only = f"only {' and '.join(card.transformers)} have pre-trained ones"
        widths = "the pre-trained ones need the preset's own widths"
        say(f"The heads start from random weights: {widths if name in card.transformers else only}.")
        return []
    own = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(PUBLISHED)}
    weights = {key.removeprefix(f"{name}/"): tensor.float() for key, tensor in load_file(FILE).items()}
    known = [_row_of(each, card.classes) for each in classes]
    weights |= _levels(weights, own, settings) | _revived_mix(own)
    weights |= _anchor_outputs(weights, model.rpn.anchors, settings["strides"])
    weights |= _class_outputs(weights, known, class_agnostic=settings["roi"]["class_agnostic"])

    parts = {part: [key for key in own if key.startswith(prefixes)] for part, prefixes in _PARTS.items()}
    misfits = [
        part
        for part, keys in parts.items()
        if any(key not in weights or weights[key].shape != own[key].shape for key in keys)
    ]
    fitting = {key: weights[key] for part, keys in parts.items() if part not in misfits for key in keys}
    model.load_state_dict(fitting, strict=False)
    count = 0 if "box head" in misfits else sum(row is not None for row in known)
    random = "".join(f" Left random, since it does not fit: the {part}." for part in misfits)
    say(f"Starting from pre-trained heads, which know {count} of the {len(classes)} classes by name.{random}")
    return [] if "box head" in misfits else [label for label, row in enumerate(known) if row is None]


def _levels(weights: Weights, own: Weights, settings: Mapping[str, Any]) -> Weights:
    """A level gets the output layer of the nearest stride. Detail that the heads have never seen starts at zero."""
    card, fitted = heads_card(), {}
    is_same_body = settings["backbone"] == card.backbone and settings["pretrained"]
    for level, stride in enumerate(settings["strides"]):
        nearest = int((torch.tensor(card.strides) / stride).log().abs().argmin())
        for kind in ("weight", "bias"):
            fitted[f"{_PYRAMID}outputs.{level}.{kind}"] = weights[f"{_PYRAMID}outputs.{nearest}.{kind}"]
            if (lateral := f"{_PYRAMID}laterals.{level}.{kind}") in own:
                is_seen = is_same_body and stride == card.strides[0]
                fitted[lateral] = weights[f"{_PYRAMID}laterals.0.{kind}"] if is_seen else torch.zeros_like(own[lateral])
    return fitted


def _revived_mix(own: Weights) -> Weights:
    """The ReLUs of the adapter's 3×3 branch died in pre-training. It starts anew, and at first adds nothing still."""
    drawn = {key: tensor for key, tensor in own.items() if key.startswith((f"{_MIX}0.", f"{_MIX}1."))}
    return drawn | {f"{_MIX}3.weight": torch.zeros_like(own[f"{_MIX}3.weight"])}


def _anchor_outputs(weights: Weights, anchors: Anchors, strides: Sequence[int]) -> Weights:
    """An anchor gets the outputs of the nearest shape, with deltas corrected so that they decode to the same box."""
    card = heads_card()
    theirs = _log_shapes(Anchors.of(card.anchor_sizes, card.anchor_ratios), card.strides)
    ours = _log_shapes(anchors, strides)
    nearest = torch.cdist(ours, theirs).argmin(1)
    growth = theirs[nearest] - ours
    scale = torch.cat([growth.exp(), torch.ones_like(growth)], 1).flatten()
    shift = torch.cat([torch.zeros_like(growth), growth], 1).flatten()
    rows = (4 * nearest[:, None] + torch.arange(4)).flatten()
    return {
        f"{_RPN}cls_logits.weight": weights[f"{_RPN}cls_logits.weight"][nearest],
        f"{_RPN}cls_logits.bias": weights[f"{_RPN}cls_logits.bias"][nearest],
        f"{_RPN}bbox_pred.weight": weights[f"{_RPN}bbox_pred.weight"][rows] * scale[:, None, None, None],
        f"{_RPN}bbox_pred.bias": weights[f"{_RPN}bbox_pred.bias"][rows] * scale + shift,
    }


def _log_shapes(anchors: Anchors, strides: Sequence[int]) -> Tensor:
    """(A, 2) widths and heights in cells. One head serves all levels, so this is their mean."""
    sides = anchors.cell_anchors[..., 2:] - anchors.cell_anchors[..., :2]
    return (sides.clamp(min=1) / torch.tensor([*strides, 2 * strides[-1]])[:, None, None]).log().mean(0)


def _class_outputs(weights: Weights, known: Sequence[int | None], *, class_agnostic: bool) -> Weights:
    """A class keeps the row of its name. The others share what speaks for any object, and all share the regressor."""
    rows = torch.cat([weights[f"{_PREDICTOR}cls_score.weight"], weights[f"{_PREDICTOR}cls_score.bias"][:, None]], 1)
    any_object = rows[1:].mean(0)
    any_object[-1] += math.log((len(rows) - 1) / len(known))
    rows = torch.stack([rows[0], *(any_object if row is None else rows[row] for row in known)])
    copies = 1 if class_agnostic else len(rows)
    return {
        f"{_PREDICTOR}cls_score.weight": rows[:, :-1],
        f"{_PREDICTOR}cls_score.bias": rows[:, -1],
        f"{_PREDICTOR}bbox_pred.weight": weights[f"{_PREDICTOR}bbox_pred.weight"].repeat(copies, 1),
        f"{_PREDICTOR}bbox_pred.bias": weights[f"{_PREDICTOR}bbox_pred.bias"].repeat(copies),
    }


def _row_of(name: str, trained: Sequence[str]) -> int | None:
    """Whatever its case, spacing and number. Row 0 is the background."""
    plain = re.sub(r"[\W_]", "", name.casefold())
    spellings = (re.sub(r"[\W_]", "", each.casefold()) for each in trained)
    return next((row for row, each in enumerate(spellings, 1) if plain in (each, f"{each}s", f"{each}es")), None)
