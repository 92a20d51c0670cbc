"""The commands as Python functions."""

import gc
import json
import random
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import frcnn
from frcnn.config.composing import compose_job
from frcnn.runs.checkpoint import read_checkpoint
from tests.cli.test_arguments import job_of
from tests.training.harness import Hooks, differences, interrupt_after, weights_of


def test_a_call_is_the_command(trained_run, tiny, shapes):
    run = frcnn.train({"experiment": "smoke", "data": {"root": shapes}, "trainer": {"accelerator": "cpu"}})
    assert differences(weights_of(run.last), weights_of(trained_run / "checkpoints/last.ckpt")) == []
    assert (run.state, run.metrics) == ("finished", json.loads((trained_run / "metrics.json").read_text()))
    assert run.detector().classes == tuple(run.metrics["per_class"])
    again = frcnn.train({"ckpt_path": "last"})
    assert (again.state, again.folder.resolve(), again.metrics) == (
        "finished earlier",
        run.folder.resolve(),
        run.metrics,
    )


def test_dotted_nested_and_typed_keys_are_the_same():
    typed = job_of("model=resnet18_fpn", "data/augment=none", "optim.lr=0.1", "data.classes={a:b}")
    dotted = {"model": "resnet18_fpn", "data.augment": "none", "+optim.lr": 0.1, "data.classes": {"a": "b"}}
    nested = {"model": "resnet18_fpn", "data": {"augment": "none", "classes": {"a": "b"}}, "optim": {"lr": 0.1}}
    for given in (dotted, nested):
        job = compose_job("train", given)
        assert (job.settings.plain, job.choices, job.overrides) == (
            typed.settings.plain,
            typed.choices,
            typed.overrides,
        )
    assert compose_job("train", {"data.root": "${seed},[a]"}).settings.data.root == "${seed},[a]"


@pytest.mark.parametrize(
    ("function", "settings", "explanation"),
    [
        ("train", {"trainer.max_epoch": 3}, "Did you mean trainer.max_epochs?"),
        ("train", {"optim": {"lr": "fast"}}, "optim.lr must be a number"),
        ("train", {"model": "resnet50fpn"}, "model=resnet50_fpn"),
        ("train", "data.root=a", "must be a mapping"),
        ("train", {"data.root": "nowhere"}, "nowhere"),
        ("evaluate", {"ckpt_path": "best"}, "runs"),
        ("check", {"data.root": "nowhere"}, "nowhere"),
        ("export", {"ckpt_path": "none.ckpt"}, "none.ckpt"),
    ],
)
def test_a_mistake_raises_and_never_exits(tiny, function, settings, explanation):
    with pytest.raises(frcnn.UserError) as refusal:
        getattr(frcnn, function)(settings)
    assert explanation in str(refusal.value)


def test_a_run_does_not_keep_the_weights_of_the_one_before(tiny):
    models, alive = [], []

    def look(trainer):
        models.append(weakref.ref(next(trainer.lightning_module.parameters())))
        alive.append([model() is not None for model in models])

    gc.disable()  # Python would get to it in its own time, which a sweep of large models does not have
    try:
        for _ in range(2):
            frcnn.train(tiny | {"trainer.max_steps": 1}, callbacks=Hooks({"on_train_start": look}))
    finally:
        gc.enable()
    assert alive == [[True], [False, True]]


@pytest.mark.slow
def test_two_threads_get_what_one_call_does(tiny):
    before = signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(frcnn.train, [tiny, tiny | {"data.num_workers": 1}])
    assert first.folder != second.folder
    assert signal.getsignal(signal.SIGINT) == before
    assert differences(weights_of(first.last), weights_of(second.last)) == []


def test_a_thread_can_train_while_the_users_hydra_is_set_up(tiny):
    with hydra.initialize(version_base="1.3"), ThreadPoolExecutor() as threads:
        theirs = GlobalHydra.instance().hydra
        settings = hydra.compose(overrides=["+steps=1", "+frcnn.trainer.max_steps=${steps}"]).frcnn
        keys = {"trainer.limit_val_batches": 0, "trainer": settings.trainer}
        run = threads.submit(frcnn.train, tiny | keys).result()
        assert GlobalHydra.instance().hydra is theirs
    assert (run.best, run.metrics, read_checkpoint(run.last)["global_step"]) == (None, {}, 1)


