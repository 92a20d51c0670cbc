"""Our C4 and VGG detectors, refitted to compute what those of faster-rcnn.pytorch do.

Its corners are inclusive. Held here with 1 added to x2 and y2, its widths, IoU and NMS are the ordinary ones.
Shapes: R boxes, C channels, P bins a side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

from frcnn.data.transforms import Resize
from frcnn.errors import UserError
from frcnn.model.assembly import Settings, assemble
from frcnn.model.boxes import BoxCoder, centres_and_sizes
from frcnn.model.detector import FasterRCNN, Preprocess
from frcnn.model.pooling import Pooler
from frcnn.model.rpn import Anchors
from frcnn.model.structures import Features, Size

_PIXEL_MEANS = (122.7717, 115.9465, 102.9801)  # red, green, blue
STRIDE = 16


def is_legacy(settings: Settings) -> bool:
    return "branch" in settings


def legacy_resize(settings: Settings) -> "FloatResize":
    return FloatResize(settings["min_size"], settings["max_size"])


def assemble_legacy(settings: Settings, num_classes: int, *, load_pretrained: bool, seed: int = 0) -> FasterRCNN:
    _check(settings, load_pretrained=load_pretrained)
    model = assemble(settings, num_classes, load_pretrained=load_pretrained, seed=seed)
    body, roi_heads, resize = model.backbone.body, model.roi_heads, legacy_resize(settings)
    if load_pretrained:  # Caffe's networks read blue first
        first = next(layer for layer in body.modules() if isinstance(layer, nn.Conv2d))
        with torch.no_grad():
            first.weight.copy_(first.weight.flip(1))
    if isinstance(pool := getattr(body, "maxpool", None), nn.MaxPool2d):
        pool.padding, pool.ceil_mode = 0, True
    for block in model.modules():
        if isinstance(block, Bottleneck):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride

    model.preprocess = Preprocess(mean=[mean / 255 for mean in _PIXEL_MEANS], std=[1 / 255] * 3, multiple=1)
    model.rpn.anchors = CentredAnchors.of(settings["anchor_sizes"], settings["anchor_ratios"])
    for stage in (model.rpn, roi_heads):
        stage.coder = InclusiveCoder(stage.coder.shift_weight, stage.coder.growth_weight, resize=resize)
    usual = roi_heads.pooler
    pooler = GridPooler if usual.align and settings["branch"] == "master" else InclusivePooler
    roi_heads.pooler = pooler(strides=[STRIDE], size=usual.size, sampling_ratio=usual.sampling_ratio, align=usual.align)
    return model


def _check(settings: Settings, *, load_pretrained: bool) -> None:
    if settings["fpn"] or list(settings["strides"]) != [STRIDE]:
        raise UserError(f"model={settings['name']} has one feature level.\nLeave out model.fpn and model.strides.")
    if load_pretrained and settings["pretrained"] is True:
        raise UserError(
            f"model={settings['name']} needs Caffe's ImageNet weights, which cannot be downloaded.\n"
            "Give them as model.pretrained=FILE_caffe.pth, or use model=resnet101_c4 or model=vgg16."
        )


class FloatResize(Resize):
    """Bilinear without antialiasing, by one scale on both axes, and not rounded back to 8 bits."""

    def scale_for(self, size: Size) -> Tensor:
        """(1,) float64. A tensor, so that an exported graph follows its input; ONNX would narrow a scalar."""
        sides = _sides(size)
        limits = torch.tensor([self.min_size, self.max_size], dtype=torch.float64)
        return (limits / torch.stack([sides.min(), sides.max()])).min(0, keepdim=True).values

    def size_for(self, height: int, width: int) -> Size:
        new_height, new_width = self._new_sides((height, width)).tolist()
        return new_height, new_width

    def __call__(self, image: Tensor) -> Tensor:
        size = image.shape[1], image.shape[2]
        sides, new_sides, scale = _sides(size), self._new_sides(size), self.scale_for(size)
        for axis in (1, 0):
            last = sides[axis : axis + 1] - 1
            indices = torch.arange(new_sides[axis])  # type: ignore[call-overload]  # int() would freeze it in a graph
            places = ((indices.double() + 0.5) / scale - 0.5).clamp(min=0).minimum(last)
            low = places.floor()
            before, after = (
                image.index_select(1 + axis, taps.long()).float() for taps in (low, (low + 1).minimum(last))
            )
            share = (places - low).float()
            image = before + (after - before) * (share if axis else share[:, None])
        return image

    def _new_sides(self, size: Size) -> Tensor:
        return (_sides(size) * self.scale_for(size)).round().clamp(min=1).long()


def _sides(size: Size) -> Tensor:
    return torch.stack([torch.as_tensor(side) for side in size]).double()


class CentredAnchors(Anchors):
    """A cell's square is reshaped to whole pixels first and scaled afterwards, about the middle of the cell."""

    @classmethod
    def of(cls, sizes: Sequence[Sequence[float]], ratios: Sequence[float]) -> "CentredAnchors":
        widths = [round(STRIDE / math.sqrt(ratio)) for ratio in ratios]
        shapes = [(width, round(width * ratio)) for width, ratio in zip(widths, ratios, strict=True)]
        halves = torch.tensor([(width * size, height * size) for width, height in shapes for size in sizes[0]])
        return cls(STRIDE / 2 + torch.cat([-halves, halves], 1)[None] / (2 * STRIDE))

    def steps(self, grid: Size, canvas: Size) -> Size:
        return STRIDE, STRIDE


