"""Stopped anywhere and resumed, a run of the real detector ends bit-identical to an unbroken one."""

import itertools
import shutil
import signal
from pathlib import Path

import pytest

from frcnn import files
from tests.training.harness import differences, stop_after

EVERYTHING = ("ema.decay=0.9", "trainer.accumulate_grad_batches=2", "data/augment=strong", "validation.loss=true")
RECIPES = {
    "everything": (*EVERYTHING, "data.batch_size=3", "trainer.limit_val_batches=1"),
    "workers": ("data.num_workers=1", "ema.decay=0.9", "data.batch_size=4"),
    "sgd-steps": ("optim=sgd", "optim.schedule=step", "optim.milestones=[1]", "trainer.max_steps=6"),
    "validating-mid-epoch": ("trainer.val_check_interval=3", "trainer.accumulate_grad_batches=2"),
    "validating-rarely": ("trainer.check_val_every_n_epoch=2", "trainer.max_epochs=3", "data.batch_size=4"),
}
HOOKS = ("on_train_batch_end", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end")


def recipes(*slow):
    """The quick case tries every third point, and the slow ones all."""
    cases = [pytest.param(RECIPES[name], 1, id=name, marks=pytest.mark.slow) for name in ("everything", *slow)]
    return pytest.mark.parametrize(("settings", "stride"), [pytest.param(RECIPES["everything"], 3, id="some"), *cases])


@recipes("workers")
def test_signal_at_every_point(new_run, settings, stride):
    points = []
    unbroken = new_run(*settings)
    unbroken.start(**dict.fromkeys(HOOKS, lambda *_: points.append(None)))
    expected = unbroken.outcome()

    for point in range(0, len(points), stride):
        run, calls = new_run(*settings), itertools.count()

        def send(*_, point=point, calls=calls):
            if next(calls) == point:
                signal.raise_signal(signal.SIGTERM)

        run.start(status=143, **dict.fromkeys(HOOKS, send))
        saved, steps = run.checkpoint()["global_step"], []
        run.resume(on_before_optimizer_step=lambda trainer, _, steps=steps: steps.append(trainer.global_step))
        assert steps == list(range(saved, expected["last"]["global_step"])), point
        assert differences(run.outcome(), expected) == [], point


@recipes("sgd-steps", "validating-mid-epoch", "validating-rarely")
def test_kill_after_every_change_to_the_folder(new_run, settings, stride, monkeypatch):
    """A copy of the folder is what kill -9 would leave. One is made before each file of a save takes its place."""
    unbroken, killed = new_run(*settings, "checkpoint.every_n_steps=1"), []

    def copy_then_replace(partial, target, replace=Path.replace):
        if unbroken.file().exists():
            killed.append(new_run())
            shutil.copytree(unbroken.folder, killed[-1].folder)
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(files.Path, "replace", copy_then_replace)
        unbroken.start()
    expected = unbroken.outcome()

    assert len(killed) > 8
    for run in killed[::stride]:
        run.resume()
        assert differences(run.outcome(), expected) == [], run.folder
        assert {file.name for file in run.file().parent.iterdir()} == {"last.ckpt", "previous.ckpt", "best.ckpt"}


def test_time_limit_always_makes_progress(new_run):
    unbroken, run = (new_run("data.batch_size=4", "trainer.max_steps=3") for _ in range(2))
    unbroken.start()
    output = run.start("trainer.max_time=00:00:00:00", whole=True)
    assert "Stopped by trainer.max_time at epoch 1, step 1" in output
    assert "ckpt_path=last" in output
    steps = []
    while not run.checkpoint()["frcnn"]["finished"] and len(steps) < 20:
        steps.append(run.checkpoint()["global_step"])
        run.resume()
    assert steps == [1, 2, 3]
    assert differences(run.outcome(), unbroken.outcome()) == []


@pytest.mark.slow
@pytest.mark.parametrize("preset", sorted(file.stem for file in Path(__file__).parents[2].glob("conf/data/augment/*")))
def test_every_augmentation_with_other_workers(new_run, one_thread, preset):
    settings = [f"data/augment={preset}", *(["data.augment.min_sizes=[48,64]"] if preset == "multiscale" else [])]
    unbroken, run = new_run(*settings), new_run(*settings)
    unbroken.start()
    run.start("data.num_workers=2", **stop_after(3))
    run.resume("data.num_workers=0")
    assert differences(run.outcome(), unbroken.outcome()) == []


def test_the_comparison_can_fail(new_run):
    first, second = new_run("trainer.max_steps=1"), new_run("trainer.max_steps=1", "seed=1")
    first.start()
    second.start()
    assert any("state_dict" in place for place in differences(first.outcome(), second.outcome()))


def test_tensorboard_shows_one_curve_after_a_kill(new_run):
    unbroken, killed = new_run("trainer.log_every_n_steps=1"), new_run()

    def copy_in_second_epoch(trainer, *_):
        if trainer.global_step == 7:
            trainer.save_checkpoint(unbroken.folder.with_name("flush.ckpt"), storage_options={})
            shutil.copytree(unbroken.folder, killed.folder)

    unbroken.start(on_train_batch_start=copy_in_second_epoch)
    assert (killed.checkpoint()["global_step"], max(killed.curve("train/loss"))) == (4, 7)
    killed.resume()
    assert [event.step for event in killed.events().Scalars("train/loss")] == list(range(1, 9))
    assert killed.curve("train/loss") == unbroken.curve("train/loss")
    assert killed.curve("val/AP") == unbroken.curve("val/AP")
