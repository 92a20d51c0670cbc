"""Our pre-trained heads: all of the default model above its two published networks. docs/heads.md is their card.

Shapes: A anchors a cell, K classes (class 0 is the background).
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from frcnn.model.detector import FasterRCNN
from frcnn.terminal import say

FILE = Path(__file__).with_name("heads.safetensors")
PUBLISHED = ("backbone.vit.", "backbone.body.")
REDUCE = "backbone.adapter.reduce.0."  # reads the tokens, so the file has one for each transformer, after its name

Weights = dict[str, Tensor]


def heads_card() -> dict[str, Any]:
    """The heads' transformers, body, strides, anchors, classes and training images."""
    with safe_open(FILE, "pt") as file:
        return json.loads(file.metadata()["card"])


def load_heads(model: FasterRCNN, settings: Mapping[str, Any], classes: Sequence[str]) -> bool:
    """Start a freshly built model from the heads, and say so. False if they are not for this model."""
    card, vit, own = heads_card(), settings["vit"]["name"], model.state_dict()
    if vit not in card["transformers"]:
        say(f"The heads start from random weights: pre-trained ones exist for {' and '.join(card['transformers'])}.")
        return False
    weights = {key.removeprefix(f"{vit}/"): tensor.float() for key, tensor in load_file(FILE).items()}
    if any(weights[key].shape != own[key].shape for key in own if key.startswith("backbone.adapter.")):
        say("The heads start from random weights: pre-trained ones need the default model.vit.width and fpn.channels.")
        return False

    rows = _class_rows(classes, card["classes"])
    weights |= _levels(weights, own, settings, card)
    weights |= _anchor_outputs(weights, torch.tensor(card["anchors"]), anchor_shapes(model, settings["strides"]))
    weights |= _class_outputs(weights, rows, class_agnostic=settings["roi"]["class_agnostic"])
    fitting = {key: weights[key] for key in own if key in weights and weights[key].shape == own[key].shape}
    model.load_state_dict(fitting, strict=False)

    known = [name for name, row in zip(classes, rows, strict=True) if row]
    new = {".".join(key.split(".")[:2]): None for key in own if key not in fitting and not key.startswith(PUBLISHED)}
    say(
        "Starting from heads pre-trained on COCO and VOC images"
        + (f", which know {len(known)} of your {len(classes)} classes by name." if known else ".")
        + (f" Your settings need new layers in {', '.join(new)}." if new else "")
    )
    return True


def anchor_shapes(model: FasterRCNN, strides: Sequence[int]) -> Tensor:
    """(A, 2) the logarithms of each anchor's width and height in cells. One head serves all levels, hence the mean."""
    anchors, cells = model.rpn.anchors.cell_anchors, torch.tensor([*strides, 2 * strides[-1]])
    return ((anchors[..., 2:] - anchors[..., :2]).clamp(min=1) / cells[:, None, None]).log().mean(0)


def _levels(weights: Weights, own: Weights, settings: Mapping[str, Any], card: Mapping[str, Any]) -> Weights:
    """Each level gets the layers of the nearest stride. Detail that the heads have not seen starts at zero."""
    fitted = {}
    knows_body = settings["backbone"] == card["body"] and bool(settings["pretrained"])
    for level, stride in enumerate(settings["strides"]):
        nearest = min(range(len(card["strides"])), key=lambda index: abs(math.log(card["strides"][index] / stride)))
        for kind in ("weight", "bias"):
            fitted[f"backbone.outputs.{level}.{kind}"] = weights[f"backbone.outputs.{nearest}.{kind}"]
            if (lateral := f"backbone.laterals.{level}.{kind}") in own:
                is_seen = knows_body and stride == card["strides"][0]
                fitted[lateral] = weights[f"backbone.laterals.0.{kind}"] if is_seen else torch.zeros_like(own[lateral])
    return fitted


def _anchor_outputs(weights: Weights, trained: Tensor, wanted: Tensor) -> Weights:
    """Each anchor takes the outputs of the nearest trained one, corrected so that it proposes the same box."""
    nearest = torch.cdist(wanted, trained).argmin(1)
    growth = trained[nearest] - wanted
    scale = torch.cat([growth.exp(), torch.ones_like(growth)], 1)
    weight, bias = (weights[f"rpn.head.bbox_pred.{kind}"].unflatten(0, (-1, 4))[nearest] for kind in ("weight", "bias"))
    return {
        **{key: weights[key][nearest] for key in ("rpn.head.cls_logits.weight", "rpn.head.cls_logits.bias")},
        "rpn.head.bbox_pred.weight": (weight * scale[..., None, None, None]).flatten(0, 1),
        "rpn.head.bbox_pred.bias": (bias * scale + torch.cat([torch.zeros_like(growth), growth], 1)).flatten(),
    }


def _class_rows(classes: Sequence[str], trained: Sequence[str]) -> list[int | None]:
    """Each class's row in the heads, whatever its case, spacing and plural."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.casefold())

    rows = {letters(name) + ending: row for row, name in enumerate(trained, 1) for ending in ("", "s", "es")}
    return [rows.get(letters(name)) for name in classes]


def _class_outputs(weights: Weights, rows: Sequence[int | None], *, class_agnostic: bool) -> Weights:
    """A known class keeps its row. The others share the chance of being any object. All start from one regressor."""
    fitted = {}
    for kind in ("weight", "bias"):
        scores, deltas = (weights[f"roi_heads.box_predictor.{layer}.{kind}"] for layer in ("cls_score", "bbox_pred"))
        unknown = scores[1:].mean(0)
        if kind == "bias":
            unknown = unknown + math.log(len(scores[1:]) / max(1, rows.count(None)))
        scores = torch.stack([unknown if row is None else scores[row] for row in (0, *rows)])
        fitted[f"roi_heads.box_predictor.cls_score.{kind}"] = scores
        fitted[f"roi_heads.box_predictor.bbox_pred.{kind}"] = torch.cat(
            [deltas] * (1 if class_agnostic else len(scores))
        )
    return fitted
