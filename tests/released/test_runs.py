"""Checkpoints, exports and run folders of earlier releases do what they did, whatever the defaults have become."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import torch
import yaml
from omegaconf import OmegaConf

from frcnn import Detector
from frcnn.config.composing import CONF, composed
from frcnn.config.dotted import updated
from frcnn.config.keys import flatten
from frcnn.runs import migrations
from frcnn.runs.checkpoint import read_checkpoint
from frcnn.runs.resuming import Plan
from tests.released.conftest import FILES
from tests.released.make import COMMAND, FRAME, MODELS, PICTURE, VIT_COMMAND
from tests.training.harness import differences, stop_after, train

STOPPED, FINISHED = Path("runs/stopped/checkpoints/last.ckpt"), Path("finished/checkpoints/last.ckpt")


@pytest.fixture
def change_defaults(tmp_path_factory, monkeypatch):
    """Turns this process into a later version: another default optimiser, preset values, and a new key."""

    def change():
        conf = shutil.copytree(CONF, tmp_path_factory.mktemp("later") / "conf")
        for module in ("cli.app", "config.composing"):
            monkeypatch.setattr(f"frcnn.{module}.CONF", conf)
        settings = yaml.safe_load((conf / "train.yaml").read_text())
        settings["defaults"] = [{"optim": "sgd"} if "optim" in entry else entry for entry in settings["defaults"]]
        later = {"seed": 7, "model.roi.sampling_ratio": 1, "model.novelty": "new", "data.augment.flip": 0.1}
        (conf / "train.yaml").write_text(yaml.safe_dump(updated(settings, later)))
        smoke = conf / "experiment/smoke.yaml"
        later = {"trainer.max_epochs": 5, "defaults": [{"override /model": "resnet18_lite"}]}
        settings = updated(yaml.safe_load(smoke.read_text()), later)
        smoke.write_text("# @package _global_\n" + yaml.safe_dump(settings))
        monkeypatch.setitem(migrations.ADDED_KEYS, "model.novelty", "old")
        composed.cache_clear()

    yield change
    composed.cache_clear()


@pytest.fixture
def plan_of(frcnn_cli, monkeypatch):
    def plan_of(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("frcnn.commands.train.train", lambda plan, *_: sys.exit(plan))
            plan, output = frcnn_cli(*arguments)
        assert isinstance(plan, Plan), output
        return plan

    return plan_of


def share_of_the_way_missed(before, then, now):
    start, end, ours = (
        torch.cat([weight.flatten() for weight in each["state_dict"].values() if weight.is_floating_point()])
        for each in (before, then, now)
    )
    return (ours - end).norm() / (end - start).norm()


@pytest.mark.parametrize(("files", "image"), [("project", PICTURE), ("vit_project", FRAME)])
@pytest.mark.parametrize("model", MODELS)
def test_each_model_predicts_what_it_did(request, files, image, model):
    request.getfixturevalue(files)
    then = json.loads(Path("predictions.json").read_text())[model]
    now = Detector.load(model, device="cpu")(image, threshold=0)
    assert now.scores[:10].tolist() == pytest.approx(then["scores"], abs=1e-5)
    assert now.names[:10] == then["names"]
    distances = torch.cdist(torch.tensor(then["boxes"]), now.boxes, p=float("inf")).amin(1)
    assert (distances < 0.01).sum() >= 8  # scores are so close that another CPU's rounding may suppress other boxes


@pytest.mark.parametrize(
    "command",
    [pytest.param(("train", "ckpt_path=last"), marks=pytest.mark.slow), (*COMMAND, "ckpt_path=auto")],
    ids=["last", "auto"],
)
def test_the_stopped_run_ends_as_it_did_although_the_defaults_have_changed(
    project, frcnn_cli, change_defaults, command
):
    change_defaults()
    before, then = read_checkpoint(STOPPED), read_checkpoint(FINISHED)
    status, output = frcnn_cli(*command)
    assert status == 0, output
    assert "Resuming at epoch 2, step 4" in output, output
    assert ("It keeps its own: " in output) == ("ckpt_path=auto" in command)
    assert list(Path("runs").iterdir()) == [Path("runs/stopped")]

    now = read_checkpoint(STOPPED)
    assert now["frcnn"]["finished"]
    assert now["global_step"] == then["global_step"] == 6
    assert now["frcnn"]["config"]["model"]["novelty"] == "old"
    for section in ("model", "optim", "ema", "seed"):
        assert now["frcnn"]["config"][section] == then["frcnn"]["config"][section]
    assert share_of_the_way_missed(before, then, now) < 0.05  # the slow test below is exact
    assert "has already finished" in frcnn_cli(*command).output


@pytest.mark.parametrize(
    "command",
    [pytest.param(("train", "ckpt_path=last"), marks=pytest.mark.slow), (*VIT_COMMAND, "ckpt_path=auto")],
    ids=["last", "auto"],
)
def test_the_stopped_transformer_run_keeps_its_held_out_split_and_ends_as_it_did(vit_project, frcnn_cli, command):
    before, then = read_checkpoint(STOPPED), read_checkpoint(FINISHED)
    status, output = frcnn_cli(*command)
    assert status == 0, output
    assert "Resuming at epoch 2, step 8" in output, output
    assert "have changed since the checkpoint" not in output

    now = read_checkpoint(STOPPED)
    assert now["global_step"] == then["global_step"] == 12
    for name in ("data_fingerprint", "classes", "finished"):
        assert now["frcnn"][name] == then["frcnn"][name]
    assert now["frcnn"]["config"]["model"]["max_detections"] == 100
    assert share_of_the_way_missed(before, then, now) < 0.05


def test_the_finished_transformer_run_is_scored_on_the_images_that_it_held_out(vit_project, frcnn_cli):
    status, output = frcnn_cli("eval", "ckpt_path=best", "run_dir=finished", "out=scores")
    assert status == 0, output
    then, now = (json.loads(Path(folder, "metrics.json").read_text()) for folder in ("finished", "scores"))
    for name in ("images", "objects", "max_detections"):
        assert now[name] == then[name]
    for name, row in then["per_class"].items():
        assert now["per_class"][name]["objects"] == row["objects"]


def test_auto_still_tells_an_old_run_from_other_commands(project, plan_of, change_defaults):
    change_defaults()
    assert plan_of(*COMMAND, "ckpt_path=auto", "seed=0", "optim=adamw").resume_from == project / STOPPED
    assert plan_of(*COMMAND, "ckpt_path=auto", "run_dir=runs/stopped").settings.seed == 0
    assert plan_of(*COMMAND, "ckpt_path=auto", "seed=7").resume_from is None
    assert plan_of(*COMMAND[:-1], "ckpt_path=auto").resume_from is None


def test_a_value_that_a_run_chose_is_not_taken_for_the_default_that_it_became(project, plan_of, change_defaults):
    checkpoint = torch.load(STOPPED, weights_only=True)
    torch.save(updated(checkpoint, {"frcnn.requested.seed": 7, "frcnn.config.seed": 7}), STOPPED)
    change_defaults()
    assert plan_of(*COMMAND, "ckpt_path=auto").resume_from is None
    assert plan_of(*COMMAND, "ckpt_path=auto", "seed=7").resume_from == project / STOPPED


def test_todays_run_outlives_the_defaults_but_not_a_change_to_the_users_own_file(project, plan_of, change_defaults):
    recipe = project / "my/experiment/mine.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text((CONF / "experiment/smoke.yaml").read_text() + "early_stopping: {patience: 11}\n")
    command = ("train", "--config-dir=my", "experiment=mine", *COMMAND[2:], "ckpt_path=auto", "runs_dir=today")
    train(*command, whole=True, **stop_after(1))
    change_defaults()
    assert plan_of(*command).resume_from is not None
    recipe.write_text(recipe.read_text().replace("patience: 11", "patience: 12"))
    assert plan_of(*command).resume_from is None


def test_every_key_added_since_has_a_value_for_old_runs():
    """If this fails, add a line to ADDED_KEYS in runs/migrations.py."""
    missing = set()
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        for model, optim in [("resnet18_lite", "adamw"), ("resnet50_fpn", "sgd"), ("legacy_vgg16", "sgd_classic")]:
            today = OmegaConf.to_container(hydra.compose("train", [f"model={model}", f"optim={optim}"]))
            then = migrations.first_defaults({"model": model, "optim": optim})
            missing |= flatten(today).keys() - then.keys() - migrations.ADDED_KEYS.keys()
    assert missing == set()


@pytest.mark.slow
def test_the_stopped_run_ends_bit_for_bit_as_under_the_released_code(frcnn_cli, released_environment, monkeypatch):
    subprocess.run(
        [sys.executable, FILES.with_name("make.py"), "81edc1a", "project"], env=released_environment, check=True
    )
    monkeypatch.chdir("project")
    today = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "check": True}
    subprocess.run([sys.executable, "-m", "frcnn", *COMMAND, "ckpt_path=auto"], **today)
    now, then = read_checkpoint(STOPPED), read_checkpoint(FINISHED)
    assert differences(now["state_dict"], then["state_dict"]) == []
    assert now["frcnn"]["history"] == then["frcnn"]["history"]
