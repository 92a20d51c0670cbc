"""From an image to feature maps: an ImageNet body with a pyramid, or a transformer with a body for detail.

Shapes: N images, C channels, H×W cells of a level, P plain pictures of h×w cells, Q pieces an image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork

from frcnn.model.bodies import AnyBody
from frcnn.model.layers import run
from frcnn.model.padding import Pieces, inside
from frcnn.model.structures import Size
from frcnn.model.vit import ViT
from frcnn.ops.rows import Bags, mix_rows

TOKEN_STRIDE = 16  # the level that takes the tokens as they are; finer ones take them split in four


class Backbone(nn.Module):
    def __init__(self, *, body: AnyBody, fpn: FeaturePyramidNetwork | None, tuned: bool) -> None:
        super().__init__()
        self.body, self.fpn, self.tuned = body, fpn, tuned

    def forward(self, canvas: Tensor) -> list[Tensor]:
        """Feature maps, finest first. A pyramid ends with a level of twice the last stride, for proposals alone."""
        stages = self.body.levels(canvas, tuned=self.tuned)
        if self.fpn is None:
            return stages
        levels: list[Tensor] = []
        merged = None
        for index in reversed(range(len(stages))):
            coarser = None if merged is None else F.interpolate(merged, size=stages[index].shape[2:], mode="nearest")
            merged = run(self.fpn.inner_blocks[index], stages[index], tuned=self.tuned, residual=coarser)
            levels.insert(0, run(self.fpn.layer_blocks[index], merged, tuned=self.tuned))
        return [*levels, levels[-1][:, :, ::2, ::2]]


class Adapter(nn.Module):
    """Learns what to take from the tokens. It works before any warp, where a token's left is still the picture's."""

    def __init__(self, *, token_channels: int, width: int, channels: int, splits: bool, tuned: bool) -> None:
        super().__init__()
        self.reduce = nn.Sequential(nn.Conv2d(token_channels, width, 1), nn.ReLU())
        self.mix = nn.Sequential(
            nn.Conv2d(width, width // 4, 1),
            nn.Conv2d(width // 4, width // 4, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width // 4, width, 1),
        )
        self.whole = nn.Conv2d(width, channels, 1)
        self.quarters = nn.Conv2d(width, 4 * channels, 1) if splits else None
        self.tuned = tuned

    def forward(self, tokens: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """(P, h, w, D) and each picture's (P, 2) cells -> (P, h, w, C), and the finest map: (P, 2h, 2w, C) or that"""
        hidden = run(self.reduce, tokens.to(self.whole.weight.dtype).permute(0, 3, 1, 2), tuned=self.tuned)
        narrow = run(self.mix[0], hidden, tuned=self.tuned)
        if not torch.jit.is_tracing():  # an exported graph has one picture, and so no padding for the 3×3 filter to see
            narrow = narrow * inside(cells, *narrow.shape[2:])
        hidden = run(self.mix[1:], narrow, tuned=self.tuned, residual=hidden)
        whole = run(self.whole, hidden, tuned=self.tuned).permute(0, 2, 3, 1)
        if self.quarters is None:
            return whole, whole
        _, height, width, channels = whole.shape
        quarters = run(self.quarters, hidden, tuned=self.tuned).permute(0, 2, 3, 1)
        quarters = quarters.reshape(-1, height, width, 2, 2, channels) + whole[:, :, :, None, None]
        return whole, quarters.transpose(2, 3).reshape(-1, 2 * height, 2 * width, channels)


