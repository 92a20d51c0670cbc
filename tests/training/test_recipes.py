"""Every `experiment=` file trains. Those that follow faster-rcnn.pytorch are compared with it in tests/legacy."""

import math

import pytest
import torch
from torchvision.models import detection

from benchmarks.contenders import train_config
from frcnn.config.dotted import lookup
from frcnn.runs.checkpoint import read_checkpoint
from frcnn.training.weights import COCO_WEIGHTS
from tests.conftest import REPOSITORY

RECIPES = sorted(path.stem for path in (REPOSITORY / "conf/experiment").glob("*.yaml"))


def test_the_fpn_recipe_is_torchvisions():
    config = train_config("experiment=coco_resnet50_fpn")
    published = {
        "data.batch_size": 16,
        "data.augment.flip": 0.5,
        "data.augment.zoom": 1,
        "model.min_size": 800,
        "model.max_size": 1333,
        "optim.name": "sgd",
        "optim.lr": 0.02,
        "optim.momentum": 0.9,
        "optim.weight_decay": 1e-4,
        "optim.milestones": [16, 22],
        "trainer.max_epochs": 26,
    }
    assert {key: lookup(config, key) for key in published} == published


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "smoke"])
def test_recipe_runs_on_the_official_layout(frcnn_cli, real_data, tmp_path, monkeypatch, tiny_vit, name):
    if train_config(f"experiment={name}")["weights"] == "coco":
        monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
        (tmp_path / "checkpoints").mkdir()
        file = tmp_path / "checkpoints" / COCO_WEIGHTS["resnet50_fpn_v2"].url.rpartition("/")[2]
        torch.save(detection.fasterrcnn_resnet50_fpn_v2().state_dict(), file)
    root = real_data / ("coco-100" if name.startswith("coco") else "voc2007-10")
    small = ["model.min_size=128", "model.max_size=192", "model.roi.samples=8", "model.rpn.test_proposals=8"]
    small += tiny_vit if train_config(f"experiment={name}")["model"]["vit"] else ()
    status, output = frcnn_cli(
        *("train", f"experiment={name}", f"data.root={root}", "run_dir=run", "trainer.accelerator=cpu", *small),
        *("model.pretrained=false", "data.batch_size=1", "optim.lr=1e-5", "trainer.precision=32-true"),
        *("trainer.max_steps=2", "trainer.limit_val_batches=1"),
    )
    assert status == 0, output
    (validation,) = read_checkpoint(tmp_path / "run/checkpoints/last.ckpt")["frcnn"]["history"]
    assert validation["step"] == 2
    assert math.isfinite(validation["loss"])
