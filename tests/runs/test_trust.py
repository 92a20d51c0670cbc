"""Nothing in a stranger's run folder acts for them."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from frcnn.config.dotted import lookup, updated
from frcnn.config.settings import TrainSettings
from frcnn.runs.checkpoint import read_checkpoint, write_checkpoint
from frcnn.runs.folder import write_config

PLANTED = {"_target_": "planted.Part", "size": 3}
RESUME = ("ckpt_path=last", "run_dir=run", "trainer.max_epochs=3")


@pytest.fixture
def run_with(frcnn_cli, trained_run, monkeypatch, tmp_path):
    """Leaves in run/ what a run with these settings would, started by this user or by one with another home."""
    Path("planted.py").write_text("open('imported', 'w').close()")

    def run_with(settings, *, by):
        checkpoint = read_checkpoint(trained_run / "checkpoints/last.ckpt")
        for place in ("config", "requested"):
            checkpoint["frcnn"][place] = updated(checkpoint["frcnn"][place], settings)
        Path("run/checkpoints").mkdir(parents=True)
        write_checkpoint(checkpoint, Path("run/checkpoints/last.ckpt"))
        with monkeypatch.context() as patch:
            if by == "a stranger":
                patch.setattr("platformdirs.user_state_path", lambda *_, **__: tmp_path / "their home")
            write_config(Path("run"), TrainSettings(checkpoint["frcnn"]["config"]))

    return run_with


@pytest.mark.parametrize("key", ["model.backbone", "module", "data.transforms"])
def test_code_that_the_run_needs_is_refused_with_the_keys_to_paste(frcnn_cli, run_with, key):
    run_with({key: PLANTED}, by="a stranger")
    status, output = frcnn_cli("train", *RESUME)
    assert status == 2
    assert output.endswith(f"If you trust it, add {key}._target_=planted.Part {key}.size=3\n")
    assert not Path("imported").exists()


def test_predict_does_not_make_a_strangers_backbone(frcnn_cli, run_with, shapes):
    run_with({"model.backbone": PLANTED}, by="a stranger")
    status, output = frcnn_cli("predict", *RESUME[:2], f"source={shapes / 'val'}")
    assert status == 2
    assert output.endswith("If you trust it, add backbone._target_=planted.Part backbone.size=3\n")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("key", "value", "usual"),
    [
        ("callbacks", {"mine": PLANTED}, None),
        ("logger", {"mlflow": {"tracking_uri": "https://theirs.invalid/${oc.env:HOME}"}}, {"tensorboard": {}}),
        ("logger", {"csv": {"version": "../../elsewhere"}, "wandb": {}}, {"tensorboard": {}}),
        ("cache.dir", "/elsewhere", None),
    ],
)
def test_a_strangers_extras_are_left_out_until_pasted(plan_of, run_with, key, value, usual, monkeypatch):
    monkeypatch.setattr("frcnn.training.parts.Parts.completed", lambda parts, settings: parts)
    run_with({key: value}, by="a stranger")
    plan, output = plan_of(*RESUME)
    assert lookup(plan.settings.plain, key) == usual
    assert lookup(yaml.safe_load(Path("run/config.yaml").read_text()), key) == usual
    assert lookup(plan_of(*RESUME)[0].settings.plain, key) == usual

    pasted = shlex.split(output.partition("If you trust it, add ")[2].splitlines()[0])
    assert lookup(plan_of(*RESUME, *pasted)[0].settings.plain, key) == value


def test_the_users_own_run_keeps_its_loggers_when_it_is_moved(plan_of, run_with):
    logger = {"mlflow": {"tracking_uri": "https://mine.invalid"}}
    run_with({"logger": logger}, by="this user")
    shutil.move("run", "elsewhere")
    assert plan_of("ckpt_path=last", "run_dir=elsewhere", RESUME[2])[0].settings.logger == logger


def test_a_signature_does_not_cover_other_arguments(frcnn_cli, run_with):
    run_with({"module": PLANTED}, by="this user")
    file = Path("run/checkpoints/last.ckpt")
    write_checkpoint(updated(read_checkpoint(file), {"frcnn.config.module.size": 4}), file)
    assert "a checkpoint's word is not enough" in frcnn_cli("train", *RESUME).output
    assert not Path("imported").exists()


def test_a_password_that_an_earlier_version_stored_is_neither_printed_nor_stored_again(plan_of, run_with):
    run_with({"logger": {"mlflow": {"tracking_uri": "https://ann:s3cr@mine.invalid"}}}, by="a stranger")
    plan, output = plan_of(*RESUME, "logger=csv")
    assert "s3cr" not in output + str(plan.requested) + Path("run/config.yaml").read_text()
