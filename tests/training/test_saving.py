import errno
import json
import os
import shutil
import signal
import sys

import pytest
import torch

from frcnn.evaluation.metrics import score
from frcnn.runs.checkpoint import read_checkpoint, write_checkpoint
from tests.training.harness import differences, slow, stop_after, train


def scoring(monkeypatch, *figures):
    """Have the validations find these values of AP."""
    values = iter(figures)
    monkeypatch.setattr("frcnn.training.validation.score", lambda *a, **k: score(*a, **k) | {"AP": next(values)})


def test_best_survives_a_resume_while_last_moves_on(new_run, monkeypatch):
    run = new_run("trainer.max_epochs=4", "data.batch_size=7", "checkpoint.prefer_last=false")
    scoring(monkeypatch, 0.1, 0.5, 0.2, 0.3)
    run.start(**stop_after(3))
    run.resume(whole=True)
    assert [run.checkpoint(name)["global_step"] for name in ("best", "previous", "last")] == [2, 3, 4]
    assert json.loads((run.folder / "metrics.json").read_text())["AP"] == 0.5
    assert "epoch 2" in (run.folder / "report.html").read_text()


def test_early_stopping_counts_across_a_resume(new_run, monkeypatch):
    run = new_run(
        "trainer.max_epochs=9", "data.batch_size=7", "early_stopping.patience=2", "checkpoint.prefer_last=false"
    )
    scoring(monkeypatch, 0.1, 0.5, 0.2, 0.5, 0.9)
    run.start(**stop_after(4))
    assert "Stopping early" in run.resume()
    assert (run.checkpoint()["global_step"], run.checkpoint()["frcnn"]["finished"]) == (4, True)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("checkpoint.every_n_steps=3", [None, None, None, 3, 4, 4, 6, 6]),
        slow("checkpoint.every_minutes=1e-9", [None, 1, 2, 3, 4, 5, 6, 7]),
        slow("trainer.limit_val_batches=0", [None, None, None, None, 4, 4, 4, 4]),
    ],
)
def test_when_last_is_written(new_run, setting, expected):
    run, saved = new_run(setting), []
    run.start(
        on_train_batch_start=lambda *_: saved.append(run.checkpoint()["global_step"] if run.file().exists() else None)
    )
    assert saved == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signal_saves_and_gives_the_handlers_back(new_run, number):
    run, before = new_run(), signal.getsignal(number)
    output = run.start(**stop_after(1, number))
    assert f"Stopped by {number.name}" in output
    assert "frcnn train ckpt_path=last run_dir=" in output
    assert run.checkpoint()["global_step"] == 1
    assert signal.getsignal(number) == before


def test_damaged_last_falls_back_and_is_replaced(new_run, unbroken_outcome):
    run, found = new_run("ema.decay=0.9"), []
    run.start(**stop_after(6))
    os.truncate(run.file(), 1000)
    output = run.resume(on_train_batch_start=lambda *_: found.append(run.checkpoint()["global_step"]))
    assert "damaged" in output
    assert found[0] == 4
    assert differences(run.outcome(), unbroken_outcome) == []


def test_full_disk_leaves_the_older_files(new_run, monkeypatch):
    run = new_run()
    run.start(**stop_after(3))
    before = {file.name: file.read_bytes() for file in run.file().parent.iterdir()}

    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    output = run.resume(status=1, on_train_start=lambda _: monkeypatch.setattr(os, "fsync", full))
    assert "disk is full" in output
    assert "Traceback" not in output
    assert {file.name: file.read_bytes() for file in run.file().parent.iterdir()} == before


def test_non_finite_loss_is_explained_and_never_saved(new_run):
    run, files = new_run("checkpoint.every_n_steps=1"), []

    def poison(trainer, batch, _):
        if trainer.global_step == 2:
            trainer.lightning_module.model.roi_heads.box_predictor.cls_score.bias.data[0] = torch.nan
            files.extend(trainer.datamodule.train.path(sample.index) for sample in batch)

    output = run.start(status=2, on_train_batch_start=poison)
    for part in ("step 3", "loss_classifier = nan", "learning rate", *map(str, files)):
        assert part in output
    assert run.checkpoint()["global_step"] == 2


