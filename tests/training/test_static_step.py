"""Training with trainer.static_shapes: on a CPU, and on a GPU of fake tensors."""

import copy
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch._subclasses.fake_tensor import FakeTensorMode

import frcnn
from frcnn.data.padded import PaddedBatch
from frcnn.data.sampler import Cursor
from frcnn.model.padding import Buckets
from frcnn.training.losses import UnreadLosses
from tests.operations import FusedUpdatesSkipped, backward_without_a_driver, on_fake_gpu, watched
from tests.training.harness import (
    SMALL_BACKBONE,
    Hooks,
    Run,
    after_each_batch,
    as_keys,
    differences,
    process,
    slow,
    stop_after,
)

STATIC = ("trainer.static_shapes=true", "ema.decay=0.9")
MIXED = ("data.augment.mosaic=0.5", "data.augment.min_sizes=[32,64]")


def own_fit(data, *settings, hooks=None, **options):
    """Under a stock Trainer: one epoch of 7 batches."""
    module = frcnn.DetectorModule(as_keys(["experiment=smoke", "cache.max_gb=0", *settings]))
    quiet = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "logger": False,
        "enable_checkpointing": False,
    }
    options = {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0} | quiet | options
    trainer = Trainer(callbacks=[Hooks(hooks or {})], **options)
    trainer.fit(module, datamodule=frcnn.DetectionDataModule(data, num_workers=0, batch_size=1))
    return module


@pytest.fixture(scope="module")
def recipe(tiny_vit):
    return *tiny_vit, *STATIC, *MIXED, "trainer.accumulate_grad_batches=2", "trainer.limit_val_batches=1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, seven_images, recipe):
    run = Run(tmp_path_factory.mktemp("static") / "run", seven_images, *recipe)
    run.start()
    return run


def test_resume_is_exact_whenever_losses_are_read_and_without_the_cache(unbroken, new_run, recipe):
    run = new_run(*recipe)
    run.start(**stop_after(1))
    run.resume("cache.max_gb=0", "trainer.log_every_n_steps=1")
    assert differences(run.outcome(), unbroken.outcome()) == []
    assert unbroken.curve("train/loss") == {4: run.curve("train/loss")[4]}


@pytest.mark.slow
def test_a_run_moves_between_static_and_dynamic_steps(new_run, tiny_vit):
    run, rates = new_run(*tiny_vit, "ema.decay=0.9", "trainer.max_steps=3", "trainer.limit_val_batches=0"), []
    hooks = {"on_before_optimizer_step": lambda _, optimizer: rates.append(optimizer.param_groups[0]["lr"])}
    run.start(**stop_after(1), **hooks)
    run.resume("trainer.static_shapes=true", **stop_after(2), **hooks)
    run.resume("trainer.static_shapes=false", **hooks)
    assert [type(rate) for rate in rates] == [float, torch.Tensor, float]
    assert run.checkpoint()["frcnn"]["finished"]


def test_losses_are_read_only_to_be_shown_and_all_count(seven_images):
    reads, read = [], UnreadLosses.read
    with mock.patch.object(UnreadLosses, "read", lambda self: reads.append(read(self)) or reads[-1]):
        module = own_fit(seven_images, SMALL_BACKBONE, *STATIC, log_every_n_steps=5)
    assert [[step.number for step, _ in steps] for steps in reads if steps] == [[1], [2, 3, 4, 5], [6, 7]]
    assert module.state.losses == (sum(sum(terms.values()) for terms in module.recent_losses), 7)


def test_the_last_step_is_logged_within_an_epoch(new_run):
    run = new_run(*STATIC, "trainer.max_steps=3", "trainer.limit_val_batches=0")
    run.start()
    assert list(run.curve("train/loss")) == [3]


def float16():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))]


