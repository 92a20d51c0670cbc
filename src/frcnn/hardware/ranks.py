"""Agreement between the processes of a distributed run. Every rank must make these calls at the same points."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from frcnn.errors import RunError, UserError

T = TypeVar("T")


def is_first() -> bool:
    return not _is_distributed() or dist.get_rank() == 0


def is_one_of_several() -> bool:
    return _is_distributed() and dist.get_world_size() > 1


def gather(value: T) -> list[T]:
    """Each rank's value, in rank order. It is pickled, so this is not for every step."""
    if not _is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def highest(*numbers: int) -> list[int]:
    """Of each number, over all ranks."""
    if not _is_distributed():
        return list(numbers)
    device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else "cpu"
    return _stacked(torch.tensor(numbers, device=device)).amax(0).tolist()


class RankFlags:
    """Numbers that the ranks must agree on. They travel with the losses, so that a step has only one collective."""

    NAMES = ("signal", "out_of_time", "save_is_overdue", "budget_steps", "loader_failed")

    def __init__(self) -> None:
        self._posted = dict.fromkeys(self.NAMES, 0)
        self._carried = torch.zeros(len(self.NAMES), device="cpu")
        self._arrival: torch.cuda.Event | None = None

    def post(self, **numbers: int) -> None:
        """For the next step to carry."""
        self._posted |= numbers

    def agreed(self, *names: str) -> list[int]:
        """The highest of each, over all ranks, that the latest step has carried. A rank on its own needs no step."""
        if not is_one_of_several():
            return [self._posted[name] for name in names]
        if self._arrival is not None:  # a GPU has the step's backward pass and update queued behind this
            self._arrival.synchronize()
        carried = dict(zip(self.NAMES, self._carried.tolist(), strict=True))
        return [int(carried[name]) for name in names]

    def gather_with(self, losses: torch.Tensor) -> torch.Tensor:
        """(ranks, terms) each rank's losses, without a wait for the device."""
        if not is_one_of_several():
            return losses[None]
        posted = torch.tensor(list(self._posted.values()), dtype=torch.float64, device="cpu")
        rows = _stacked(torch.cat([posted.to(losses.device, non_blocking=True), losses.double()]))
        self._carried = rows[:, : len(self.NAMES)].amax(0).to("cpu", non_blocking=rows.is_cuda)
        self._arrival = torch.cuda.current_stream(rows.device).record_event() if rows.is_cuda else None
        return rows[:, len(self.NAMES) :].to(losses.dtype)


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise one rank's explained failure on all of them, so that none is left waiting and the first can report it."""
    failure = None
    try:
        yield
    except (UserError, RunError) as error:
        failure = error
    if highest(int(failure is not None)) == [1]:
        raise next(filter(None, gather(failure)))


def add_gradients_in_rank_order(model: torch.nn.Module | None) -> None:
    """All-reduce adds three or more ranks in an order that follows DDP's buckets, which a resume resets."""
    if isinstance(model, DistributedDataParallel) and dist.get_world_size() > 2:
        model.register_comm_hook(None, _mean_in_rank_order)


def _mean_in_rank_order(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(dist.get_world_size())]

    def mean(gathered: torch.futures.Future[Any]) -> torch.Tensor:
        gathered.wait()  # raises if a rank was lost
        for part in parts[1:]:
            parts[0].add_(part)
        return torch.div(parts[0], len(parts), out=gradients)

    return dist.all_gather(parts, gradients, async_op=True).get_future().then(mean)


def _stacked(own: torch.Tensor) -> torch.Tensor:
    """Each rank's tensor, in rank order."""
    rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, own)
    return torch.stack(rows)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
