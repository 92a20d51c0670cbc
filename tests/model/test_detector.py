import copy

import pytest
import torch

from frcnn.errors import UserError
from frcnn.model.assembly import assemble
from frcnn.model.rpn import Proposals
from frcnn.model.structures import Target
from tests.operations import watched

SMOKE = "experiment=smoke"
FEW = ("model.roi.samples=4", "model.rpn.test_proposals=6")
EMPTY = Target(torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64), torch.zeros(0, 4))


def sizes(images):
    return [tuple(image.shape[1:]) for image in images]


def step(model, images, targets):
    torch.manual_seed(0)
    losses = model.losses(images, targets)
    sum(losses.values()).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    "overrides",
    [
        (SMOKE,),
        ("model=resnet50_c4", "model.backbone=resnet18", "model.roi.class_agnostic=true", *FEW),
        ("model=resnet50_c4", "model.backbone=resnet18", "model.roi.pooling=pool", *FEW),
        pytest.param(("model=mobilenet_v3_fpn", *FEW), marks=pytest.mark.slow),
        pytest.param(("model=resnet18_fpn", "model.backbone=test_efficientnet", *FEW), marks=pytest.mark.slow),
        pytest.param(("model=resnet18_fpn", "model.backbone=convnext_atto", *FEW), marks=pytest.mark.slow),
        pytest.param(("model=vgg16", *FEW), marks=pytest.mark.slow),
    ],
)
def test_tuned_and_stock_operators_agree(build, batch, overrides):
    images, targets = batch
    targets = [target._replace(boxes=target.boxes.double()) for target in targets]
    tuned, stock = (build(*overrides, f"model.tuned={tuned}").double() for tuned in (True, False))
    losses, grads = step(tuned, images, targets)
    assert all(grad is not None for grad in grads.values()), "DDP would wait for an unused parameter"
    torch.testing.assert_close((losses, grads), step(stock, images, targets))
    torch.testing.assert_close(tuned.detections(images, sizes(images)), stock.detections(images, sizes(images)))


@pytest.mark.parametrize("ignore", [torch.zeros(0, 4), torch.tensor([[-999.0, -999, 999, 999]])])
def test_images_without_objects_reach_every_parameter(build, batch, ignore):
    losses, grads = step(build(SMOKE), batch[0], [EMPTY._replace(ignore=ignore)] * 2)
    assert losses["loss_box_reg"] == losses["loss_rpn_box_reg"] == 0
    assert (losses["loss_classifier"] > 0) == (losses["loss_objectness"] > 0) == (len(ignore) == 0)
    assert all(grad.isfinite().all() for grad in grads.values())


def test_nan_weights_give_a_nan_loss_and_no_detections(build, batch):
    model = build(SMOKE)
    model.backbone.body.conv1.weight.data.fill_(torch.nan)
    assert sum(model.losses(*batch).values()).isnan()
    assert [len(found.boxes) for found in model.detections(batch[0], sizes(batch[0]))] == [0, 0]


def test_nan_boxes_reach_the_edge_head_as_a_nan_loss(build, batch, tiny_vit):
    model = build(SMOKE, *tiny_vit, "model.strides=[8,16]", "model.anchor_sizes=[[8],[16],[32]]")
    model.roi_heads.box_predictor.bbox_pred.bias.data.fill_(torch.nan)
    assert model.losses(*batch)["loss_edges"].isnan()


def test_autocast_keeps_boxes_and_losses_in_float32(build, batch):
    model = build(SMOKE)
    expected, _ = step(copy.deepcopy(model), *batch)
    with torch.autocast("cpu"):
        losses, _ = step(model, *batch)
        found = model.detections(batch[0], sizes(batch[0]))[0]
    torch.testing.assert_close(losses["loss_objectness"], expected["loss_objectness"], atol=0.02, rtol=0)
    assert {tensor.dtype for tensor in [*losses.values(), found.boxes, found.scores]} == {torch.float32}


def test_detections_depend_on_no_mode_and_change_nothing(build, batch):
    model, images = build(SMOKE), batch[0]
    before = copy.deepcopy(model.state_dict())
    found = model.detections(images, sizes(images))
    assert model.training
    torch.testing.assert_close(model.eval().detections(images, sizes(images)), found, atol=0, rtol=0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_boxes_are_scaled_to_the_output_size(build, batch):
    model, images = build(SMOKE), batch[0][:1]
    small, large = (model.detections(images, [size])[0] for size in [(96, 131), (192, 393)])
    torch.testing.assert_close(large.boxes, small.boxes * torch.tensor([3, 2, 3, 2]))


def test_a_raised_cap_is_reachable(build):
    model = build(SMOKE, "model.max_detections=300", "model.rpn.test_before_nms=150", "model.rpn.test_proposals=150")
    image = torch.randint(256, (3, 320, 320), dtype=torch.uint8)
    assert len(model.detections([image], [(320, 320)])[0].boxes) == 300


def test_from_scratch_nothing_is_frozen(build):
    model = build("model=resnet18_fpn", "model.pretrained=false")
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert isinstance(model.backbone.body.bn1, torch.nn.BatchNorm2d)


def test_a_timm_backbone_has_its_own_normalisation_and_frozen_stages(build):
    model = build("model=resnet18_fpn", "model.backbone=test_efficientnet_gn")
    assert model.preprocess.mean.flatten().tolist() == [127.5] * 3
    network = model.backbone.body.network
    assert not network.conv_stem.weight.requires_grad
    assert all(parameter.requires_grad for parameter in network.blocks[-1].parameters())


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.backbone=resnet19", "model.backbone=resnet19"),
        ("model.backbone=resnet18.no_such_tag", "model.backbone=resnet18.no_such_tag"),
        ("model.backbone=test_vit", "whose stages have strides"),
        ("model.backbone=convit_tiny", "no feature maps"),
        ("model.backbone=vgg16", "model.strides"),
        ("model.strides=[4,16,32,64]", "model.strides"),
        ("model.anchor_sizes=[32,64,128,256,512]", "model.anchor_sizes"),
        ("model.anchor_sizes=[[32],[64]]", "model.anchor_sizes"),
        ("model.roi.head=backbone", "model.roi.head"),
    ],
)
def test_impossible_settings_are_explained(build, override, named):
    with pytest.raises(UserError, match=named):
        build("model=resnet18_fpn", override)


