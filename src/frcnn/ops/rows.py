"""Sparse linear maps on tables of rows: each output row is a weighted sum of a few input rows.

Shapes: T table rows, C channels, B output rows ("bags"), K entries a bag, E entries in all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import channel_shuffle, embedding_bag


class Bags(NamedTuple):
    rows: Tensor  # (E,) int32
    weights: Tensor  # (E,)
    offsets: Tensor  # (B + 1,) int32

    @classmethod
    def even(cls, rows: Tensor, weights: Tensor) -> Self:
        """From two (..., K) tensors."""
        offsets = torch.arange(0, rows.numel() + 1, rows.shape[-1], dtype=torch.int32, device=rows.device)
        return cls(rows.int().flatten(), weights.flatten(), offsets)

    @classmethod
    def uneven(cls, rows: Tensor, weights: Tensor) -> Self:
        """From two (..., K) tensors, leaving out the entries that weigh nothing."""
        used = weights != 0
        ends = used.sum(-1).flatten().cumsum(0)
        return cls(rows[used].int(), weights[used], torch.cat([ends.new_zeros(1), ends]).int())

    def sum(self, table: Tensor) -> Tensor:
        """(T, C) -> (B, C)"""
        weights = self.weights.to(table.dtype)
        return embedding_bag(
            self.rows, table, self.offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    def transposed(self, table_rows: int) -> "Bags":
        owners = torch.repeat_interleave(self.offsets.diff(), output_size=len(self.rows))
        rows, order = self.rows.sort(stable=True)
        offsets = torch.searchsorted(rows, torch.arange(table_rows + 1, dtype=rows.dtype, device=rows.device))
        return Bags(owners.index_select(0, order), self.weights.index_select(0, order), offsets.int())


class _MixRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, bags: Bags) -> Tensor:
        ctx.bags, ctx.table_rows = bags, len(table)
        return bags.sum(table.detach())  # detached, or embedding_bag prepares its own backward pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.bags.transposed(ctx.table_rows).sum(grad.contiguous()), None


def mix_rows(table: Tensor, bags: Bags) -> Tensor:
    """`bags.sum(table)` with a backward pass that gathers too: it needs no atomic adds, so it is deterministic."""
    return _MixRows.apply(table, bags)


def as_rows(maps: Tensor) -> Tensor:
    """(N, C, H, W) -> (N·H·W, C); a view if the maps are channels last."""
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


def as_maps(rows: Tensor, count: int, height: int, width: int) -> Tensor:
    """(N·H·W, C) -> (N, C, H, W), channels last."""
    return rows.view(count, height, width, rows.shape[1]).permute(0, 3, 1, 2)


def transposed(matrices: Tensor) -> Tensor:
    """`matrices.transpose(1, 2).contiguous()`. A channel shuffle is just that, and PyTorch's only vectorised one."""
    count, height, width = matrices.shape
    shuffled = channel_shuffle(as_maps(matrices.reshape(count, height * width), 1, count, 1), height)
    return as_rows(shuffled).view(count, width, height)


class FeatureTable(NamedTuple):
    """The cells of all L levels of a feature pyramid as one table."""

    rows: Tensor  # (T, C), float32 or wider even under autocast
    layout: Tensor  # (L, 3) each level's first row, height and width

    @classmethod
    def of(cls, levels: Sequence[Tensor]) -> Self:
        layout, first = [], 0
        for count, _, height, width in (level.shape for level in levels):
            layout.append((first, height, width))
            first += count * height * width
        rows = torch.cat([as_rows(level) for level in levels])
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        on_host = torch.tensor(layout, dtype=torch.int32, device="cpu")
        return cls(rows, on_host.to(rows.device, non_blocking=True))  # made there, it would wait for the device
