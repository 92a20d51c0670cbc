"""The format of PyTorch before 1.6, under a PyTorch that refuses it as 2.16 does."""

import os
import pickle

import pytest
import torch

from frcnn.errors import UserError
from frcnn.model.tensor_file import DamagedCheckpoint, read_tensor_file
from frcnn.runs.checkpoint import is_resumable


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise pickle.UnpicklingError("not in the zipfile format")

    def save(content):
        torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
        return tmp_path / "old.pth"

    monkeypatch.setattr(torch, "load", refuse)
    return save


def test_tensors_and_plain_values_arrive_unchanged(saved):
    table = torch.arange(24.0).reshape(4, 6)
    tensors = {"whole": table, "view": table[1:, 2::2].T, "empty": table.new_zeros(0, 4), "flag": torch.tensor(True)}
    tensors |= {"half": table.half(), "parameter": torch.nn.Parameter(-table), **torch.nn.BatchNorm2d(2).state_dict()}
    plain = {"optimizer": {"state": {}, "param_groups": [{"lr": 0.1, "params": [3]}]}, "pooling_mode": "align"}
    file = saved({"model": tensors, **plain})
    content = read_tensor_file(file)
    torch.testing.assert_close(content.pop("model"), tensors, rtol=0, atol=0)
    assert content == plain
    assert is_resumable(file)


def test_a_file_from_a_gpu_is_read(saved):
    file = saved(torch.ones(2))
    file.write_bytes(file.read_bytes().replace(b"ctorch\nFloatStorage", b"ctorch.cuda\nFloatStorage"))
    assert read_tensor_file(file).tolist() == [1, 1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:200],
        lambda data: data.replace(b"K\x07\x85", b"K\x08\x85"),
        lambda data: data.replace(b"K\x07N", b"J\xff\xff\xff\x7fN"),
    ],
    ids=["last byte", "cut short", "tensor beyond its storage", "storage beyond the file"],
)
def test_damage_is_found(saved, damage):
    file = saved(torch.ones(7))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DamagedCheckpoint):
        read_tensor_file(file)


def test_a_file_that_needs_code_is_refused(saved, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match=r"Python object \(\w+\.mkdir\)"):
        read_tensor_file(saved({"model": MakesFolder()}))
    assert not (tmp_path / "ran").exists()
