import errno
import os
import pickle
import signal
from pathlib import Path

import pytest
import torch

from frcnn.errors import RunError, UserError
from frcnn.model.tensor_file import DamagedCheckpoint
from frcnn.runs.checkpoint import model_weights, read_checkpoint, read_newest, write_checkpoint


def checkpoint(step, **facts):
    facts = {"format_version": 1, "config": {}, "classes": ["cat"], "class_ids": [1], **facts}
    return {"global_step": step, "state_dict": {"model.weight": torch.full((50_000,), step * 1.0)}, "frcnn": facts}


@pytest.fixture
def last(tmp_path):
    for step in (1, 2):
        write_checkpoint(checkpoint(step), tmp_path / "last.ckpt", keep_old_as=tmp_path / "previous.ckpt")
    return tmp_path / "last.ckpt"


def test_round_trip_keeps_the_save_before(last):
    assert model_weights(read_checkpoint(last))["weight"][0] == 2
    assert read_checkpoint(last.with_name("previous.ckpt"))["global_step"] == 1
    assert sorted(file.name for file in last.parent.iterdir()) == ["last.ckpt", "previous.ckpt"]


def test_a_disk_without_hard_links(last, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    write_checkpoint(checkpoint(3), last, keep_old_as=last.with_name("previous.ckpt"))
    assert read_checkpoint(last.with_name("previous.ckpt"))["global_step"] == 2


def test_data_is_synced_before_the_rename_and_the_folder_after(last, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(read_checkpoint(last)["global_step"]))
    write_checkpoint(checkpoint(3), last)
    assert seen == [2, 3]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:100_000] + bytes([data[100_000] ^ 1]) + data[100_001:],
        lambda data: bytes(len(data)),
        lambda data: b"classes: [cat]\nlr: 0.1\n",
    ],
    ids=["empty", "cut short", "one bit", "zeros", "text"],
)
def test_damage_is_found_and_falls_back(last, damage, capsys):
    last.write_bytes(damage(last.read_bytes()))
    with pytest.raises(DamagedCheckpoint, match=r"last\.ckpt"):
        read_checkpoint(last)
    path, found = read_newest(last)
    assert (path.name, found["global_step"]) == ("previous.ckpt", 1)
    assert "falling back" in capsys.readouterr().out
    path.unlink()
    with pytest.raises(UserError, match="no earlier save"):
        read_newest(last)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value, protocol=2))])
def test_a_file_that_needs_code_is_refused(last, save):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(last.with_name("ran")),)

    save(checkpoint(3, extra=MakesFolder()), last)
    with pytest.raises(UserError, match="weights_only=True"):
        read_newest(last)
    assert not last.with_name("ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": torch.zeros(1)}, "weights=FILE"),
        ([1, 2], "not a checkpoint of frcnn"),
        ({"model": {}, "pooling_mode": "align"}, "frcnn import"),
        (checkpoint(1, format_version=2), "format 2"),
        (checkpoint(1, classes=None), "no classes"),
    ],
)
def test_other_files_are_told_apart(last, content, message):
    torch.save(content, last)
    with pytest.raises(UserError, match=message):
        read_checkpoint(last)


def test_missing_file_and_folder(tmp_path):
    for path in (tmp_path / "absent.ckpt", tmp_path):
        with pytest.raises(UserError, match="cannot read"):
            read_checkpoint(path)


def test_running_out_of_room_in_the_middle_of_a_write(last):
    resource = pytest.importorskip("resource")
    before = {file: file.read_bytes() for file in last.parent.iterdir()}
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RunError, match="disk is full"):
            write_checkpoint(checkpoint(3), last, keep_old_as=last.with_name("previous.ckpt"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {file: file.read_bytes() for file in last.parent.iterdir()} == before


def test_read_only_folder(last, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(UserError, match="must be writable"):
        write_checkpoint(checkpoint(3), last)
