"""What we use of PyTorch, Lightning and Hydra although it is not public. After an upgrade, these say what has moved."""

import argparse
import ast
import inspect
import sys
from collections import OrderedDict
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

import frcnn
from frcnn.config.composing import CONF, composed
from frcnn.config.keys import flatten
from frcnn.data.sampler import Cursor, TrainBatches
from frcnn.training.resume import resume_loops

FOREACH = {  # the other operand, and what 2 becomes
    "_foreach_add_": ([[torch.tensor(4.0)]], 6),
    "_foreach_copy_": ([[torch.tensor(4.0)]], 4),
    "_foreach_div_": ([torch.tensor(4.0)], 0.5),
    "_foreach_lerp": ([[torch.tensor(4.0)], 0.25], 2.5),
    "_foreach_lerp_": ([[torch.tensor(4.0)], 0.25], 2.5),
    "_foreach_mul_": ([torch.tensor(4.0)], 8),
    "_foreach_sub": ([[torch.tensor(4.0)]], -2),
    "_foreach_sub_": ([[torch.tensor(4.0)]], -2),
}
WATCHED = {
    *FOREACH,
    *("_internal", "_batches_that_stepped", "_wandb_init", "_experiment", "_run_id", "_mlflow_client"),
    *("_iterator", "_shutdown_workers", "_linear_pointwise", "_metadata"),
    *("_broadcast_sigterm_tensor", "_check_help"),
}
PYTHONS_OWN = {"_exit", "_replace", "_asdict", "_fields", "_make"}


def test_every_private_name_in_the_source_is_watched_here():
    used, defined = set(), set()
    for file in Path(frcnn.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (defined if is_own else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith("frcnn"):
                used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    private = {name for name in used if name.startswith("_") and not name.startswith("__")}
    assert private - (defined - WATCHED) - PYTHONS_OWN == WATCHED


def test_hydras_loader_composes_what_its_public_function_does():
    groups = ["experiment=smoke", "logger=[csv,wandb]"]
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        public = OmegaConf.to_container(hydra.compose("train", groups), resolve=True)
    assert composed("train", *groups)[0] == public, "config/composing.py relies on hydra._internal"


def test_lightnings_loops_take_the_counters_that_a_resume_makes():
    batches = TrainBatches(np.full((8, 2), 64), batch_size=2, seed=0)
    batches.cursor = Cursor(epoch=3, images=2)
    made, trainer = resume_loops(batches, step=13, validates=False), Trainer(accelerator="cpu", logger=False)
    loop = trainer.fit_loop
    unknown = {key for key, value in flatten(made).items() if value != {}} - flatten(loop.state_dict()).keys()
    assert unknown == set(), "training/resume.py makes counters that Lightning no longer has"
    loop.load_state_dict(made)
    assert (trainer.current_epoch, trainer.global_step, loop.epoch_loop.batch_progress.current.completed) == (3, 13, 1)


def test_lightning_still_has_the_limits_and_the_count_that_we_set():
    loop = Trainer(accelerator="cpu", logger=False, max_epochs=3, max_steps=5).fit_loop
    assert (loop.max_epochs, loop.epoch_loop.max_steps) == (3, 5), "training/callbacks/stopping.py sets these"
    assert "val_check_batch" in inspect.getsource(type(loop.epoch_loop)), "training/callbacks/stopping.py sets it"
    assert loop.epoch_loop._batches_that_stepped == 0, "training/resume.py sets it"


def test_lightning_asks_for_a_sigterm_where_we_stop_it():
    loop = Trainer(accelerator="cpu", logger=False).fit_loop.epoch_loop
    source = inspect.getsource(loop.advance)
    asks_otherwise = "distributed" in source and "self._broadcast_sigterm_tensor()" not in source
    assert not asks_otherwise, "training/callbacks/collectives.py replaces that method"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier versions do not check a help")
def test_argparse_checks_a_help_where_we_stop_it():
    parser = argparse.ArgumentParser
    assert "self._check_help(" in inspect.getsource(parser.add_argument), "commands/hydra_app/app.py replaces it"
    assert "_check_help" not in vars(parser), "commands/hydra_app/app.py counts on its being inherited"


@pytest.mark.parametrize(
    ("logger", "name"),
    [
        (WandbLogger, "_wandb_init"),
        (WandbLogger, "_experiment"),
        (MLFlowLogger, "_run_id"),
        (MLFlowLogger, "_mlflow_client"),
    ],
)
def test_the_loggers_keep_a_runs_id_where_we_put_it(logger, name):
    """The slow tests of test_loggers.py show that it has its effect."""
    assert f"self.{name}" in inspect.getsource(logger.experiment.fget), "training/loggers.py resumes through it"


def test_a_wandb_logger_shows_that_it_has_no_run_yet():
    pytest.importorskip("wandb")
    assert WandbLogger(offline=True)._experiment is None, "hardware/launch.py copies such a logger as it is"


def test_a_loaders_workers_can_be_ended():
    loader = DataLoader([0], num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert loader._iterator is iterator, "data/loader.py closes the workers through it"
    iterator._shutdown_workers()
    assert not any(worker.is_alive() for worker in iterator._workers)


@pytest.mark.parametrize("name", FOREACH)
def test_a_fused_operation_is_the_plain_one(name):
    (operands, expected), tensors = FOREACH[name], [torch.full((2,), 2.0)]
    results = getattr(torch, name)(tensors, *operands)
    (result,) = tensors if name.endswith("_") else results
    assert result.tolist() == [expected] * 2, "training/ema.py and muon.py rely on it"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_product_is_a_linear_layer():
    left, right, bias, residual = torch.rand(3, 4), torch.rand(5, 4), torch.rand(5), torch.rand(3, 5)
    expected, product = torch.nn.functional.linear(left, right, bias), torch.ops.mkldnn._linear_pointwise
    torch.testing.assert_close(product(left, right, bias, "none", [], ""), expected, msg="ops/matmul.py relies on it")
    torch.testing.assert_close(product.binary(left, residual, right, bias, "add"), expected + residual)


def test_a_state_dicts_metadata_is_saved_and_passed_over(tmp_path):
    layer = torch.nn.Linear(1, 1)
    weights = OrderedDict(layer.state_dict())
    weights._metadata = {"mark": {}}
    torch.save(weights, tmp_path / "weights.pth")
    loaded = torch.load(tmp_path / "weights.pth", weights_only=True)
    layer.load_state_dict(loaded)
    assert loaded._metadata == {"mark": {}}, "export/stock_torchvision.py marks our exports there"
