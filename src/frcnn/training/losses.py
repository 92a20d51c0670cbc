"""The training losses on their way to the host. They stay on the device until someone needs them."""

from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.data.sampler import Cursor


class Step(NamedTuple):
    """A training batch, over all ranks."""

    number: int  # of the optimiser step that it belongs to, from 1
    start: Cursor
    images: int
    rank_weights: list[float]
    rate: float
    losses: dict[str, float]  # empty until they are read


class UnreadLosses:
    def __init__(self) -> None:
        self._steps: list[tuple[Step, list[str], Tensor]] = []
        self.poison: Tensor | None = None  # on the device: 0, or NaN from the first loss that is not finite

    def add(self, step: Step, names: list[str], by_rank: Tensor) -> None:
        """`by_rank` is (ranks, names)."""
        self._steps.append((step, names, by_rank))
        poison = (by_rank * 0).sum()
        self.poison = poison if self.poison is None else self.poison + poison

    def read(self) -> list[tuple[Step, list[dict[str, float]]]]:
        """Each step with each rank's losses, oldest first, for one wait."""
        steps, self._steps = self._steps, []
        values = iter(torch.cat([by_rank.flatten() for _, _, by_rank in steps]).tolist() if steps else ())
        return [(step, [{name: next(values) for name in names} for _ in step.rank_weights]) for step, names, _ in steps]
