"""Ranks under imitated launchers, on loopback. test_slurm.py has a real SLURM."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from frcnn.config.composing import compose_job
from frcnn.errors import RunError, UserError
from frcnn.hardware import cluster, resources
from frcnn.hardware.cluster import detect_cluster, lightning_environment
from frcnn.training import placement, preparation
from frcnn.training.placement import checked_trainer

TWO_TASKS = {"PROCID": 0, "LOCALID": 0, "NODEID": 0, "NTASKS": 2, "STEP_NUM_TASKS": 2, "JOB_ID": 7, "STEP_ID": 0}


@pytest.fixture
def srun():
    def start(**variables):
        os.environ.update({f"SLURM_{name}": str(value) for name, value in (TWO_TASKS | variables).items()})

    with mock.patch.dict(os.environ):
        yield start


@pytest.fixture
def two_ranks(srun, monkeypatch):
    monkeypatch.setattr(cluster, "_TO_START", (0.05, 0.6))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
    srun()
    return [replace(detect_cluster(), rank=rank, local_rank=rank) for rank in (0, 1)]


def placed(**typed):
    job = compose_job("train", {f"trainer.{key}": value for key, value in typed.items()} | {"data.batch_size": 4})
    return checked_trainer(job.settings, job.overrides, detect_cluster())


@pytest.mark.parametrize("job_name", ["train.sh", "bash", "interactive"])
def test_lightning_gets_sruns_rank_whatever_the_job_is_called(srun, job_name):
    srun(JOB_NAME=job_name, PROCID=1, LOCALID=1)
    place = lightning_environment()
    assert (place.global_rank(), place.local_rank(), place.world_size()) == (1, 1, 2)
    assert place.creates_processes_externally


def test_a_batch_script_without_srun_is_on_its_own(srun):
    srun()
    del os.environ["SLURM_STEP_NUM_TASKS"]
    assert detect_cluster() is None
    assert lightning_environment().world_size() == 1


@pytest.mark.skipif(sys.platform == "win32", reason="has no process groups")
def test_only_a_command_typed_into_sruns_shell_is_on_its_own(srun, monkeypatch):
    srun(PTY_PORT=1, TASK_PID=os.getpid())
    assert detect_cluster().size == 2
    monkeypatch.setattr(os, "getpgrp", lambda: -1)
    assert detect_cluster() is None


def test_training_in_sruns_shell_does_without_the_idle_tasks(srun, frcnn_cli, shapes):
    srun(PTY_PORT=1, JOB_NAME="bash")
    status, output = frcnn_cli("train", "experiment=smoke", f"data.root={shapes}", "trainer.max_time=0")
    assert status == 0
    assert "trains without the others" in output
    assert "and saved" in output


def test_a_step_meets_on_its_own_first_node_and_port(srun):
    srun(STEP_NUM_NODES=2, NODELIST="gpu[01-04]", STEP_NODELIST="gpu[03-04]")
    first = detect_cluster()
    srun(STEP_ID=1)
    assert first.host == "gpu03"
    assert first.port != detect_cluster().port


def test_unequal_nodes_are_refused(srun):
    srun(STEP_NUM_TASKS=4, STEP_NUM_NODES=2, STEP_TASKS_PER_NODE="3,1")
    with pytest.raises(UserError, match="--ntasks-per-node"):
        detect_cluster()
    srun(STEP_NUM_TASKS=4, STEP_NUM_NODES=2, STEP_TASKS_PER_NODE="2(x2)")
    assert detect_cluster().ranks_per_node == 2


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_says_whom_it_waits_for_and_gives_up_with_a_remedy(two_ranks, capsys, rank):
    with pytest.raises(RunError, match=rf"(?s)for rank {1 - rank} to start, and gives up.*SLURM_STEP_NUM_TASKS=1"):
        cluster.Rendezvous(two_ranks[rank])
    assert f"rank {rank} of 2 is waiting for rank {1 - rank} to start" in capsys.readouterr().err
    os.environ["SLURM_STEP_NUM_TASKS"] = "1"
    assert detect_cluster() is None


def test_a_port_that_is_taken_is_explained(two_ranks):
    with socket.create_server(("127.0.0.1", two_ranks[0].port)), pytest.raises(RunError, match="set MASTER_PORT"):
        cluster.Rendezvous(two_ranks[0])


def test_the_plan_arrives_and_a_later_failure_reaches_rank_0(two_ranks, monkeypatch):
    monkeypatch.setattr(cluster, "_TO_START", (60, 60))

    def follow():
        second = cluster.Rendezvous(two_ranks[1])
        plan = second.receive()
        with second.planning():
            raise UserError(f"{plan['data']} is absent")

    with ThreadPoolExecutor() as pool:
        followed, first = pool.submit(follow), cluster.Rendezvous(two_ranks[0])
        first.publish({"data": "cells"})
        with pytest.raises(UserError, match="rank 1 could not start: cells is absent"), first.getting_ready():
            pass
        assert isinstance(followed.exception(), UserError)


def test_the_launcher_touches_no_gpu_and_a_rank_only_its_own(machine, monkeypatch, frcnn_cli, shapes):
    touched, seen = machine(gpus=4), []

    def launch_ranks(work, count):
        for rank in range(count):
            seen.append(list(touched))
            work(rank)

    monkeypatch.setattr(preparation, "launch_ranks", launch_ranks)
    monkeypatch.setattr("frcnn.commands.train.train", lambda *_: None)
    status, output = frcnn_cli("train", "experiment=smoke", f"data.root={shapes}", "trainer.devices=[1,3]")
    assert status == 0, output
    assert (*seen, touched) == ([], [1], [1, 3])


@pytest.mark.parametrize(("typed", "own"), [({}, 0), ({"devices": [2, 3]}, 2)])
def test_sruns_first_task_touches_only_its_own_gpu(machine, srun, typed, own):
    touched = machine(gpus=4)
    srun()
    assert placed(**typed).accelerator == "cuda"
    assert touched == [own]


@pytest.mark.parametrize("typed", [{}, {"devices": 1}, {"devices": 2}])
def test_one_gpu_a_task_gets_advice_about_slurm(machine, srun, typed):
    machine(gpus=1)
    srun(GPUS_PER_TASK=1)
    with pytest.raises(UserError, match=r"--gpus-per-node=2 in place of --gpus-per-task") as refusal:
        placed(**typed)
    assert "trainer.devices" not in str(refusal.value)
    machine(gpus=2)
    assert placed().devices == 2


def test_workers_share_the_cores_of_a_task(srun, monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    srun(CPUS_PER_TASK=8, STEP_NUM_TASKS=4)
    assert resources.loader_workers(4, on_cpu=False) == 7, "four tasks with eight cores each"
    srun(CPUS_PER_TASK=8, STEP_NUM_TASKS=1)
    os.environ.update(RANK="0", WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    assert resources.loader_workers(4, on_cpu=False) == 1, "four ranks within one task"


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ({"devices": 2}, {"devices": 1}),
        ({"devices": 2, "accelerator": "cpu"}, {"devices": 1}),
        ({"strategy": "ddp"}, {"strategy": "auto"}),
    ],
)
def test_windows_refuses_several_processes(machine, monkeypatch, typed, remedy):
    machine(gpus=2)
    monkeypatch.setattr(placement, "sys", SimpleNamespace(platform="win32"))
    [(key, value)] = remedy.items()
    with pytest.raises(UserError, match=rf"(?s)on Windows.*Use trainer\.{key}={value}"):
        placed(**typed)
    assert placed(**typed | remedy).devices == 1
