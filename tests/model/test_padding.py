"""The static step: a few shapes, no wait, nothing dropped, and the dynamic step's losses."""

import pytest
import torch

from frcnn.model.padding import Buckets, Truth
from frcnn.model.structures import Piece, Target
from tests.operations import watched

BUCKETS = Buckets(min_size=128, max_size=160, multiple=32)
PYRAMID = ("model.strides=[8,16,32]", "model.anchor_sizes=[[16],[32],[64],[96]]")
SMALL = ("model.backbone=test_resnet", "model.fpn.channels=16", "model.roi.width=16")


@pytest.fixture
def designs(tiny_vit):
    return {
        "dinov2_lite": ("experiment=smoke", *tiny_vit, *PYRAMID, "model.edges.samples=3", "model.roi.samples=64"),
        "learning": ("experiment=smoke", *tiny_vit, "model.vit.trainable_blocks=1"),
        "resnet18_lite": ("experiment=smoke", *SMALL, *PYRAMID),
        "fpn": ("model=resnet18_fpn", *SMALL, "model.rpn.train_before_nms=200", "model.roi.samples=64"),
        "resnet50_fpn": ("model=resnet50_fpn", "model.roi.samples=16"),
        "mobilenet_v3_fpn": ("model=mobilenet_v3_fpn", "model.roi.samples=16"),
    }


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def pieces_of(images):
    """The first image is a mosaic of two pictures."""
    whole = [[Piece.whole(image)] for image in images]
    halves = torch.tensor([[0.0, 0, 60, 96], [60, 0, 131, 96]])
    return [[each._replace(region=half) for (each,), half in zip(whole, halves, strict=False)], *whole[1:]]


@pytest.mark.parametrize(
    "design", ["dinov2_lite", "fpn", *slow("learning", "resnet18_lite", "resnet50_fpn", "mobilenet_v3_fpn")]
)
@pytest.mark.parametrize("ignored", [[50.0, 0, 131, 40], [-999.0, -999, 999, 999]], ids=["some", "unused-slots"])
def test_losses_and_gradients_are_the_dynamic_steps_for_the_same_samples(
    build, batch, designs, monkeypatch, design, ignored
):
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.linspace(0.9, 0.1, shape[1]).repeat(shape[0], 1))
    for head in ("roi_heads", "edge_head"):
        monkeypatch.setattr(f"frcnn.model.{head}.jittered", lambda boxes, spread, _: boxes * (1 + spread / 4))
    model, (images, targets) = build(*designs[design]).double(), batch
    targets = [Target(each.boxes.double(), each.labels, torch.tensor([ignored]).double()) for each in targets]
    inputs, weights = (images, targets, pieces_of(images)), [each for each in model.parameters() if each.requires_grad]
    found = [model.losses(*inputs), model.losses(BUCKETS.padded(*inputs))]
    assert all(loss > 0 for loss in found[0].values())
    torch.testing.assert_close(*((losses, torch.autograd.grad(sum(losses.values()), weights)) for losses in found))


@pytest.mark.parametrize("design", ["dinov2_lite", "fpn", *slow("learning", "resnet18_lite", "mobilenet_v3_fpn")])
def test_it_never_waits_and_repeats_its_shapes_for_mixed_sizes(build, designs, design):
    model, steps = build(*designs[design]), []
    for sizes, objects in [([(128, 150), (90, 131)], 0), ([(70, 160), (101, 99)], 1), ([(99, 140), (128, 130)], 30)]:
        images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
        boxes = torch.tensor([0.0, 0, 30, 30]) + 30 * torch.rand(objects, 1)
        targets = [Target(boxes, torch.zeros(objects, dtype=torch.int64), boxes[:3])] * 2
        inputs = BUCKETS.padded(images, targets, [[Piece.whole(image)] for image in images])
        if not steps:  # this fills the tables of the tuned operators
            sum(model.losses(inputs).values()).backward()
        with watched() as operations:
            sum(model.losses(inputs).values()).backward()
        steps.append(operations)
    assert [step.waits for step in steps] == [[]] * 3
    assert steps[0].shapes == steps[1].shapes == steps[2].shapes
    with watched() as dynamic:
        model.losses(images, targets)
    assert {"torchvision.nms.default", "aten.index.Tensor"} <= set(dynamic.waits)


@pytest.mark.parametrize(
    ("objects", "ignored", "slots"), [(0, 0, 32), (32, 16, 32), (33, 0, 64), (1, 17, 64), (700, 2, 1024)]
)
def test_no_object_is_dropped(objects, ignored, slots):
    target = Target(torch.rand(objects, 4), torch.arange(objects), torch.rand(ignored, 4))
    truth = Truth.of([target], static=True)
    assert truth.labels.shape == (1, slots)
    for padded, own in zip(truth, target, strict=True):
        assert torch.equal(padded[0, : len(own)], own)
        assert not padded[0, len(own) :].any()


@pytest.mark.parametrize(
    ("size", "canvas"),
    [
        ((800, 800), (800, 800)),
        ((1066, 800), (1088, 800)),
        ((800, 1200), (800, 1344)),
        ((750, 1333), (800, 1344)),
        ((200, 1333), (416, 1344)),
        ((900, 1500), (1088, 1536)),
    ],
)
def test_a_canvas_holds_any_image(size, canvas):
    assert Buckets(800, 1333, 32).canvas_for([torch.empty(0, *size)]) == canvas
