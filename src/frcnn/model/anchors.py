"""Anchor boxes on the grids of a feature pyramid, placed as torchvision places them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from frcnn.model.structures import Size


class Anchors(nn.Module):
    cell_anchors: Tensor  # (levels, A, 4), around the first cell

    def __init__(self, cell_anchors: Tensor) -> None:
        super().__init__()
        self.register_buffer("cell_anchors", cell_anchors, persistent=False)

    @classmethod
    def of(cls, sizes: Sequence[Sequence[float]], ratios: Sequence[float]) -> "Anchors":
        """Each level's sizes at every ratio of height to width."""
        return cls(torch.stack(AnchorGenerator(sizes, [ratios] * len(sizes)).cell_anchors))

    @property
    def per_cell(self) -> int:
        return self.cell_anchors.shape[1]

    def forward(self, levels: Sequence[Tensor], canvas: Size) -> list[Tensor]:
        """(H·W·A, 4) for each level."""
        anchors = []
        for index, level in enumerate(levels):
            height, width = level.shape[2:]
            y_step, x_step = self.steps((height, width), canvas)
            ys = torch.arange(height, device=level.device) * y_step
            xs = torch.arange(width, device=level.device) * x_step
            y, x = torch.meshgrid(ys, xs, indexing="ij")
            shifts = torch.stack([x, y, x, y], -1).reshape(-1, 1, 4).to(self.cell_anchors.dtype)
            anchors.append((shifts + self.cell_anchors[index]).reshape(-1, 4))
        return anchors

    def steps(self, grid: Size, canvas: Size) -> Size:
        return canvas[0] // grid[0], canvas[1] // grid[1]
