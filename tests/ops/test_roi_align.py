import pytest
import torch
import torchvision

from frcnn.ops.roi_align import roi_align
from frcnn.ops.rows import FeatureTable


def pool(levels, boxes, images, chosen, sampling_ratio=2, **options):
    return roi_align(FeatureTable.of(levels), boxes, images, chosen, size=7, sampling_ratio=sampling_ratio, **options)


def stock_pool(levels, boxes, images, chosen, sampling_ratio=2):
    rois = torch.cat([images[:, None], boxes], 1)
    pooled = [torchvision.ops.roi_align(level, rois, 7, 1.0, sampling_ratio) for level in levels]
    return torch.stack(pooled)[chosen, torch.arange(len(boxes))]


def scene(dtype, channels=5):
    torch.manual_seed(0)
    levels = [torch.randn(2, channels, *size, dtype=dtype, requires_grad=True) for size in [(23, 17), (12, 9), (1, 1)]]
    corners = torch.rand(200, 2, dtype=dtype) * 24 - 4
    borders = [[0, 0, 17, 23], [-9, -9, -3, -3], [16, 22, 17, 23], [5, 5, 5, 5], [30, 30, 40, 40], [-1, -1, 9, 12]]
    boxes = torch.cat([corners, corners + torch.rand(200, 2, dtype=dtype) ** 2 * 25], 1)
    boxes = torch.cat([boxes, torch.tensor(borders * 3, dtype=dtype)])
    chosen = torch.cat([torch.randint(3, (200,)), torch.arange(3).repeat_interleave(6)])
    return levels, boxes, torch.randint(2, (len(boxes),)), chosen


@pytest.mark.parametrize("sampling_ratio", [0, 1, 2, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-10)])
@pytest.mark.parametrize(("channels", "channels_first"), [(5, False), (70, True)])
def test_values_and_gradients_are_torchvisions(sampling_ratio, dtype, tolerance, channels, channels_first):
    levels, *rest = scene(dtype, channels)
    ours, stock = (
        pool(levels, *rest, sampling_ratio, channels_first=channels_first),
        stock_pool(levels, *rest, sampling_ratio),
    )
    torch.testing.assert_close(ours, stock, atol=tolerance, rtol=tolerance)
    grad = torch.randn_like(stock)
    grads = [torch.autograd.grad(output, levels, grad) for output in (ours, stock)]
    torch.testing.assert_close(*grads, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_no_boxes_give_no_rows_and_a_zero_gradient(sampling_ratio):
    levels, *rest = scene(torch.float32)
    pooled = pool(levels, *(tensor[:0] for tensor in rest), sampling_ratio)
    assert pooled.shape == (0, 5, 7, 7)
    assert not any(grad.any() for grad in torch.autograd.grad(pooled.sum(), levels))


def test_autocast_pools_half_precision_features_in_float32():
    levels, *rest = scene(torch.float32)
    halves = [level.detach().bfloat16().requires_grad_() for level in levels]
    with torch.autocast("cpu"):
        pooled = pool(halves, *rest)
    torch.testing.assert_close(pooled, stock_pool([half.float() for half in halves], *rest), atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(pooled.sum(), halves)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_a_nan_box_spoils_no_other(sampling_ratio):
    levels, boxes, *rest = scene(torch.float32)
    expected = pool(levels, boxes, *rest, sampling_ratio)
    boxes[0] = torch.nan
    torch.testing.assert_close(pool(levels, boxes, *rest, sampling_ratio)[1:], expected[1:])
