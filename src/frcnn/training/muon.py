"""Muon (Jordan et al., 2024): momentum, made orthogonal, for matrices and filters. The other parameters get AdamW."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from frcnn.ops.matmul import product, suits_tuned_kernels

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # the paper's quintic, which takes singular values to about 1
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # an update is scaled to AdamW's usual size (Liu et al., 2025), so one rate suits both
_STACK_SIDES = (256, 2560)  # matrices share a stack if their short and long sides hold these equally often


class Muon(AdamW):
    """Groups with `muon=True` get Muon. `torch.optim.Muon` takes no filters, and its bfloat16 is slow on most CPUs."""

    def __init__(self, groups: list[dict[str, Any]], *, lr: float, momentum: float = 0.95, **adamw: Any) -> None:
        super().__init__(groups, lr=lr, **adamw)
        for group in self.param_groups:
            group["muon_momentum"] = momentum

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        self._update([group for group in groups if group["muon"]])
        return loss

    @torch.no_grad()
    def _update(self, groups: list[dict[str, Any]]) -> None:
        """Like fused AdamW, it obeys a GradScaler's `found_inf` and `grad_scale` without reading them."""
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        skip = None if found_inf is None else found_inf > 0
        work = []
        for group in groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                work.append((group, parameters, self._nesterov(parameters, group["muon_momentum"], skip, scale)))
        orthogonalise([update for _, _, updates in work for update in updates])
        for group, parameters, updates in work:
            rate = group["lr"] if skip is None else group["lr"] * ~skip
            torch._foreach_mul_(updates, [_ADAMW_RMS * math.sqrt(max(_matrix_shape(each))) for each in updates])
            torch._foreach_mul_(updates, rate)
            torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
            torch._foreach_sub_(parameters, updates)

    def _nesterov(
        self, parameters: list[Tensor], momentum: float, skip: Tensor | None, scale: Tensor | None
    ) -> list[Tensor]:
        for parameter in parameters:
            if "momentum_buffer" not in self.state[parameter]:  # AdamW loads no state without a step
                self.state[parameter].update(momentum_buffer=torch.zeros_like(parameter), step=torch.zeros(()))
        buffers = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if scale is not None:
            torch._foreach_div_(grads, scale)
        if skip is not None:
            grads = [torch.where(skip, buffer, grad) for buffer, grad in zip(buffers, grads, strict=True)]
        torch._foreach_lerp_(buffers, grads, 1 - momentum)
        return list(torch._foreach_lerp(grads, buffers, momentum))


def orthogonalise(updates: list[Tensor]) -> None:
    """Takes the singular values of each matrix, or of each filter as a row for each output, to about 1. In place."""
    if not updates:
        return
    # A CPU rounds its products too, after `torch.set_float32_matmul_precision`.
    cpu_products: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with torch.autocast(updates[0].device.type, enabled=False):
        if updates[0].is_cpu and cpu_products.fp32_precision in ("none", "ieee"):
            # The order of a matrix's columns is no matter, so a filter is flattened as it lies in memory.
            for filters in (update.movedim(1, -1) for update in updates):
                filters.copy_(_by_gram_matrix(filters.flatten(1)).reshape(filters.shape))
            return
        stacks = defaultdict(list)
        for update in updates:
            sides = zip(sorted(_matrix_shape(update)), _STACK_SIDES, strict=True)
            stacks[tuple(math.ceil(side / usual) for side, usual in sides)].append(update)
        for similar in stacks.values():
            _orthogonalise_as_stack(similar)


def _orthogonalise_as_stack(updates: list[Tensor]) -> None:
    """The paper's iteration, which is right with TF32's rounded products too. Padding with zeros changes nothing."""
    a, b, c = _NEWTON_SCHULZ
    shapes = [_matrix_shape(update) for update in updates]
    stack = updates[0].new_zeros(len(updates), max(map(min, shapes)), max(map(max, shapes)))
    places = [_place_in(stack, index, update) for index, update in enumerate(updates)]
    torch._foreach_copy_(places, updates)
    x = stack / (torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    stack.copy_(x)
    torch._foreach_copy_(updates, places)


def _place_in(stack: Tensor, index: int, update: Tensor) -> Tensor:
    """A view of the stack in the update's own shape, with the matrix's long side across."""
    rows, columns = _matrix_shape(update)
    row_step, column_step = (stack.shape[2], 1) if rows <= columns else (1, stack.shape[2])
    column_steps = [column_step * math.prod(update.shape[axis + 1 :]) for axis in range(1, update.ndim)]
    return stack.as_strided(update.shape, [row_step, *column_steps], index * stack.stride(0))


def _matrix_shape(update: Tensor) -> tuple[int, int]:
    return len(update), update.numel() // len(update)


def _by_gram_matrix(matrix: Tensor) -> Tensor:
    """The same with less arithmetic, but only with exact products: TF32's make it up to 8 times too large.

    Each iteration multiplies by a polynomial of the Gram matrix. So the factors are gathered on that small square, and
    the long side is touched only twice.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return _by_gram_matrix(matrix.T.contiguous()).T
    a, b, c = _NEWTON_SCHULZ
    times = product if suits_tuned_kernels(matrix) else torch.nn.functional.linear  # left @ right.T
    x = matrix / (matrix.norm() + 1e-12)
    gram, total = times(x, x), None
    for iteration in range(_ITERATIONS):
        factor = times(gram, gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        total = factor if total is None else times(factor, total.T)
        if iteration < _ITERATIONS - 1:
            gram = times(times(factor, gram), factor)
    assert total is not None
    return times(total, x.T)
