"""The optimiser and its learning rate. Both follow the config alone: a checkpoint gives them nothing but momentum."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from frcnn.config.dotted import Config
from frcnn.config.settings import Optim, Trainer
from frcnn.data.sampler import TrainBatches
from frcnn.errors import UserError
from frcnn.model.detector import PUBLISHED
from frcnn.model.vit import ViT
from frcnn.training.muon import Muon

HELD_SHARE = 0.5  # of a run, for which the trapezoid schedule holds the full rate
_OUTPUT_LAYERS = ("cls_logits", "cls_score", "bbox_pred", "edge_pred", "iou_pred")
_DETAIL_RATE = 10
_MUON_SIDE = 1024  # Muon's time grows with the cube of a matrix's shorter side
_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"sgd": SGD, "adamw": AdamW, "muon": Muon}
_OWN_ARGUMENTS = {
    "sgd": ("momentum", "dampening", "nesterov"),
    "adamw": ("betas", "eps", "amsgrad"),
    "muon": ("momentum", "betas", "eps", "amsgrad"),
}


def build_optimizer(
    model: nn.Module,
    optim: Optim,
    *,
    fused: bool,
    known_share: float | None = None,
    added: Iterable[tuple[str, nn.Parameter]] = (),
) -> Optimizer:
    """`added` are named parameters outside the model. `known_share` is of the classes that pre-trained heads know."""
    members = defaultdict(list)
    block_rates = _block_rates(model, optim)
    for name, parameter in (*model.named_parameters(), *added):
        if parameter.requires_grad:
            is_hidden = _is_hidden(name, parameter)
            factor = optim.backbone_lr_factor if name.startswith("backbone.body.") else 1.0
            factor = block_rates[parameter] / optim.lr if parameter in block_rates else factor
            factor *= _pretrained_rate(name, optim, known_share) if is_hidden and known_share is not None else 1.0
            factor *= optim.bias_lr_factor if name.endswith("bias") else 1.0
            decay = optim.weight_decay if parameter.ndim > 1 or optim.decay_biases else 0.0
            muon = optim.name == "muon" and is_hidden and min(len(parameter), parameter[0].numel()) <= _MUON_SIDE
            members[factor, decay, muon].append((name, parameter))
    groups = [
        {"params": named, "lr_factor": factor, "weight_decay": decay, "muon": muon}
        for (factor, decay, muon), named in members.items()
    ]
    arguments = {name: optim.plain[name] for name in _OWN_ARGUMENTS[optim.name] if optim.plain.get(name) is not None}
    if "betas" in arguments:
        arguments["betas"] = tuple(map(float, arguments["betas"]))
    # Fused SGD leaves its momentum uninitialised if it skips its first step. Zeros are the same start, unless dampened.
    fused = fused and not arguments.get("dampening")
    optimizer = _OPTIMIZERS[optim.name](groups, lr=optim.lr, fused=fused or None, **arguments)
    if fused and optim.name == "sgd" and arguments.get("momentum"):
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    optimizer.register_load_state_dict_pre_hook(_match_state_by_name)
    return optimizer


def check_arguments(optim: Optim, typed: Config) -> None:
    """Refuse one optimiser's own arguments for another."""
    for name in dict.fromkeys(name for names in _OWN_ARGUMENTS.values() for name in names):
        if typed.get(f"optim.{name}") is not None and name not in _OWN_ARGUMENTS[optim.name]:
            other = next(other for other, names in _OWN_ARGUMENTS.items() if name in names)
            raise UserError(f"optim.{name} has no effect on {optim.name}.\nLeave it out, or use optim={other}.")
    if optim.name == "sgd" and optim.nesterov and (optim.dampening or not optim.momentum):
        raise UserError("optim.nesterov needs momentum without dampening.\nSet optim.momentum, and no optim.dampening.")


def _pretrained_rate(name: str, optim: Optim, known_share: float) -> float:
    """Slow hidden layers keep what the heads know. That pays on familiar objects, and costs on new ones.

    The heads have also learnt to rely on the tokens, which say little of small, unfamiliar things. So for those the
    layer that adds the detail learns much faster.
    """
    factor = 1 - known_share * (1 - optim.heads_lr_factor)
    is_detail = name.startswith("backbone.laterals.") and optim.name == "muon"  # whose steps have a bounded size
    return factor * (known_share + (1 - known_share) * _DETAIL_RATE) if is_detail else factor


def _block_rates(model: nn.Module, optim: Optim) -> dict[nn.Parameter, float]:
    """A transformer's last block learns at `vit_lr`, and each one before it more slowly."""
    return {
        parameter: optim.vit_lr * optim.vit_layer_decay**below
        for vit in model.modules()
        if isinstance(vit, ViT)
        for below, block in enumerate(reversed(vit.network.blocks))
        for parameter in block.parameters()
    }


