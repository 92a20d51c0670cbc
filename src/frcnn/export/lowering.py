"""The same mathematics in operators that ONNX Runtime does faster. Its RoiAlign is scalar, and in float only.

Shapes: R boxes, C channels, P bins a side, T taps a bin.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frcnn.inference.pipeline import Pipeline
from frcnn.model.pooling import Pooler
from frcnn.model.structures import Features
from frcnn.ops.roi_align import bin_taps

_MOST_GATHERED = 256 << 20  # values in a pass


class ReducingPooler(nn.Module):
    """Pooling and a 1×1 convolution in the other order, which leaves fewer channels to pool."""

    def __init__(self, pooler: Pooler, reduce: nn.Conv2d) -> None:
        super().__init__()
        self.pooler, self.weight, self.bias = pooler, reduce.weight, reduce.bias

    def forward(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        assert self.bias is not None
        levels = [F.conv2d(level, self.weight) for level in features.levels[: len(self.pooler.strides)]]
        return self.pooler(features._replace(levels=levels), boxes, images) + self.bias[:, None, None]


class GatheringPooler(nn.Module):
    """RoIAlign as a look-up of each bin's cells and a product with their weights, both of which can be quantised."""

    def __init__(self, pooler: Pooler, *, flat: bool) -> None:
        """`flat` gives (R, P·P·C) instead of (R, C, P, P)."""
        super().__init__()
        self.pooler, self.mix, self.flat = pooler, Mix(), flat

    def forward(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        pooler = self.pooler
        boxes, levels = pooler.regions(boxes, images)
        maps = features.levels[: len(pooler.strides)]
        # Tensors throughout, since a number would be frozen into the graph.
        shapes = torch.stack([torch.stack([torch.as_tensor(each.shape[axis]) for axis in (0, 2, 3)]) for each in maps])
        counts = shapes[:, 0] * shapes[:, 1] * shapes[:, 2]
        layout = torch.stack([counts.cumsum(0) - counts, shapes[:, 1], shapes[:, 2]], 1).int()
        cells = boxes / torch.tensor(pooler.strides, dtype=boxes.dtype)[levels][:, None]
        rows, weights = bin_taps(layout, cells, images, levels, size=pooler.size, sampling_ratio=pooler.sampling_ratio)
        channels, taps = int(maps[0].shape[1]), 4 * pooler.sampling_ratio**2
        table = torch.cat([each.permute(0, 2, 3, 1).reshape(-1, channels) for each in maps])
        pooled = self.mix(table, rows.reshape(-1, taps), weights.reshape(-1, 1, taps))
        if self.flat:
            return pooled.reshape(-1, pooler.size**2 * channels)
        return pooled.reshape(-1, pooler.size, pooler.size, channels).permute(0, 3, 1, 2)


class Mix(nn.Module):
    """A module of its own, so that its two operators can be found by name."""

    def forward(self, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """A table of cells, (R·P·P, T) of its rows and their (R·P·P, 1, T) weights -> (R·P·P, 1, C)"""
        return weights @ F.embedding(rows, table)


class FlatLinear(nn.Module):
    """A linear layer for (C, P, P), made to read (P, P, C). ONNX Runtime would leave a Gemm before a ReLU in float."""

    def __init__(self, linear: nn.Linear, channels: int) -> None:
        super().__init__()
        weight = linear.weight.unflatten(1, (channels, -1)).permute(2, 1, 0).flatten(0, 1)
        self.weight, self.bias = nn.Parameter(weight.contiguous(), requires_grad=False), linear.bias

    def forward(self, pooled: Tensor) -> Tensor:
        return (pooled.unsqueeze(0) @ self.weight).squeeze(0) + self.bias


def lowered(original: Pipeline, *, for_int8: bool) -> Pipeline:
    pipeline = copy.deepcopy(original)
    model, heads = pipeline.model, pipeline.model.roi_heads
    if (edges := heads.edge_head) is not None:
        edges.pooler, edges.reduce = ReducingPooler(edges.pooler, edges.reduce), nn.Identity()  # type: ignore[assignment]
    pooler, channels = heads.pooler, model.rpn.head.conv[0][0].in_channels  # type: ignore[index]
    gathered = model.rpn.test_counts.after_nms * (2 * pooler.size * pooler.sampling_ratio) ** 2 * channels
    if for_int8 and type(pooler) is Pooler and pooler.align and 0 < gathered <= _MOST_GATHERED:
        first, second = heads.box_head[0], heads.box_head[1]
        if flat := isinstance(first, nn.Flatten) and isinstance(second, nn.Linear):
            heads.box_head[0], heads.box_head[1] = nn.Identity(), FlatLinear(second, channels)
        heads.pooler = GatheringPooler(pooler, flat=flat)  # type: ignore[assignment]
    return pipeline
