"""The networks that turn a box's pooled (C, P, P) features into one vector. Each comes with that vector's length."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead

from frcnn.errors import UserError


class Dropout(nn.Dropout):
    """The stock one takes no generator."""

    generator: torch.Generator | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * torch.empty_like(x).bernoulli_(1 - self.p, generator=self.generator).div_(1 - self.p)


def mlp_head(channels: int, size: int, width: int) -> tuple[nn.Sequential, int]:
    """Two linear layers, named as in torchvision's TwoMLPHead."""
    layers = OrderedDict[str, nn.Module](
        flatten=nn.Flatten(),
        fc6=nn.Linear(channels * size * size, width),
        relu6=nn.ReLU(),
        fc7=nn.Linear(width, width),
        relu7=nn.ReLU(),
    )
    return nn.Sequential(layers), width


def conv_head(channels: int, size: int, width: int) -> tuple[nn.Sequential, int]:
    """Four convolutions with BatchNorm and a linear layer: torchvision's v2 head."""
    return FastRCNNConvFCHead((channels, size, size), [channels] * 4, [width], norm_layer=nn.BatchNorm2d), width


def backbone_head(network: nn.Module, strides: list[int], size: int) -> tuple[nn.Sequential, int]:
    """The rest of the ImageNet network after stride 16: a ResNet's last stage, or VGG's first two linear layers."""
    if isinstance(network, models.ResNet) and strides == [16]:
        return nn.Sequential(network.layer4, nn.AdaptiveAvgPool2d(1), nn.Flatten()), network.fc.in_features
    if isinstance(network, models.VGG) and strides == [16] and size == 7:
        layers = (Dropout(each.p) if isinstance(each, nn.Dropout) else each for each in network.classifier[:-1])
        return nn.Sequential(nn.Flatten(), *layers), 4096
    raise UserError(
        "model.roi.head=backbone needs a ResNet or VGG-16 with model.fpn=null and model.strides=[16], "
        "and for VGG-16 model.roi.size=7.\nUse model=resnet50_c4 or model=vgg16, or model.roi.head=mlp."
    )
