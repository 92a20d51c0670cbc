"""Faster R-CNN: features, proposals, then a class and a better box for each proposal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from frcnn.model.backbone import Backbone, ViTBackbone
from frcnn.model.padding import Images, Pieces, StaticInputs, Truth, canvas_for, inside
from frcnn.model.roi_heads import RoIHeads
from frcnn.model.rpn import RPN
from frcnn.model.structures import Detections, Features, Piece, Size, Target
from frcnn.model.vit import ViT
from frcnn.ops.rows import FeatureTable

PUBLISHED = ("backbone.vit.", "backbone.body.")  # the networks that others have trained; the rest are the heads


class Preprocess(nn.Module):
    """Normalises images and leaves their padding at zero. A canvas's sides are multiples of `multiple`."""

    mean: Tensor
    std: Tensor

    def __init__(self, *, mean: Sequence[float], std: Sequence[float], multiple: int) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean, device="cpu")[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std, device="cpu")[:, None, None], persistent=False)
        self.multiple = multiple

    def forward(self, images: Images) -> Tensor:
        canvas = (images.pixels.to(self.mean.dtype) - self.mean).div_(self.std)
        shown = inside(images.extents, *canvas.shape[2:]).to(canvas.dtype)
        return canvas.mul_(shown).contiguous(memory_format=torch.channels_last)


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
        images: Sequence[Tensor] | StaticInputs,
        targets: Sequence[Target] = (),
        pieces: Sequence[Sequence[Piece]] = (),
        *,
        generator: torch.Generator | None = None,
    ) -> dict[str, Tensor]:
        """The losses by name. After `eval()` they leave BatchNorm's statistics as they are.

        `StaticInputs` hold the targets and pieces too, and get the static step: its shapes follow from theirs alone,
        and it never waits for the device. Random choices come from `generator`, on that device, or the global one.
        """
        if isinstance(images, StaticInputs):
            features, truth, static = self._features(images.images, images.pieces, static=True), images.truth, True
        else:
            features, truth, static = self.features(images, pieces), Truth.of(targets), False
        proposals, rpn_losses = self.rpn.proposals_and_losses(features, truth, generator, static=static)
        return rpn_losses | self.roi_heads.losses(features, proposals, truth, generator, static=static)

    @torch.no_grad()
    def detections(self, images: Sequence[Tensor], output_sizes: Sequence[Size]) -> list[Detections]:
        """What each image shows, on the CPU, with boxes scaled to its output size.

        Only images that need the same canvas share a pass, since more padding would change what is found.
        """
        by_canvas = defaultdict(list)
        for row, image in enumerate(images):
            by_canvas[canvas_for([image], self.preprocess.multiple)].append(row)
        found: dict[int, Detections] = {}
        with self._evaluating():
            for canvas, rows in by_canvas.items():
                together = self._detections([images[row] for row in rows], canvas, [output_sizes[row] for row in rows])
                found.update(zip(rows, together, strict=True))
        return [found[row] for row in range(len(images))]

    def features(self, images: Sequence[Tensor], pieces: Sequence[Sequence[Piece]] = ()) -> Features:
        padded = Images.of(images, canvas_for(images, self.preprocess.multiple))
        return self._features(padded, Pieces.of(pieces) if any(pieces) else None)

    def _detections(self, images: list[Tensor], canvas: Size, output_sizes: Sequence[Size]) -> list[Detections]:
        count, flipped = len(images), [image.flip(2) for image in images if self.test_flip]
        views, pieces = Images.of(images + flipped, canvas), None
        if self.vit is not None:
            pieces = Pieces.whole(Images.of(images, canvas_for(images)), with_mirrored=self.test_flip)
        features = self._features(views, pieces)
        unflipped = Features([level[:count] for level in features.levels], None, features.sizes[:count], canvas)
        return self.roi_heads.detections(features, self.rpn.proposals(unflipped), output_sizes)

    def _features(self, images: Images, pieces: Pieces | None, *, static: bool = False) -> Features:
        """Without `pieces`, or if it learns, a transformer looks at the augmented images, and nothing is stored."""
        canvas = self.preprocess(images)
        if self.vit is None:
            levels = self.backbone(canvas)
        elif pieces is not None and self.vit.is_frozen:
            levels = self.backbone(canvas, pieces, static=static)
        else:
            levels = self.backbone(canvas, Pieces.whole(images), recurring=False, static=static)
        table = FeatureTable.of(levels) if self.tuned else None
        return Features(levels, table, images.extents, (canvas.shape[2], canvas.shape[3]))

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
