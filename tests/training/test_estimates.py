"""The memory that a GPU's recipe counts on, against that of a step on fake tensors."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from frcnn.config.composing import compose_job
from frcnn.inference.pipeline import build_model
from frcnn.model.padding import Buckets
from frcnn.model.structures import Piece, Target
from frcnn.ops import matmul
from frcnn.training.estimates import step_bytes

pytestmark = pytest.mark.slow

LARGEST = {  # that the labels can ask for
    "experiment": "accurate",
    "data.tile": None,
    "model.vit.cell": 16,
    "model.strides": [8, 16, 32],
    "model.anchor_sizes": [[16, 24], [32, 64], [96, 160], [256, 416]],
    "model.anchor_ratios": [0.125, 0.25, 0.5, 1, 2, 4, 8],
    "model.max_detections": 100,
}
COPIES = 4  # of a weight that learns: its average, its gradient and two moments


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize(("size", "count"), [((224, 224), 16), ((640, 700), 16), ((1280, 1280), 2)])
def test_the_estimate_is_a_close_upper_bound(monkeypatch, size, count):
    monkeypatch.setattr(matmul, "_INSTRUCTION_SET", "DEFAULT")  # a GPU never takes the kernels for x86
    settings = compose_job("train", LARGEST | {"model.min_size": size[0], "model.max_size": 2 * size[0]}).settings
    model = build_model(settings.model, 80, load_pretrained=False)
    image, box = torch.zeros(3, *size, dtype=torch.uint8), torch.tensor([[0.0, 0, 32, 32]])
    target = Target(box, torch.zeros(1, dtype=torch.int64), box[:0])
    buckets = Buckets(size[0], 2 * size[0], model.preprocess.multiple)
    batch = buckets.padded([image] * count, [target] * count, [[Piece.whole(image)]] * count)
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    with FakeTensorMode(allow_non_fake_inputs=True), PeakBytes() as step:
        torch.autograd.grad(sum(model.losses(batch).values()), learning)
    state = sum(weight.nbytes for weight in [*model.parameters(), *COPIES * learning])
    measured = state + step.peak + 2 * batch.images.pixels.nbytes
    assert measured <= step_bytes(settings, SimpleNamespace(sizes=np.array([size])), count) <= 1.3 * measured
