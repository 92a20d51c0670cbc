"""The region proposal network.

Shapes: N images, C channels, H×W cells, A anchors a cell, M anchors an image, S sampled anchors, R proposals.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, batched_nms

from frcnn.model.boxes import BoxCoder, full_precision, has_sides
from frcnn.model.layers import run
from frcnn.model.matching import UNUSED, Matcher, Sampler
from frcnn.model.padding import Truth
from frcnn.model.structures import Features, Size
from frcnn.ops.conv import conv2d, linear
from frcnn.ops.nms import MOST_BOXES, nms_mask
from frcnn.ops.rows import Bags, FeatureTable, mix_rows


@dataclass(frozen=True)
class ProposalCounts:
    before_nms: int  # for each level
    after_nms: int


class Proposals(NamedTuple):
    boxes: Tensor  # (N, R, 4), best first
    logits: Tensor  # (N, R); -inf where an image has fewer than R


class Anchors(nn.Module):
    """Boxes on the grids of a feature pyramid, placed as torchvision places them."""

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


class RPNHead(nn.Module):
    def __init__(self, *, in_channels: int, channels: int, convs: int, anchors_per_cell: int) -> None:
        super().__init__()
        inputs = [in_channels] + [channels] * (convs - 1)
        self.conv = nn.Sequential(*(Conv2dNormActivation(count, channels, norm_layer=None) for count in inputs))
        self.cls_logits = nn.Conv2d(channels, anchors_per_cell, 1)
        self.bbox_pred = nn.Conv2d(channels, 4 * anchors_per_cell, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.zeros_(layer.bias)

    def forward(self, level: Tensor, *, tuned: bool) -> tuple[Tensor, Tensor]:
        """(N, C, H, W) -> (N, H·W·A) logits and (N, H·W·A, 4) deltas"""
        hidden = run(self.conv, level, tuned=tuned)
        outputs = (conv2d if tuned else F.conv2d)(hidden, *self._predictor())
        logits, deltas = self._split(outputs.permute(0, 2, 3, 1))
        return logits.flatten(1), deltas.reshape(level.shape[0], -1, 4)

    def at_cells(self, table: FeatureTable, images: Tensor, levels: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """The same for S chosen cells alone, from the patches around them: (S, A) logits and (S, A, 4) deltas."""
        first, height, width = table.layout[levels][:, :, None, None].unbind(1)
        reach = torch.arange(-len(self.conv), len(self.conv) + 1, device=cells.device)
        y, x = cells[:, None, None] // width + reach[:, None], cells[:, None, None] % width + reach
        inside = ((y >= 0) & (y < height) & (x >= 0) & (x < width))[..., None]
        rows = (first + (images[:, None, None] * height + y) * width + x)[..., None] * inside
        patches = mix_rows(table.rows, Bags.even(rows, inside)).view(*inside.shape[:3], -1)
        for conv in (layer for layer in self.conv.modules() if isinstance(layer, nn.Conv2d)):
            windows = patches.unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 1, 2, 4, 5, 3).flatten(3)
            hidden = linear(windows.flatten(0, 2), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias, relu=True)
            inside = inside[:, 1:-1, 1:-1]
            patches = hidden.view(*inside.shape[:3], -1) * inside  # the next convolution pads with zeros
        weight, bias = self._predictor()
        logits, deltas = self._split(linear(patches.flatten(1), weight.flatten(1), bias))
        return logits, deltas.unflatten(1, (-1, 4))

    def _predictor(self) -> tuple[Tensor, Tensor]:
        """Both output layers as one, which reads the hidden map once."""
        assert self.cls_logits.bias is not None
        assert self.bbox_pred.bias is not None
        weight = torch.cat([self.cls_logits.weight, self.bbox_pred.weight])
        return weight, torch.cat([self.cls_logits.bias, self.bbox_pred.bias])

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs, anchors = full_precision(outputs), self.cls_logits.out_channels
        return outputs[..., :anchors], outputs[..., anchors:]


class RPN(nn.Module):
    def __init__(
        self,
        *,
        head: RPNHead,
        anchors: Anchors,
        coder: BoxCoder,
        matcher: Matcher,
        sampler: Sampler,
        train_counts: ProposalCounts,
        test_counts: ProposalCounts,
        nms_iou: float,
        score_floor: float,
        tuned: bool,
    ) -> None:
        super().__init__()
        self.head, self.anchors, self.coder, self.matcher, self.sampler = head, anchors, coder, matcher, sampler
        self.train_counts, self.test_counts = train_counts, test_counts
        self.nms_iou, self.score_floor, self.tuned = nms_iou, score_floor, tuned

    def proposals(self, features: Features) -> Proposals:
        outputs = [self.head(level, tuned=self.tuned) for level in features.levels]
        return self._propose(outputs, self.anchors(features.levels, features.canvas), features.sizes, self.test_counts)

    def proposals_and_losses(
        self, features: Features, truth: Truth, generator: torch.Generator | None = None, *, static: bool = False
    ) -> tuple[Proposals, dict[str, Tensor]]:
        anchors = self.anchors(features.levels, features.canvas)
        all_anchors = torch.cat(anchors)
        drawn, matches = self.sampler(self.matcher(all_anchors[None], truth), generator)
        images = torch.arange(len(drawn), device=drawn.device)[:, None].expand_as(drawn)

        # The loss touches S anchors only, so the tuned path spares the dense head its backward pass.
        with torch.set_grad_enabled(torch.is_grad_enabled() and features.table is None):
            outputs = [self.head(level, tuned=self.tuned) for level in features.levels]
        if features.table is None:
            logits, deltas = (torch.cat(parts, 1)[images, drawn] for parts in zip(*outputs, strict=True))
        else:
            logits, deltas = self._outputs_at(features.table, images, drawn)

        used, is_object = matches != UNUSED, matches >= 0
        references = all_anchors[drawn]
        goals = torch.where(is_object[..., None], truth.boxes[images, matches.clamp(min=0)], references)
        box_errors = F.smooth_l1_loss(deltas, self.coder.encode(goals, references), beta=1 / 9, reduction="none")
        errors = F.binary_cross_entropy_with_logits(logits, is_object.to(logits.dtype), reduction="none")
        count = used.sum().clamp(min=1)
        losses = {
            "loss_objectness": (errors * used).sum() / count,
            "loss_rpn_box_reg": (box_errors.sum(2) * is_object).sum() / count,
        }
        return self._propose(outputs, anchors, features.sizes, self.train_counts, static=static), losses

    def _outputs_at(self, table: FeatureTable, images: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
        cells, kinds = drawn.flatten() // self.anchors.per_cell, drawn.flatten() % self.anchors.per_cell
        first_cells = table.layout[:, 0] // len(drawn)
        levels = (cells[:, None] >= first_cells).sum(1) - 1
        logits, deltas = self.head.at_cells(table, images.flatten(), levels, cells - first_cells[levels])
        each = torch.arange(len(cells), device=cells.device)
        return logits[each, kinds].view_as(drawn), deltas[each, kinds].view(*drawn.shape, 4)

    @torch.no_grad()
    def _propose(
        self,
        outputs: Sequence[tuple[Tensor, Tensor]],
        anchors: Sequence[Tensor],
        sizes: Tensor,
        counts: ProposalCounts,
        *,
        static: bool = False,
    ) -> Proposals:
        images = torch.arange(len(sizes), device=sizes.device)[:, None]
        candidates = []
        for (logits, deltas), level_anchors in zip(outputs, anchors, strict=True):
            logits, best = _top(logits, counts.before_nms)
            candidates.append((logits, deltas[images, best], level_anchors[best]))
        levels = [slice(*ends) for ends in pairwise([0, *accumulate(logits.shape[1] for logits, _, _ in candidates)])]
        logits, deltas, references = (torch.cat(parts, 1) for parts in zip(*candidates, strict=True))
        boxes = self.coder.clip(self.coder.decode(deltas, references), (sizes[:, :1], sizes[:, 1:]))
        usable = has_sides(boxes, 1e-3) & (logits.sigmoid() >= self.score_floor)
        logits = torch.where(usable, logits, -torch.inf)
        if static and counts.before_nms <= MOST_BOXES:
            masks = nms_mask(_by_level(boxes, levels), _by_level(usable, levels), self.nms_iou).chunk(len(levels))
            kept = [mask[:, : level.stop - level.start] for mask, level in zip(masks, levels, strict=True)]
            logits = torch.where(torch.cat(kept, 1), logits, -torch.inf)
        else:
            logits = torch.cat([self._after_nms(boxes[:, level], logits[:, level], images) for level in levels], 1)
        logits, best = _top(logits, counts.after_nms)
        return Proposals(boxes[images, best], logits)

    def _after_nms(self, boxes: Tensor, logits: Tensor, images: Tensor) -> Tensor:
        """One level's logits, with -inf for what is suppressed. All images share a call, since a GPU waits at each."""
        flat = logits.flatten()
        kept = batched_nms(boxes.reshape(-1, 4), flat, images.expand_as(logits).flatten(), self.nms_iou)
        return torch.full_like(flat, -torch.inf).scatter(0, kept, flat[kept]).view_as(logits)


def _by_level(candidates: Tensor, levels: Sequence[slice]) -> Tensor:
    """(N, all levels' candidates, ...) -> (levels·N, the most of a level, ...), filled up with zeros"""
    parts = [candidates[:, level] for level in levels]
    most, inner = max(part.shape[1] for part in parts), [0, 0] * (candidates.ndim - 2)
    return torch.cat(
        [part if part.shape[1] == most else F.pad(part, [*inner, 0, most - part.shape[1]]) for part in parts]
    )


def _top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best `count` of each row, or all where there are fewer."""
    if torch.jit.is_tracing():  # an exported graph does not know its image's size
        logits, order = logits.sort(dim=1, descending=True)
        return logits[:, :count], order[:, :count]
    logits, order = logits.topk(min(count, logits.shape[1]))
    return logits, order
