"""What goes into and comes out of the detector. Boxes are float x1, y1, x2, y2 in pixels; labels count from 0."""

from typing import NamedTuple

from torch import Tensor

from frcnn.ops.rows import FeatureTable

Size = tuple[int, int]  # height, width


class Target(NamedTuple):
    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    ignore: Tensor  # (K, 4) crowd and difficult regions


class Detections(NamedTuple):
    boxes: Tensor  # (D, 4), best score first
    scores: Tensor  # (D,)
    labels: Tensor  # (D,)
    features: Tensor  # (D, F) the box head's vector for each box


class Features(NamedTuple):
    levels: list[Tensor]  # (N, C, H, W) each, finest first
    table: FeatureTable | None  # the same cells as rows, for the tuned operators
    sizes: list[Size]  # of each image before padding
    canvas: Size  # of all images after padding
