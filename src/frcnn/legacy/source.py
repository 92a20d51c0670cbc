"""Reads a checkpoint of faster-rcnn.pytorch: what it says of the model, the optimiser and the classes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from frcnn.config.dotted import Config
from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError

_RESNET_BY_LAYER3_BLOCKS = {6: "resnet50", 23: "resnet101", 36: "resnet152"}
_ANCHOR_SIZES = {9: [[128, 256, 512]], 12: [[64, 128, 256, 512]]}
_HEADS = {
    "RCNN_rpn.RPN_Conv.": "rpn.head.conv.0.0.",
    "RCNN_rpn.RPN_cls_score.": "rpn.head.cls_logits.",
    "RCNN_rpn.RPN_bbox_pred.": "rpn.head.bbox_pred.",
    "RCNN_cls_score.": "roi_heads.box_predictor.cls_score.",
    "RCNN_bbox_pred.": "roi_heads.box_predictor.bbox_pred.",
}
_RESNET = {
    "RCNN_base.0.": "backbone.body.conv1.",
    "RCNN_base.1.": "backbone.body.bn1.",
    **{f"RCNN_base.{3 + layer}.": f"backbone.body.layer{layer}." for layer in (1, 2, 3)},
    "RCNN_top.": "roi_heads.box_head.",
}
_VGG = {
    "RCNN_base.": "backbone.body.",
    "RCNN_top.0.": "roi_heads.box_head.1.",
    "RCNN_top.3.": "roi_heads.box_head.4.",
}
OBJECTNESS = "RCNN_rpn.RPN_cls_score."
_MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True, kw_only=True)
class Source:
    file: Path
    tensors: dict[str, Tensor]  # in the file's order, under its names, without BatchNorm's counters
    architecture: str
    pooling: str
    next_epoch: int  # theirs, counted from 1
    optimizer: Any

    @property
    def num_classes(self) -> int:
        return len(self.tensors["RCNN_cls_score.bias"]) - 1

    @property
    def anchors_per_cell(self) -> int:
        return len(self.tensors["RCNN_rpn.RPN_cls_score.bias"]) // 2

    @property
    def preset(self) -> str:
        return "legacy_vgg16" if self.architecture == "vgg16" else "legacy_resnet101"

    @property
    def model_keys(self) -> Config:
        """How the model differs from its preset. Anchor sizes are known only by the usual counts."""
        anchor_sizes = _ANCHOR_SIZES.get(self.anchors_per_cell)
        return {
            "model.backbone": f"{self.architecture}.tv_in1k",
            "model.roi.pooling": self.pooling,
            "model.roi.class_agnostic": len(self.tensors["RCNN_bbox_pred.bias"]) == 4,
            **({"model.anchor_sizes": anchor_sizes} if anchor_sizes else {}),
        }

    def our_name(self, name: str) -> str:
        prefixes = _HEADS | (_VGG if self.architecture == "vgg16" else _RESNET)
        return next((ours + name.removeprefix(old) for old, ours in prefixes.items() if name.startswith(old)), name)


def is_source(content: Any) -> bool:
    """Whether this is what such a file holds: a whole checkpoint, or its state dict alone."""
    return "RCNN_cls_score.bias" in _tensors(content)


def parse_source(content: Any, file: Path) -> Source:
    if not is_source(content):
        if isinstance(content, Mapping) and "frcnn" in content:
            raise UserError(f"{file} is a checkpoint of frcnn already.\nUse it as it is, as ckpt_path or weights.")
        raise UserError(
            f"{file} is not a detector of faster-rcnn.pytorch: it has no RCNN_cls_score.\n"
            "Give a file such as faster_rcnn_1_7_10021.pth. An ImageNet backbone goes in model.pretrained, "
            "and a torchvision detector in weights."
        )
    tensors = _tensors(content)
    for name in (prefix + "bias" for prefix in _HEADS):
        if name not in tensors or tensors[name].ndim != 1:
            raise UserError(f"{file} is incomplete: it has no usable {name}.\nUse another checkpoint.")
    if broken := next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None):
        raise UserError(f"{file} is from a run that diverged: {broken} is not finite.\nUse an earlier epoch's file.")
    pooling, next_epoch = content.get("pooling_mode", "align"), content.get("epoch", 1)
    if pooling not in ("align", "pool"):
        raise UserError(
            f"{file} was trained with pooling_mode={pooling}, which frcnn does not have.\n"
            "Only checkpoints with align or pool can be imported."
        )
    if not isinstance(next_epoch, int) or next_epoch < 1:
        raise UserError(f"{file} gives {next_epoch!r} as its epoch.\nUse a file as trainval_net.py wrote it.")
    return Source(
        file=file,
        tensors=tensors,
        architecture=_architecture(tensors, file),
        pooling=pooling,
        next_epoch=next_epoch,
        optimizer=content.get("optimizer"),
    )


def _tensors(content: Any) -> dict[str, Tensor]:
    weights = content.get("model", content) if isinstance(content, Mapping) else None
    return {
        name.removeprefix("module."): tensor
        for name, tensor in (weights.items() if isinstance(weights, Mapping) else ())
        if isinstance(name, str) and isinstance(tensor, Tensor) and not name.endswith("num_batches_tracked")
    }


def _architecture(tensors: Mapping[str, Tensor], file: Path) -> str:
    if "RCNN_base.28.weight" in tensors:
        return "vgg16"
    blocks = sum(bool(re.fullmatch(r"RCNN_base\.6\.\d+\.conv3\.weight", name)) for name in tensors)
    if blocks not in _RESNET_BY_LAYER3_BLOCKS:
        raise UserError(
            f"the backbone in {file} is neither VGG-16 nor ResNet-50, 101 or 152.\n"
            "Checkpoints of forks with other networks cannot be imported."
        )
    return _RESNET_BY_LAYER3_BLOCKS[blocks]


@dataclass(frozen=True)
class SavedOptimizer:
    """One nameless group for each trained tensor, in the file's order."""

    groups: list[dict[str, Any]]
    states: list[dict[str, Any]]  # of each group's one tensor

    @classmethod
    def of(cls, source: Source) -> "SavedOptimizer | None":
        """None if the file has none, or one that trainval_net.py did not build."""
        try:
            groups = list(source.optimizer["param_groups"])
            states = [dict(source.optimizer["state"].get(group["params"][0], {})) for group in groups]
            usable = groups and all(group["lr"] > 0 and group["weight_decay"] >= 0 for group in groups)
        except (TypeError, LookupError, AttributeError, ValueError):
            return None
        return cls(groups, states) if usable else None

    @property
    def keys(self) -> Config:
        """Our settings that equal it. Biases, which never decay, may have had twice the rate."""
        rates = [float(group["lr"]) for group in self.groups]
        is_adam = "betas" in self.groups[0]
        return {
            "optim.name": "adamw" if is_adam else "sgd",
            "optim.lr": float(f"{min(rates):.12g}"),
            "optim.bias_lr_factor": round(max(rates) / min(rates), 6),
            "optim.weight_decay": max(float(group["weight_decay"]) for group in self.groups),
            **({} if is_adam else {"optim.momentum": float(self.groups[0].get("momentum", 0.9))}),
        }

    def state_for(self, source: Source, trained: list[str]) -> dict[str, dict[str, Tensor]] | None:
        """The state of each of the `trained` tensors under our name; None if the groups are not these, in order."""
        if len(trained) != len(self.states):
            return None
        ours = {}
        for name, state in zip(trained, self.states, strict=True):
            moments = {key: state[key] for key in _MOMENTS if isinstance(state.get(key), Tensor)}
            if any(moment.shape != source.tensors[name].shape for moment in moments.values()):
                return None
            if name.startswith(OBJECTNESS):
                # Adam's moments describe the gradient, and that of our one logit is that of their object score.
                moments = {
                    key: one_logit(moment) if key == "momentum_buffer" else moment.chunk(2)[1].clone()
                    for key, moment in moments.items()
                }
            if moments:
                step = {"step": torch.tensor(float(state["step"]))} if "step" in state else {}
                ours[source.our_name(name)] = moments | step
        return ours


