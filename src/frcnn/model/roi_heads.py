"""The second stage: classify and refine each proposal.

Shapes: N images, R proposals, S sampled proposals, F features, K classes (class 0 is the background).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import batched_nms

from frcnn.model.boxes import BoxCoder, full_precision, has_sides, mirror
from frcnn.model.layers import run
from frcnn.model.matching import UNUSED, Matcher, Sampler, Truth
from frcnn.model.pooling import Pooler
from frcnn.model.rpn import Proposals
from frcnn.model.structures import Detections, Features, Size


class _Opinion(NamedTuple):
    """What the head makes of each proposal."""

    scores: Tensor  # (R, K - 1)
    boxes: Tensor  # (R, K - 1, 4)
    vectors: Tensor  # (R, F)

    def best_boxes(self) -> Tensor:
        return self.boxes[torch.arange(self.boxes.shape[0], device=self.boxes.device), self.scores.argmax(1)]


class BoxPredictor(nn.Module):
    def __init__(self, *, features: int, num_classes: int, class_agnostic: bool) -> None:
        super().__init__()
        self.cls_score = nn.Linear(features, num_classes + 1)
        self.bbox_pred = nn.Linear(features, 4 if class_agnostic else 4 * (num_classes + 1))

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """(R, F) -> (R, K) logits and (R, K, 4) deltas"""
        deltas = full_precision(self.bbox_pred(vectors)).reshape(-1, self.bbox_pred.out_features // 4, 4)
        return full_precision(self.cls_score(vectors)), deltas.expand(-1, self.cls_score.out_features, -1)


class RoIHeads(nn.Module):
    def __init__(
        self,
        *,
        pooler: Pooler,
        box_head: nn.Sequential,
        box_predictor: BoxPredictor,
        coder: BoxCoder,
        matcher: Matcher,
        sampler: Sampler,
        box_beta: float,
        refine: bool,
        score_floor: float,
        nms_iou: float,
        max_detections: int,
        tuned: bool,
    ) -> None:
        super().__init__()
        self.pooler, self.box_head, self.box_predictor = pooler, box_head, box_predictor
        self.coder, self.matcher, self.sampler, self.box_beta = coder, matcher, sampler, box_beta
        self.score_floor, self.nms_iou, self.max_detections = score_floor, nms_iou, max_detections
        self.refine, self.tuned = refine, tuned

    def losses(self, features: Features, proposals: Proposals, truth: Truth) -> dict[str, Tensor]:
        # The objects themselves are candidates too, so that there are positives from the first step.
        candidates = torch.cat([proposals.boxes, truth.boxes], 1)
        real = torch.cat([proposals.logits > -torch.inf, has_sides(truth.boxes, 1e-3)], 1)
        drawn, matches = self.sampler(torch.where(real, self.matcher(candidates, truth), UNUSED))
        images, slots = (matches != UNUSED).nonzero().unbind(1)
        boxes, matches = candidates[images, drawn[images, slots]], matches[images, slots]
        is_object, objects = matches >= 0, matches.clamp(min=0)
        gt_classes = (truth.labels[images, objects] + 1) * is_object
        gt_boxes = torch.where(is_object[:, None], truth.boxes[images, objects], boxes)

        logits, deltas = self.box_predictor(self._vectors(features, boxes, images))
        deltas = deltas[torch.arange(len(boxes), device=boxes.device), gt_classes]
        box_errors = F.smooth_l1_loss(deltas, self.coder.encode(gt_boxes, boxes), beta=self.box_beta, reduction="none")
        count = max(1, len(boxes))
        return {
            "loss_classifier": F.cross_entropy(logits, gt_classes, reduction="sum") / count,
            "loss_box_reg": (box_errors.sum(1) * is_object).sum() / count,
        }

    def detections(self, features: Features, proposals: Proposals, output_sizes: Sequence[Size]) -> list[Detections]:
        """If the N images' features are followed by those of their mirror images, both views are averaged."""
        found = []
        for image, output_size in enumerate(output_sizes):
            mirrored = len(output_sizes) + image if len(features.sizes) > len(output_sizes) else None
            boxes = proposals.boxes[image][proposals.logits[image] > -torch.inf]
            opinion = self._opinion(features, image, boxes)
            if self.refine or mirrored is not None:
                # Most proposals are plainly background. The first always stays, as ONNX cannot pool no boxes.
                ranks = torch.arange(boxes.shape[0], device=boxes.device)
                promising = (opinion.scores.amax(1) > self.score_floor) | (ranks == 0)
                opinion = _Opinion(*(field[promising] for field in opinion))
                opinion = self._with_mirrored(opinion, features, mirrored, boxes[promising])
            if self.refine:  # a second look from the better box; its scores alone would rank duplicates too high
                boxes = opinion.best_boxes()
                second = self._with_mirrored(self._opinion(features, image, boxes), features, mirrored, boxes)
                opinion = opinion._replace(scores=(opinion.scores + second.scores) / 2, boxes=second.boxes)
            found.append(self._select(*opinion, features.sizes[image], output_size))
        return found

    def _opinion(self, features: Features, image: int, proposals: Tensor) -> _Opinion:
        vectors = self._vectors(features, proposals, torch.full_like(proposals[:, 0], image, dtype=torch.int64))
        logits, deltas = self.box_predictor(vectors)
        boxes = self.coder.clip(self.coder.decode(deltas[:, 1:], proposals[:, None]), features.sizes[image])
        return _Opinion(logits.softmax(1)[:, 1:], boxes, vectors)

    def _with_mirrored(self, own: _Opinion, features: Features, mirrored: int | None, proposals: Tensor) -> _Opinion:
        if mirrored is None:
            return own
        width = features.sizes[mirrored][1]
        other = self._opinion(features, mirrored, mirror(proposals, width))
        return own._replace(scores=(own.scores + other.scores) / 2, boxes=(own.boxes + mirror(other.boxes, width)) / 2)

    def _select(self, scores: Tensor, boxes: Tensor, vectors: Tensor, size: Size, output_size: Size) -> Detections:
        sources, labels = torch.where((scores > self.score_floor) & has_sides(boxes, 1e-2))
        scores, boxes = scores[sources, labels], self.coder.rescale(boxes[sources, labels], size, output_size)
        kept = batched_nms(boxes, scores, labels, self.nms_iou)[: self.max_detections]
        return Detections(boxes[kept], scores[kept], labels[kept], full_precision(vectors[sources[kept]]))

    def _vectors(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        return run(self.box_head, self.pooler(features, boxes, images), tuned=self.tuned)
