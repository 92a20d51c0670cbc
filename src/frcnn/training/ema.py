"""An exponential moving average (EMA) of the weights, kept in a second copy of the detector."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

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
def update_average(average: nn.Module, model: nn.Module, *, step: int, decay: float) -> None:
    """Call after each optimiser step. Later on, several steps are folded in at once: an update reads every weight."""
    steps = 1 if step <= _EVERY_STEP_UNTIL else _INTERVAL
    if step % steps:
        return
    pairs: list[tuple[Tensor, Tensor]] = [
        *(pair for pair in zip(average.parameters(), model.parameters(), strict=True) if pair[1].requires_grad),
        *(pair for pair in zip(average.buffers(), model.buffers(), strict=True) if pair[1].is_floating_point()),
    ]
    kept = min(decay, (1 + step) / (_WARM_UP + step)) ** steps
    torch._foreach_lerp_([old for old, _ in pairs], [new for _, new in pairs], 1 - kept)