class ViTBackbone(nn.Module):
    """A frozen transformer sees each image plain, so its tokens can be cached. They are warped as the pixels were."""

    def __init__(
        self, *, vit: ViT, body: AnyBody, strides: Sequence[int], width: int, channels: int, tuned: bool
    ) -> None:
        """The body gives detail to as many of the finest levels as it has outputs."""
        super().__init__()
        self.vit, self.body, self.strides, self.tuned = vit, body, list(strides), tuned
        splits = strides[0] < TOKEN_STRIDE
        self.adapter = Adapter(token_channels=vit.channels, width=width, channels=channels, splits=splits, tuned=tuned)
        self.laterals = nn.ModuleList(nn.Conv2d(count, channels, 1) for count in body.channels)
        self.outputs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in strides)

    def forward(self, canvas: Tensor, pieces: Pieces, *, recurring: bool = True, static: bool = False) -> list[Tensor]:
        """As `Backbone.forward`. Each image of the canvas is made of its pieces."""
        pictures, cells = pieces.pictures, self.vit.cells(pieces.pictures.extents)
        if self.vit.feature_cache is None and (static or not canvas.is_cpu):
            tokens = self.vit.together(pictures)
        else:  # no slower on a CPU, and a picture's tokens are the same in any batch, so they can be cached
            tokens = self.vit.one_by_one(pictures, recurring=recurring)
        whole, finest = self.adapter(tokens, cells)
        details = self.body.levels(canvas, tuned=self.tuned)
        levels, meaning = [], None
        for index, stride in enumerate(self.strides):
            if meaning is not None and stride > TOKEN_STRIDE:
                # With padding, CUDA's channels-last kernel gives shifted gradients (pytorch/pytorch#188344).
                meaning = F.avg_pool2d(meaning.contiguous() if meaning.is_cuda else meaning, 3, 2, 1)
            else:
                grid = canvas.shape[2] // stride, canvas.shape[3] // stride
                maps, extents = (finest, 2 * cells) if stride < TOKEN_STRIDE else (whole, cells)
                meaning = warp(maps, extents, pieces, grid, stride, tuned=self.tuned).permute(0, 3, 1, 2)
            merged = meaning
            if index < len(details):
                merged = run(self.laterals[index], details[index], tuned=self.tuned, residual=meaning)
            levels.append(run(self.outputs[index], merged, tuned=self.tuned))
        return [*levels, levels[-1][:, :, ::2, ::2]]


def warp(maps: Tensor, extents: Tensor, pieces: Pieces, grid: Size, stride: int, *, tuned: bool) -> Tensor:
    """The pictures' (P, h, w, C) maps of (P, 2) `extents`, sampled bilinearly for a level's (N, H, W, C).

    Zero where no piece shows.
    """
    # A convolutional body centres its cell i on pixel i · stride.
    y, x = (torch.arange(count, device=maps.device) * stride + 0.5 for count in grid)
    places = torch.stack(torch.meshgrid(y, x, indexing="ij")[::-1])  # (2, H, W), x first as in all that follows
    by_x, by_y, shift = pieces.matrices[..., None, None].unbind(3)
    shares = by_x * x + by_y * y[:, None] + shift  # (N, Q, 2, H, W)
    regions = pieces.regions[..., None, None]
    shown = ((places >= regions[:, :, :2]) & (places < regions[:, :, 2:]) & (shares >= 0) & (shares <= 1)).all(2)
    taps, shares = _taps(shares, extents.flip(1)[pieces.sources][..., None, None])
    (xs, ys), (x_weights, y_weights) = taps.unbind(3), shares.unbind(3)  # (2, N, Q, H, W)
    _, height, width, channels = maps.shape
    rows = ((pieces.sources[..., None, None] * height + ys) * width)[:, None] + xs
    weights = y_weights[:, None] * x_weights * shown
    rows, weights = (each.permute(2, 4, 5, 3, 0, 1).flatten(3) for each in (rows, weights))  # (N, H, W, 4Q)
    table = maps.reshape(-1, channels).to(torch.promote_types(maps.dtype, torch.float32))
    if tuned:
        return mix_rows(table, Bags.even(rows, weights)).view(-1, *grid, channels)
    return (table[rows] * weights[..., None]).sum(3)


def _taps(share: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """For places given as shares of a side: the two cells beside each, and their weights, along a new first axis."""
    position = (share * cells.to(share.dtype) - 0.5).clamp(min=0)
    low = position.floor()
    fraction = position - low
    return torch.stack([low, low + 1]).long().minimum(cells - 1), torch.stack([1 - fraction, fraction])
