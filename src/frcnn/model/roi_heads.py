"""The second stage: classify and refine each proposal.

Shapes: N images, R proposals, S sampled proposals, F features, K classes (class 0 is the background).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import batched_nms

from frcnn.model.box_heads import Dropout
from frcnn.model.boxes import BoxCoder, full_precision, has_sides, jittered, mirror
from frcnn.model.edge_head import EdgeHead
from frcnn.model.layers import run
from frcnn.model.matching import BACKGROUND, UNUSED, Matcher, Sampler
from frcnn.model.padding import Truth
from frcnn.model.pooling import Pooler
from frcnn.model.rpn import Proposals
from frcnn.model.structures import Detections, Features, Size

_OBJECT_JITTER = 0.1  # of its size


class SampledRoIs(NamedTuple):
    """The proposals that a step learns from, of all its images. The static step also has some that are UNUSED."""

    boxes: Tensor  # (S, 4)
    images: Tensor  # (S,)
    slots: Tensor  # (S,) each one's place among its image's
    matches: Tensor  # (S,)
    gt_classes: Tensor  # (S,)
    gt_boxes: Tensor  # (S, 4)


class BoxPredictions(NamedTuple):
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
        edge_head: EdgeHead | None = None,
        jittered_objects: int = 0,
    ) -> None:
        super().__init__()
        self.pooler, self.box_head, self.box_predictor = pooler, box_head, box_predictor
        self.coder, self.matcher, self.sampler, self.box_beta = coder, matcher, sampler, box_beta
        self.score_floor, self.nms_iou, self.max_detections = score_floor, nms_iou, max_detections
        self.refine, self.tuned = refine, tuned
        self.edge_head, self.jittered_objects = edge_head, jittered_objects

    def losses(
        self,
        features: Features,
        proposals: Proposals,
        truth: Truth,
        generator: torch.Generator | None = None,
        *,
        static: bool = False,
    ) -> dict[str, Tensor]:
        """`static` computes all slots, and weighs the unused ones by zero."""
        rois = self._sample(proposals, truth, generator, static=static)
        for layer in self.box_head:
            if isinstance(layer, Dropout):
                layer.generator = generator
        logits, deltas = self.box_predictor(self.vectors(features, rois.boxes, rois.images))
        sums = self._box_losses(rois, logits, deltas)
        if self.edge_head is not None:
            guesses = logits.detach(), deltas.detach()
            sums["loss_edges"] = self._edge_loss(features, rois, *guesses, truth, generator, static=static)
        count = (rois.matches != UNUSED).sum().clamp(min=1)
        return {name: total / count for name, total in sums.items()}

    def _sample(
        self, proposals: Proposals, truth: Truth, generator: torch.Generator | None, *, static: bool
    ) -> SampledRoIs:
        # The objects themselves are candidates too, so that there are positives from the first step.
        copies = [jittered(truth.boxes, _OBJECT_JITTER, generator) for _ in range(self.jittered_objects)]
        known = torch.cat([truth.boxes, *copies], 1)
        candidates = torch.cat([proposals.boxes, known], 1)
        real = torch.cat([proposals.logits > -torch.inf, has_sides(known, 1e-3)], 1)
        drawn, matches = self.sampler(torch.where(real, self.matcher(candidates, truth), UNUSED), generator)
        places = torch.arange(drawn.numel(), device=drawn.device)
        places = places if static else places[matches.flatten() != UNUSED]
        images, slots, matches = places // drawn.shape[1], places % drawn.shape[1], matches.flatten()[places]
        unit_box = torch.arange(4, device=drawn.device) // 2  # an unused candidate may have no area, or be NaN
        boxes = torch.where(matches[:, None] == UNUSED, unit_box, candidates[images, drawn.flatten()[places]])
        is_object, objects = matches >= 0, matches.clamp(min=0)
        gt_classes = (truth.labels[images, objects] + 1) * is_object
        gt_boxes = torch.where(is_object[:, None], truth.boxes[images, objects], boxes)
        return SampledRoIs(boxes, images, slots, matches, gt_classes, gt_boxes)

    def _box_losses(self, rois: SampledRoIs, logits: Tensor, deltas: Tensor) -> dict[str, Tensor]:
        deltas = deltas[torch.arange(len(deltas), device=deltas.device), rois.gt_classes]
        goals = self.coder.encode(rois.gt_boxes, rois.boxes)
        box_errors = F.smooth_l1_loss(deltas, goals, beta=self.box_beta, reduction="none")
        classes = torch.where(rois.matches == UNUSED, UNUSED, rois.gt_classes)
        return {
            "loss_classifier": F.cross_entropy(logits, classes, ignore_index=UNUSED, reduction="sum"),
            "loss_box_reg": (box_errors.sum(1) * (rois.matches >= 0)).sum(),
        }

    def _edge_loss(
        self,
        features: Features,
        rois: SampledRoIs,
        logits: Tensor,
        deltas: Tensor,
        truth: Truth,
        generator: torch.Generator | None,
        *,
        static: bool,
    ) -> Tensor:
        """On some objects, which the sampler puts first in random order, and the background most like an object."""
        assert self.edge_head is not None
        samples, is_object = self.edge_head.samples, rois.matches >= 0
        # Where the background runs out, more objects come before the unused slots.
        doubts = torch.where(rois.matches == BACKGROUND, logits.softmax(1)[:, 0], 3 - is_object.float())
        doubtful = doubts.topk(min(len(logits), len(truth.boxes) * (1 + samples // 3)), largest=False).indices
        wanted = (is_object & (rois.slots < samples)).index_fill(0, doubtful, True) & (rois.matches != UNUSED)
        most = min(len(wanted), len(truth.boxes) * samples + len(doubtful))
        chosen = wanted.float().topk(most).indices if static else wanted.nonzero()[:, 0]
        classes = torch.where(is_object, rois.gt_classes, logits[:, 1:].argmax(1) + 1)[chosen]
        boxes = self.coder.decode(deltas[chosen, classes], rois.boxes[chosen])
        errors = self.edge_head.errors(features, boxes, rois.images[chosen], rois.matches[chosen], truth, generator)
        # Weighed like the box loss, as if every object had been chosen.
        return (errors * wanted[chosen]).sum() * is_object.sum() / (is_object & wanted).sum().clamp(min=1)

    def detections(self, features: Features, proposals: Proposals, output_sizes: Sequence[Size]) -> list[Detections]:
        """On the CPU. If the N images' features are followed by those of their mirror images, both are averaged."""
        images, slots = torch.where(proposals.logits > -torch.inf)
        boxes = proposals.boxes[images, slots]
        predictions = self._predict(features, images, boxes)
        # Most proposals are plainly background. The first always stays, as ONNX cannot pool no boxes.
        (promising,) = torch.where((predictions.scores.amax(1) > self.score_floor) | (slots == 0))
        images, predictions = images[promising], BoxPredictions(*(field[promising] for field in predictions))
        mirrored = images + len(output_sizes) if len(features.sizes) > len(output_sizes) else None
        predictions = self._with_mirrored(predictions, features, mirrored, boxes[promising])
        if self.refine:  # a second look from the better box; its scores alone would rank duplicates too high
            boxes = predictions.best_boxes()
            second = self._with_mirrored(self._predict(features, images, boxes), features, mirrored, boxes)
            predictions = predictions._replace(scores=(predictions.scores + second.scores) / 2, boxes=second.boxes)
        if self.edge_head is not None:
            predictions = self._with_edges(predictions, features, images, mirrored)

        # What is left is small and differs from image to image. On a GPU, each would mean several waits.
        images, sizes, *fields = (tensor.cpu() for tensor in (images, features.sizes, *predictions))
        found = []
        for image, output_size in enumerate(output_sizes):
            (own,) = torch.where(images == image)
            scores, boxes, vectors = (field[own] for field in fields)
            size: Any = sizes[image].unbind() if torch.jit.is_tracing() else sizes[image].tolist()
            found.append(self._select(scores, boxes, vectors, size, output_size))
        return found

    def _predict(self, features: Features, images: Tensor, proposals: Tensor) -> BoxPredictions:
        vectors = self.vectors(features, proposals, images)
        logits, deltas = self.box_predictor(vectors)
        boxes, sizes = self.coder.decode(deltas[:, 1:], proposals[:, None]), features.sizes[images]
        return BoxPredictions(logits.softmax(1)[:, 1:], self.coder.clip(boxes, (sizes[:, :1], sizes[:, 1:])), vectors)

    def _with_mirrored(
        self, own: BoxPredictions, features: Features, mirrored: Tensor | None, proposals: Tensor
    ) -> BoxPredictions:
        if mirrored is None:
            return own
        widths = features.sizes[:, 1][mirrored].to(proposals.dtype)
        other = self._predict(features, mirrored, mirror(proposals, widths))
        boxes = (own.boxes + mirror(other.boxes, widths[:, None])) / 2
        return own._replace(scores=(own.scores + other.scores) / 2, boxes=boxes)

    def _with_edges(
        self, predictions: BoxPredictions, features: Features, images: Tensor, mirrored: Tensor | None
    ) -> BoxPredictions:
        """One box for all classes, and as scores the geometric means of their chances and its rating."""
        assert self.edge_head is not None
        given = predictions.best_boxes()
        heights, widths = features.sizes[images].to(given.dtype).unbind(1)
        boxes, logits = self.edge_head(features, given, images)
        if mirrored is not None:
            other, other_logits = self.edge_head(features, mirror(given, widths), mirrored)
            boxes, logits = (boxes + mirror(other, widths)) / 2, (logits + other_logits) / 2
        boxes = self.coder.clip(boxes, (heights, widths))[:, None].expand_as(predictions.boxes)
        return predictions._replace(scores=(predictions.scores * logits.sigmoid()[:, None]).sqrt(), boxes=boxes)

    def _select(self, scores: Tensor, boxes: Tensor, vectors: Tensor, size: Size, output_size: Size) -> Detections:
        sources, labels = torch.where((scores > self.score_floor) & has_sides(boxes, 1e-2))
        scores, boxes = scores[sources, labels], self.coder.rescale(boxes[sources, labels], size, output_size)
        boxes = boxes.reshape(-1, 4)  # OpenVINO reads an exported NMS only if it can see the 4
        kept = batched_nms(boxes, scores, labels, self.nms_iou)[: self.max_detections]
        return Detections(boxes[kept], scores[kept], labels[kept], full_precision(vectors[sources[kept]]))

    def vectors(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        return run(self.box_head, self.pooler(features, boxes, images), tuned=self.tuned)
