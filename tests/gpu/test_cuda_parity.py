"""On CUDA, the tuned operators equal the stock ones."""

import pytest
import torch

from frcnn.model.structures import Target
from tests.model.conftest import batch, build, settings  # noqa: F401 (fixtures)
from tests.ops.test_roi_align import pool, scene, stock_pool

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("count", [0, 218])
def test_roi_align(sampling_ratio, count):
    levels, *rest = scene(torch.float32)
    levels = [level.detach().to("cuda").requires_grad_() for level in levels]
    rest = [tensor[:count].to("cuda") for tensor in rest]
    ours, stock = pool(levels, *rest, sampling_ratio), stock_pool(levels, *rest, sampling_ratio)
    torch.testing.assert_close(ours, stock, atol=2e-4, rtol=2e-4)
    grad = torch.randn_like(stock)
    grads = [torch.autograd.grad(output, levels, grad) for output in (ours, stock)]
    torch.testing.assert_close(*grads, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("preset", ["resnet18_fpn", "resnet50_c4"])
def test_losses_and_gradients_of_the_whole_model(build, batch, preset):  # noqa: F811
    """In float64, so that no two proposals change places."""
    images = [image.to("cuda") for image in batch[0]]
    targets = [Target(t.boxes.double().to("cuda"), t.labels.to("cuda"), t.ignore.double().to("cuda")) for t in batch[1]]
    found = []
    for tuned in ("true", "false"):
        model = build(f"model={preset}", f"model.tuned={tuned}", "model.roi.samples=16").double().to("cuda")
        torch.manual_seed(0)
        losses = model.losses(images, targets)
        sum(losses.values()).backward()
        found.append((losses, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}))
    torch.testing.assert_close(*found, atol=1e-7, rtol=1e-5)
