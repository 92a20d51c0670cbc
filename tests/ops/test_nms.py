import pytest
import torch
from torchvision.ops import nms

from frcnn.ops.nms import ROUNDS, nms_mask


def stock_mask(boxes, usable, iou):
    (places,) = torch.where(usable)
    return torch.zeros_like(usable).index_fill(0, places[nms(boxes[places], -places.to(boxes.dtype), iou)], True)


@pytest.mark.parametrize("iou", [0.3, 0.7])
@pytest.mark.parametrize("most_pairs", [2**26, 1])
def test_it_keeps_what_torchvision_keeps(monkeypatch, iou, most_pairs):
    monkeypatch.setattr("frcnn.ops.nms._MOST_PAIRS", most_pairs)
    torch.manual_seed(0)
    corners, usable = 60 * torch.rand(3, 300, 2), torch.rand(3, 300) < 0.9
    boxes = torch.cat([corners, corners + 20 + 15 * torch.rand(3, 300, 2)], 2)
    boxes[~usable] = torch.nan
    expected = torch.stack([stock_mask(*group, iou) for group in zip(boxes, usable, strict=True)])
    assert 0.02 < expected.float().mean() < 0.7
    with torch.autocast("cpu"):
        assert torch.equal(nms_mask(boxes, usable, iou), expected)


def test_a_long_chain_takes_more_rounds_and_until_then_loses_no_box():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(3 * ROUNDS)[:, None] * torch.tensor([1, 0, 1, 0])
    usable = torch.ones(len(boxes), dtype=torch.bool)
    expected, early = stock_mask(boxes, usable, 0.7), nms_mask(boxes[None], usable[None], 0.7)[0]
    assert early.sum() > expected.sum()
    assert early[expected].all()
    assert torch.equal(nms_mask(boxes[None], usable[None], 0.7, rounds=len(boxes))[0], expected)
