"""What a run does, prints and logs."""

import io
import re
import time
import warnings

import pytest
import torch
from rich.console import Console
from tensorboard.plugins.hparams import metadata as hparams_metadata

from frcnn import terminal
from frcnn.data.samples import TrainSamples
from tests.training.harness import Run, differences, recording, slow


def test_report_a_training_without_a_gpu_gets_through_the_backward_pass(new_run):
    run, before = new_run("trainer.max_steps=2", "optim.weight_decay=0", "ema.decay=null"), {}

    def note(trainer):
        before.update({name: p.clone() for name, p in trainer.lightning_module.named_parameters() if p.requires_grad})

    run.start(on_train_start=note)
    after = run.checkpoint()["state_dict"]
    assert before
    assert [name for name, weight in before.items() if torch.equal(weight, after[name])] == []


def test_report_d_the_device_in_use_is_told_and_nothing_else_is_said(new_run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output = new_run().start(whole=True)
    assert [str(warning.message) for warning in caught] == []
    assert re.search(r"Training on CPU \(\d+ threads?\).*weights on cpu, first batch on cpu", output)
    assert re.search(r"epoch 2/2 .* AP50 .* images/s, data wait \d+%, peak memory [\d.]+ GiB", output)
    assert not re.search(r"\x1b|\r|Tip|GPU available|Trainer", output)


def test_a_terminal_gets_a_bar(new_run, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        terminal, "console", Console(file=screen, force_terminal=True, force_interactive=True, width=80)
    )
    monkeypatch.setattr("frcnn.terminal._REDRAW_SECONDS", 0)
    new_run("trainer.max_epochs=1").start()
    for part in ("━", "batch 2/4", "images/s", " left", "cls ", "validating 2/5", "scoring"):
        assert part in screen.getvalue()


def test_slow_loading_gets_a_hint(new_run, monkeypatch):
    def slowly(self, key, load=TrainSamples.__getitem__):
        time.sleep(0.1)
        return load(self, key)

    monkeypatch.setattr(TrainSamples, "__getitem__", slowly)
    monkeypatch.setattr("frcnn.training.callbacks.progress._BATCHES_BEFORE_HINT", 2)
    monkeypatch.setattr("frcnn.training.callbacks.progress._HIGH_WAITING_SHARE", 0.01)
    assert new_run("trainer.max_steps=4").start().count("raise data.num_workers") == 1


def test_tensorboard_has_curves_pictures_and_settings(trained_run, shapes):
    events, classes = Run(trained_run, shapes).events(), Run(trained_run, shapes).checkpoint()["frcnn"]["classes"]
    losses = [f"train/loss_{name}" for name in ("objectness", "rpn_box_reg", "classifier", "box_reg")]
    assert {*losses, "train/lr", "throughput/images_per_second", "val/AP"} <= set(events.Tags()["scalars"])
    assert any(f"val_AP_by_class/{name}" in events.Tags()["scalars"] for name in classes)
    assert len(events.Tags()["images"]) == 4
    start = events.PluginTagToContent("hparams")[hparams_metadata.SESSION_START_INFO_TAG]
    assert hparams_metadata.parse_session_start_info_plugin_data(start).hparams["optim.lr"].number_value > 0


@pytest.mark.parametrize(
    ("settings", "validated_steps", "images"),
    [
        (["trainer.max_steps=5"], [4, 5], 9),
        slow(["trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2"], [8, 12], 21),
        slow(["trainer.accumulate_grad_batches=3"], [2, 4], 14),
        (["trainer.limit_train_batches=0.5"], [2, 4], 8),
        slow(["trainer.val_check_interval=3"], [3, 7, 8], 14),
    ],
)
def test_length_and_validation_schedule(new_run, settings, validated_steps, images):
    run, keys = new_run(*settings), []
    run.start(**recording(keys))
    assert [entry["step"] for entry in run.checkpoint()["frcnn"]["history"]] == validated_steps
    assert len(set(keys)) == len(keys) == images


def test_without_validation_there_is_no_best_and_no_score(new_run):
    run = new_run("trainer.limit_val_batches=0", "trainer.max_steps=1")
    run.start(whole=True)
    assert run.checkpoint()["frcnn"]["finished"]
    assert not run.file("best").exists()
    assert not (run.folder / "metrics.json").exists()


def test_limited_validation_is_scored_on_its_own_images(new_run):
    run = new_run("trainer.limit_val_batches=1", "trainer.max_steps=1")
    run.start()
    assert run.outcome()["metrics"]["images"] == 2


def test_fast_dev_run_saves_nothing(new_run):
    run, keys = new_run("trainer.fast_dev_run=true"), []
    run.start(**recording(keys))
    assert len(keys) == 2
    assert not list(run.folder.rglob("*.ckpt"))


def test_validation_loss_and_ema_leave_training_untouched(new_run):
    plain, run = (
        new_run("ema.decay=null"),
        new_run("validation.loss=true", "checkpoint.monitor=val_loss", "checkpoint.prefer_last=false"),
    )
    averaged = new_run("ema.decay=0.9")
    short = "trainer.limit_train_batches=1"
    plain.start(short)
    run.start(short, "ema.decay=null")
    averaged.start(short)
    assert differences(run.checkpoint()["state_dict"], plain.checkpoint()["state_dict"]) == []
    assert differences(averaged.checkpoint()["current_model_state"], plain.checkpoint()["state_dict"]) == []
    lowest = min(run.checkpoint()["frcnn"]["history"], key=lambda entry: entry["val_loss"])
    assert run.checkpoint("best")["global_step"] == lowest["step"]


def test_bfloat16_on_a_cpu(new_run):
    run, autocast = new_run("trainer.precision=bf16-mixed", "trainer.max_steps=2"), []

    def watch(trainer):
        backbone = trainer.lightning_module.model.backbone
        backbone.register_forward_hook(lambda *_: autocast.append(torch.is_autocast_enabled("cpu")))

    run.start("ema.decay=null", on_train_start=watch)
    assert autocast == [True] * 2 + [False] * 5  # validation scores as `frcnn eval` does


@pytest.mark.parametrize(
    "allocate",
    [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)],
    ids=["torch", "python"],
)
def test_out_of_memory_names_the_settings(new_run, allocate):
    output = new_run().start(status=1, on_before_backward=lambda *_: allocate())
    for part in ("out of memory", "data.batch_size (now 2)", "model.min_size (now 64)"):
        assert part in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["checkpoint.monitor=val_loss"], "validation.loss=true"),
        (["checkpoint.monitor=VOC07_mAP"], "VOC data"),
        (["early_stopping.patience=1", "trainer.limit_val_batches=0"], "needs validation"),
        (["trainer.val_check_interval=50"], "4 batches"),
        (["trainer.overfit_batches=1"], "trainer.overfit_batches"),
        (["trainer.max_time=soon"], "trainer.max_time"),
    ],
)
def test_settings_that_cannot_work_are_refused(new_run, settings, named):
    assert named in new_run(*settings).start(status=2)
