"""Proof that an exported model gives our detections. The images are drawn here, so an export needs no data."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from frcnn.datasets.images import to_rgb_tensor
from frcnn.errors import RunError
from frcnn.inference.pipeline import Pipeline, with_settings
from frcnn.model.structures import Detections, Size
from frcnn.runs.checkpoint import Checkpoint

CLASS_BIAS = "roi_heads.box_predictor.cls_score.bias"

_BACKGROUND, _FIRST_CLASS = 0, 1  # rows of it
_BOX_TOLERANCE = 0.1  # pixels
_SCORE_TOLERANCE = 1e-3
_TIED_SHARE = 0.05  # of the detections may differ: where two scores nearly tie, rounding decides which box stays
_ENOUGH_DETECTIONS = 10

Model = Callable[[Tensor], Detections]
Shifted = Callable[[int, float], Model]  # the export, with this row of CLASS_BIAS raised by this much


class Agreement(NamedTuple):
    detections: int
    equal: int
    box_error: float  # the largest among the equal ones
    score_error: float

    def __str__(self) -> str:
        if not self.detections:
            return "neither finds anything there, so no boxes were compared"
        return (
            f"{self.equal} of {self.detections} detections are the same, "
            f"to {self.box_error:.1g} px and {self.score_error:.1g} in score"
        )


def stock_pipeline(checkpoint: Checkpoint, backbone: nn.Module | None) -> Pipeline:
    """In PyTorch's own operators, which other runtimes have too."""
    return Pipeline.from_checkpoint(with_settings(checkpoint, {"tuned": False}), backbone)


def probe_image(height: int, width: int) -> Tensor:
    """Coloured blobs under noise, which keeps any two places from scoring exactly alike."""
    rng = np.random.default_rng([height, width])
    image = Image.new("RGB", (width, height), (200, 190, 185))
    pen = ImageDraw.Draw(image)
    for x, y, radius in (rng.random((30, 3)) * (width, height, min(height, width) / 6)).tolist():
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(rng.integers(20, 236, 3).tolist()))
    return to_rgb_tensor(image) + torch.from_numpy(rng.integers(0, 12, (3, height, width), np.uint8))


@torch.no_grad()
def check_export(pipeline: Pipeline, exported: Shifted, sizes: Sequence[Size]) -> Agreement:
    """Compare on images of these sizes and on one with no detections; RunError if the export differs.

    A model may see nothing in these images. Then one class's logit is raised, on both sides, until it does.
    """
    check_nothing_found(exported)
    images = [probe_image(*size) for size in sizes]
    pairs: list[tuple[Detections, Detections]] = []
    for shift in (0, 4, 8, 12):
        ours = copy.deepcopy(pipeline) if shift else pipeline
        ours.model.get_parameter(CLASS_BIAS)[_FIRST_CLASS] += shift
        pairs += zip(map(ours, images), _run(exported, _FIRST_CLASS, shift, images), strict=True)
        if sum(len(expected.scores) for expected, _ in pairs) >= _ENOUGH_DETECTIONS:
            break
    detections, equal, box_errors, score_errors = zip(*(compare(*pair) for pair in pairs), strict=True)
    agreement = Agreement(sum(detections), sum(equal), max(box_errors), max(score_errors))
    if agreement.equal < (1 - _TIED_SHARE) * agreement.detections:
        raise _differs(f"only {agreement.equal} of {agreement.detections} detections are the same")
    return agreement


def check_nothing_found(exported: Shifted) -> None:
    """Empty tensors are where graphs fail, and the one case in which a quantised model must agree exactly."""
    images = [torch.zeros(3, 61, 97, dtype=torch.uint8), probe_image(97, 61)]  # the blank may get no proposals either
    if any(len(found.scores) for found in _run(exported, _BACKGROUND, 1e4, images)):
        raise _differs("it has detections where there should be none")


def _run(exported: Shifted, row: int, shift: float, images: Sequence[Tensor]) -> list[Detections]:
    try:
        return list(map(exported(row, shift), images))
    except Exception as error:  # a runtime's errors share no base class
        raise _differs(f"it does not run ({error})") from error


def compare(expected: Detections, found: Detections) -> Agreement:
    """Pairs detections by class, place and score, since nearly tied ones may come in either order."""
    box_errors = (expected.boxes[:, None] - found.boxes).abs().amax(dim=2)
    score_errors = (expected.scores[:, None] - found.scores).abs()
    same = (box_errors <= _BOX_TOLERANCE) & (score_errors <= _SCORE_TOLERANCE)
    same &= expected.labels[:, None] == found.labels
    return Agreement(
        detections=max(same.shape),
        equal=int(min(same.any(dim=0).sum(), same.any(dim=1).sum())),
        box_error=max(box_errors[same].tolist(), default=0.0),
        score_error=max(score_errors[same].tolist(), default=0.0),
    )


def _differs(how: str) -> RunError:
    return RunError(
        f"the exported model fails its check against the checkpoint: {how}. No file was written.\n"
        "The checkpoint itself still works, in `frcnn predict` and frcnn.Detector."
    )
