"""A training batch for the static step: a few padded tensors, however many images it has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from frcnn.data.samples import Sample
from frcnn.model.padding import Buckets, StaticInputs
from frcnn.model.structures import Piece, Size, Target


class _Outline(NamedTuple):
    """What it takes to cut a sample out of the padded tensors."""

    in_catalog: int
    original_size: Size
    objects: int
    ignored: int
    pieces: int


@dataclass
class PaddedBatch:
    """It reads like the list of its samples, whose tensors are views of `inputs`.

    Not a `Sequence`, which PyTorch and Lightning would take apart to pin and move it.
    """

    inputs: StaticInputs
    outlines: list[_Outline]

    @classmethod
    def of(cls, samples: Sequence[Sample], buckets: Buckets) -> Self:
        images, targets = [sample.image for sample in samples], [sample.target for sample in samples]
        outlines = [
            _Outline(each.index, each.original_size, len(each.target.boxes), len(each.target.ignore), len(each.pieces))
            for each in samples
        ]
        return cls(buckets.padded(images, targets, [sample.pieces for sample in samples]), outlines)

    def __len__(self) -> int:
        return len(self.outlines)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._sample, range(len(self)))

    def __getitem__(self, rows: int | slice) -> Any:
        chosen = range(len(self))[rows]
        return self._sample(chosen) if isinstance(chosen, int) else [*map(self._sample, chosen)]

    def pin_memory(self) -> Self:
        return self._with_each_tensor(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        return self._with_each_tensor(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def _with_each_tensor(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, inputs=apply_to_collection(self.inputs, Tensor, change))

    def _sample(self, row: int) -> Sample:
        (images, truth, pieces), own = self.inputs, self.outlines[row]
        boxes, labels = truth.boxes[row, : own.objects], truth.labels[row, : own.objects]
        target = Target(boxes, labels, truth.ignore[row, : own.ignored])
        sample = Sample(own.in_catalog, images.unpadded(row), target, own.original_size)
        if pieces is None:
            return sample
        first = sum(earlier.pieces for earlier in self.outlines[:row])
        pictures = (pieces.pictures.unpadded(first + slot) for slot in range(own.pieces))
        return sample._replace(pieces=tuple(map(Piece, pictures, pieces.matrices[row], pieces.regions[row])))
