"""A command that configures the body of the earlier default still gets that model."""

from unittest import mock

import pytest

from frcnn.commands import train


def job_of(frcnn_cli, *overrides):
    with mock.patch.object(train, "run") as run:
        status, output = frcnn_cli("train", *overrides)
    assert status == 0, output
    return run.call_args.args[0]


@pytest.mark.parametrize("override", ["model.backbone=resnet34", "model.pretrained=false", "model.strides=[8,16]"])
def test_a_key_of_the_body_chooses_it(frcnn_cli, override):
    job = job_of(frcnn_cli, override, "model.min_size=96")
    assert (job.settings.model.name, job.settings.model.vit) == ("resnet18_lite", None)
    assert job.settings.model.min_size == 96
    assert override.partition("=")[0] in job.notice


def test_its_weights_choose_it(frcnn_cli, trained_run):
    job = job_of(frcnn_cli, f"weights={trained_run / 'checkpoints/best.ckpt'}")
    assert job.settings.model.name == "resnet18_lite"


def test_the_users_own_experiment_chooses_it(frcnn_cli, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("# @package _global_\nmodel: {backbone: resnet34}\n")
    assert job_of(frcnn_cli, "--config-dir", "conf", "experiment=mine").settings.model.name == "resnet18_lite"


@pytest.mark.parametrize(
    "overrides", [["model.min_size=96"], ["model=dinov2_lite", "model.backbone=resnet34"], ["experiment=cpu_accurate"]]
)
def test_other_commands_get_the_default(frcnn_cli, overrides):
    job = job_of(frcnn_cli, *overrides)
    assert job.settings.model.name == "dinov2_lite"
    assert job.notice is None
