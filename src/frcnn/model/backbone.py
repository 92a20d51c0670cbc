"""From an image to feature maps: an ImageNet body with a pyramid, or a transformer with a body for detail.

Shapes: N images, C channels, H×W cells of a level, h×w cells of a plain image.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork

from frcnn.model.bodies import AnyBody
from frcnn.model.layers import run
from frcnn.model.structures import Piece, Size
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

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """(h, w, D) -> (h, w, C), and the finest map that there is: (2h, 2w, C) or the same"""
        hidden = run(self.reduce, tokens.to(self.whole.weight.dtype)[None].permute(0, 3, 1, 2), tuned=self.tuned)
        hidden = run(self.mix, hidden, tuned=self.tuned, residual=hidden)
        whole = run(self.whole, hidden, tuned=self.tuned)[0].permute(1, 2, 0)
        if self.quarters is None:
            return whole, whole
        height, width, channels = whole.shape
        quarters = run(self.quarters, hidden, tuned=self.tuned)[0].permute(1, 2, 0)
        quarters = quarters.reshape(height, width, 2, 2, channels) + whole[:, :, None, None]
        return whole, quarters.transpose(1, 2).reshape(2 * height, 2 * width, channels)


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

    def forward(self, canvas: Tensor, pieces: Sequence[Sequence[Piece]], *, recurring: bool = True) -> list[Tensor]:
        """As `Backbone.forward`. Each image of the canvas is made of its pieces."""
        pictures = {id(piece.picture): piece.picture for image in pieces for piece in image}
        maps = {key: self.adapter(self.vit(picture, recurring=recurring)) for key, picture in pictures.items()}
        details = self.body.levels(canvas, tuned=self.tuned)
        levels, meaning = [], None
        for index, stride in enumerate(self.strides):
            if meaning is not None and stride > TOKEN_STRIDE:
                meaning = F.avg_pool2d(meaning, 3, 2, 1)
            else:
                grid, which = (canvas.shape[2] // stride, canvas.shape[3] // stride), int(stride < TOKEN_STRIDE)
                warped = [
                    sum(warp(maps[id(piece.picture)][which], piece, grid, stride, tuned=self.tuned) for piece in image)
                    for image in pieces
                ]
                meaning = torch.stack(warped).permute(0, 3, 1, 2)  # type: ignore[arg-type]
            merged = meaning
            if index < len(details):
                merged = run(self.laterals[index], details[index], tuned=self.tuned, residual=meaning)
            levels.append(run(self.outputs[index], merged, tuned=self.tuned))
        return [*levels, levels[-1][:, :, ::2, ::2]]


def warp(cells: Tensor, piece: Piece, grid: Size, stride: int, *, tuned: bool) -> Tensor:
    """A picture's (h, w, C) cells, sampled bilinearly for a level's (H, W, C). Zero where the piece does not show."""
    # A convolutional body centres its cell i on pixel i · stride.
    y, x = (torch.arange(count, device=cells.device) * stride + 0.5 for count in grid)
    y, x = y[:, None], x[None]
    u, v = (row[0] * x + row[1] * y + row[2] for row in piece.matrix.unbind(0))
    left, top, right, bottom = piece.region.unbind(0)
    shown = (x >= left) & (x < right) & (y >= top) & (y < bottom) & (u >= 0) & (u <= 1) & (v >= 0) & (v <= 1)
    height, width, channels = cells.shape
    (ys, y_weights), (xs, x_weights) = _taps(v, height), _taps(u, width)
    rows = (ys[..., :, None] * width + xs[..., None, :]).flatten(2)
    weights = (y_weights[..., :, None] * x_weights[..., None, :]).flatten(2) * shown[..., None]
    table = cells.reshape(-1, channels).to(torch.promote_types(cells.dtype, torch.float32))
    if tuned:
        return mix_rows(table, Bags.even(rows, weights)).view(*grid, channels)
    return (table[rows] * weights[..., None]).sum(2)


def _taps(share: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """For places given as shares of a side: the two cells beside each, and their weights."""
    position = (share * cells - 0.5).clamp(min=0)
    low = position.floor()
    indices = torch.stack([low, low + 1], -1).long().clamp(max=cells - 1)
    return indices, torch.stack([1 - (position - low), position - low], -1)
