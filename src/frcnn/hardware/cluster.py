"""This process's place among the ranks that torchrun, srun or our launcher started, and their rendezvous."""

import functools
import itertools
import json
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from frcnn import terminal
from frcnn.config.dotted import Config
from frcnn.errors import RunError, UserError, first_line

# In seconds: when a rank says that it waits, and when it gives up.
_TO_START = 10, 5 * 60
_TO_PREPARE = 60, 30 * 60  # which includes reading the dataset
_RANKS_NAMED = 8


@dataclass(frozen=True, kw_only=True)
class Cluster:
    launcher: str
    rank: int
    local_rank: int  # on its node
    node_rank: int
    nodes: int
    ranks_per_node: int
    host: str  # rank 0's
    port: int

    @property
    def size(self) -> int:
        return self.nodes * self.ranks_per_node

    def export(self) -> None:
        """Into torchrun's variables, where PyTorch and Lightning look."""
        place = {"RANK": self.rank, "LOCAL_RANK": self.local_rank, "GROUP_RANK": self.node_rank}
        group = {"WORLD_SIZE": self.size, "MASTER_ADDR": self.host, "MASTER_PORT": self.port}
        os.environ.update({name: str(value) for name, value in (place | group).items()})


def detect_cluster() -> Cluster | None:
    """None for a process that is on its own."""
    if {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"} <= os.environ.keys():
        return _from_torchrun() if _number("WORLD_SIZE") > 1 else None
    return _from_srun() if _srun_tasks() > 1 and not _is_typed_into_srun() else None


def idle_tasks() -> int:
    """The tasks of `srun --pty bash` beside the one with the shell. They never see its commands."""
    return _srun_tasks() - 1 if _srun_tasks() and _is_typed_into_srun() else 0


def lightning_environment() -> ClusterEnvironment:
    """Lightning's own guess differs from ours: it ignores srun in interactive jobs, and obeys it in a batch script."""
    if (cluster := detect_cluster()) is None:
        return LightningEnvironment()
    cluster.export()
    return TorchElasticEnvironment()


def _from_torchrun() -> Cluster:
    rank, size, per_node = _number("RANK"), _number("WORLD_SIZE"), _number("LOCAL_WORLD_SIZE")
    if size % per_node:
        raise UserError(
            f"torchrun started {size} processes, {per_node} of them on this node.\nStart equally many on each node."
        )
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise UserError(
            f"RANK and WORLD_SIZE make this rank {rank} of {size}, but {missing[0]} is not set.\n"
            "Start the ranks with torchrun or, to train alone, unset RANK."
        )
    return Cluster(
        launcher="torchrun",
        rank=rank,
        local_rank=_number("LOCAL_RANK", rank % per_node),
        node_rank=_number("GROUP_RANK", rank // per_node),
        nodes=size // per_node,
        ranks_per_node=per_node,
        host=os.environ["MASTER_ADDR"],
        port=_number("MASTER_PORT"),
    )


def _from_srun() -> Cluster:
    rank, size, nodes = _number("SLURM_PROCID"), _srun_tasks(), _number("SLURM_STEP_NUM_NODES", 1)
    counts = set(re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")))  # as in 3(x2),1
    if size % nodes or len(counts) > 1:
        raise UserError(
            f"srun started {size} tasks on {nodes} nodes, but not equally many on each.\n"
            "Ask for --nodes and --ntasks-per-node."
        )
    # A step may have only some of its job's nodes, and may share them with other steps.
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
    first_host = SLURMEnvironment.resolve_root_node_address(hosts) if hosts and nodes > 1 else "127.0.0.1"
    own_port = 15_000 + (101 * _number("SLURM_JOB_ID") + _number("SLURM_STEP_ID")) % 15_000
    return Cluster(
        launcher="srun",
        rank=rank,
        local_rank=_number("SLURM_LOCALID", rank % (size // nodes)),
        node_rank=_number("SLURM_NODEID", rank // (size // nodes)),
        nodes=nodes,
        ranks_per_node=size // nodes,
        host=os.environ.get("MASTER_ADDR") or first_host,
        port=_number("MASTER_PORT", own_port),
    )


def _srun_tasks() -> int:
    return _number("SLURM_STEP_NUM_TASKS") if "SLURM_PROCID" in os.environ else 0  # sbatch's own shell has no step


def _is_typed_into_srun() -> bool:
    """Whether this command comes from an interactive shell, which gives it a process group of its own.

    The terminal's port does not tell by itself: `srun --pty frcnn` has one, and an srun in that shell inherits it.
    """
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID") > 0:
        return False
    try:
        return os.getpgid(int(os.environ["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, ProcessLookupError):  # a container hides the task
        return True


def _number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.strip().isdecimal():
        raise UserError(f"the environment variable {variable} is '{text}', which is no number.\nCorrect or unset it.")
    return int(text)


@functools.cache  # a sweep's jobs share it, and PyTorch's process group shares its store's server
def join_ranks(cluster: Cluster) -> "Rendezvous":
    return Rendezvous(cluster)


class Rendezvous:
    """How the ranks of torchrun or srun agree before they train. Each makes the same calls, in the same order.

    It polls torch's store, where elastic's `synchronize` would block: deaf to Ctrl-C, and silent on who is missing.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._rounds = itertools.count()
        cluster.export()
        if cluster.rank > 0:
            self._wait(lambda: [] if self._is_listening() else [0], "to start", _TO_START)
        try:
            # As one of 1, since PyTorch would otherwise wait for the others, and in silence.
            patience = timedelta(seconds=_TO_START[1])
            self._store = next(torch.distributed.rendezvous("env://", cluster.rank, 1, timeout=patience))[0]
        except torch.distributed.DistError as error:
            raise RunError(
                f"rank {cluster.rank} cannot meet the others at {cluster.host}:{cluster.port}: {first_line(error)}\n"
                "If that port is taken, set MASTER_PORT to another."
            ) from error
        self._exchange(None, "to start", _TO_START)

    def publish(self, plan: Config) -> None:
        """Rank 0's answer to `receive`, unless it has failed within `planning`."""
        self._exchange({"plan": plan}, "to ask for the plan", _TO_PREPARE)

    def receive(self) -> Config:
        outcomes = self._exchange(None, "to read the data", _TO_PREPARE)
        self._raise_first(outcomes)
        return outcomes[0]["plan"]

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Tells the others of this rank's failure, so that none is left waiting."""
        try:
            yield
        except Exception as failure:
            fault = {"fault": str(failure), "is_input": isinstance(failure, UserError)}
            self._exchange(fault, "to learn of a failure", _TO_PREPARE)
            raise

    @contextmanager
    def getting_ready(self) -> Iterator[None]:
        """The last work before training. It ends when all ranks have done theirs, and fails if one has."""
        with self.planning():
            yield
        self._raise_first(self._exchange(None, "to read the data and the weights", _TO_PREPARE))

    def _raise_first(self, outcomes: list[Any]) -> None:
        for rank, outcome in enumerate(outcomes):
            if outcome and "fault" in outcome:
                why = f": {outcome['fault']}" if self.cluster.rank == 0 else "; its output says why."
                failure = UserError if outcome["is_input"] else RunError
                raise failure(f"rank {self.cluster.rank} stops because rank {rank} could not start{why}")

    def _exchange(self, own: Any, purpose: str, patience: tuple[int, int]) -> list[Any]:
        """Each rank's value, in rank order."""
        cluster, store = self.cluster, self._store
        # torchrun's store outlives a restart of the ranks.
        prefix = f"frcnn/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(self._rounds)}"
        keys = [f"{prefix}/{rank}" for rank in range(cluster.size)]
        absent = list(range(cluster.size))

        def still_absent() -> list[int]:
            absent[:] = [rank for rank in absent if not store.check([keys[rank]])]
            return absent

        try:
            store.set(keys[cluster.rank], json.dumps(own))
            self._wait(still_absent, purpose, patience)
            values = [json.loads(store.get(key)) for key in keys]
            store.set(f"{keys[cluster.rank]}/read", "")
            if cluster.rank == 0:  # under srun the store lives in this process, which may be about to exit
                store.wait([f"{key}/read" for key in keys])
        except torch.distributed.DistError as error:
            raise RunError(
                f"rank {cluster.rank} has lost contact with the others before training began: {first_line(error)}\n"
                "See the output of rank 0."
            ) from None
        return values

    def _wait(self, absent: Callable[[], list[int]], purpose: str, patience: tuple[int, int]) -> None:
        cluster, started, has_spoken = self.cluster, time.monotonic(), False
        who = f"rank {cluster.rank} of {cluster.size}"
        remedy = self._why_absent() if purpose == "to start" else "If storage is that slow, copy the data to the nodes."
        while ranks := absent():
            waited, awaited = time.monotonic() - started, f"{_named(ranks)} {purpose}"
            if waited > patience[1]:
                raise RunError(f"{who} has waited {patience[1] / 60:g} minutes for {awaited}, and gives up.\n{remedy}")
            if waited > patience[0] and not has_spoken:
                notice = f"{who} is waiting for {awaited}, for up to {patience[1] / 60:g} minutes."
                notice += f"\n{remedy}" if purpose == "to start" else ""
                print(terminal.printable(notice), file=sys.stderr, flush=True)  # only rank 0's console speaks
                has_spoken = True
            time.sleep(min(0.02 + waited / 10, 1))

    def _why_absent(self) -> str:
        cluster = self.cluster
        reach = f"and reach {cluster.host}:{cluster.port} (MASTER_ADDR and MASTER_PORT change that)"
        if cluster.launcher == "srun":
            return (
                f"Each of srun's {cluster.size} tasks must run this command, {reach}. "
                "To train in this task alone, put SLURM_STEP_NUM_TASKS=1 before the command."
            )
        return f"Each node must run this command, {reach}."

    def _is_listening(self) -> bool:
        try:
            socket.create_connection((self.cluster.host, self.cluster.port), timeout=5).close()
        except OSError:
            return False
        return True


def _named(ranks: list[int]) -> str:
    return ("ranks " if len(ranks) > 1 else "rank ") + terminal.first_few([*map(str, ranks)], _RANKS_NAMED)
