"""Features of a fixed size for each box, taken from the pyramid level that suits the box.

Shapes: R boxes, C channels, P bins a side.
"""

import math
from collections.abc import Sequence

import torch
import torchvision
from torch import Tensor, nn

from frcnn.model.boxes import centres_and_sizes
from frcnn.model.structures import Features
from frcnn.ops.roi_align import roi_align


class Pooler(nn.Module):
    def __init__(
        self,
        *,
        strides: Sequence[int],
        size: int,
        sampling_ratio: int,
        align: bool,
        channels_first: bool = False,
        context: float = 1.0,
    ) -> None:
        super().__init__()
        self.strides, self.size, self.sampling_ratio, self.align = strides, size, sampling_ratio, align
        self.channels_first = channels_first  # the layout that the box head reads quickest
        self.context = context  # the pooled region's size over the box's

    def forward(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        """(R, 4) boxes and (R,) their images -> (R, C, P, P)"""
        boxes, levels = self.regions(boxes, images)
        if features.table is not None and self.align:
            cells = boxes / (self.strides[0] * 2**levels)[:, None]
            return roi_align(
                features.table,
                cells,
                images,
                levels,
                size=self.size,
                sampling_ratio=self.sampling_ratio,
                channels_first=self.channels_first,
            )

        rois = torch.cat([images[:, None].to(boxes.dtype), boxes], 1)
        if len(self.strides) == 1:
            return self._stock(features.levels[0], rois, self.strides[0])
        members = [torch.where(levels == level)[0] for level in range(len(self.strides))]
        pooled = [self._stock(features.levels[i], rois[members[i]], stride) for i, stride in enumerate(self.strides)]
        return torch.cat(pooled)[torch.cat(members).argsort()]

    def regions(self, boxes: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """(R, 4) what is pooled for each box, and (R,) from which level"""
        if self.context != 1:
            centres, sizes = centres_and_sizes(boxes)
            boxes = torch.cat([centres - self.context / 2 * sizes, centres + self.context / 2 * sizes], 1)
        if len(self.strides) == 1:
            levels = torch.zeros_like(images)
        else:  # equation 1 of the FPN paper: a box of 224 pixels belongs to stride 16
            sides = torchvision.ops.box_area(boxes).sqrt()
            levels = (4 + torch.log2(sides / 224) + 1e-6).floor() - math.log2(self.strides[0])
            levels = levels.nan_to_num().clamp(0, len(self.strides) - 1).long()  # a diverged model has no sides
        return boxes, levels

    def _stock(self, level: Tensor, rois: Tensor, stride: int) -> Tensor:
        level = level.to(rois.dtype)
        if self.align:
            return torchvision.ops.roi_align(level, rois, self.size, 1 / stride, self.sampling_ratio)
        return torchvision.ops.roi_pool(level, rois, self.size, 1 / stride)
