"""Puts a detector together from its settings, the plain dict that docs/models.md describes."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import FeaturePyramidNetwork

from frcnn.errors import UserError
from frcnn.model import bodies, box_heads
from frcnn.model.backbone import Backbone, ViTBackbone
from frcnn.model.boxes import BoxCoder
from frcnn.model.detector import FasterRCNN, Preprocess
from frcnn.model.edge_head import EdgeHead
from frcnn.model.matching import Matcher, Sampler
from frcnn.model.pooling import Pooler
from frcnn.model.roi_heads import BoxPredictor, RoIHeads
from frcnn.model.rpn import RPN, Anchors, ProposalCounts, RPNHead
from frcnn.model.vit import ViT
from frcnn.terminal import plural

Settings = Mapping[str, Any]


class SeededDraws(TorchFunctionMode):
    """Layers and transforms draw from the global generator, which threads share. In here they get their own."""

    _DRAWING = frozenset(
        {"uniform_", "normal_", "kaiming_uniform_", "rand", "randn", "randint", "randperm", "multinomial", "bernoulli"}
    )

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name == "randn_like" and "generator" not in kwargs:  # it takes no generator in older versions of PyTorch
            return torch.empty_like(*args, **kwargs).normal_(generator=self._generator)
        if name in self._DRAWING and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


def assemble(
    settings: Settings, num_classes: int, *, load_pretrained: bool, backbone: nn.Module | None = None, seed: int = 0
) -> FasterRCNN:
    """`backbone` is the user's own network, which `settings` can only describe. `seed` draws the random weights."""
    _check_levels(settings)
    with SeededDraws(seed):
        return _detector(settings, num_classes, backbone, load_pretrained=load_pretrained)


def _detector(settings: Settings, num_classes: int, backbone: nn.Module | None, *, load_pretrained: bool) -> FasterRCNN:
    name, strides, vit = settings["backbone"], settings["strides"], settings["vit"]
    body_strides = [stride for stride in strides if stride <= max(vit["detail_stride"], strides[0])] if vit else strides
    if isinstance(name, str):
        mean, std = bodies.normalisation(name)
        network, body = _imagenet_body(settings, body_strides, load_pretrained=load_pretrained)
    elif backbone is None:
        raise UserError(
            f"this model needs a backbone of your own, which a checkpoint cannot bring: {dict(name)}.\n"
            "Pass it as `backbone=`; in eval, predict and export, name it with backbone._target_=CLASS."
        )
    elif settings["roi"]["head"] == "backbone":
        raise UserError("model.roi.head=backbone needs a ResNet or VGG of ours.\nUse model.roi.head=mlp or conv.")
    else:
        mean, std = bodies.IMAGENET_NORMALISATION
        network, body = backbone, bodies.OwnBody(backbone, body_strides)
    body.freeze(settings["frozen_stages"] if settings["pretrained"] else 0)

    channels = settings["fpn"]["channels"] if settings["fpn"] else body.channels[0]
    return FasterRCNN(
        preprocess=Preprocess(mean=mean, std=std, multiple=max(32, *strides)),
        backbone=_vit_backbone(settings, body, load_pretrained=load_pretrained) if vit else _backbone(settings, body),
        rpn=_rpn(settings, channels),
        roi_heads=_roi_heads(settings, network, channels, num_classes),
        test_flip=settings["test_flip"],
        tuned=settings["tuned"],
    )


def _imagenet_body(
    settings: Settings, strides: list[int], *, load_pretrained: bool
) -> tuple[nn.Module, bodies.AnyBody]:
    name, pretrained = settings["backbone"], settings["pretrained"]
    # Random layers and statistics must not be frozen, or they would never learn.
    frozen_norm = bool(pretrained) and settings["frozen_norm"]
    is_stock = bodies.architecture(name) in bodies.TORCHVISION_NETWORKS
    network = bodies.torchvision_network(name, frozen_norm=frozen_norm) if is_stock else bodies.timm_network(name)
    if pretrained and load_pretrained:
        from frcnn.model.pretrained import load_imagenet  # here, since it imports timm

        load_imagenet(network, name, None if pretrained is True else pretrained)
    if is_stock:
        return network, bodies.torchvision_body(network, strides)
    return network, bodies.TimmBody(network, strides, frozen_norm=frozen_norm)


def _backbone(settings: Settings, body: bodies.AnyBody) -> Backbone:
    fpn = None
    if settings["fpn"]:
        norm = nn.BatchNorm2d if settings["fpn"]["norm"] else None
        fpn = FeaturePyramidNetwork(body.channels, settings["fpn"]["channels"], norm_layer=norm)
    return Backbone(body=body, fpn=fpn, tuned=settings["tuned"])


