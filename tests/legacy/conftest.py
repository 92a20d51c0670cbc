"""Files as faster-rcnn.pytorch writes them, made without the code under test."""

import json
import zlib
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import models


def as_saved(weights, groups, *, rate=1e-3, **entries):
    """`groups` are (name, factor on the rate, decay). Old PyTorch keyed the optimiser's state by memory address."""
    addresses = [139_000_000_000 - 72 * index for index in range(len(groups))]
    random = torch.Generator().manual_seed(1)
    optimizer = {
        "state": {
            address: {"momentum_buffer": 0.01 * torch.randn(weights[name].shape, generator=random)}
            for address, (name, _, _) in zip(addresses, groups, strict=True)
        },
        "param_groups": [
            {"params": [address], "lr": rate * factor, "weight_decay": decay, "momentum": 0.9}
            for address, (_, factor, decay) in zip(addresses, groups, strict=True)
        ],
    }
    return {"session": 1, "epoch": 3, "model": weights, "optimizer": optimizer, "pooling_mode": "align", **entries}


@pytest.fixture(scope="session")
def reference(real_data):
    """A case's recorded outputs, and the checkpoint that gave them."""

    def tensor(key, shape, mean, std, kind=None):
        values = mean + std * np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        return torch.tensor(values, dtype=torch.int64 if kind else torch.float32)

    def load(name):
        case = json.loads((real_data / "jwyang" / f"{name}.json").read_text())
        weights = OrderedDict((entry[0], tensor(*entry)) for entry in case["tensors"])
        return case, as_saved(weights, case["optimizer_groups"], **case["checkpoint"])

    return load


@pytest.fixture(scope="session")
def old_checkpoint():
    """Makes one with a ResNet-50, the smallest network that can be imported. Its trunk is shared: do not change it."""
    torch.manual_seed(0)
    net = models.resnet50()
    for name, parameter in net.named_parameters():
        if name.endswith(("bn3.weight", "bn1.weight")):
            nn.init.constant_(parameter, 0.02 if name == "bn1.weight" else 0.3)

    def make(*, classes=3, anchors=9, agnostic=False, **entries):
        torch.manual_seed(0)
        rpn = {
            "RPN_Conv": nn.Conv2d(1024, 512, 3),
            "RPN_cls_score": nn.Conv2d(512, 2 * anchors, 1),
            "RPN_bbox_pred": nn.Conv2d(512, 4 * anchors, 1),
        }
        parts = {
            "RCNN_rpn": nn.ModuleDict(rpn),
            "RCNN_base": nn.Sequential(*list(net.children())[:7]),
            "RCNN_top": nn.Sequential(net.layer4),
            "RCNN_cls_score": nn.Linear(2048, classes + 1),
            "RCNN_bbox_pred": nn.Linear(2048, 4 if agnostic else 4 * (classes + 1)),
        }
        model = nn.ModuleDict(parts)
        frozen = ("RCNN_base.0.", "RCNN_base.1.", "RCNN_base.4.")
        groups = [
            (name, 1, 0 if name.endswith("bias") else 1e-4)
            for name, _ in model.named_parameters()
            if not name.startswith(frozen) and ".bn" not in name and "downsample.1" not in name
        ]
        return as_saved(model.state_dict(), groups, class_agnostic=agnostic, **entries)

    return make


@pytest.fixture(autouse=True)
def delete_checkpoints(tmp_path):
    """pytest would keep them, and they are hundreds of megabytes each."""
    yield
    for file in [*tmp_path.rglob("*.pth"), *tmp_path.rglob("*.ckpt"), *tmp_path.rglob("*.onnx")]:
        file.unlink()
