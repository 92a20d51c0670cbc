"""Mistakes that only a GPU would punish, caught on a CPU."""

import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import frcnn
from frcnn.model.rpn import Anchors
from frcnn.ops import matmul

PACKAGE = Path(frcnn.__file__).parent
ON_THE_DEVICE = tuple(str(PACKAGE / folder) for folder in ("model", "ops", "training", "hardware/ranks.py"))
FACTORIES = {
    *(torch.arange, torch.as_tensor, torch.empty, torch.eye, torch.full, torch.linspace, torch.ones),
    *(torch.rand, torch.randint, torch.randn, torch.randperm, torch.tensor, torch.zeros),
}
HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "__bool__", "__int__", "__float__"}


class Watcher(TorchFunctionMode):
    """Notes where our code makes a tensor without saying on which device, and where it reads one back."""

    def __init__(self, folders=ON_THE_DEVICE):
        super().__init__()
        self.folders, self.unplaced, self.reads = folders, set(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, caller = kwargs or {}, sys._getframe(1)
        if caller.f_code.co_filename.startswith(self.folders):
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            if function in FACTORIES and kwargs.get("device") is None:
                self.unplaced.add(place)
            if function.__name__ in HOST_READS:
                self.reads.append(place)
        return function(*args, **kwargs)

    def during(self, start, end):
        return {start: lambda *_: self.__enter__(), end: lambda *_: self.__exit__(None, None, None)}


@pytest.mark.parametrize("settings", [("model.tuned=true", "ema.decay=0.9"), ("model.tuned=false", "optim=sgd")])
def test_every_tensor_is_made_on_a_named_device(new_run, settings):
    watcher = Watcher()
    new_run(*settings, "trainer.max_steps=2", "validation.loss=true").start(
        **watcher.during("on_train_start", "on_train_end")
    )
    assert watcher.reads
    assert watcher.unplaced == set()


def test_a_planted_mistake_is_caught(new_run, monkeypatch):
    def forward(self, *arguments, original=Anchors.forward):
        return [anchors + torch.zeros(4) for anchors in original(self, *arguments)]

    monkeypatch.setattr(Anchors, "forward", forward)
    watcher = Watcher((*ON_THE_DEVICE, __file__))
    new_run("trainer.max_steps=1").start(**watcher.during("on_train_start", "on_train_end"))
    assert [place.startswith(__file__) for place in watcher.unplaced] == [True]


def test_reads_from_the_device_do_not_grow_with_the_batch(new_run, monkeypatch):
    monkeypatch.setattr(matmul, "_INSTRUCTION_SET", "DEFAULT")  # a GPU never takes the kernels for x86
    reads = []
    for batch_size in (2, 6):
        watcher = Watcher()
        run = new_run(f"data.batch_size={batch_size}", "trainer.max_steps=1", "trainer.limit_val_batches=0")
        run.start(**watcher.during("on_train_batch_start", "on_train_batch_end"))
        reads.append(watcher.reads)
    assert reads[0] == reads[1]
    assert sum(any(name in place for name in ("module.py", "losses.py", "ranks.py")) for place in reads[0]) == 1


def test_lightning_can_move_all_of_the_model_and_the_batch(new_run):
    strays, batches = [], []

    def inspect(trainer, batch, _):
        batches.append(move_data_to_device(batch, "meta"))
        for name, module in trainer.lightning_module.named_modules():
            held = {key: value for key, value in vars(module).items() if key not in ("_parameters", "_buffers")}
            strays.extend(name for value in tree_leaves(held) if isinstance(value, torch.Tensor))

    new_run("trainer.max_steps=1", "ema.decay=0.9").start(on_train_batch_start=inspect)
    assert strays == []
    for sample in batches[0]:
        assert sample.image.dtype == torch.uint8
        assert all(tensor.is_meta for tensor in (sample.image, *sample.target))
