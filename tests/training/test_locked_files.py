"""On Windows a file cannot be replaced or deleted while another program holds it open. Here that is imitated."""

import errno
import json
import os
from pathlib import Path

import pytest

from frcnn import files
from frcnn.errors import UserError
from frcnn.runs.checkpoint import read_checkpoint
from frcnn.runs.finding import best_of, read_last
from tests.training.harness import differences, stop_after


@pytest.fixture
def held(monkeypatch):
    """The names of the files that are held open, as far as they exist."""
    names, replace, unlink = set(), os.replace, Path.unlink

    def check(*files):
        if any(Path(file).name in names and Path(file).exists() for file in files):
            raise PermissionError(errno.EACCES, "The process cannot access the file")

    monkeypatch.setattr(os, "replace", lambda source, target: check(source, target) or replace(source, target))
    monkeypatch.setattr(Path, "unlink", lambda file, **options: check(file) or unlink(file, **options))
    monkeypatch.setattr(files, "_PAUSES", (0, 0))
    return names


@pytest.fixture
def file(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"old")
    return tmp_path / "model.onnx"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_short_hold_is_waited_for(held, file, monkeypatch):
    held.add(file.name)
    monkeypatch.setattr(files.time, "sleep", lambda _: held.clear())
    files.write_file(file, b"new")
    assert contents(file.parent) == {"model.onnx": b"new"}


@pytest.mark.parametrize("name", ["model.onnx", ".model.onnx.partial"])
def test_a_command_keeps_its_result_and_blames_no_permissions(held, file, name):
    held.add(name)
    with pytest.raises(UserError, match=r"(?s)another program holds it open.*model\.pending-1\.onnx"):
        files.write_file(file, b"new")
    assert (file.read_bytes(), file.with_name("model.pending-1.onnx").read_bytes()) == (b"old", b"new")


def test_a_spare_that_is_held_too_never_hides_a_later_save(held, file):
    def save(content):
        with files.beside_if_locked(file):
            files.write_file(file, content)
        assert files.newest(file).read_bytes() == content

    held.update(["model.onnx", "model.pending-1.onnx"])
    for content in (b"1", b"2", b"3"):
        save(content)
    assert contents(file.parent) == {"model.onnx": b"old", "model.pending-1.onnx": b"1", "model.pending-3.onnx": b"3"}
    os.utime(file.with_name("model.pending-1.onnx"), (0, 0))  # a file system's clock is too coarse for this test
    held.remove("model.onnx")
    save(b"4")
    held.clear()
    save(b"5")
    assert contents(file.parent) == {"model.onnx": b"5"}


def test_a_run_goes_on_beside_its_held_files_and_resumes_exactly(held, new_run):
    settings = ("trainer.max_epochs=3", "trainer.limit_train_batches=1", "trainer.limit_val_batches=1")
    unbroken, run = new_run(*settings), new_run(*settings)
    unbroken.start()
    held.update(["last.ckpt", "previous.ckpt", "best.ckpt", "metrics.json", "config.yaml"])
    run.start(**stop_after(1))
    output = run.resume(**stop_after(3))
    assert output.count("last.ckpt open") == 1
    assert "permissions" not in output
    assert run.checkpoint()["global_step"] == 1
    assert read_last(run.folder)[1]["global_step"] == 3
    best = read_checkpoint(best_of(run.folder))
    assert json.loads(files.newest(run.folder / "metrics.json").read_text()) == best["validation"]["metrics"]

    held.clear()
    assert "Resuming at epoch 3, step 3" in run.resume()
    assert differences(run.outcome(), unbroken.outcome()) == []
    assert list(run.folder.rglob("*pending*")) == []