APP = """
import hydra, frcnn

@hydra.main(config_path=".", config_name="mine", version_base="1.3")
def main(config):
    print("folder", frcnn.train(config.frcnn).folder)

main()
"""


@pytest.mark.slow
def test_inside_a_sweep_of_the_users_own_hydra_app(tiny):
    Path("app.py").write_text(APP)
    Path("mine.yaml").write_text(
        f"n: 1\nfrcnn: {{experiment: smoke, data: {{root: {tiny['data.root']}}}, trainer: {{max_steps: '${{n}}'}}}}"
    )
    done = subprocess.run([sys.executable, "app.py", "-m", "n=1,2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(read_checkpoint(file)["global_step"] for file in Path().glob("runs/*/*/last.ckpt")) == [1, 2]
    assert done.stdout.count("Finished. Validation") == 2  # and not again through the app's logging


def test_an_interrupt_saves_and_is_raised(tiny):
    with pytest.raises(KeyboardInterrupt, match="SIGINT"):
        frcnn.train(tiny, callbacks=interrupt_after(1))
    paused = frcnn.train({"ckpt_path": "last", "trainer.max_time": 0})
    assert (paused.state, read_checkpoint(paused.last)["global_step"]) == ("stopped", 2)


CELL = """
import time, frcnn, lightning

class Waits(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3:
            print("interrupt me", flush=True)
            time.sleep(3)

frcnn.train({settings}, callbacks=[Waits()])
"""


@pytest.mark.slow
def test_in_a_jupyter_kernel_an_interrupt_saves(tiny, one_thread, tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(cwd=str(tmp_path))
    printed = []

    def watch(message):
        printed.append(message["content"].get("text", ""))
        if "interrupt me" in printed[-1]:
            manager.interrupt_kernel()

    def run(cell):
        return client.execute_interactive(cell, output_hook=watch, stop_on_error=False, timeout=300)["content"]

    try:
        reply = run(CELL.format(settings=tiny | {"data.num_workers": 1, "data.root": str(tiny["data.root"])}))
        assert (reply["status"], reply["ename"]) == ("error", "KeyboardInterrupt"), printed
        [file] = tmp_path.glob("runs/*/checkpoints/last.ckpt")
        assert read_checkpoint(file)["global_step"] == 3
        assert "and saved" in "".join(printed)
        assert run("frcnn.train({'optim.lrr': 1})")["ename"] == "UserError"
        assert run("assert frcnn.train({'ckpt_path': 'last'}).state == 'finished'")["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "epoch 2/2" in "".join(printed)
    assert "\r" not in "".join(printed)
    assert differences(weights_of(file), weights_of(frcnn.train(tiny).last)) == []


def test_another_threads_random_numbers_do_not_change_a_run(trained_run, tiny, shapes):
    done = threading.Event()

    def draw():
        while not done.wait(0.0005):
            torch.rand(1), np.random.rand(), random.random()

    with ThreadPoolExecutor() as threads:
        threads.submit(draw)
        try:
            run = frcnn.train(tiny | {"data.root": shapes})
        finally:
            done.set()
    assert differences(weights_of(run.last), weights_of(trained_run / "checkpoints/last.ckpt")) == []


def test_a_run_on_labels_in_memory_needs_nothing_of_the_cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = sorted(tiny.pop("data.root").glob("train/*.jpg"))
    labels = frcnn.Annotations(paths, [[[4, 4, 40, 30]]] * 7, [["cell"]] * 7)
    settings = tiny | {"data.train": labels, "data.val": labels, "trainer.max_steps": 3, "trainer.max_time": 0}
    folder = frcnn.train(settings).folder
    shutil.rmtree(tmp_path / "cache")
    folder = folder.rename("runs/moved")
    assert frcnn.train({"ckpt_path": "last"}).state == "stopped"
    folder = folder.rename("runs/moved again")
    assert frcnn.evaluate({"ckpt_path": "last"})["objects"] == 7
    again = frcnn.train(settings | {"ckpt_path": "auto", "trainer.max_time": None})
    assert (again.folder.resolve(), again.state) == (folder.resolve(), "finished")
