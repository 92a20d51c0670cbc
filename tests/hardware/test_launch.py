"""Starting and ending several ranks: by trainer.devices=N, by torchrun and as srun does. All on loopback."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from frcnn.runs.checkpoint import read_checkpoint

TRAIN_PY = str(Path(__file__).parents[2] / "train.py")

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.fixture
def tiny(shapes):
    return ["experiment=smoke", f"data.root={shapes}", "data.num_workers=0", "trainer.accelerator=cpu"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def has_saved(folder):
    return list(folder.glob("runs/*/checkpoints/last.ckpt"))


def first_save(process, folder):
    wait_for(lambda: has_saved(folder) or process.poll() is not None)
    assert process.poll() is None, process.stdout.read()
    return has_saved(folder)[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def started(command, folder, **environment):
    process = psutil.Popen(
        command,
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.stdout.close()


def together(folder, *launches):
    """Exit status and output of each (command, environment), run side by side."""
    (command, environment), *others = launches
    with started(command, folder, **environment) as process:
        outcomes = together(folder, *others) if others else []
        output, _ = process.communicate(timeout=300)
    return [(process.returncode, output), *outcomes]


def torchrun_nodes(*arguments):
    port = free_port()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    return [([*launcher, f"--master-port={port}", f"--node-rank={node}", TRAIN_PY, *arguments], {}) for node in (0, 1)]


def srun_tasks(*arguments):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NNODES": "2", "SLURM_STEP_NUM_NODES": "2"}
    job |= {"SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "interactive"}
    job |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": free_port()}
    return [([sys.executable, TRAIN_PY, *arguments], job | {"SLURM_PROCID": n, "SLURM_NODEID": n}) for n in "01"]


@pytest.mark.slow
def test_a_rank_that_is_killed_ends_them_all_with_one_explanation(frcnn_cli, tiny, tmp_path):
    before, ranks = set(psutil.Process().children()), []

    def kill_rank_1():
        wait_for(lambda: has_saved(tmp_path))
        ranks.extend(set(psutil.Process().children()) - before)
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()

    threading.Thread(target=kill_rank_1, daemon=True).start()
    status, output = frcnn_cli("train", *tiny, "trainer.devices=2", "trainer.max_epochs=500")
    assert status == 1
    assert "rank 1 was killed by SIGKILL" in output
    assert "Traceback" not in output
    assert len(ranks) == 2
    assert all(map(is_gone, ranks))
    [last] = has_saved(tmp_path)
    assert "epoch 1/500" in (last.parents[1] / "train.log").read_text()


@pytest.mark.slow
def test_two_torchrun_nodes_share_one_run_folder(tiny, tmp_path):
    outcomes = together(tmp_path, *torchrun_nodes(*tiny, "trainer.max_epochs=1"))
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    assert ["Finished." in output for _, output in outcomes] == [True, False]
    [run] = (tmp_path / "runs").iterdir()
    facts = read_checkpoint(run / "checkpoints/last.ckpt")["frcnn"]
    assert facts["finished"]
    assert facts["config"]["trainer"]["num_nodes"] == 2


@pytest.mark.slow
def test_a_sweep_on_two_ranks_makes_one_folder_a_job(frcnn_cli, tiny, tmp_path):
    environment = dict(os.environ)
    status, output = frcnn_cli("train", "-m", *tiny, "trainer.devices=2", "trainer.max_epochs=1", "optim.lr=1e-3,3e-4")
    assert status == 0, output
    *runs, sweep = sorted((tmp_path / "runs").iterdir())
    assert {file.name for file in sweep.iterdir()} == {"runs.csv", ".frcnn-outputs"}
    facts = [read_checkpoint(run / "checkpoints/last.ckpt")["frcnn"] for run in runs]
    assert [(run["config"]["optim"]["lr"], run["finished"]) for run in facts] == [(1e-3, True), (3e-4, True)]
    assert not {"RANK", "MASTER_PORT"} & (os.environ.keys() - environment.keys())


@pytest.mark.slow
def test_ctrl_c_stops_all_ranks_and_the_printed_command_resumes_exactly(frcnn_cli, tiny, tmp_path):
    arguments = [*tiny, "trainer.devices=2", "trainer.max_epochs=4"]
    with started([sys.executable, TRAIN_PY, *arguments], tmp_path) as process:
        last = first_save(process, tmp_path)
        ranks = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 130, output
    assert "Traceback" not in output, output
    assert all(map(is_gone, ranks))
    assert frcnn_cli(*shlex.split(output.splitlines()[-1])[1:]).status == 0
    assert frcnn_cli("train", *arguments, "run_dir=unbroken").status == 0
    resumed, unbroken = read_checkpoint(last), read_checkpoint(tmp_path / "unbroken/checkpoints/last.ckpt")
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
def test_the_ranks_die_with_a_killed_launcher_and_the_run_can_go_on(frcnn_cli, tiny, tmp_path):
    with started([sys.executable, TRAIN_PY, *tiny, "trainer.devices=2", "trainer.max_epochs=500"], tmp_path) as process:
        first_save(process, tmp_path)
        status, output = frcnn_cli("train", "ckpt_path=last")
        assert status == 2
        assert f"in use by another process (process {process.pid})" in output
        ranks = process.children(recursive=True)
        process.kill()
        wait_for(lambda: all(map(is_gone, ranks)))
    status, output = frcnn_cli("train", "ckpt_path=last", "trainer.devices=1", "trainer.max_time=0")
    assert status == 0
    assert "Resuming at epoch" in output


@pytest.mark.slow
def test_srun_tasks_requeue_with_auto_and_the_run_then_goes_on_alone(frcnn_cli, tiny, tmp_path):
    for limit in ("0", "null", "null"):  # stopped, finished, found finished
        outcomes = together(tmp_path, *srun_tasks(*tiny, "ckpt_path=auto", f"trainer.max_time={limit}"))
        assert [status for status, _ in outcomes] == [0, 0], outcomes
    assert "has already finished" in outcomes[0][1]
    assert len(list((tmp_path / "runs").iterdir())) == 1
    status, output = frcnn_cli("train", "ckpt_path=last", "trainer.max_epochs=3")
    assert status == 0
    assert "Finished." in output


@pytest.mark.slow
def test_when_rank_0_cannot_start_no_rank_is_left_waiting(tiny, tmp_path):
    outcomes = together(tmp_path, *srun_tasks(*tiny, "trainer.devices=4"))
    assert [status for status, _ in outcomes] == [2, 2]
    assert "Use trainer.devices=1" in outcomes[0][1]


@pytest.mark.slow
def test_when_another_rank_cannot_start_rank_0_says_why(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torchvision.ops; torchvision.ops.nms = None")
    first, (command, environment) = srun_tasks(*tiny)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    outcomes = together(tmp_path, first, (command, environment | {"PYTHONPATH": search_path}))
    assert [status for status, _ in outcomes] == [2, 2], outcomes
    assert "rank 0 stops because rank 1 could not start: cpu" in outcomes[0][1]


@pytest.mark.slow
def test_a_sweep_under_torchrun(tiny, tmp_path):
    outcomes = together(tmp_path, *torchrun_nodes("-m", *tiny, "trainer.max_epochs=1", "optim.lr=1e-3,3e-4"))
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    *runs, sweep = sorted((tmp_path / "runs").iterdir())
    assert len(has_saved(tmp_path)) == len(runs) == 2
    assert (sweep / "runs.csv").is_file()
