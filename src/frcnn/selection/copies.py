"""Whether two images are near copies: one view, perhaps saved again, resized, mirrored, trimmed or made brighter.

The frames of a fixed camera differ only where an object is, so the two must agree everywhere once they are aligned.
Shapes: P pairs, S the side of a thumbnail.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LEVELS = ((4, 5), (2, 3), (1, 1))  # coarse to fine: by how much the thumbnails shrink, and the steps of alignment
_MOST_SHIFT = 0.25  # in half sides; also the most zoom
_DAMPING = 1000  # keeps a blank image in its place
_MOST_GAIN, _MOST_OFFSET = 1.4, 48  # of contrast, and of brightness in grey levels
_TOLERANCE, _TOLERATED_LEVELS = 0.6, (10, 30)  # as a share of an image's own spread, and the limits of that
_LUMA, _COLOUR = (0.299, 0.587, 0.114), 0.35
_EDGE_TOLERANCE = 0.4  # of the contrast around a pixel, since resampling blurs an edge


def are_copies(ones: np.ndarray, others: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """(P,) from two sets of (P, S, S, 3) thumbnails, and the mean one of their folder.

    Where all images are much like that, as those of a fixed camera, a smaller difference counts.
    """
    first, second = _faded(ones), _faded(others)
    spread = (first - _faded(usual[None])).std((2, 3)).mean(1)
    tolerances = (_TOLERANCE * spread).clamp(*_TOLERATED_LEVELS)
    found = _largest_difference(first, second, torch.ones_like(first[:, :1])) <= tolerances
    for moving in (second, second.flip(3)):
        rows = torch.nonzero(~found)[:, 0]
        changes = torch.zeros(len(rows), 2, 3)
        for factor, steps in _LEVELS:
            if len(rows):
                fixed, moved = (F.avg_pool2d(each[rows], factor) for each in (first, moving))
                changes = _align(fixed.mean(1, keepdim=True), moved.mean(1, keepdim=True), changes, steps)
                agree = _largest_difference(fixed, *_warp(moved, changes)) <= tolerances[rows]
                rows, changes = rows[agree], changes[agree]
        found[rows] = True
    return found.numpy()


def _faded(thumbnails: np.ndarray) -> Tensor:
    """(P, 3, S, S) with weaker colours, since JPEG and video blur those far more than brightness."""
    pixels = torch.from_numpy(thumbnails).float()
    return torch.lerp(pixels @ torch.tensor(_LUMA)[:, None], pixels, _COLOUR).permute(0, 3, 1, 2)


def _largest_difference(first: Tensor, second: Tensor, shared: Tensor) -> Tensor:
    """(P,) `shared` is 1 where both images show something."""
    second = _with_levels_of(first, second, shared)
    excess = (first - second).abs() - _EDGE_TOLERANCE * torch.maximum(_contrast(first), _contrast(second))
    return (excess * shared).amax((1, 2, 3))


def _contrast(images: Tensor) -> Tensor:
    return F.max_pool2d(images, 3, 1, 1) + F.max_pool2d(-images, 3, 1, 1)


def _with_levels_of(first: Tensor, second: Tensor, shared: Tensor) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return (values * shared).sum((2, 3), keepdim=True) / shared.sum((2, 3), keepdim=True)

    wanted, own = mean(first), mean(second)
    gain = ((mean((first - wanted) ** 2) + 1) / (mean((second - own) ** 2) + 1)).sqrt()
    brightness = own + (wanted - own).clamp(-_MOST_OFFSET, _MOST_OFFSET)
    return ((second - own) * gain.clamp(1 / _MOST_GAIN, _MOST_GAIN) + brightness).clamp(0, 255)


def _align(fixed: Tensor, moving: Tensor, changes: Tensor, steps: int) -> Tensor:
    """(P, 2, 3) better affine `changes` to lay one grey image over the other, by the method of Lucas and Kanade."""
    side = fixed.shape[-1]
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, side, side], align_corners=False)
    places = F.pad(grid, (0, 1), value=1)
    down, right = torch.gradient(fixed[:, 0], spacing=2 / side, dim=(1, 2))
    all_slopes = torch.cat([right[..., None] * places, down[..., None] * places], 3).flatten(1, 2)
    for _ in range(steps):
        moved, shared = _warp(moving, changes)
        slopes = all_slopes * shared.flatten(1)[..., None]
        errors = (fixed - _with_levels_of(fixed, moved, shared)).flatten(1)[..., None]
        step = torch.linalg.solve(slopes.mT @ slopes + _DAMPING * torch.eye(6), slopes.mT @ errors)
        changes = (changes + step.reshape(-1, 2, 3)).clamp(-_MOST_SHIFT, _MOST_SHIFT)
    return changes


def _warp(images: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
    """The moved images, and where they show something."""
    grid = F.affine_grid(torch.eye(2, 3) + changes, list(images.shape), align_corners=False)
    shared = (grid.abs() <= 1 - 0.9 / images.shape[-1]).all(3)[:, None].float()
    return F.grid_sample(images, grid, "bicubic", padding_mode="border", align_corners=False), shared
