"""The detectors that the speed benchmark compares, behind one interface."""

from pathlib import Path
from typing import Any

import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from frcnn.data.samples import Sample
from frcnn.ops.machine import keep_freed_memory

Batch = list[Sample]
KINDS = ("stock", "stock-channels-last", "stock-compiled", "frcnn-untuned", "frcnn")


def train_config(*overrides: str) -> Any:
    with initialize_config_dir(str(Path(__file__).resolve().parents[1] / "conf"), version_base=None):
        return OmegaConf.to_container(compose("train", ["model.max_detections=100", *overrides]))


def stock_detector(preset: str, classes: int, min_size: int) -> FasterRCNN:
    backbone = resnet_fpn_backbone(backbone_name=preset.removesuffix("_fpn"), weights=None, trainable_layers=3)
    return FasterRCNN(backbone, num_classes=classes + 1, min_size=min_size)


def stock_inputs(batch: Batch, device: torch.device) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    images = [sample.image.to(device, non_blocking=True).float() / 255 for sample in batch]
    targets = [{"boxes": s.target.boxes.to(device), "labels": s.target.labels.to(device) + 1} for s in batch]
    return images, targets


class Contender:
    def __init__(self, kind: str, preset: str, min_size: int, weights: dict[str, Tensor], device: torch.device) -> None:
        classes = len(weights["roi_heads.box_predictor.cls_score.bias"]) - 1
        self.ours, self.device = kind.startswith("frcnn"), device
        if kind != "stock":  # the peer's best settings include our allocator
            keep_freed_memory()
        self.model: Any
        if self.ours:
            from frcnn.model.assembly import assemble  # here, so that its imports count in our memory alone

            settings = train_config(f"model={preset}", f"model.tuned={kind == 'frcnn'}")["model"]
            self.model = assemble(settings, classes, load_pretrained=False)
        else:
            self.model = stock_detector(preset, classes, min_size)
        self.model.load_state_dict(weights)
        self.model.to(device)
        if kind in ("stock-channels-last", "stock-compiled"):
            self.model.to(memory_format=torch.channels_last)
        if kind == "stock-compiled":  # the parts whose shapes do not depend on the data
            self.model.backbone.compile()
            self.model.rpn.head.compile()
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(trainable, lr=1e-4, momentum=0.9, weight_decay=5e-4, fused=kind != "stock")

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if not self.ours:
            return self.model.train()(*stock_inputs(batch, self.device))
        targets = [type(s.target)(*(field.to(self.device) for field in s.target)) for s in batch]
        return self.model.losses(self._images(batch), targets)

    def train(self, batch: Batch) -> None:
        self.optimizer.zero_grad()
        torch.stack(list(self.losses(batch).values())).sum().backward()
        self.optimizer.step()

    @torch.no_grad()
    def infer(self, batch: Batch) -> None:
        if self.ours:
            self.model.eval().detections(self._images(batch), [sample.original_size for sample in batch])
        else:
            self.model.eval()(stock_inputs(batch, self.device)[0])

    def _images(self, batch: Batch) -> list[Tensor]:
        return [sample.image.to(self.device, non_blocking=True) for sample in batch]
