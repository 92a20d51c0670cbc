"""3×3 convolution (padding 1) where Winograd's does not pay: by oneDNN, or as a product with the input's patches.

Shapes: N images, H×W cells, C input and K output channels.
"""

from itertools import product as pairs

import torch
from torch import Tensor
from torch.nn import functional as F

from frcnn.ops.matmul import ONEDNN, product, transposed_product
from frcnn.ops.rows import as_maps, as_rows

Stride = tuple[int, int]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Stride) -> Tensor:
    if not _filter_outweighs(x, weight, stride):
        return F.conv2d(x, weight, bias, stride, 1)
    patches = _patches(_padded(x), stride)
    rows = product(patches.reshape(-1, weight[0].numel()), as_rows(weight).reshape(len(weight), -1), bias)
    return as_maps(rows, *patches.shape[:3])


def input_gradient(grad: Tensor, x: Tensor, weight: Tensor, stride: Stride) -> Tensor:
    if not _filter_outweighs(x, weight, stride):
        geometry = (stride, (1, 1), (1, 1), False, (0, 0), 1)  # then padding, dilation, no transposition, groups
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (True, False, False))[0]
    padded = x.new_zeros(len(x), x.shape[2] + 2, x.shape[3] + 2, x.shape[1])
    patches = _patches(padded, stride)
    shares = product(as_rows(grad), as_rows(weight).reshape(len(weight), -1).T).view(patches.shape)
    for row, column in pairs(range(3), repeat=2):  # one at a time, since patches overlap
        patches[:, :, :, row, column].add_(shares[:, :, :, row, column])
    return padded[:, 1:-1, 1:-1].permute(0, 3, 1, 2)


def filter_gradient(grad: Tensor, x: Tensor, stride: Stride) -> Tensor:
    """For channels-last input, oneDNN's own is up to five times slower."""
    filters = transposed_product(as_rows(grad), _patches(_padded(x), stride).reshape(-1, 9 * x.shape[1]))
    return as_maps(filters.view(-1, x.shape[1]), grad.shape[1], 3, 3)


def _filter_outweighs(x: Tensor, weight: Tensor, stride: Stride) -> bool:
    """With few cells, oneDNN's convolution spends a third of its time rearranging the filter; its product does not."""
    return ONEDNN and x[:, 0, :: stride[0], :: stride[1]].numel() <= len(weight)


def _padded(x: Tensor) -> Tensor:
    return F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))


def _patches(padded: Tensor, stride: Stride) -> Tensor:
    """A view of (N, H + 2, W + 2, C) as (N, rows, columns, 3, 3, C)."""
    return padded.unfold(1, 3, stride[0]).unfold(2, 3, stride[1]).permute(0, 1, 2, 4, 5, 3)
