"""The training losses on their way to the host, and the error for one that is not finite."""

from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.config.settings import TrainSettings
from frcnn.data.sampler import Cursor
from frcnn.errors import UserError
from frcnn.training.datamodule import DetectionDataModule


class Step(NamedTuple):
    """A training batch, over all ranks."""

    number: int  # of the optimiser step that it belongs to, from 1
    start: Cursor
    images: int
    rank_weights: list[float]
    rate: float
    losses: dict[str, float]  # empty until they are read


class UnreadLosses:
    """They stay on the device until someone needs them."""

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


def mean_over_ranks(by_rank: list[dict[str, float]], weights: list[float]) -> dict[str, float]:
    pairs = list(zip(by_rank, weights, strict=True))
    return {name: sum(terms[name] * weight for terms, weight in pairs) / len(pairs) for name in by_rank[0]}


def divergence(
    step: Step, what: str, data: DetectionDataModule, settings: TrainSettings, rank: int | None = None
) -> UserError:
    """For a step, or one rank's share of it, after which `what` is not finite."""
    batches = data.batches
    indices = next(batches.batches_from(step.start))
    own = indices if rank is None else batches.share(indices, rank)
    files = [str(data.train.path(batches.picture(index))) for index in own]
    half = ", or trainer.precision=32-true" if data.trainer and data.trainer.precision.startswith("16") else ""
    return UserError(
        f"training diverged at step {step.number}: {what} not finite "
        f"(learning rate {step.rate:.3g}). Nothing from this step was saved.\n"
        f"Images: {', '.join(files)}\n"
        f"Try a lower optim.lr (now {settings.optim.lr:g}) or more optim.warmup_steps{half}. "
        "`frcnn check` audits the labels."
    )
