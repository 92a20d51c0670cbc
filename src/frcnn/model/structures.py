"""What goes into and comes out of the detector. Boxes are float x1, y1, x2, y2 in pixels; labels count from 0."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from frcnn.ops.rows import FeatureTable

Size = tuple[int, int]  # height, width


class Target(NamedTuple):
    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    ignore: Tensor  # (K, 4) crowd and difficult regions


class Piece(NamedTuple):
    """Where an image shows a picture, for features that are computed from the picture before augmentation."""

    picture: Tensor  # (3, h, w), resized and no more
    matrix: Tensor  # (2, 3) from the image's x, y, 1 to shares of the picture's width and height
    region: Tensor  # (4,) the box of the image that this piece may fill

    @classmethod
    def whole(cls, picture: Tensor) -> Self:
        _, height, width = picture.shape
        matrix = picture.new_tensor([[1 / width, 0, 0], [0, 1 / height, 0]], dtype=torch.float32)
        return cls(picture, matrix, matrix.new_tensor([0, 0, width, height]))


class Detections(NamedTuple):
    boxes: Tensor  # (D, 4), best score first
    scores: Tensor  # (D,)
    labels: Tensor  # (D,)
    features: Tensor  # (D, F) the box head's vector for each box


class Features(NamedTuple):
    levels: list[Tensor]  # (N, C, H, W) each, finest first
    table: FeatureTable | None  # the same cells as rows, for the tuned operators
    sizes: Tensor  # (N, 2) each image's height and width before padding
    canvas: Size  # of all images after padding
