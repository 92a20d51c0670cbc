"""An exponential moving average (EMA) of the weights, kept in a second copy of the detector."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from frcnn.model.vit import ViT

_WARM_UP = 10  # the decay is at most (1 + step) / (_WARM_UP + step), so a short run forgets its first weights
_INTERVAL = 4
_EVERY_STEP_UNTIL = 100

M = TypeVar("M", bound=nn.Module)


def new_average(model: M) -> M:
    """What is frozen of a transformer is shared: it is most of the memory and of a checkpoint."""
    shared: dict[int, object] = {}
    for vit in (module for module in model.modules() if isinstance(module, ViT)):
        frozen = [vit] if vit.is_frozen else [weight for weight in vit.parameters() if not weight.requires_grad]
        shared |= {id(part): part for part in frozen}
    return copy.deepcopy(model, shared).requires_grad_(False)


@torch.no_grad()
def update_average(
    average: nn.Module, model: nn.Module, *, step: int, decay: float, skip: Tensor | None = None
) -> None:
    """Call after each optimiser step. Later on, several steps are folded in at once: an update reads every weight.

    `skip` is a flag on the device: where it is set, the average stays as it is.
    """
    steps = 1 if step <= _EVERY_STEP_UNTIL else _INTERVAL
    if step % steps:
        return
    weights = [pair for pair in zip(average.parameters(), model.parameters(), strict=True) if pair[1].requires_grad]
    buffers = list(zip(_statistics(average), _statistics(model), strict=True))
    if skip is not None:  # the optimiser keeps the weights finite, but a norm's statistics change in the forward pass
        buffers = [(old, torch.where(skip, old, new)) for old, new in buffers]
    olds, news = ([*side] for side in zip(*weights, *buffers, strict=True))
    share = 1 - min(decay, (1 + step) / (_WARM_UP + step)) ** steps
    if skip is None:
        torch._foreach_lerp_(olds, news, share)
    else:  # a tensor as lerp's weight would take a kernel for each weight
        changes = torch._foreach_sub(news, olds)
        torch._foreach_mul_(changes, share * ~skip)
        torch._foreach_add_(olds, changes)


def _statistics(model: nn.Module) -> list[Tensor]:
    """The buffers that training may change."""
    layers = (layer for layer in model.modules() if not isinstance(layer, FrozenBatchNorm2d | ViT))
    return [buffer for layer in layers for buffer in layer.buffers(recurse=False) if buffer.is_floating_point()]