def _vit_backbone(settings: Settings, body: bodies.AnyBody, *, load_pretrained: bool) -> ViTBackbone:
    vit, tuned = settings["vit"], settings["tuned"]
    if not settings["fpn"] or settings["fpn"]["norm"] or len(set(settings["strides"])) < len(settings["strides"]):
        raise UserError(
            f"model={settings['name']} needs a plain pyramid: model.fpn.channels, no model.fpn.norm, and each of "
            "model.strides once.\nFor other pyramids, use model=resnet18_lite."
        )
    transformer = ViT(vit["name"], cell=vit["cell"], tuned=tuned, trainable_blocks=vit["trainable_blocks"])
    if load_pretrained:
        from frcnn.model.pretrained import load_vit  # here, since it imports timm

        load_vit(transformer, vit["file"])
    channels = settings["fpn"]["channels"]
    return ViTBackbone(
        vit=transformer, body=body, strides=settings["strides"], width=vit["width"], channels=channels, tuned=tuned
    )


def _rpn(settings: Settings, channels: int) -> RPN:
    rpn = settings["rpn"]
    anchors = Anchors.of(settings["anchor_sizes"], settings["anchor_ratios"])
    hidden = rpn["channels"] or channels
    return RPN(
        head=RPNHead(in_channels=channels, channels=hidden, convs=rpn["convs"], anchors_per_cell=anchors.per_cell),
        anchors=anchors,
        coder=BoxCoder(),
        matcher=Matcher(background_iou=rpn["background_iou"], object_iou=rpn["object_iou"], keep_best=True),
        sampler=Sampler(count=rpn["samples"], object_fraction=rpn["object_fraction"]),
        train_counts=ProposalCounts(rpn["train_before_nms"], rpn["train_proposals"]),
        # An image cannot have more detections of a class than proposals, so a raised cap raises these too.
        test_counts=ProposalCounts(*(_with_room(rpn[key], settings) for key in ("test_before_nms", "test_proposals"))),
        nms_iou=rpn["nms_iou"],
        score_floor=rpn["score_floor"],
        tuned=settings["tuned"],
    )


def _with_room(proposals: int, settings: Settings) -> int:
    return max(proposals, proposals * settings["max_detections"] // 100)


def _roi_heads(settings: Settings, network: nn.Module, channels: int, num_classes: int) -> RoIHeads:
    roi = settings["roi"]
    if roi["head"] == "backbone":
        head, features = box_heads.backbone_head(network, [] if settings["fpn"] else settings["strides"], roi["size"])
    else:
        make_head = box_heads.conv_head if roi["head"] == "conv" else box_heads.mlp_head
        head, features = make_head(channels, roi["size"], roi["width"])
    pooler = Pooler(
        strides=sorted(set(settings["strides"])),
        size=roi["size"],
        sampling_ratio=roi["sampling_ratio"],
        align=roi["pooling"] == "align",
        channels_first=isinstance(head[0], nn.Flatten),
        context=roi["context"],
    )
    edge_head = None
    if edges := settings["edges"]:
        edge_head = EdgeHead(
            strides=pooler.strides,
            channels=channels,
            width=edges["width"],
            samples=edges["samples"],
            tuned=settings["tuned"],
        )
    return RoIHeads(
        pooler=pooler,
        box_head=head,
        box_predictor=BoxPredictor(features=features, num_classes=num_classes, class_agnostic=roi["class_agnostic"]),
        coder=BoxCoder(shift_weight=10, growth_weight=5),
        matcher=Matcher(background_iou=roi["object_iou"], object_iou=roi["object_iou"], keep_best=False),
        sampler=Sampler(count=roi["samples"], object_fraction=roi["object_fraction"]),
        box_beta=roi["box_beta"],
        refine=settings["refine"],
        score_floor=settings["score_floor"],
        nms_iou=settings["nms_iou"],
        max_detections=settings["max_detections"],
        edge_head=edge_head,
        jittered_objects=roi["jittered_objects"],
        tuned=settings["tuned"],
    )


def _check_levels(settings: Settings) -> None:
    strides, sizes = list(settings["strides"]), settings["anchor_sizes"]
    doubling = all(b == 2 * a for a, b in pairwise(sorted(set(strides)))) and len(set(strides[:-1])) == len(strides) - 1
    if not strides or not doubling or (len(strides) > 1 and not settings["fpn"]):
        raise UserError(
            f"model.strides={strides} cannot be used.\n"
            "Give one stride without a pyramid, or doubling strides such as [8,16,32] with one."
        )
    levels = len(strides) + bool(settings["fpn"])
    if len(sizes) != levels or not all(
        isinstance(level, list) and level and len(level) == len(sizes[0]) for level in sizes
    ):
        example = ",".join(f"[{32 * 2**level}]" for level in range(levels))
        raise UserError(
            f"model.anchor_sizes={sizes} does not fit this model's {plural(levels, 'feature level')}.\n"
            f"Give each level a list of equally many sizes, as in 'model.anchor_sizes=[{example}]'."
        )
