"""Places each side of a box by looking for it, as in LocNet (Gidaris and Komodakis, 2016), and rates the result.

The box head's linear layers must learn every offset of every object apart. Here the same few filters serve all places
and sides, so they learn from far fewer steps.

Shapes: R boxes, C channels, W the head's width, P bins a side, L places that a side can be in.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from frcnn.model.boxes import centres_and_sizes, full_precision, jittered, paired_iou
from frcnn.model.layers import run
from frcnn.model.padding import Truth
from frcnn.model.pooling import Pooler
from frcnn.model.structures import Features

_BINS = 14
_CONTEXT = 1.4  # the pooled region's size over the box's, since a side may lie outside
_RIM = 2  # the bins outside the box, on each side
_PLACES = _BINS // 2 + 1  # from the region's rim to just past its middle
_JITTER = 0.05  # of a box's size, added to the box head's errors, which are smaller in training than after it
_PRIOR_SPREAD = 0.15  # likewise: how far from the given side the true one is first thought to be
_LOSS_SCALE, _LOSS_WEIGHT = 10, 0.7


class EdgeHead(nn.Module):
    places: Tensor
    outwards: Tensor

    def __init__(self, *, strides: Sequence[int], channels: int, width: int, samples: int, tuned: bool) -> None:
        super().__init__()
        self.pooler = Pooler(strides=strides, size=_BINS, sampling_ratio=1, align=True, context=_CONTEXT)
        self.samples, self.tuned = samples, tuned
        self.reduce = nn.Conv2d(channels, width, 1)
        self.gate = nn.Linear(width, width)
        self.position = nn.Parameter(torch.zeros(_BINS * _BINS * width))  # flat, so that optimisers take it for a bias
        self.convs = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1), nn.ReLU()
        )
        self.along = nn.Sequential(nn.Linear(6 * width, 2 * width), nn.ReLU())
        self.edge_pred = nn.Linear(2 * width, 2)
        self.rating = nn.Sequential(nn.Linear(_PLACES * 2 * width, 2 * width), nn.ReLU())
        self.iou_pred = nn.Linear(2 * width, 1)
        for layer in (self.edge_pred, self.iou_pred):
            nn.init.normal_(layer.weight, std=0.001)
            nn.init.zeros_(layer.bias)
        # In box sizes from the box's centre, as for the left side, which is given at -0.5.
        places = ((torch.arange(_PLACES, device="cpu") + 0.5) / _BINS - 0.5) * _CONTEXT
        self.register_buffer("places", places, persistent=False)
        self.register_buffer("outwards", torch.tensor([1.0, 1, -1, -1], device="cpu"), persistent=False)
        self.prior = nn.Parameter(-(((places + 0.5) / _PRIOR_SPREAD) ** 2) / 2)

    def forward(self, features: Features, boxes: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """(R, 4) boxes and (R,) their images -> (R, 4) better boxes, and (R,) logits of how well those fit"""
        centres, sizes = centres_and_sizes(boxes)
        profiles = self._profiles(self._maps(self.pooler(features, boxes, images)))
        hidden = run(self.along, profiles.flatten(0, 2), tuned=self.tuned)
        logits, offsets = full_precision(self.edge_pred(hidden)).reshape(-1, 4, _PLACES, 2).unbind(3)
        sides = ((logits + self.prior).softmax(2) * (self.places + offsets * _CONTEXT / _BINS)).sum(2)
        ratings = self.rating(hidden.reshape(-1, 4, _PLACES * hidden.shape[1])).mean(1)
        better = centres.repeat(1, 2) + sides * self.outwards * sizes.repeat(1, 2)
        return better, full_precision(self.iou_pred(ratings))[:, 0]

    def errors(
        self,
        features: Features,
        boxes: Tensor,
        images: Tensor,
        matches: Tensor,
        truth: Truth,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """(R,) losses. Objects teach the sides; all boxes teach the rating, from 0 at an overlap of one half to 1."""
        better, logits = self(features, jittered(boxes, _JITTER, generator), images)
        gt_boxes = truth.boxes[images, matches.clamp(min=0)]
        misses = _LOSS_SCALE * (better - gt_boxes) / centres_and_sizes(gt_boxes)[1].repeat(1, 2).clamp(min=4)
        placing = F.smooth_l1_loss(misses, torch.zeros_like(misses), beta=0.1, reduction="none").sum(1)
        fit = (2 * paired_iou(better.detach()[:, None], truth.boxes[images]).amax(1) - 1).clamp(min=0)
        rating = F.binary_cross_entropy_with_logits(logits, fit, reduction="none")
        return _LOSS_WEIGHT * placing * (matches >= 0) + rating

    def _maps(self, pooled: Tensor) -> Tensor:
        """(R, C, P, P) -> (R, P, P, W). The box's middle says which of several objects is meant."""
        x = run(self.reduce, pooled, tuned=self.tuned).permute(0, 2, 3, 1)
        gate = self.gate(x[:, 2 * _RIM : -2 * _RIM, 2 * _RIM : -2 * _RIM].mean((1, 2)))
        x = torch.addcmul(self.position.view(_BINS, _BINS, -1), x, 1 + gate[:, None, None]).relu().permute(0, 3, 1, 2)
        return run(self.convs, x, tuned=self.tuned, residual=x).permute(0, 2, 3, 1)

    def _profiles(self, maps: Tensor) -> Tensor:
        """(R, P, P, W) -> (R, 4, L, 6W): what lies along each place and its two neighbours, from the outside in."""
        columns, rows = (
            torch.cat([inside.mean(axis), inside.amax(axis)], 2)
            for axis, inside in ((1, maps[:, _RIM:-_RIM]), (2, maps[:, :, _RIM:-_RIM]))
        )
        sides = torch.stack([columns, rows, columns.flip(1), rows.flip(1)], 1)
        sides = torch.cat([torch.zeros_like(sides[:, :, :1]), sides], 2)
        return torch.cat([sides[:, :, first : first + _PLACES] for first in range(3)], 3)
