"""A key never changes the preset. Only weights bring their own."""

import pytest
import yaml

from frcnn.runs.identity import as_requested
from tests.cli.test_arguments import job_of


@pytest.mark.parametrize("override", ["model.strides=[8,16,32]", "optim.backbone_lr_factor=0.5"])
def test_a_key_leaves_the_default_model(override):
    assert as_requested(job_of(override)).settings.model.name == "dinov2_lite"


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ("model.backbone=resnet34", "model=resnet18_lite"),
        ("model.pretrained=false", "model=resnet18_lite"),
        ("model=dinov2_lite model.fpn=null", "model=resnet18_lite"),
        ("model=resnet18_lite model.vit.width=64", "model=dinov2_lite"),
    ],
)
def test_a_key_that_does_not_fit_the_preset_is_refused(frcnn_cli, tmp_path, overrides, remedy):
    status, output = frcnn_cli("train", *overrides.split())
    assert status == 2
    assert remedy in output
    assert list(tmp_path.iterdir()) == []


def test_weights_bring_their_model_unless_one_is_chosen(frcnn_cli, plan_of, trained_run, shapes):
    keys = (f"weights={trained_run / 'checkpoints/best.ckpt'}", "model.nms_iou=0.4")
    plan, output = plan_of(*keys, f"data.root={shapes}")
    assert "The model is that of the weights: model=resnet18_lite" in output
    for model in (plan.settings.model.plain, yaml.safe_load(frcnn_cli("train", "--cfg", "job", *keys).output)["model"]):
        assert (model["name"], model["vit"], model["fpn"]["channels"]) == ("resnet18_lite", None, 16)
        assert model["nms_iou"] == 0.4
    assert as_requested(job_of(*keys, "model=dinov2_lite")).settings.model.name == "dinov2_lite"
