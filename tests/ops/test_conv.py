import pytest
import torch
from torch.nn import functional as F

from frcnn.ops import conv, matmul, patches, winograd


@pytest.fixture(params=[True, False], ids=["onednn", "blas"], autouse=True)
def every_kernel(request, monkeypatch):
    """Take the tuned paths whatever this machine and these small shapes would choose."""
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(matmul, "_INSTRUCTION_SET", "AVX2")
    monkeypatch.setattr(matmul, "ONEDNN", request.param)
    monkeypatch.setattr(winograd, "pays", lambda x, weight: x.shape[2] != 8)
    monkeypatch.setattr(patches, "_filter_outweighs", lambda x, weight, stride: request.param)
    torch.manual_seed(0)


def assert_same_values_and_gradients(ours, stock, inputs, tolerance):
    torch.testing.assert_close(ours, stock, atol=tolerance, rtol=tolerance)
    inputs, grad = [tensor for tensor in inputs if tensor.requires_grad], torch.randn_like(stock)
    for got, expected in zip(*(torch.autograd.grad(output, inputs, grad) for output in (ours, stock)), strict=True):
        scale = expected.abs().max().item() if expected.numel() else 1
        torch.testing.assert_close(got, expected, atol=tolerance * scale, rtol=tolerance)


@pytest.mark.parametrize(
    "shape", [(2, 6, 8, 8), (1, 9, 13, 7), (3, 4, 1, 1), (2, 6, 2, 19), (3, 6, 70, 61), (0, 6, 5, 5)]
)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.float64, 1e-11)])
def test_convolution_is_the_stock_one(shape, kernel, stride, dtype, tolerance):
    x = torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight = (torch.randn(6, shape[1], kernel, kernel, dtype=dtype) / 8).requires_grad_()
    bias = torch.randn(6, dtype=dtype, requires_grad=True)
    # Channels first: with AVX2, stock's backward pass of a strided 1×1 on under 8 channels last corrupts the heap.
    stock = F.conv2d(x.contiguous(), weight, bias, stride, kernel // 2)
    residual = torch.randn_like(stock, requires_grad=True)
    relu = dtype == torch.float64  # in float32, rounding may put a value on the other side of zero
    ours = conv.conv2d(x, weight, bias, stride=(stride,) * 2, padding=(kernel // 2,) * 2, residual=residual, relu=relu)
    stock = (stock + residual).relu() if relu else stock + residual
    assert_same_values_and_gradients(ours, stock, [x, weight, bias, residual], tolerance)


@pytest.mark.parametrize("learns", ["input", "weight"])
def test_winograd_with_one_side_frozen_and_channels_first(learns):
    x = torch.randn(2, 5, 9, 10, requires_grad=learns == "input")
    weight = (torch.randn(7, 5, 3, 3) / 8).requires_grad_(learns == "weight")
    ours = conv.conv2d(x, weight, padding=(1, 1))
    assert ours.grad_fn.by_winograd
    assert_same_values_and_gradients(ours, F.conv2d(x, weight, padding=1), [x, weight], 5e-5)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 5, 3), (1, 1, 1), (37, 129, 11), (37, 11, 129)])
def test_linear_is_the_stock_one(rows, inputs, outputs):
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(rows, inputs), (outputs, inputs), (outputs,)]]
    assert_same_values_and_gradients(conv.linear(*tensors, relu=True), F.linear(*tensors).relu(), tensors, 2e-5)


def test_autocast_keeps_the_stock_operator():
    x, weight = torch.randn(1, 4, 8, 8), torch.randn(4, 4, 3, 3)
    with torch.autocast("cpu"):
        torch.testing.assert_close(
            conv.conv2d(x, weight, padding=(1, 1)), F.conv2d(x, weight, padding=1), atol=0, rtol=0
        )
