"""Resuming with other settings, data or hardware: each change takes effect, and no image is repeated or skipped."""

import json
import math
import shutil

import pytest
import torch
from lightning.pytorch import __version__ as lightning_version

from frcnn.runs.checkpoint import write_checkpoint
from tests.training.harness import differences, recording, slow, stop_after, train

EVERY_IMAGE_TWICE = [(epoch, index) for epoch in range(2) for index in range(7)]


def noting_groups(groups):
    def note(trainer, optimizer):
        groups[trainer.global_step] = [dict(group) for group in optimizer.param_groups]

    return {"on_before_optimizer_step": note}


@pytest.mark.parametrize(
    "change", ["data.batch_size=3", *map(slow, ("data.batch_size=16", "seed=5", "trainer.accumulate_grad_batches=3"))]
)
def test_no_image_is_repeated_or_skipped(new_run, change):
    run, keys = new_run(), []
    run.start(**stop_after(1), **recording(keys))
    run.resume(change, **recording(keys))
    assert sorted(keys) == EVERY_IMAGE_TWICE
    assert [entry["epoch"] for entry in run.checkpoint()["frcnn"]["history"]] == [1, 2]


def test_optimiser_settings_come_from_the_config(new_run):
    run, groups = new_run("optim=sgd", "optim.schedule=step"), {}
    run.start(**stop_after(3))
    run.resume("optim.lr=0.001", "optim.momentum=0.5", "optim.decay_biases=false", **noting_groups(groups))
    assert {(group["lr"], group["momentum"], group["weight_decay"]) for group in groups[3]} == {
        (0.001, 0.5, 5e-4),
        (0.001, 0.5, 0.0),
    }


@pytest.mark.parametrize(("first", "then"), [("max_epochs=1", "max_epochs=2"), slow("max_steps=3", "max_steps=8")])
def test_extension_follows_the_longer_schedule(new_run, first, then):
    long, run, expected, groups, keys = new_run(f"trainer.{then}"), new_run(f"trainer.{first}"), {}, {}, []
    long.start(**noting_groups(expected))
    run.start(**recording(keys))
    run.resume(f"trainer.{then}", **noting_groups(groups), **recording(keys))
    assert sorted(keys) == EVERY_IMAGE_TWICE
    assert [group[0]["lr"] for group in groups.values()] == [expected[step][0]["lr"] for step in groups]
    assert run.checkpoint()["frcnn"]["finished"]


def test_ema_can_be_turned_on_and_off(new_run, unbroken_outcome):
    run = new_run("ema.decay=null")
    run.start(**stop_after(2))
    run.resume("ema.decay=0.9", **stop_after(5))
    assert differences(run.checkpoint()["state_dict"], run.checkpoint()["current_model_state"])
    run.resume("ema.decay=null")
    assert differences(run.checkpoint()["state_dict"], unbroken_outcome["last"]["current_model_state"]) == []


@pytest.mark.parametrize("optim", ["sgd", slow("adamw")])
def test_report_b_gpu_checkpoint_from_the_third_epoch_resumes_on_a_cpu(new_run, monkeypatch, optim):
    settings = (f"optim={optim}", "trainer.max_epochs=3", "data.batch_size=4")
    unbroken, run = new_run(*settings), new_run(*settings)
    unbroken.start()
    run.start(**stop_after(5))

    # As a GPU in float16 leaves it: tagged with its device, with a loss scaler, an unfused optimiser, another layout.
    checkpoint = run.checkpoint() | {"MixedPrecision": torch.amp.GradScaler("cpu").state_dict()}
    for config in (checkpoint["frcnn"]["config"], checkpoint["frcnn"]["requested"]):
        config["trainer"] |= {"accelerator": "cuda", "precision": "16-mixed"}
    optimizer = checkpoint["optimizer_states"][0]
    for group in optimizer["param_groups"]:
        group |= {"fused": None, "foreach": True}
    for state in optimizer["state"].values():
        state |= {name: value.contiguous() for name, value in state.items()}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        write_checkpoint(checkpoint, run.file())
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="CUDA"):
            torch.load(run.file(), weights_only=True)

    assert "Resuming at epoch 3, step 5" in run.resume("trainer.accelerator=cpu", "trainer.precision=32-true")
    assert differences(run.outcome(), unbroken.outcome()) == []


def test_checkpoint_put_together_by_hand(new_run, tmp_path):
    source, keys, momenta = new_run("optim=sgd", "trainer.max_epochs=3"), [], []
    source.start(**stop_after(1))
    whole, name = source.checkpoint(), "rpn.head.cls_logits.weight"
    momentum = torch.rand_like(whole["state_dict"][f"model.{name}"])
    stored = {key: whole["frcnn"][key] for key in ("format_version", "config", "requested", "classes", "class_ids")}
    made = {
        "pytorch-lightning_version": lightning_version,
        "global_step": 1000,
        "state_dict": whole["state_dict"],
        "optimizer_states": [
            {"state": {0: {"momentum_buffer": momentum}}, "param_groups": [{"params": [0], "param_names": [name]}]}
        ],
        "frcnn": stored | {"cursor": {"epoch": 2, "images": 0}},
    }
    write_checkpoint(made, tmp_path / "made.ckpt")

    def note_momentum(trainer, optimizer):
        momenta.append(optimizer.state[trainer.lightning_module.model.get_parameter(name)]["momentum_buffer"].clone())

    fork = new_run()
    arguments = ("train", f"ckpt_path={tmp_path / 'made.ckpt'}", f"run_dir={fork.folder}")
    train(*arguments, on_before_optimizer_step=note_momentum, **recording(keys))
    assert sorted(keys) == [(2, index) for index in range(7)]
    assert torch.equal(momenta[0], momentum)
    assert fork.checkpoint()["global_step"] == 1004
    assert all(math.isfinite(weight.sum()) for weight in fork.checkpoint()["state_dict"].values())


def test_fewer_images_and_other_validation_labels(new_run, seven_images, tmp_path):
    data = shutil.copytree(seven_images, tmp_path / "data")
    run = new_run(data=data)
    run.start(**stop_after(7))
    for split in ("train", "val"):
        file = data / split / "_annotations.coco.json"
        labels = json.loads(file.read_text())
        labels["images"] = labels["images"][:3]
        labels["annotations"] = [box for box in labels["annotations"] if box["image_id"] <= 3]
        file.write_text(json.dumps(labels))
    assert "scored on other validation images" in run.resume(whole=True)
    assert run.outcome()["metrics"]["images"] == 3
