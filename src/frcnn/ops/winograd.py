"""3×3 convolution (stride 1, padding 1) by Winograd's F(4×4, 3×3), with a quarter of the multiplications.

A 6×6 patch and the filter are each mapped to 36 points, multiplied point by point, and mapped back to a 4×4 tile
(Lavin and Gray, 2016). The maps are sparse, so one `embedding_bag` gathers, pads and transforms at once.

Shapes: N images, H×W cells, C input and K output channels, T tiles.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.ops import matmul
from frcnn.ops.rows import Bags, as_maps, as_rows

_PATCH_TO_POINTS = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FILTER_TO_POINTS_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_POINTS_TO_TILE = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_BIAS_POINT = 7  # every cell of a tile takes this point with weight 1
_STRIP_TILES = 640  # bounds the memory of the transformed input, which is 2.25 times the input's


class _Strip(NamedTuple):
    """The maps for a few whole rows of tiles."""

    patches_to_points: Bags
    tiles_to_points: Bags
    points_to_cells: Bags


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether there are enough tiles and channels to repay transforming the filter and the input."""
    count, channels, height, width = x.shape
    cells = count * height * width
    narrowest = min(channels, len(weight))
    if matmul.ONEDNN:  # AVX-512 doubles the speed of the direct convolution, but not of the transforms
        return narrowest >= 128 and cells >= 900 and cells * channels * len(weight) >= 2**26
    return narrowest >= 64 and cells >= 600


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    count, _, height, width = x.shape
    rows, filters = as_rows(x.detach()), _filter_points(weight)
    parts = [
        strip.points_to_cells.sum(_multiply(strip.patches_to_points.sum(rows), filters, bias))
        for strip in _strips(count, height, width, by_tile=matmul.ONEDNN)
    ]
    return as_maps(_joined(parts), count, height, width)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, *, for_input: bool, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The input's gradient is a convolution of `grad` with the mirrored filter; the filter's shares its points."""
    count, _, height, width = x.shape
    grad_rows, rows = as_rows(grad), as_rows(x.detach())
    filters = _filter_points(weight.flip(2, 3)).transpose(1, 2) if for_input else None
    point_grads, parts = None, []
    for strip in _strips(count, height, width, by_tile=matmul.ONEDNN):
        points = strip.patches_to_points.sum(grad_rows)
        if for_weight:
            tile_points = strip.tiles_to_points.sum(rows).unflatten(0, (-1, 36))
            point_grads = matmul.add_transposed_products(point_grads, points.unflatten(0, (-1, 36)), tile_points)
        if filters is not None:
            parts.append(strip.points_to_cells.sum(_multiply(points, filters, None)))
    return (
        as_maps(_joined(parts), count, height, width) if for_input else None,
        None if point_grads is None else _filter_gradient(point_grads).flip(2, 3),
    )


def _multiply(points: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """(T·36, C) by (36, K, C) -> (T·36, K) with oneDNN, else (36·T, K). May overwrite `points`."""
    result = matmul.products(points.view(-1, 36, filters.shape[2]), filters)
    if bias is not None:
        result[:, _BIAS_POINT] += bias
    return (result if matmul.ONEDNN else result.transpose(0, 1)).flatten(0, 1)


def _filter_points(weight: Tensor) -> Tensor:
    """(K, C, 3, 3) -> (36, K, C)"""
    return _filter_maps(len(weight))[0].sum(as_rows(weight.detach())).view(36, *weight.shape[:2])


def _filter_gradient(point_grads: Tensor) -> Tensor:
    """(36, K, C) -> (K, C, 3, 3)"""
    filters = point_grads.shape[1]
    return as_maps(_filter_maps(filters)[1].sum(point_grads.flatten(0, 1)), filters, 3, 3)


@lru_cache
def _filter_maps(filters: int) -> tuple[Bags, Bags]:
    taps, weights = _sparse_square(torch.tensor(_FILTER_TO_POINTS_TIMES_24, dtype=torch.float64, device="cpu") / 24)
    rows = 9 * torch.arange(filters, device="cpu")[:, None] + taps[:, None]
    forward = Bags.uneven(rows, weights[:, None].expand_as(rows))
    return forward, forward.transposed(9 * filters)


@lru_cache(maxsize=12)
def _strips(count: int, height: int, width: int, *, by_tile: bool) -> list[_Strip]:
    down, across = -(-height // 4), -(-width // 4)
    cells = torch.arange(count * height * width, dtype=torch.int32, device="cpu").view(count, height, width)
    cells = torch.nn.functional.pad(cells, (1, 4 * across + 1 - width, 1, 4 * down + 1 - height), value=-1)
    patches = cells.unfold(1, 6, 4).unfold(2, 6, 4).flatten(0, 1)  # (N·down, across, 6, 6)
    to_points = torch.tensor(_PATCH_TO_POINTS, dtype=torch.float32, device="cpu")
    to_tile = torch.tensor(_POINTS_TO_TILE, dtype=torch.float32, device="cpu")
    strips = []
    for strip in patches.tensor_split(min(len(patches), -(-len(patches) * across // _STRIP_TILES))):
        tiles = strip[:, :, 1:5, 1:5]
        to_cells = _to_cells(tiles, to_tile, by_tile=by_tile)
        strips.append(_Strip(_from_cells(strip, to_points), _from_cells(tiles, to_tile.T), to_cells))
    return strips


def _from_cells(cells: Tensor, matrix: Tensor) -> Bags:
    taps, weights = _sparse_square(matrix)
    rows = cells.flatten(2).flatten(0, 1).index_select(1, taps.flatten()).view(-1, *taps.shape)
    return Bags.even(rows.clamp(min=0), weights * (rows >= 0))


def _to_cells(tiles: Tensor, matrix: Tensor, *, by_tile: bool) -> Bags:
    taps, weights = _sparse_square(matrix)
    line, y, column, x = (tiles.transpose(1, 2) >= 0).nonzero().unbind(1)  # in the order of the image's cells
    tile, point = (line * tiles.shape[1] + column).int()[:, None], taps.int()[4 * y + x]
    rows = 36 * tile + point if by_tile else tiles.shape[0] * tiles.shape[1] * point + tile
    return Bags.even(rows, weights[4 * y + x])


def _sparse_square(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix applied to both axes, as each row's columns and values, padded with zeros to one length."""
    square = torch.kron(matrix.contiguous(), matrix.contiguous())
    taps = (square == 0).int().argsort(dim=1, stable=True)[:, : int((square != 0).sum(1).max())]
    return taps, square.gather(1, taps)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
