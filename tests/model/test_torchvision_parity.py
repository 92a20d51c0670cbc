"""With the same weights, the `_fpn` presets compute what torchvision's detectors compute."""

import pytest
import torch
from torchvision.models import detection

from frcnn.model.matching import Sampler

STOCK = {
    "resnet50_fpn": detection.fasterrcnn_resnet50_fpn,
    "resnet50_fpn_v2": detection.fasterrcnn_resnet50_fpn_v2,
    "mobilenet_v3_fpn": detection.fasterrcnn_mobilenet_v3_large_fpn,
}


def stock_twin(model, preset, **options):
    stock = STOCK[preset](weights=None, weights_backbone=None, num_classes=4, min_size=96, max_size=200, **options)
    stock.load_state_dict(dict(model.state_dict()), strict=True)
    # Equal to the last bit: through BatchNorm and ReLU, a rounding of the input shows in the gradients.
    for name, ours in [("image_mean", model.preprocess.mean), ("image_std", model.preprocess.std)]:
        assert getattr(stock.transform, name) == pytest.approx(ours.flatten() / 255)
        setattr(stock.transform, name, (ours.flatten().double() / 255).tolist())
    return stock


@pytest.mark.parametrize("tuned", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("preset", [pytest.param(name, marks=[pytest.mark.slow] * ("v2" in name)) for name in STOCK])
def test_detections(build, batch, preset, tuned):
    model = build(f"model={preset}", f"model.tuned={tuned}", "model.rpn.test_proposals=60")
    model.rpn.head.cls_logits.weight.data *= 30  # random logits lie so close together that rounding would reorder them
    model.roi_heads.box_predictor.cls_score.weight.data *= 30
    model, stock = model.double(), stock_twin(model, preset, rpn_post_nms_top_n_test=60).double().eval()
    images, _ = batch
    with torch.no_grad():
        expected = [stock([image.double() / 255])[0] for image in images]  # in a batch, its padding changes them
    for ours, theirs in zip(model.detections(images, [image.shape[1:] for image in images]), expected, strict=True):
        assert len(ours.boxes) > 5
        torch.testing.assert_close(ours.boxes, theirs["boxes"], atol=1e-3, rtol=0)
        torch.testing.assert_close(ours.scores, theirs["scores"], atol=1e-5, rtol=0)
        assert torch.equal(ours.labels + 1, theirs["labels"])


class FirstCome:
    """Draws the first objects and the first background candidates, in torchvision's interface and in ours."""

    def __init__(self, count):
        self.count = count

    def masks(self, is_object, is_background):
        objects = is_object & (is_object.cumsum(0) <= self.count // 2)
        return objects, is_background & (is_background.cumsum(0) <= self.count - objects.sum())

    def __call__(self, matches, generator=None):
        if isinstance(matches, list):
            return tuple(zip(*(self.masks(labels >= 1, labels == 0) for labels in matches), strict=True))
        drawn = torch.stack([torch.logical_or(*self.masks(row >= 0, row == -1)).nonzero()[:, 0] for row in matches])
        return drawn, matches.gather(1, drawn)


@pytest.mark.parametrize(
    ("preset", "tuned"),
    [
        ("resnet50_fpn", True),
        pytest.param("resnet50_fpn_v2", True, marks=pytest.mark.slow),
        pytest.param("resnet50_fpn", False, marks=pytest.mark.slow),
        pytest.param("mobilenet_v3_fpn", True, marks=pytest.mark.slow),
    ],
)
def test_losses_and_gradients_with_the_same_samples(build, batch, preset, tuned):
    model = build(f"model={preset}", f"model.tuned={tuned}")
    model.rpn.head.cls_logits.weight.data *= 30
    model, stock = model.double(), stock_twin(model, preset).double()
    assert model.rpn.sampler == Sampler(count=256, object_fraction=0.5)
    assert model.roi_heads.sampler == Sampler(count=512, object_fraction=0.25)
    model.rpn.sampler = stock.rpn.fg_bg_sampler = FirstCome(64)
    model.roi_heads.sampler = stock.roi_heads.fg_bg_sampler = FirstCome(8)
    if preset != "resnet50_fpn_v2":
        stock.backbone.eval()  # which is what frozen BatchNorm does
    images, targets = batch
    targets = [target._replace(boxes=target.boxes.double()) for target in targets]

    losses = model.losses(images, targets)
    expected = stock([i.double() / 255 for i in images], [{"boxes": t.boxes, "labels": t.labels + 1} for t in targets])
    assert all(loss > 0 for loss in losses.values())
    torch.testing.assert_close(losses, expected, atol=1e-6, rtol=1e-5, check_dtype=False)
    sum(losses.values()).backward()
    sum(expected.values()).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            grad = stock.get_parameter(name).grad
            assert (parameter.grad - grad).norm() <= 1e-4 * grad.norm() + 1e-12, name


def test_the_same_layers_are_frozen(build):
    frozen = {name.split(".")[2] for name, p in build("model=resnet50_fpn").named_parameters() if not p.requires_grad}
    assert frozen == {"conv1", "layer1"}
