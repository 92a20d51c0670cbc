import itertools
import math
import re

import pytest
import torch

from tests.training.harness import process, recording, stop_after

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("optim", ["sgd", "adamw"])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_training(new_run, precision, optim):
    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    run = new_run(f"optim={optim}", "trainer.max_epochs=8", "ema.decay=0.9", "validation.loss=true")
    output = run.start("trainer.accelerator=cuda", f"trainer.precision={precision}", "data.num_workers=2")
    assert "weights on cuda:0, first batch on cuda:0" in output
    losses = [entry["loss"] for entry in run.checkpoint()["frcnn"]["history"]]
    assert all(map(math.isfinite, losses))
    assert losses[-1] < losses[0]


def test_batches_arrive_pinned_as_uint8(new_run):
    images = []

    def look(trainer):
        images.extend(sample.image for sample in next(iter(trainer.train_dataloader)))

    new_run("trainer.max_steps=1").start("trainer.accelerator=cuda", "data.num_workers=0", on_train_start=look)
    assert [(image.is_pinned(), image.dtype) for image in images] == [(True, torch.uint8)] * 2


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "auto"])
@pytest.mark.parametrize("with_transformer", [False, True])
def test_a_step_that_is_not_logged_never_waits(new_run, tiny_vit, precision, with_transformer):
    """From the start of the third batch to that of the sixth, so with loading, the optimiser and the average."""
    modes = []

    def switch(trainer, batch, index):
        torch.cuda.set_sync_debug_mode("error" if 2 <= index < 5 else "default")
        modes.append(torch.cuda.get_sync_debug_mode())

    run = new_run(*tiny_vit * with_transformer, "data.batch_size=1", "trainer.max_steps=6", "ema.decay=0.9")
    try:
        run.start("trainer.accelerator=cuda", f"trainer.precision={precision}", on_train_batch_start=switch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert modes == [0, 0, 2, 2, 2, 0]


def test_a_default_step_is_mixed_with_tf32_and_channels_last(new_run):
    seen, before = [], torch.backends.cuda.matmul.fp32_precision

    def look(trainer, _):
        filters = [each for each in trainer.lightning_module.parameters() if each.ndim == 4]
        is_channels_last = all(each.is_contiguous(memory_format=torch.channels_last) for each in filters)
        seen.append((trainer.precision, torch.backends.cuda.matmul.allow_tf32, is_channels_last))

    new_run("trainer.max_steps=1").start("trainer.accelerator=cuda", on_before_backward=look)
    precision = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    assert seen == [(precision, True, True)]
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_the_default_design_moves_to_the_cpu_and_back(new_run, tiny_vit):
    run, keys = new_run(*tiny_vit, "ema.decay=0.9"), []
    outputs = [
        run.start("trainer.accelerator=cuda", **stop_after(2), **recording(keys)),
        run.resume("trainer.accelerator=cpu", **stop_after(5), **recording(keys)),
        run.resume("trainer.accelerator=cuda", **recording(keys)),
    ]
    precisions = [re.search(r"precision \w+-(\w+)", output)[1] for output in outputs]
    assert precisions == ["mixed", "true", "mixed"]
    assert sorted(keys) == [(epoch, index) for epoch in range(2) for index in range(7)]
    assert run.checkpoint()["frcnn"]["finished"]


def test_a_loss_that_is_not_finite_is_named_and_not_saved(new_run):
    def spoil(trainer, batch, index):
        if index == 1:
            trainer.lightning_module.model.roi_heads.box_predictor.cls_score.bias.data.fill_(math.nan)

    run = new_run()
    assert "diverged at step 2" in run.start("trainer.accelerator=cuda", status=2, on_train_batch_start=spoil)
    assert not run.file().exists()


@pytest.mark.parametrize("optim", ["sgd", "adamw"])
@pytest.mark.parametrize(("first", "then"), list(itertools.product(["cpu", "cuda"], repeat=2)))
def test_resume_in_every_direction(new_run, first, then, optim):
    run, keys, restored = new_run(f"optim={optim}"), [], []
    run.start(f"trainer.accelerator={first}", **stop_after(3), **recording(keys))
    saved = run.checkpoint()["optimizer_states"][0]["state"]

    def look(trainer):
        (optimizer,) = trainer.optimizers
        for parameter, state in optimizer.state.items():
            moments = [value for name, value in state.items() if name != "step"]
            assert {(value.device, value.stride()) for value in moments} == {(parameter.device, parameter.stride())}
            assert parameter.device.type == then
        restored.append(optimizer.state_dict()["state"])
        torch.testing.assert_close(restored[0], saved, rtol=0, atol=0, check_device=False)

    run.resume(f"trainer.accelerator={then}", on_train_start=look, **recording(keys))
    assert restored
    assert sorted(keys) == [(epoch, index) for epoch in range(2) for index in range(7)]


def test_out_of_memory(new_run):
    def allocate(*_):
        torch.empty(2**42, dtype=torch.uint8, device="cuda")

    assert "out of memory on the GPU" in new_run().start(
        "trainer.accelerator=cuda", status=1, on_before_backward=allocate
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(new_run, tmp_path):
    run = new_run("trainer.accelerator=cuda", "trainer.devices=2")
    with process(tmp_path, *run.start_arguments) as training:
        training.finish()
    assert run.outcome()["metrics"]["images"] == 5