def one_logit(scores: Tensor) -> Tensor:
    """A softmax over background and object is the sigmoid of their difference."""
    background, foreground = scores.chunk(2)
    return foreground - background


class Classes(NamedTuple):
    names: Sequence[str]
    ids: Sequence[int | str]
    origin: str


_VOC_NAMES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_COCO_NAMES = dict(enumerate(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]))
_COCO_NAMES = {number: name for number, name in _COCO_NAMES.items() if number and name != "N/A"}
_BY_COUNT = {
    20: Classes(_VOC_NAMES, range(1, 21), "PASCAL VOC's"),
    80: Classes(list(_COCO_NAMES.values()), list(_COCO_NAMES), "COCO's"),
}
_ASK_FOR_LIST = "List them in the order of the old dataset class, as in 'classes=[cat,dog]' or classes=FILE.txt"


def choose_classes(source: Source, *, listed: Sequence[str] | None, data: Catalog | None) -> Classes:
    """The file holds only their number. Names come from a list, else from the data, else from VOC or COCO."""
    count, usual = source.num_classes, _BY_COUNT.get(source.num_classes)
    if listed is not None:
        names = listed[1:] if len(listed) == count + 1 and "background" in listed[0].lower() else listed
        if len(names) != count or len(set(names)) != count:
            raise UserError(
                f"{source.file} has {count} classes besides the background, but {len(set(names))} different "
                f"names are given.\n{_ASK_FOR_LIST}."
            )
        ids = dict(zip(data.classes, data.class_ids, strict=True)) if data else {}
        known = all(name in ids for name in names)
        return Classes(names, [ids[name] for name in names] if known else range(1, count + 1), "as listed")
    if data is not None and len(data.classes) == count:
        if usual is None or set(data.classes) != set(usual.names):
            return Classes(data.classes, data.class_ids, "from the data; if the old order differs, give classes=[...]")
    elif data is not None and (usual is None or not set(data.classes) <= set(usual.names)):
        raise UserError(
            f"{source.file} has {count} classes, but the data has {len(data.classes)}.\n{_ASK_FOR_LIST}, or give the "
            "data that it was trained on. To fine-tune on other data, import without it and use weights=FILE.ckpt."
        )
    if usual is None:
        raise UserError(
            f"{source.file} has {count} classes and does not name them.\n{_ASK_FOR_LIST}, or give data.root=DIR."
        )
    return usual