@pytest.mark.parametrize(
    ("optim", "scaled"), [("muon", False), slow("sgd", False), ("muon", True), slow("adamw", True)]
)
def test_a_loss_that_is_not_finite_changes_nothing_and_names_its_image(seven_images, optim, scaled):
    seen = {}

    def state(trainer):
        module = trainer.lightning_module
        moments = trainer.optimizers[0].state_dict()["state"]
        return {"weights": dict(module.model.named_parameters()), "average": module.average.state_dict(), **moments}

    def poison(trainer, batch, _):
        norm = next(each for each in trainer.lightning_module.model.modules() if isinstance(each, torch.nn.BatchNorm2d))
        if trainer.global_step == 2:
            seen.update(trainer=trainer, state=copy.deepcopy(state(trainer)), image=batch[0].index)
            seen["hook"] = norm.register_forward_hook(lambda _, __, output: output * torch.nan)
        elif "hook" in seen:
            seen["hook"].remove()

    options = {"hooks": {"on_train_batch_start": poison}, "plugins": float16() if scaled else None}
    with pytest.raises(frcnn.UserError, match="diverged at step 3: the loss") as error:
        own_fit(seven_images, SMALL_BACKBONE, f"optim={optim}", *STATIC, log_every_n_steps=5, **options)
    trainer = seen["trainer"]
    assert trainer.global_step == 4, "two steps were skipped before the loss was read"
    assert f"Images: {trainer.datamodule.train.path(seen['image'])}\n" in str(error.value)
    assert differences(state(trainer), seen["state"]) == []


def test_a_save_reads_the_losses_first(new_run):
    def poison(trainer, *_):
        if trainer.global_step == 2:
            trainer.lightning_module.model.roi_heads.box_predictor.cls_score.bias.data[0] = torch.nan

    run = new_run(*STATIC, "checkpoint.every_n_steps=1")
    assert "step 3: the loss (loss_classifier = nan)" in run.start(status=2, on_train_batch_start=poison)
    assert run.checkpoint()["global_step"] == 2


def test_float16s_gradients_are_unscaled_before_they_are_clipped(seven_images):
    norms = []

    def measure(_, optimizer):
        norms.append(
            float(torch.nn.utils.get_total_norm([p.grad for g in optimizer.param_groups for p in g["params"]]))
        )

    for plugins in (None, float16()):
        hooks = {"on_before_optimizer_step": measure}
        own_fit(seven_images, SMALL_BACKBONE, *STATIC, hooks=hooks, plugins=plugins, max_steps=1)
    assert norms[1] == pytest.approx(norms[0], rel=0.3)


def test_a_padded_batch_reads_like_its_samples(seven_images, tiny_vit):
    batches = []
    own_fit(
        seven_images, *tiny_vit, hooks={"on_train_batch_start": lambda _, batch, __: batches.append(batch)}, max_steps=3
    )
    first, second, third = (batch[0] for batch in batches)
    samples = [first._replace(image=first.image[:, :20], pieces=first.pieces + second.pieces), third]
    padded = PaddedBatch.of(samples, Buckets(64, 96, 32))
    torch.testing.assert_close(
        [list(padded), padded[-1], padded[:1]], [samples, samples[-1], samples[:1]], rtol=0, atol=0
    )


@pytest.mark.slow
def test_the_loader_pads_and_the_progress_line_shows_the_mean_of_what_was_read(new_run):
    run, batches = new_run(*STATIC, "trainer.max_steps=3", "trainer.limit_val_batches=0", "data.num_workers=1"), []
    output = run.start(on_train_batch_start=lambda _, batch, __: batches.append(type(batch)))
    total, count = run.checkpoint()["frcnn"]["losses"]
    assert batches == [PaddedBatch] * 3
    assert f"step 3  loss {total / count:.3f}" in output


