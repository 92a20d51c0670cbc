"""DDP on CPU ranks: what happens inside `fit`."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchvision

from frcnn.datasets.demo import write_shapes
from tests.training.harness import after_each_batch, differences, process, recording, stop_after

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="watches processes through /proc")


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_resume_is_exact(new_run, seven_images, tmp_path, ranks):
    """Only one image has objects and the last batch has one image, so ranks get empty images, or none."""
    data = shutil.copytree(seven_images, tmp_path / "data")
    file = data / "train" / "_annotations.coco.json"
    labels = json.loads(file.read_text())
    file.write_text(
        json.dumps(labels | {"annotations": [box for box in labels["annotations"] if box["image_id"] == 1]})
    )
    settings = (f"trainer.devices={ranks}", f"data.batch_size={ranks}", "ema.decay=0.9", "data.num_workers=1")
    unbroken, run = new_run(*settings, "trainer.accumulate_grad_batches=2", data=data), new_run()

    # One pass gives both: the unbroken run, and the folder that a kill after its first step would leave.
    copy = f"import shutil; shutil.copytree({str(unbroken.folder)!r}, {str(run.folder)!r})"
    prelude = after_each_batch(f"if step == 2 and rank == 0 and not os.path.exists({str(run.folder)!r}): {copy}")
    with process(tmp_path, *unbroken.start_arguments, "checkpoint.every_n_steps=1", prelude=prelude) as training:
        output = training.finish()
    assert f"each of {ranks} ranks" in output
    assert "Warning" not in output
    assert run.checkpoint()["global_step"] == 1
    with process(tmp_path, *run.resume_arguments) as training:
        training.finish()
    assert differences(run.outcome(), unbroken.outcome()) == []


def test_a_step_pickles_nothing_between_ranks(new_run):
    """One rank under DDP makes the same calls as many."""
    run, counts = new_run("trainer.strategy=ddp", "trainer.max_steps=3", "trainer.limit_val_batches=0"), []
    gather = mock.Mock(wraps=torch.distributed.all_gather_object)
    with mock.patch.dict(os.environ), mock.patch("torch.distributed.all_gather_object", gather):
        try:
            run.start(on_train_batch_start=lambda *_: counts.append(gather.call_count))
        finally:
            torch.distributed.destroy_process_group()
    assert counts == [counts[0]] * 3


@pytest.mark.slow
def test_device_count_changes_mid_epoch(new_run, tmp_path):
    run, keys, log = new_run(), [], tmp_path / "seen"
    run.start(**stop_after(1), **recording(keys))
    prelude = after_each_batch(
        f"with open({str(log)!r}, 'a') as seen: print(step, rank, batch[0].index, file=seen)",
        "if step == 5 and rank == 1: signal.raise_signal(signal.SIGTERM)",
    )
    with process(tmp_path, *run.resume_arguments, "trainer.devices=2", prelude=prelude) as training:
        assert "Stopped by SIGTERM at epoch 2, step 6" in training.finish(143)  # which has told rank 0 of it
    seen = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
    keys += [((step - 1) // 4, index) for step, rank, index in seen if (step, rank) != (4, 1)]  # a stand-in
    run.resume("trainer.devices=1", **recording(keys))
    assert sorted(keys) == [(epoch, index) for epoch in range(2) for index in range(7)]


@pytest.mark.slow
def test_scores_are_the_same_on_any_number_of_ranks(new_run, one_thread, tmp_path):
    source = new_run("data.batch_size=6", "validation.loss=true")
    source.start(**stop_after(4))  # all that is left is the final validation
    validations = []
    for ranks in (1, 2, 3):
        run = new_run()
        shutil.copytree(source.folder, run.folder, ignore=shutil.ignore_patterns("best.ckpt"))
        with process(tmp_path, *run.resume_arguments, f"trainer.devices={ranks}") as training:
            training.finish()
        validations.append(run.outcome())
    assert torch.unique(validations[0]["best"]["validation"]["results"]["images"]).tolist() == [0, 1, 2, 3, 4]
    assert differences(validations[1], validations[0]) == differences(validations[2], validations[0]) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("module.model.rpn.head.cls_logits.bias.data.fill_(float('inf'))", 2, "loss_objectness"),
        ("module.data.train.paths[:] = b'gone.jpg'", 2, "gone.jpg"),
        ("bytearray(2**60)", 1, "out of memory"),
        ("signal.raise_signal(signal.SIGKILL)", 1, "rank 1"),
    ],
)
def test_failing_rank_ends_them_all(new_run, tmp_path, fault, status, message):
    prelude = after_each_batch(f"if step == 1 and rank == 1: {fault}")
    with process(tmp_path, *new_run("trainer.devices=2").start_arguments, prelude=prelude) as training:
        output = training.finish(status)
    assert message in output
    assert "Traceback" not in output


COUNT_COLLECTIVES = """
import torch.distributed as dist
calls = []
def counted(name, function):
    return lambda *arguments, **options: calls.append(name) or function(*arguments, **options)
for name in ("all_gather", "all_gather_object", "all_reduce", "barrier", "broadcast", "broadcast_object_list",
             "_broadcast_coalesced"):
    setattr(dist, name, counted(name, getattr(dist, name)))
"""


@pytest.mark.slow
def test_a_step_has_one_collective_beside_the_gradients(new_run, tiny_vit, tmp_path):
    """With the default's design, in which no batch norm learns."""
    write_shapes(tmp_path / "data", counts={"train": 20, "val": 2})
    lines = "if rank == 0: print('step', step, 'made', calls)", "calls.clear()"
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet18.pth")
    model = (*tiny_vit, f"model.pretrained={tmp_path / 'resnet18.pth'}")
    run = new_run(*model, "trainer.devices=2", "trainer.budget=20m", "trainer.max_epochs=null", data=tmp_path / "data")
    prelude = COUNT_COLLECTIVES + after_each_batch(*lines, "if step == 7: signal.raise_signal(signal.SIGTERM)")
    with process(tmp_path, *run.start_arguments, prelude=prelude) as training:
        output = training.finish(143)
    assert all(f"step {step} made ['all_gather']" in output for step in range(2, 9)), output
    assert run.checkpoint()["frcnn"]["config"]["trainer"]["max_steps"] > 8, "the budget's choice has been agreed on"