def test_non_finite_gradient_of_a_finite_loss_is_never_saved(new_run):
    run = new_run("checkpoint.every_n_steps=1")

    def poison(trainer, optimizer):
        if trainer.global_step == 2:
            optimizer.param_groups[0]["params"][0].grad.fill_(torch.inf)

    assert "step 3: the weights are not finite" in run.start(status=2, on_before_optimizer_step=poison)
    assert run.checkpoint()["global_step"] == 2


def test_full_disk_that_only_tensorboard_meets_costs_one_warning(new_run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk(_):
        monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", full)

    unhandled = []
    monkeypatch.setattr("threading.excepthook", unhandled.append)
    output = new_run().start(on_validation_start=fill_disk)
    assert output.count("warning: the logger tensorboard failed") == 1
    assert "No space left" in output
    assert unhandled == []


def test_a_divergence_before_any_save_keeps_the_log(new_run):
    run = new_run("trainer.logger=false")

    def poison(trainer, *_):
        trainer.lightning_module.model.roi_heads.box_predictor.cls_score.bias.data[0] = torch.nan

    run.start(status=2, on_train_batch_start=poison)
    assert "loss_classifier = nan" in (run.folder / "train.log").read_text()


@pytest.mark.parametrize("way", [pytest.param("last", marks=pytest.mark.slow), "auto"])
def test_a_run_that_could_save_only_its_best_goes_on_from_that(new_run, unbroken_outcome, monkeypatch, way):
    run = new_run("ema.decay=0.9")

    def fill_disk_after_best(checkpoint, file, **options):
        if file.name != "best.ckpt":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_checkpoint(checkpoint, file, **options)

    with monkeypatch.context() as patch:
        patch.setattr("frcnn.training.callbacks.checkpoint.write_checkpoint", fill_disk_after_best)
        run.start(status=1)
    assert "falling back to best.ckpt" in run.start(f"ckpt_path={way}")
    assert differences(run.outcome(), unbroken_outcome) == []


def at_step(step, action):
    return lambda trainer, *_: trainer.global_step == step and action()


def test_a_run_follows_its_folder_and_leaves_the_old_name_alone(new_run, tmp_path):
    run = new_run("trainer.log_every_n_steps=1")
    old, new, newer = run.folder, tmp_path / "kept/good", tmp_path / "kept/better"
    new.parent.mkdir()

    def move():
        old.rename(new)
        old.mkdir()

    output = run.start(on_train_batch_start=at_step(1, move), **stop_after(3))
    assert output.endswith("run_dir=kept/good\n")
    output = train(
        "train", "ckpt_path=last", f"run_dir={new}", on_train_batch_start=at_step(5, lambda: new.rename(newer))
    )
    assert "Checkpoint: kept/better" in output
    assert list(old.iterdir()) == []
    assert not new.exists()
    run.folder = newer
    assert run.checkpoint()["frcnn"]["finished"]
    assert list(run.curve("train/loss")) == list(range(1, 9))
    assert "Finished." in (newer / "train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name_is_taken", [False, True])
def test_a_run_whose_folder_is_deleted_still_saves(new_run, tmp_path, name_is_taken):
    run = new_run()

    def delete():
        shutil.rmtree(run.folder)
        if name_is_taken:
            run.folder.mkdir()

    assert "folder is gone" in run.start(on_train_batch_start=at_step(1, delete), **stop_after(3))
    [file] = tmp_path.glob("*/checkpoints/last.ckpt")
    assert read_checkpoint(file)["global_step"] == 3
    assert (file == run.file()) != name_is_taken


@pytest.mark.slow
def test_a_best_that_is_deleted_gives_way_to_the_next_validation(new_run, monkeypatch):
    run = new_run()
    scoring(monkeypatch, 0.5, 0.1)
    run.start(on_train_batch_start=at_step(5, run.file("best").unlink))
    assert run.checkpoint("best")["global_step"] == 8


def test_a_signal_saves_although_nobody_reads_the_output(new_run, monkeypatch):
    def broken(_text):
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))

    def close_pipe(_):
        monkeypatch.setattr(sys.stdout._stream, "write", broken)

    run = new_run()
    run.start(on_train_start=close_pipe, on_validation_start=lambda _: signal.raise_signal(signal.SIGINT), status=130)
    assert run.checkpoint()["global_step"] == 4