def fake_gpu_step(fitted, images, precision):
    """The operations of a later step, from its batch's copy to the average, through the module's own hooks."""
    device, trainer, loader = torch.device("cuda:0"), fitted.trainer, fitted.data.train_dataloader()
    fitted.data.batches.cursor = Cursor()
    samples = [sample for batch in loader for sample in batch] * images
    batch = PaddedBatch.of(samples[:images], fitted.buckets)
    fitted._generator, fitted._unread = None, UnreadLosses()
    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False))
        stack.enter_context(mock.patch("torch.cuda.is_bf16_supported", lambda *_: True))
        plugin = Precision() if precision == "32-true" else MixedPrecision(precision, "cuda")
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(FusedUpdatesSkipped())
        module = on_fake_gpu(fitted, batches=fitted._batches)
        module._device, module._trainer, module._seed = device, trainer, lambda *_: None  # a generator needs a driver
        optimizer = module.configure_optimizers()
        for name, value in {
            "_optimizers": [optimizer],
            "_precision_plugin": plugin,
            "_lightning_module": module,
        }.items():
            stack.enter_context(mock.patch.object(trainer.strategy, name, value))

        def closure():
            with plugin.train_step_context():
                loss = module.training_step(batch.to(device))
            optimizer.zero_grad()
            backward_without_a_driver(plugin.pre_backward(loss, module))
            return loss

        for _ in range(2):
            module._averaged_step = 0
            with watched() as operations:
                module.on_train_batch_start(batch, 0)
                module.optimizer_step(
                    0, 0, LightningOptimizer._to_lightning_optimizer(optimizer, trainer.strategy), closure
                )
                module.on_train_batch_end(None, batch, 0)
    return operations


@pytest.mark.parametrize(
    ("design", "precision"),
    [
        ("default", "16-mixed"),
        slow("default", "bf16-mixed"),
        slow("default", "32-true"),
        slow("resnet50_fpn_v2", "bf16-mixed"),
        slow("resnet50_fpn", "16-mixed"),
    ],
)
def test_the_whole_step_runs_on_a_fake_gpu_without_a_wait(seven_images, tiny_vit, design, precision):
    levels = "model.strides=[4,8,16,32]", "model.anchor_sizes=[[8],[16],[32],[48],[64]]"
    model = tiny_vit if design == "default" else (f"model={design}", "optim=sgd", *levels)
    operations = fake_gpu_step(own_fit(seven_images, *model, *STATIC, max_steps=1), 2, precision)
    assert operations.waits == []
    assert {"aten.convolution_backward.default", "aten._foreach_add_.List"} <= {name for name, *_ in operations.shapes}


@pytest.mark.slow
def test_a_gpu_is_spared_the_kernels_that_fail_in_some_versions(seven_images, tiny_vit):
    levels = "model.strides=[8,16,32]", "model.anchor_sizes=[[8],[16],[32],[48]]"
    fitted = own_fit(seven_images, *tiny_vit, *levels, *STATIC, max_steps=1)
    with mock.patch("torch.nn.functional.avg_pool2d", wraps=torch.nn.functional.avg_pool2d) as pool:
        operations = fake_gpu_step(fitted, 2, "bf16-mixed")
    assert {call.args[0].is_contiguous() for call in pool.call_args_list} == {True}
    assert [name for name, *_ in operations.shapes if name.startswith("aten.prod")] == []


@pytest.mark.slow
def test_a_gpus_operations_do_not_grow_with_the_batch(seven_images, tiny_vit):
    fitted = own_fit(seven_images, *tiny_vit, *STATIC, max_steps=1)
    small, large = (len(fake_gpu_step(fitted, images, "bf16-mixed").shapes) for images in (4, 16))
    assert large <= small + 5  # a norm's scale goes on its filter or on its output, whichever is smaller


@pytest.mark.slow
def test_resume_is_exact_on_two_ranks(new_run, recipe, tmp_path):
    unbroken, run = (new_run(*recipe, "trainer.devices=2", "data.num_workers=1") for _ in range(2))
    prelude = after_each_batch("if step == 1 and rank == 1: signal.raise_signal(signal.SIGTERM)")
    for arguments, first, status in [
        (unbroken.start_arguments, "", 0),
        (run.start_arguments, prelude, 143),
        (run.resume_arguments, "", 0),
    ]:
        with process(tmp_path, *arguments, prelude=first) as training:
            training.finish(status)
    assert differences(run.outcome(), unbroken.outcome()) == []


@pytest.mark.slow
def test_one_ranks_loss_that_is_not_finite_stops_all(new_run, tmp_path):
    fault = "module.model.rpn.head.cls_logits.bias.data.fill_(float('inf'))"
    prelude = after_each_batch(f"if step == 1 and rank == 1: {fault}")
    with process(tmp_path, *new_run(*STATIC, "trainer.devices=2").start_arguments, prelude=prelude) as training:
        assert "diverged at step 2: the loss (loss_objectness" in training.finish(2)
