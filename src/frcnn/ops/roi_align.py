"""RoIAlign as a sparse linear map, equal to `torchvision.ops.roi_align` with `aligned=False`.

Shapes: R boxes, P bins a side, S samples a bin side, C channels.
"""

from typing import Any

import torch
from torch import Tensor

from frcnn.ops.matmul import suits_tuned_kernels
from frcnn.ops.rows import Bags, FeatureTable, as_maps, mix_rows, transposed

_PIECE = 64


def roi_align(
    table: FeatureTable,
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    *,
    size: int,
    sampling_ratio: int,
    channels_first: bool = False,
) -> Tensor:
    """Pool (R, 4) boxes, given in cells of their own level, to (R, C, P, P); channels last unless asked."""
    boxes = boxes.to(table.rows.dtype)
    rows, weights = bin_taps(table.layout, boxes, images, levels, size=size, sampling_ratio=sampling_ratio)
    bags = Bags.even(rows, weights) if sampling_ratio > 0 else Bags.uneven(rows, weights)
    if channels_first and suits_tuned_kernels(boxes):
        return _PoolChannelsFirst.apply(table.rows, bags, size)
    return as_maps(mix_rows(table.rows, bags), len(boxes), size, size)


def bin_taps(
    layout: Tensor, boxes: Tensor, images: Tensor, levels: Tensor, *, size: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Each bin's rows of the table and their weights: (R, P, P, 2S · 2S), every vertical tap with every horizontal."""
    first, height, width = layout[levels].unbind(1)
    taps, shares = _axis_taps(boxes[:, :2], boxes[:, 2:], torch.stack([width, height], 1), size, sampling_ratio)
    (xs, ys), (x_weights, y_weights) = taps.unbind(1), shares.unbind(1)
    line_starts = (first + images.int() * height * width)[:, None, None] + ys * width[:, None, None]
    rows = (line_starts[:, :, None, :, None] + xs[:, None, :, None, :]).flatten(3)
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).flatten(3)
    return rows, weights


class _PoolChannelsFirst(torch.autograd.Function):
    """For a linear layer. Transposes piece by piece, so that the step's largest tensor is never there twice."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, bags: Bags, size: int) -> Tensor:
        ctx.bags, ctx.table_rows = bags, len(table)
        pooled = bags.sum(table.detach()).view(-1, size * size, table.shape[1])
        for boxes in pooled.split(_PIECE):
            boxes.copy_(transposed(boxes).view_as(boxes))
        return pooled.view(-1, table.shape[1], size, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        bags = ctx.bags.transposed(ctx.table_rows)
        pieces = [bags.sum(transposed(channels).flatten(0, 1)) for channels in grad.flatten(2).split(_PIECE, 1)]
        return torch.cat(pieces, 1), None, None


def _axis_taps(start: Tensor, end: Tensor, cells: Tensor, bins: int, sampling_ratio: int) -> tuple[Tensor, Tensor]:
    """Along x and y, the two cells beside each sample and their shares of the bin's mean: (R, 2, P, 2S) each."""
    bin_size = ((end - start).clamp(min=1) / bins)[..., None, None]
    if sampling_ratio > 0:
        samples, most = torch.full_like(bin_size, sampling_ratio), sampling_ratio
    else:
        samples = bin_size.ceil()
        most = int(samples.nan_to_num(1).max()) if len(samples) else 1
    sample = torch.arange(most, device=start.device)
    bin_starts = start[..., None, None] + torch.arange(bins, device=start.device)[:, None] * bin_size
    position = bin_starts + (sample + 0.5) * bin_size / samples

    last = (cells - 1)[..., None, None]
    share = ((sample < samples) & (position >= -1) & (position <= last + 1)) / samples
    position = position.nan_to_num().clamp(min=0).minimum(last)  # a diverged model must not index out of the table
    low = position.int()
    fraction = position - low
    return torch.cat([low, (low + 1).minimum(last)], 3), torch.cat([(1 - fraction) * share, fraction * share], 3)
