"""Our C4 and VGG detectors, refitted to compute what those of faster-rcnn.pytorch do."""

import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from frcnn.errors import UserError
from frcnn.legacy.parts import STRIDE, CentredAnchors, FloatResize, GridPooler, InclusiveCoder, InclusivePooler
from frcnn.model.assembly import Settings, assemble
from frcnn.model.detector import FasterRCNN, Preprocess

_PIXEL_MEANS = (122.7717, 115.9465, 102.9801)  # red, green, blue


def is_legacy(settings: Settings) -> bool:
    return "branch" in settings


def legacy_resize(settings: Settings) -> FloatResize:
    return FloatResize(settings["min_size"], settings["max_size"])


def assemble_legacy(settings: Settings, num_classes: int, *, load_pretrained: bool, seed: int = 0) -> FasterRCNN:
    _check(settings, load_pretrained=load_pretrained)
    model = assemble(settings, num_classes, load_pretrained=load_pretrained, seed=seed)
    body, roi_heads, resize = model.backbone.body, model.roi_heads, legacy_resize(settings)
    if load_pretrained:  # Caffe's networks read blue first
        first = next(layer for layer in body.modules() if isinstance(layer, nn.Conv2d))
        with torch.no_grad():
            first.weight.copy_(first.weight.flip(1))
    if isinstance(pool := getattr(body, "maxpool", None), nn.MaxPool2d):
        pool.padding, pool.ceil_mode = 0, True
    for block in model.modules():
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride

    model.preprocess = Preprocess(mean=[mean / 255 for mean in _PIXEL_MEANS], std=[1 / 255] * 3, multiple=1)
    model.rpn.anchors = CentredAnchors.of(settings["anchor_sizes"], settings["anchor_ratios"])
    for stage in (model.rpn, roi_heads):
        stage.coder = InclusiveCoder(stage.coder.shift_weight, stage.coder.growth_weight, resize=resize)
    usual = roi_heads.pooler
    pooler = GridPooler if usual.align and settings["branch"] == "master" else InclusivePooler
    roi_heads.pooler = pooler(strides=[STRIDE], size=usual.size, sampling_ratio=usual.sampling_ratio, align=usual.align)
    return model


def _check(settings: Settings, *, load_pretrained: bool) -> None:
    if settings["fpn"] or list(settings["strides"]) != [STRIDE]:
        raise UserError(f"model={settings['name']} has one feature level.\nLeave out model.fpn and model.strides.")
    if load_pretrained and settings["pretrained"] is True:
        raise UserError(
            f"model={settings['name']} needs Caffe's ImageNet weights, which cannot be downloaded.\n"
            "Give them as model.pretrained=FILE_caffe.pth, or use model=resnet101_c4 or model=vgg16."
        )
