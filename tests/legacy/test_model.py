import math

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import roi_align

from frcnn.legacy.model import FloatResize, GridPooler, InclusiveCoder
from frcnn.model.structures import Features


def pool_as_master(level, boxes, images):
    """`boxes` have inclusive corners."""
    pooler = GridPooler(strides=[16], size=7, sampling_ratio=0, align=True)
    return pooler(Features([level], None, [], (0, 0)), boxes + torch.tensor([0, 0, 1, 1]), images)


@pytest.mark.parametrize(("size", "resized"), [((333, 500), (600, 901)), ((1001, 707), (850, 600))])
def test_resize_samples_both_axes_by_one_scale(size, resized):
    ys, xs = torch.meshgrid(torch.arange(size[0]), torch.arange(size[1]), indexing="ij")
    resize, scale = FloatResize(600, 10000), 600 / min(size)
    ramps = resize(torch.stack([ys, xs, xs]))
    assert ramps.shape[1:] == resize.size_for(*size) == resized
    for seen, count in ((ramps[0, :, 0], size[0]), (ramps[1, 0], size[1])):
        expected = ((torch.arange(len(seen)) + 0.5) / scale - 0.5).clamp(0, count - 1)
        torch.testing.assert_close(seen, expected, atol=1e-3, rtol=0)


def test_boxes_are_divided_by_the_scale_and_not_by_the_ratio_of_rounded_sizes():
    coder = InclusiveCoder(resize=FloatResize(600, 10000))
    box = coder.rescale(torch.tensor([[0.0, 0, 901, 600]]), (600, 901), (333, 500))
    assert box[0].tolist() == pytest.approx([0, 0, 900 * 333 / 600 + 1, 599 * 333 / 600 + 1])


def test_growth_is_unbounded_and_clips_to_the_image():
    coder = InclusiveCoder(resize=FloatResize(600, 10000))
    boxes = coder.decode(torch.tensor([[0, 0, math.log(100), 1e3]]), torch.tensor([[999.0, 10, 1001, 12]]))
    assert coder.clip(boxes, (600, 2000))[0].tolist() == pytest.approx([900, 0, 1101, 600])


def test_master_roi_align_is_a_widened_stock_one_inside_the_map():
    torch.manual_seed(0)
    level, images = torch.randn(2, 5, 30, 40), torch.randint(2, (50,))
    corners = 200 * torch.rand(50, 2)
    boxes = torch.cat([corners, corners + 200 * torch.rand(50, 2)], 1)
    start, end = boxes[:, :2] / 16, boxes[:, 2:] / 16 + 1
    margin = (end - start) / 14
    samples = roi_align(level, torch.cat([images[:, None], start - margin, end + margin], 1), 8, sampling_ratio=1)
    torch.testing.assert_close(pool_as_master(level, boxes, images), F.avg_pool2d(samples, 2, 1), atol=1e-4, rtol=0)


def test_master_roi_align_extrapolates_past_the_last_cell_and_is_zero_off_the_map():
    level = torch.arange(4.0).expand(1, 1, 20, 4)
    pooled = pool_as_master(level, torch.tensor([[8.0, 0, 48, 16]]), torch.tensor([0]))
    samples = torch.tensor([0.5, 1, 1.5, 2, 2.5, 3, 3.5, 0])
    torch.testing.assert_close(pooled[0, 0, 0], (samples[1:] + samples[:-1]) / 2)
