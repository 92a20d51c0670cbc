"""Faster R-CNN: features, proposals, then a class and a better box for each proposal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from frcnn.model.backbone import Backbone, ViTBackbone
from frcnn.model.matching import Truth
from frcnn.model.roi_heads import RoIHeads
from frcnn.model.rpn import RPN
from frcnn.model.structures import Detections, Features, Piece, Size, Target
from frcnn.model.vit import ViT
from frcnn.ops.rows import FeatureTable

PUBLISHED = ("backbone.vit.", "backbone.body.")  # the networks that others have trained; the rest are the heads


class Preprocess(nn.Module):
    """Normalises (3, h, w) images of values 0 to 255 and pads them onto one canvas."""

    mean: Tensor
    std: Tensor

    def __init__(self, *, mean: Sequence[float], std: Sequence[float], multiple: int) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean, device="cpu")[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std, device="cpu")[:, None, None], persistent=False)
        self.multiple = multiple

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        height, width = (
            (max(image.shape[axis] for image in images) + self.multiple - 1) // self.multiple * self.multiple
            for axis in (1, 2)
        )
        padded = [
            nn.functional.pad(
                (image.contiguous().to(self.mean.dtype) - self.mean) / self.std,
                (0, width - image.shape[2], 0, height - image.shape[1]),
            )
            for image in images
        ]
        return torch.stack(padded).contiguous(memory_format=torch.channels_last)


class FasterRCNN(nn.Module):
    def __init__(
        self,
        *,
        preprocess: Preprocess,
        backbone: Backbone | ViTBackbone,
        rpn: RPN,
        roi_heads: RoIHeads,
        test_flip: bool,
        tuned: bool,
    ) -> None:
        super().__init__()
        self.preprocess, self.backbone, self.rpn, self.roi_heads = preprocess, backbone, rpn, roi_heads
        self.test_flip, self.tuned = test_flip, tuned
        # Whether tuned or not: fused optimisers need a restored state to be laid out like its parameter.
        self.to(memory_format=torch.channels_last)

    @property
    def vit(self) -> ViT | None:
        return self.backbone.vit if isinstance(self.backbone, ViTBackbone) else None

    def losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Target],
        pieces: Sequence[Sequence[Piece]] = (),
        *,
        generator: torch.Generator | None = None,
    ) -> dict[str, Tensor]:
        """The losses by name. After `eval()` they leave BatchNorm's statistics as they are.

        Random choices come from `generator`, on the model's device, or else from the global one.
        """
        features, truth = self.features(images, pieces), Truth.of(targets)
        proposals, rpn_losses = self.rpn.proposals_and_losses(features, truth, generator)
        return rpn_losses | self.roi_heads.losses(features, proposals, truth, generator)

    @torch.no_grad()
    def detections(self, images: Sequence[Tensor], output_sizes: Sequence[Size]) -> list[Detections]:
        """What each image shows, with boxes scaled to its output size."""
        with self._evaluating():
            flipped = images if self.test_flip else []
            pieces = []
            if self.vit is not None:
                pieces = [[Piece.whole(image)] for image in images]
                pieces += [[Piece.whole(image, mirrored=True)] for image in flipped]
            features = self.features([*images, *(image.flip(2) for image in flipped)], pieces)
            levels = [level[: len(images)] for level in features.levels]
            proposals = self.rpn.proposals(Features(levels, None, features.sizes[: len(images)], features.canvas))
            return self.roi_heads.detections(features, proposals, output_sizes)

    def features(self, images: Sequence[Tensor], pieces: Sequence[Sequence[Piece]] = ()) -> Features:
        """Without `pieces`, or if it learns, a transformer looks at the augmented images, and nothing is stored."""
        canvas = self.preprocess(images)
        if self.vit is None:
            levels = self.backbone(canvas)
        elif any(pieces) and self.vit.is_frozen:
            levels = self.backbone(canvas, pieces)
        else:
            levels = self.backbone(canvas, [[Piece.whole(image)] for image in images], recurring=False)
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        table = FeatureTable.of(levels) if self.tuned else None
        return Features(levels, table, sizes, (canvas.shape[2], canvas.shape[3]))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.training
        try:
            if was_training:
                self.eval()
            yield
        finally:
            if was_training:
                self.train()
