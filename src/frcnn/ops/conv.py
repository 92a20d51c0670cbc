"""Convolution and linear layers with their residual add and ReLU, each by the algorithm that suits its shape.

Shapes: N images, H×W cells, C input and K output channels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from frcnn.ops import patches, winograd
from frcnn.ops.matmul import product, suits_tuned_kernels, transposed_product
from frcnn.ops.rows import as_maps, as_rows


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: tuple[int, ...] = (1, 1),
    padding: tuple[int, ...] = (0, 0),
    groups: int = 1,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """`relu(conv2d(x) + residual)`"""
    if suits_tuned_kernels(x) and groups == 1:
        geometry = (*weight.shape[2:], *padding)
        if geometry == (1, 1, 0, 0):
            x = x if stride == (1, 1) else x[:, :, :: stride[0], :: stride[1]]
            rows = linear(
                as_rows(x), weight.flatten(1), bias, residual=None if residual is None else as_rows(residual), relu=relu
            )
            return as_maps(rows, len(x), x.shape[2], x.shape[3])
        if geometry == (3, 3, 1, 1):
            return _Conv3x3.apply(x, weight, bias, residual, stride, relu)
    return add_and_activate(F.conv2d(x, weight, bias, stride, padding, 1, groups), residual, relu)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """`relu(linear(x) + residual)` for (rows, C) input."""
    if suits_tuned_kernels(x):
        return _Linear.apply(x, weight, bias, residual, relu)
    return add_and_activate(F.linear(x, weight, bias), residual, relu)


def add_and_activate(result: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """`relu(result + residual)`, in place."""
    if residual is not None:
        result = result.add_(residual)
    return result.relu_() if relu else result


def _before_relu(grad: Tensor, output: Tensor | None) -> Tensor:
    return grad if output is None else torch.ops.aten.threshold_backward(grad, output, 0)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool
    ) -> Tensor:
        output = add_and_activate(product(x, weight, bias, residual), None, relu)
        ctx.save_for_backward(x, weight, output if relu else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        for_input, for_weight, for_bias, for_residual, _ = ctx.needs_input_grad
        grad = _before_relu(grad, output)
        weight_grad = transposed_product(grad, x) if for_weight else None
        # Make room for the input's gradient: in the box head, these are the step's largest tensors.
        del x, output
        ctx.maybe_clear_saved_tensors()
        input_grad = product(grad, weight.T) if for_input else None
        return input_grad, weight_grad, grad.sum(0) if for_bias else None, grad if for_residual else None, None


class _Conv3x3(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        stride: tuple[int, int],
        relu: bool,
    ) -> Tensor:
        ctx.stride, ctx.by_winograd = stride, stride == (1, 1) and winograd.pays(x, weight)
        output = winograd.convolve(x, weight, bias) if ctx.by_winograd else patches.convolve(x, weight, bias, stride)
        # Detached, so that autograd does not take the result for a view and forbid later in-place layers.
        output = add_and_activate(output, residual, relu).detach()
        ctx.save_for_backward(x, weight, output if relu else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        for_input, for_weight, for_bias, for_residual, *_ = ctx.needs_input_grad
        grad = _before_relu(grad, output)
        if ctx.by_winograd:
            grads = winograd.gradients(grad, x, weight, for_input=for_input, for_weight=for_weight)
        else:
            grads = (
                patches.input_gradient(grad, x, weight, ctx.stride) if for_input else None,
                patches.filter_gradient(grad, x, ctx.stride) if for_weight else None,
            )
        return *grads, as_rows(grad).sum(0) if for_bias else None, grad if for_residual else None, None, None
