"""The detectors that the speed benchmark compares, behind one interface."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch
from hydra import compose, initialize_config_dir
from lightning_utilities.core.apply_func import apply_to_collection
from omegaconf import OmegaConf
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from frcnn.data.samples import Sample
from frcnn.hardware.devices import has_bfloat16
from frcnn.model.padding import Buckets, StaticInputs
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


class Loaded(NamedTuple):
    """A batch as a loader leaves it on the device, which is not timed."""

    samples: Batch
    padded: StaticInputs | None


class Contender:
    def __init__(
        self, kind: str, preset: str, min_size: int, weights: dict[str, Tensor], device: torch.device, *, mixed: bool
    ) -> None:
        classes = len(weights["roi_heads.box_predictor.cls_score.bias"]) - 1
        self.ours, self.device = kind.startswith("frcnn"), device
        self.buckets = Buckets(min_size, 1333, 32) if self.ours and device.type == "cuda" else None
        half = torch.bfloat16 if device.type == "cpu" or has_bfloat16(device) else torch.float16
        self.autocast = functools.partial(torch.autocast, device.type, half, enabled=mixed)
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

    def load(self, batch: Batch) -> Loaded:
        images, targets = [sample.image for sample in batch], [sample.target for sample in batch]
        loaded = Loaded(batch, self.buckets and self.buckets.padded(images, targets))
        return apply_to_collection(loaded, Tensor, Tensor.to, self.device)

    def losses(self, batch: Loaded) -> dict[str, Tensor]:
        samples = batch.samples
        if not self.ours:
            return self.model.train()(*stock_inputs(samples, self.device))
        if batch.padded is not None:
            return self.model.losses(batch.padded)
        return self.model.losses([sample.image for sample in samples], [sample.target for sample in samples])

    def train(self, batch: Loaded) -> None:
        self.optimizer.zero_grad()
        with self.autocast():
            losses = self.losses(batch)
        torch.stack(list(losses.values())).sum().backward()
        self.optimizer.step()

    @torch.no_grad()
    def infer(self, batch: Loaded) -> None:
        samples = batch.samples
        with self.autocast():
            if self.ours:
                self.model.eval().detections([each.image for each in samples], [each.original_size for each in samples])
            else:
                self.model.eval()(stock_inputs(samples, self.device)[0])
