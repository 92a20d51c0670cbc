"""Non-maximum suppression as a mask of a fixed shape (Cluster-NMS, Zheng et al., 2020), so that a GPU need not report.

Shapes: B groups, K boxes a group.
"""

import torch
from torch import Tensor

ROUNDS = 8
MOST_BOXES = 4096  # in a group, since time and memory grow with its square
_MOST_PAIRS = 2**26  # at a time


def nms_mask(boxes: Tensor, usable: Tensor, iou: float, rounds: int = ROUNDS) -> Tensor:
    """(B, K, 4) boxes, best first, and (B, K) which of them take part -> (B, K) which are kept.

    Each round keeps the boxes that no better box of the round before overlaps. That is `torchvision.ops.nms`, unless
    more than `rounds` boxes form a chain of overlaps. An even number of rounds then keeps more, and never fewer.
    """
    groups = max(1, _MOST_PAIRS // boxes.shape[1] ** 2)
    with torch.autocast(boxes.device.type, enabled=False):
        parts = zip(boxes.split(groups), usable.split(groups), strict=True)
        return torch.cat([_kept(_suppresses(part, iou), used, rounds) for part, used in parts])


def _suppresses(boxes: Tensor, iou: float) -> Tensor:
    """(B, K, K) whether a box is better than another, and overlaps it by more than `iou`."""
    corners = boxes.permute(2, 0, 1).contiguous()
    low, high = corners[:2], corners[2:]
    shared = torch.minimum(high[..., None], high[:, :, None]).sub_(torch.maximum(low[..., None], low[:, :, None]))
    width, height = shared.unbind(0)
    # shared / (a + b - shared) > iou, rearranged for fewer passes over the pairs
    sides = high - low
    limits = sides[0] * sides[1] * (iou / (1 + iou))
    return (width.clamp_(min=0).mul_(height).sub_(limits[..., None]) > limits[:, None]).triu_(1)


def _kept(suppresses: Tensor, usable: Tensor, rounds: int) -> Tensor:
    dtype = torch.float16 if usable.is_cuda else torch.float32  # either tells a count of 0 from one of more
    matrix, start = suppresses.to(dtype), usable[:, None].to(dtype)
    kept = start
    for _ in range(rounds):
        kept = torch.baddbmm(start, kept, matrix, alpha=-1).relu_()
    return kept[:, 0] > 0