def _is_hidden(name: str, parameter: nn.Parameter) -> bool:
    """The heads' matrices and filters before their outputs. Only those suit Muon; the rest do better with AdamW."""
    layer = name.rpartition(".")[0].rpartition(".")[2]
    return parameter.ndim > 1 and not name.startswith(PUBLISHED) and layer not in _OUTPUT_LAYERS


@dataclass(frozen=True, kw_only=True)
class RunLength:
    """In epochs or in optimiser steps. The schedule spans it, even if early stopping ends the run first."""

    batches: TrainBatches
    trainer: Trainer

    def share_done(self, step: int) -> float:
        """From 0 at the start to 1 at the end. Epochs are counted in images, so a new batch size moves nothing."""
        limits = [(self.batches.epochs_done, self.trainer.max_epochs), (step, self.trainer.max_steps)]
        return min(1.0, max((done / limit if limit else 1.0 for done, limit in limits if limit is not None), default=0))

    def steps_left(self, step: int) -> int | None:
        """None for a run without an end."""
        left = [] if self.trainer.max_steps is None else [self.trainer.max_steps - step]
        if self.trainer.max_epochs is not None:
            later_epochs = self.trainer.max_epochs - self.batches.cursor.epoch - 1
            left.append(self._steps_left_in_epoch + later_epochs * self.steps_per_epoch)
        return max(0, min(left)) if left else None

    def last_epoch(self, step: int) -> int | None:
        """Counted from 1."""
        if (left := self.steps_left(step)) is None:
            return None
        later_steps = max(0, left - self._steps_left_in_epoch)
        return self.batches.cursor.epoch + 1 + math.ceil(later_steps / self.steps_per_epoch)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.batches) / self.trainer.accumulate_grad_batches)

    @property
    def _steps_left_in_epoch(self) -> int:
        return (
            self.steps_per_epoch - self.batches.batches_done // self.trainer.accumulate_grad_batches
            if self.batches.images_left
            else 0
        )


def learning_rate(optim: Optim, *, peak: float, step: int, epochs_done: float, share_done: float) -> float:
    """A linear warm-up over the first steps, times the schedule's fall over the run or after each milestone epoch."""
    warm_up = min(1.0, (step + 1) / max(1, optim.warmup_steps))
    if optim.schedule == "cosine":
        decay = (1 + math.cos(math.pi * share_done)) / 2
    elif optim.schedule == "trapezoid":
        decay = min(1.0, (1 - share_done) / (1 - HELD_SHARE))
    else:
        decay = optim.gamma ** sum(epochs_done >= milestone for milestone in optim.milestones)
    return peak * warm_up * decay


def scale_rates(optimizer: Optimizer, lr: float) -> float:
    """The rate at which the schedule peaks: `lr` or, for an optimiser of the user's, its highest."""
    is_ours = any("lr_factor" in group for group in optimizer.param_groups)  # the user may have added a group
    peak = lr if is_ours else max(float(group["lr"]) for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        group.setdefault("lr_factor", group["lr"] / peak if peak else 0.0)
    return peak


def set_rate(optimizer: Optimizer, rate: float, device: torch.device | None = None) -> None:
    """With `device`, as tensors there, which a fused optimiser takes."""
    for group in optimizer.param_groups:
        own = rate * group["lr_factor"]
        group["lr"] = own if device is None else torch.full((), own, dtype=torch.float32, device=device)


def is_fused(optimizer: Optimizer) -> bool:
    """If so, it skips a step where the tensor `optimizer.found_inf` is 1, as it does for PyTorch's GradScaler."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def clip_gradient_norm(parameters: list[nn.Parameter], limit: float) -> None:
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    # On a CPU, looking at the norm is free and mostly saves a pass over all gradients. On a GPU it would be a wait.
    if not norm.is_cpu or norm > limit:
        nn.utils.clip_grads_with_norm_(parameters, limit, norm)


def _match_state_by_name(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Keep this optimiser's groups and settings, and give each of its parameters the state saved under its name."""
    by_name = {
        name: saved["state"].get(index)
        for group in saved["param_groups"]
        for name, index in zip(group["param_names"], group["params"], strict=True)
    }
    named = [
        pair for group in optimizer.param_groups for pair in zip(group["param_names"], group["params"], strict=True)
    ]
    state = {}
    for index, (name, parameter) in enumerate(named):
        if found := by_name.get(name):
            # Fused kernels walk raw memory, so the state must be laid out like its parameter on this device.
            state[index] = {
                key: value if key == "step" else torch.empty_like(parameter).copy_(value)
                for key, value in found.items()
            }
        elif isinstance(optimizer, SGD) and (saved["state"] or optimizer.state):  # fused, it needs all momenta or none
            state[index] = {"momentum_buffer": torch.zeros_like(parameter)}
    return {"state": state, "param_groups": optimizer.state_dict()["param_groups"]}
