"""Requests against machines that are described to PyTorch's own queries."""

import subprocess
import sys

import pytest
import torch

from frcnn.config.settings import Trainer
from frcnn.errors import UserError
from frcnn.hardware import devices


def checked(**request):
    trainer = devices.checked_devices(Trainer({"accelerator": "auto", "devices": 1, "precision": "32-true"} | request))
    devices.check_own_device(trainer, 0)
    return trainer.plain


def test_report_e_two_gpus_on_a_one_gpu_machine_are_refused_before_data_is_read(machine, frcnn_cli, tmp_path):
    machine(gpus=1)
    status, output = frcnn_cli("train", "trainer.accelerator=gpu", "trainer.devices=2", "data.root=never/looked/at")
    assert status == 2
    assert output == (
        "error: trainer.devices=2 asks for 2 GPUs, but this machine has 1 (NVIDIA GeForce GTX 1060, 6 GiB).\n"
        "Use trainer.devices=1, or trainer.accelerator=cpu. `frcnn doctor` shows what PyTorch sees.\n"
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("has", "asked", "cause", "remedy"),
    [
        ({"gpus": 0}, {"accelerator": "gpu"}, "finds no GPU", {"accelerator": "cpu"}),
        ({"gpus": 0, "cuda_build": False}, {"accelerator": "cuda"}, "CPU-only build", {"accelerator": "cpu"}),
        ({"gpus": 0, "mps": True}, {"accelerator": "gpu"}, "trainer.accelerator=mps", {"accelerator": "cpu"}),
        ({"gpus": 0}, {"accelerator": "mps"}, "Apple GPU", {"accelerator": "cpu"}),
        ({"gpus": 0}, {"devices": 2}, "asks for 2 GPUs", {"devices": 1}),
        ({"gpus": 0}, {"devices": [0]}, "asks for GPU 0", {"devices": 1}),
        ({"gpus": 2}, {"devices": [2]}, "asks for GPU 2, but this machine has 2", {"devices": 1}),
        ({"gpus": 2}, {"devices": [1, 1]}, "names a GPU twice", {"devices": 1}),
        ({"gpus": 1}, {"accelerator": "cpu", "devices": [0]}, "picks CUDA GPUs", {"devices": 1}),
        ({"gpus": 0}, {"precision": 16}, "needs a GPU", {"precision": "32-true"}),
        ({"gpus": 1}, {"precision": "bf16-mixed"}, "GTX 1060", {"precision": "16-mixed"}),
        (
            {"gpus": 1, "gpu_fault": "no kernel image"},
            {"accelerator": "gpu"},
            "no kernel image",
            {"accelerator": "cpu"},
        ),
    ],
)
def test_a_refusal_names_an_override_that_works(machine, has, asked, cause, remedy):
    machine(**has)
    with pytest.raises(UserError, match=cause) as refusal:
        checked(**asked)
    [(key, value)] = remedy.items()
    assert f"Use trainer.{key}={value}" in str(refusal.value)
    assert checked(**asked | remedy)[key] == value


@pytest.mark.parametrize(
    ("has", "choice", "reason"),
    [
        ({"gpus": 0}, "cpu", "finds no GPU"),
        ({"gpus": 0, "mps": True}, "cpu", "unverified"),
        ({"gpus": 1, "gpu_fault": "no kernel image"}, "cpu", "no kernel image"),
        ({"gpus": 2}, "cuda", "2 GPUs (NVIDIA GeForce GTX 1060, 6 GiB)"),
    ],
)
def test_auto_says_what_it_chose_and_why(machine, capsys, has, choice, reason):
    machine(**has)
    assert checked()["accelerator"] == choice
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("has", "precision"),
    [
        ({"gpus": 0}, "32-true"),
        ({"gpus": 1, "capability": (7, 5)}, "16-mixed"),
        ({"gpus": 1, "capability": (8, 0)}, "bf16-mixed"),
    ],
)
def test_precision_auto_is_what_the_device_has(machine, has, precision):
    machine(**has)
    assert checked(precision="auto")["precision"] == precision


def test_one_older_gpu_among_several_decides_the_precision(machine, monkeypatch):
    machine(gpus=2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(8, 6), (7, 5)][device.index])
    assert checked(devices=2, precision="auto")["precision"] == "16-mixed"
    with pytest.raises(UserError, match="which cuda:1"):
        checked(devices=2, precision="bf16-mixed")


def test_all_devices_and_one_by_index(machine):
    machine(gpus=3)
    assert checked(devices="auto")["devices"] == 3
    assert checked(accelerator="cpu", devices="auto")["devices"] == 1
    assert devices.pick_device("cuda:2") == torch.device("cuda", 2)


def test_a_missing_operator_is_found(monkeypatch):
    def missing(*arguments):
        raise RuntimeError("Couldn't load custom C++ ops.\nMany more lines")

    monkeypatch.setattr("torchvision.ops.nms", missing)
    with pytest.raises(UserError, match=r"cannot run NMS and RoIAlign: Couldn't load custom C\+\+ ops.\nReinstall"):
        checked(accelerator="cpu")


@pytest.mark.parametrize("command", ["train", pytest.param("doctor", marks=pytest.mark.slow)])
def test_a_torchvision_built_for_another_torch_is_explained(tmp_path, command):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    done = subprocess.run([sys.executable, "-m", "frcnn", command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"does not work with torch {torch.__version__}" in done.stderr
    assert "pip install" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_batch_that_the_devices_cannot_share_is_refused(frcnn_cli):
    status, output = frcnn_cli("train", "trainer.accelerator=cpu", "trainer.devices=3", "data.batch_size=4")
    assert status == 2
    assert "Use data.batch_size=6" in output


def test_several_nodes_need_a_launcher(frcnn_cli):
    status, output = frcnn_cli("train", "trainer.accelerator=cpu", "trainer.num_nodes=2")
    assert status == 2
    assert "torchrun" in output


def test_doctor_lists_versions_and_runs_a_step(frcnn_cli, machine, tmp_path):
    machine(gpus=0)
    status, output = frcnn_cli("doctor")
    assert status == 0
    assert "torchvision" in output
    assert "a training step and detection work" in output
    assert "trainer.accelerator=auto chooses the CPU" in output
    assert list(tmp_path.iterdir()) == []


def test_doctor_fails_for_a_gpu_that_does_not_work(frcnn_cli, machine):
    machine(gpus=1, gpu_fault="no kernel image")
    status, output = frcnn_cli("doctor")
    assert status == 2
    assert "cuda:0 (NVIDIA GeForce GTX 1060, 6 GiB): FAILS: no kernel image" in output
