"""The tuned way to run stock modules: same parameters, same mathematics, fewer passes over memory."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn
from torchvision.models.mobilenetv3 import InvertedResidual
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from frcnn.ops.conv import add_and_activate, conv2d, linear


def run(module: nn.Module, x: Tensor, *, tuned: bool, residual: Tensor | None = None) -> Tensor:
    """`module(x) + residual`"""
    if tuned:
        return _run_layers([module], x, residual)
    return module(x) if residual is None else module(x) + residual


def _run_layers(modules: Iterable[nn.Module], x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """`relu(Sequential(*modules)(x) + residual)`; a convolution takes in the frozen norm and ReLU that follow it."""
    layers = _flattened(modules)
    while layers:
        layer = layers.pop(0)
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            x = _run_block(layer, x)
            continue
        norm = layers.pop(0) if layers and isinstance(layers[0], FrozenBatchNorm2d) else None
        if not layers:
            return _run_affine(layer, norm, x, residual, relu)
        x = _run_affine(layer, norm, x, None, relu=isinstance(layers[0], nn.ReLU))
        layers = layers[1:] if isinstance(layers[0], nn.ReLU) else layers
    x = x if residual is None else x + residual
    return x.relu() if relu else x


def _run_block(block: nn.Module, x: Tensor) -> Tensor:
    if isinstance(block, BasicBlock | Bottleneck):
        layers = [block.conv1, block.bn1, block.relu, block.conv2, block.bn2]
        if isinstance(block, Bottleneck):
            layers += [block.relu, block.conv3, block.bn3]
        shortcut = x if block.downsample is None else _run_layers([block.downsample], x)
        return _run_layers(layers, x, shortcut, relu=True)
    if isinstance(block, InvertedResidual):
        return _run_layers([block.block], x, x if block.use_res_connect else None)
    # A tuned convolution may return a view, which an in-place activation must not overwrite.
    return block(x.clone() if getattr(block, "inplace", False) and x.requires_grad else x)


def _run_affine(
    layer: nn.Conv2d | nn.Linear, norm: FrozenBatchNorm2d | None, x: Tensor, residual: Tensor | None, relu: bool
) -> Tensor:
    weight: Tensor = layer.weight
    bias: Tensor | None = layer.bias
    if isinstance(layer, nn.Linear):
        return linear(x, weight, bias, residual=residual, relu=relu)
    assert not isinstance(layer.padding, str)
    assert layer.dilation == (1, 1)
    convolve = partial(conv2d, x, stride=layer.stride, padding=layer.padding, groups=layer.groups)
    if norm is None:
        return convolve(weight, bias, residual=residual, relu=relu)
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
    # The scale goes on the filter or on the output, whichever is smaller.
    if weight[0].numel() <= x[:, 0, :: layer.stride[0], :: layer.stride[1]].numel():
        return convolve(weight * scale[:, None, None, None], shift, residual=residual, relu=relu)
    output = convolve(weight)
    scale, shift = (tensor.to(output.dtype)[:, None, None] for tensor in (scale, shift))
    return add_and_activate((output * scale).add_(shift), residual, relu)


def _flattened(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [
        leaf for module in modules for leaf in (_flattened(module) if isinstance(module, nn.Sequential) else [module])
    ]
