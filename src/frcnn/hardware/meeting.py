"""How the ranks of torchrun or srun agree before they train. A rank that waits says for whom, and gives up in time."""

import functools
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed

from frcnn import terminal
from frcnn.config.dotted import Config
from frcnn.errors import RunError, UserError, first_line
from frcnn.hardware.cluster import Cluster

# In seconds: when a rank says that it waits, and when it gives up.
_TO_START = 10, 5 * 60
_TO_PREPARE = 60, 30 * 60  # which includes reading the dataset
_RANKS_NAMED = 8


@functools.cache  # a sweep's jobs share it, and PyTorch's process group shares its store's server
def meet(cluster: Cluster) -> "Meeting":
    return Meeting(cluster)


class Meeting:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._rounds = itertools.count()
        os.environ.update(MASTER_ADDR=cluster.host, MASTER_PORT=str(cluster.port))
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
                notice += f"\n{remedy}" * (purpose == "to start")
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
    more = f" and {len(ranks) - _RANKS_NAMED} more" * (len(ranks) > _RANKS_NAMED)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"
