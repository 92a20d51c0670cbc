"""On CUDA, the tuned operators equal the stock ones."""

import pytest
import torch
from torchvision.ops import nms

import frcnn
from frcnn.model.padding import Images
from frcnn.model.structures import Target
from frcnn.ops.nms import nms_mask
from tests.model.conftest import batch, build, settings  # noqa: F401 (fixtures)
from tests.model.test_vit import loaded, trained_like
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


def test_nms_as_a_mask():
    generator = torch.Generator().manual_seed(0)
    corners, sides = 300 * torch.rand(500, 2, generator=generator), 20 + 60 * torch.rand(500, 2, generator=generator)
    boxes = torch.cat([corners, corners + sides], 1).to("cuda")
    [kept] = nms_mask(boxes[None], torch.ones(1, 500, dtype=torch.bool, device="cuda"), 0.7)
    assert kept.nonzero().flatten().tolist() == nms(boxes, torch.linspace(1, 0, 500, device="cuda"), 0.7).tolist()


@pytest.mark.parametrize("tile", [0, 48])
def test_a_batch_on_the_gpu_finds_what_the_cpu_does(trained_run, monkeypatch, tile):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    images = list(torch.randint(256, (5, 3, 70, 110), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)))
    on_gpu, on_cpu = (
        frcnn.Detector.load(trained_run / "checkpoints/best.ckpt", device=each) for each in ("auto", "cpu")
    )
    assert (on_gpu.device.type, on_gpu.batch_size) == ("cuda", 8)
    for together, alone in zip(*(each(images, threshold=0, tile=tile) for each in (on_gpu, on_cpu)), strict=True):
        torch.testing.assert_close(together.scores[:3], alone.scores[:3], atol=1e-3, rtol=0)
        assert torch.cdist(together.boxes[:1], alone.boxes).min() < 0.1  # scores are so close that two may swap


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


def test_the_default_backbone_has_the_cpus_gradients(build, batch, tiny_vit):  # noqa: F811
    """Stock and tuned operators share most kernels, so only another device shows a fault in one."""
    levels = "model.strides=[8,16,32]", "model.anchor_sizes=[[8],[16],[32],[48]]"
    found = []
    for device in ("cpu", "cuda"):
        model = build("experiment=smoke", *tiny_vit, *levels, "model.vit.trainable_blocks=1").double().to(device)
        features = model.features([image.to(device) for image in batch[0]])
        sum(level.square().mean() for level in features.levels).backward()
        found.append({name: p.grad.cpu() for name, p in model.backbone.named_parameters() if p.requires_grad})
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_padding_changes_no_token(tmp_path, dtype):
    """Each precision may take another attention kernel for the mask."""
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    torch.save(trained_like("test_vit").state_dict(), tmp_path / "vit.pth")
    vit, pictures = loaded("test_vit", tmp_path / "vit.pth"), torch.randint(256, (2, 3, 48, 80), dtype=torch.uint8)
    alone = torch.stack([vit(picture) for picture in pictures])
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        together = vit.to("cuda").together(Images.of(list(pictures.to("cuda")), (128, 128)))
    torch.testing.assert_close(together[:, :3, :5].cpu(), alone, atol=0.15, rtol=0)
