"""From a run's model settings to the model and the resizing that belongs to it."""

import copy

from torch import nn

from frcnn.config.settings import Model
from frcnn.data.transforms import Resize
from frcnn.errors import UserError
from frcnn.legacy.model import assemble_legacy, is_legacy, legacy_resize
from frcnn.model.assembly import assemble
from frcnn.model.detector import FasterRCNN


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
