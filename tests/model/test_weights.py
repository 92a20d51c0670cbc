import re

import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps
from torchvision.ops import FrozenBatchNorm2d

from frcnn.errors import UserError
from frcnn.runs.checkpoint import model_weights, read_checkpoint
from frcnn.training.weights import COCO_WEIGHTS, load_detector_weights

SMOKE = "experiment=smoke"
COCO_NAMES = COCO_WEIGHTS["resnet50_fpn"].meta["categories"]


@pytest.fixture
def hub_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    (tmp_path / "checkpoints").mkdir()
    return tmp_path / "checkpoints"


def test_coco_weights_detect_what_torchvision_detects(build, batch, hub_folder):
    """The published file has the key names of 2019, and torchvision runs it with BatchNorm's epsilon at 0."""
    torch.manual_seed(0)
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    stock = detection.FasterRCNN(backbone, 91, min_size=96, rpn_post_nms_top_n_test=30).eval()
    for norm in (module for module in stock.modules() if isinstance(module, FrozenBatchNorm2d)):
        norm.running_var.fill_(1e-5)
        norm.weight.fill_(2e-3)
    stock.rpn.head.cls_logits.weight.data *= 30
    stock.roi_heads.box_predictor.cls_score.weight.data *= 100
    overwrite_eps(stock, 0.0)
    old = {re.sub(r"(_blocks\.\d)\.0|(head\.conv)\.0\.0", r"\1\2", k): v for k, v in stock.state_dict().items()}
    assert "rpn.head.conv.weight" in old
    assert "backbone.fpn.inner_blocks.0.bias" in old
    torch.save(old, hub_folder / "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth")

    names = [name if name != "N/A" else f"unused {row}" for row, name in enumerate(COCO_NAMES[1:])]
    model = build("model=resnet50_fpn", "model.rpn.test_proposals=30", classes=90)
    load_detector_weights(model, "coco", preset="resnet50_fpn", classes=names)
    unused = [row for row, name in enumerate(COCO_NAMES) if name == "N/A"]
    for predictor in (model.roi_heads.box_predictor, stock.roi_heads.box_predictor):
        predictor.cls_score.bias.data[unused] = -1e4  # as training leaves them
    image = batch[0][0]
    ours, theirs = model.detections([image], [(96, 131)])[0], stock([image / 255])[0]
    assert len(ours.boxes) > 5
    assert torch.equal(ours.labels + 1, theirs["labels"])
    torch.testing.assert_close((ours.boxes, ours.scores), (theirs["boxes"], theirs["scores"]), atol=2e-3, rtol=0)


def test_other_classes_keep_the_rows_whose_names_match(build, trained_run, capsys):
    file = trained_run / "checkpoints" / "best.ckpt"
    trained, model = model_weights(read_checkpoint(file)), build(SMOKE, classes=2)
    fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    load_detector_weights(model, str(file), preset="resnet18_lite", classes=["star", "circle"])
    for name, tensor in model.state_dict().items():
        expected = trained[name]
        if "box_predictor" in name and len(tensor) != len(expected):
            old, new = expected.chunk(4), fresh[name].chunk(3)
            expected = torch.cat([old[0], new[1], old[1]])
        assert name.endswith("num_batches_tracked") or torch.equal(tensor, expected), name
    assert "kept 1 of 2 classes by name; replaced the predictor's rows for star" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "fault"),
    [
        ("model.roi.width=48", "fc6.weight has shape"),
        ("model.rpn.convs=2", "rpn.head.conv.1.0.weight is missing"),
        ("model.roi.class_agnostic=true", "bbox_pred.weight has shape"),
    ],
)
def test_any_other_mismatch_is_an_error(build, tmp_path, override, fault):
    torch.save({"model": build(SMOKE, "model.roi.class_agnostic=false").state_dict()}, tmp_path / "other.pth")
    with pytest.raises(UserError, match=fault):
        load_detector_weights(build(SMOKE, override), str(tmp_path / "other.pth"), preset="x", classes="abc")


@pytest.mark.parametrize("content", [[1, 2], {"epoch": 3}, torch.zeros(2)])
def test_a_file_without_weights_is_an_error(build, tmp_path, content):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(UserError, match=r"other\.pth"):
        load_detector_weights(build(SMOKE), str(tmp_path / "other.pth"), preset="x", classes="abc")


def test_coco_weights_that_cannot_be_had_name_the_way_on(build, hub_folder, monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(UserError, match="model=resnet50_fpn_v2"):
        load_detector_weights(build(SMOKE), "coco", preset="resnet18_lite", classes="abc")
    with pytest.raises(UserError, match=r"no route\n.*weights=FILE"):
        load_detector_weights(build(SMOKE), "coco", preset="resnet50_fpn", classes="abc")