def look(model, views, box):
    """Each class's score and box for one proposal."""
    proposals = Proposals(torch.as_tensor(box)[None, None], torch.zeros(1, 1))
    (found,) = model.eval().roi_heads.detections(model.features(views), proposals, [(96, 131)])
    return found.scores[found.labels.argsort()], found.boxes[found.labels.argsort()]


def test_refining_takes_the_second_looks_boxes_and_the_mean_of_both_scores(build, batch):
    plain, refining = (build(SMOKE, "model.score_floor=0", f"model.refine={on}") for on in (False, True))
    views, box = batch[0][:1], [10.0, 20, 60, 70]
    scores, boxes = look(plain, views, box)
    second_scores, second_boxes = look(plain, views, boxes[scores.argmax()])
    assert not torch.equal(boxes, second_boxes)
    torch.testing.assert_close(look(refining, views, box), ((scores + second_scores) / 2, second_boxes))


def test_the_mirrored_pass_averages_both_views(build, batch):
    model, image = build(SMOKE, "model.refine=false", "model.score_floor=0"), batch[0][0]
    scores, boxes = look(model, [image, image.flip(2)], [10.0, 20, 60, 70])
    plain, other = look(model, [image], [10.0, 20, 60, 70]), look(model, [image.flip(2)], [71.0, 20, 121, 70])
    torch.testing.assert_close(scores, (plain[0] + other[0]) / 2)
    torch.testing.assert_close(boxes[:, 0], (plain[1][:, 0] + 131 - other[1][:, 2]) / 2)


def test_each_image_of_a_batch_is_paired_with_its_own_mirror_image(build, batch):
    images = [batch[0][0], batch[0][0].flip(1)]
    mirroring, plain = (build(SMOKE, f"model.test_flip={on}") for on in (True, False))
    for image, together in zip(images, mirroring.detections(images, sizes(images)), strict=True):
        alone, without = (model.detections([image], sizes([image]))[0] for model in (mirroring, plain))
        torch.testing.assert_close(together.scores, alone.scores)
        assert not torch.equal(alone.scores[:5], without.scores[:5])


@pytest.mark.parametrize("has_vit", [False, True])
def test_a_batch_of_mixed_sizes_gives_each_image_its_own_detections(build, tiny_vit, has_vit):
    model = build(SMOKE, *tiny_vit * has_vit, "model.test_flip=true").double()
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in [(64, 90), (96, 64), (40, 70), (64, 96)]]
    outputs = [(100 + row, 200) for row in range(4)]
    alone = [model.detections([image], [size])[0] for image, size in zip(images, outputs, strict=True)]
    assert all(len(found.boxes) for found in alone)
    torch.testing.assert_close(model.detections(images, outputs), alone, atol=1e-4, rtol=0)


def test_the_box_heads_take_all_images_in_one_pass(build, batch):
    model, products = build(SMOKE, "model.tuned=false"), []
    for count in (1, 3):
        with watched() as operations:
            model.detections(batch[0][:1] * count, [(96, 131)] * count)
        products.append(sum(name.startswith(("aten.addmm", "aten.convolution")) for name, *_ in operations.shapes))
    assert products[0] == products[1] > 0


@pytest.mark.parametrize("tuned", [True, False])
def test_a_swapped_layer_is_the_one_that_runs(build, batch, tuned):
    model, calls = build(SMOKE, f"model.tuned={tuned}"), []
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model).eval()
    model.backbone.body.bn1.register_forward_hook(lambda *_: calls.append(None))
    model.features(batch[0])
    assert len(calls) == 1


@pytest.mark.parametrize("preset", ["default", pytest.param("vgg16", marks=pytest.mark.slow)])
def test_building_and_a_step_leave_the_global_generator_alone(settings, tiny_vit, batch, preset):
    chosen = settings(SMOKE, *tiny_vit) if preset == "default" else settings("model=vgg16", *FEW)

    def losses(global_seed, seed):
        before = torch.manual_seed(global_seed).get_state()
        model = assemble(chosen, 3, load_pretrained=False, seed=seed)
        found = model.losses(*batch, generator=torch.Generator().manual_seed(0))
        assert torch.equal(torch.get_rng_state(), before)
        return {name: loss.item() for name, loss in found.items()}

    assert losses(1, seed=5) == losses(2, seed=5)
    assert losses(1, seed=5) != losses(1, seed=6)