@dataclass(frozen=True, kw_only=True)
class InclusiveCoder(BoxCoder):
    """Decodes to boxes one pixel larger than those it encodes, as the weights were trained and scored with."""

    resize: FloatResize

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        reference_centre, reference_size = centres_and_sizes(references)
        centre = deltas[..., :2] / self.shift_weight * reference_size + reference_centre
        half = 0.5 * (deltas[..., 2:] / self.growth_weight).exp() * reference_size
        return torch.cat([centre - half, centre + half + 1], -1)

    def clip(self, boxes: Tensor, size: Size) -> Tensor:
        return _exclusive(super().clip(_inclusive(boxes), (size[0] - 1, size[1] - 1)))

    def rescale(self, boxes: Tensor, size: Size, new_size: Size) -> Tensor:
        return _exclusive(_inclusive(boxes) / self.resize.scale_for(new_size).float().to(boxes.device))


def _inclusive(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., 2:] - 1], -1)


def _exclusive(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)


class InclusivePooler(Pooler):
    """RoIPool, and the RoIAlign of the branch pytorch-1.0: the stock operators on inclusive corners."""

    def forward(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        return super().forward(features, _inclusive(boxes), images)


class GridPooler(Pooler):
    """The RoIAlign of the branch master: a bin is the mean of the single samples on its four corners."""

    def forward(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        (level,) = features.levels
        channels, height, width = level.shape[1:]
        rows = level.permute(0, 2, 3, 1).reshape(-1, channels)
        x1, y1, x2, y2 = (_inclusive(boxes) / STRIDE).unbind(1)
        y_taps, x_taps = self._taps(y1, y2 + 1, height), self._taps(x1, x2 + 1, width)
        corners = sum(
            F.embedding((images[:, None] * height + ys)[:, :, None] * width + xs[:, None], rows)
            * (y_weights[:, :, None] * x_weights[:, None])[..., None]
            for ys, y_weights in y_taps
            for xs, x_weights in x_taps
        )
        assert isinstance(corners, Tensor)  # (R, P + 1, P + 1, C)
        return F.avg_pool2d(corners.permute(0, 3, 1, 2), 2, stride=1)

    def _taps(self, start: Tensor, end: Tensor, cells: int) -> list[tuple[Tensor, Tensor]]:
        """Two (R, P + 1) cells with their weights. Past the last cell's index they extrapolate, off the map are 0."""
        places = (
            start[:, None] + torch.arange(self.size + 1, device=start.device) * ((end - start) / self.size)[:, None]
        )
        low = places.nan_to_num().long().clamp(max=cells - 2).clamp(min=0)
        on_map = ((places >= 0) & (places < cells)).to(places.dtype)
        share = places - low
        return [(low, (1 - share) * on_map), ((low + 1).clamp(max=cells - 1), share * on_map)]
