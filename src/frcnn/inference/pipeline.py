"""A model built from its settings, with its resize: from an image of any size to detections in its pixels."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.config.dotted import updated
from frcnn.config.keys import rules_of
from frcnn.config.rules import check_values
from frcnn.config.settings import Model
from frcnn.data.transforms import Resize
from frcnn.errors import UserError
from frcnn.legacy.model import assemble_legacy, is_legacy, legacy_resize
from frcnn.model.assembly import assemble
from frcnn.model.detector import FasterRCNN
from frcnn.model.structures import Detections, Size
from frcnn.runs.checkpoint import Checkpoint, RunState, model_weights


def build_model(
    settings: Model, num_classes: int, *, load_pretrained: bool, backbone: nn.Module | None = None, seed: int = 0
) -> FasterRCNN:
    """Without `load_pretrained` nothing is read or downloaded: the weights are to come from a checkpoint."""
    if is_legacy(settings.plain):
        return assemble_legacy(settings.plain, num_classes, load_pretrained=load_pretrained, seed=seed)
    return assemble(settings.plain, num_classes, load_pretrained=load_pretrained, backbone=backbone, seed=seed)


def build_resize(settings: Model) -> Resize:
    return legacy_resize(settings.plain) if is_legacy(settings.plain) else Resize(settings.min_size, settings.max_size)


def copied(backbone: object) -> nn.Module | None:
    """So that the user's own object keeps its weights."""
    if not isinstance(backbone, nn.Module | None):
        raise UserError(f"backbone={backbone!r} is not an nn.Module.\nA timm network's name goes in model.backbone.")
    return copy.deepcopy(backbone)


class Pipeline(nn.Module):
    def __init__(self, model: FasterRCNN, resize: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.resize = resize

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, backbone: nn.Module | None = None) -> "Pipeline":
        state = RunState.of(checkpoint)
        settings = Model(state.config["model"])
        model = build_model(settings, len(state.classes), load_pretrained=False, backbone=copied(backbone))
        try:
            model.load_state_dict(model_weights(checkpoint))
        except RuntimeError as error:
            raise UserError(
                f"the checkpoint's weights do not fit its own model, {settings.name}: "
                f"{str(error).splitlines()[1].strip()[:200]}\nUse another checkpoint."
            ) from None
        return cls(model, build_resize(settings)).eval().requires_grad_(False)

    def forward(self, image: Tensor) -> Detections:
        """Takes (3, H, W) uint8 and answers on the CPU. Resizing is on the CPU too, as in validation."""
        return self.batch([image])[0]

    def batch(self, images: Sequence[Tensor]) -> list[Detections]:
        device, sizes = next(self.parameters()).device, [(image.shape[1], image.shape[2]) for image in images]
        return detect_within_memory(self.model, [self.resize(image).to(device) for image in images], sizes)


def detect_within_memory(model: FasterRCNN, images: list[Tensor], output_sizes: list[Size]) -> list[Detections]:
    """All together or, if the GPU has no room for that, in halves."""
    if len(images) == 1:
        return model.detections(images, output_sizes)
    with suppress(torch.OutOfMemoryError):  # the error holds the pass's tensors, so it must be gone before the next
        return model.detections(images, output_sizes)
    halves = slice(len(images) // 2), slice(len(images) // 2, None)
    return [found for half in halves for found in detect_within_memory(model, images[half], output_sizes[half])]


def with_settings(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint with these keys of its model's config replaced; None keeps what is there.

    `size` stands for min_size, with max_size in proportion, and `proposals` for those of the RPN in testing.
    """
    given = {key: value for key, value in settings.items() if value is not None}
    check_values(given.items(), rules_of("predict"))
    own = Model(RunState.of(checkpoint).config["model"])
    if size := given.pop("size", None):
        given |= {"min_size": size, "max_size": math.ceil(own.max_size * size / own.min_size)}
    if proposals := given.pop("proposals", None):
        given |= {"rpn.test_proposals": proposals, "rpn.test_before_nms": max(proposals, own.rpn.test_before_nms)}
    changes = {f"config.model.{key}": value for key, value in given.items()}
    return checkpoint | {"frcnn": updated(checkpoint["frcnn"], changes)}
