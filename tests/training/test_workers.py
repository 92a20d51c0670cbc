"""Loader workers inside a real run."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from frcnn.datasets.demo import write_shapes
from tests.training.harness import differences, process

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="watches processes through /proc")


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert multiprocessing.active_children() == []


def test_report_c_21_and_4_images_with_workers_do_not_hang(new_run, tmp_path):
    write_shapes(tmp_path / "data", counts={"train": 21, "val": 4})
    run = new_run("data.batch_size=4", "optim=adamw", "data.num_workers=2", data=tmp_path / "data")
    assert "2 loader workers" in run.start("data.worker_timeout=60")
    assert [entry["step"] for entry in run.checkpoint()["frcnn"]["history"]] == [6, 12]
    assert run.outcome()["metrics"]["images"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_the_same_run(new_run, one_thread, tmp_path, method):
    forked, run = new_run("data.num_workers=2"), new_run("data.num_workers=1")
    forked.start()
    prelude = f"import multiprocessing; multiprocessing.set_start_method({method!r})"
    with process(tmp_path, *run.start_arguments, prelude=prelude) as training:
        assert "Warning" not in training.finish()
    assert differences(run.outcome(), forked.outcome()) == []


def test_workers_are_the_runs_own_children_where_python_prefers_a_fork_server(new_run, monkeypatch):
    """Or they would not die with it."""
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: "forkserver")
    parents = []

    def note(*_):
        parents.extend(psutil.Process(child.pid).ppid() for child in multiprocessing.active_children())

    new_run("data.num_workers=1", "trainer.max_steps=1", "trainer.limit_val_batches=0").start(on_train_batch_end=note)
    assert parents == [os.getpid()]


@pytest.mark.parametrize(
    ("number", "hook", "message"),
    [
        pytest.param(signal.SIGSTOP, "on_train_batch_end", "no training batch came for 2 s", id="stuck"),
        pytest.param(signal.SIGKILL, "on_validation_batch_end", "killed by signal 9 during validation", id="killed"),
    ],
)
def test_broken_worker_ends_the_run_with_its_work_saved(new_run, number, hook, message):
    run, steps = new_run("data.num_workers=1", "data.batch_size=1", "data.worker_timeout=2"), []

    def break_newest_worker(trainer, *_):
        steps.append(trainer.global_step)
        if len(steps) == 1:
            os.kill(
                max(multiprocessing.active_children(), key=lambda child: int(child.name.split("-")[-1])).pid, number
            )

    output = run.start(status=1, **{hook: break_newest_worker})
    assert message in output
    assert "data.num_workers=0" in output
    assert "Traceback" not in output
    assert run.checkpoint()["global_step"] == steps[-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_image_is_a_plain_error(new_run, seven_images, tmp_path, workers):
    data = shutil.copytree(seven_images, tmp_path / "data")
    run, image = new_run(f"data.num_workers={workers}", data=data), data / "val" / "val_0003.jpg"
    output = run.start(status=2, on_train_start=lambda _: image.write_bytes(b"not a picture"))
    assert image.name in output
    assert "Traceback" not in output
    assert run.checkpoint()["global_step"] == 4


def test_small_shared_memory_means_fewer_workers(new_run, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=300_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    output = new_run("data.num_workers=4", "trainer.max_steps=1").start()
    assert "--shm-size" in output
    assert "with 1 loader worker:" in output


def test_open_files_stay_flat_in_a_long_validation(new_run, tmp_path):
    write_shapes(tmp_path / "data", counts={"train": 2, "val": 80}, size=48)
    counts = []

    def count(*_):
        mapped = Path("/proc/self/maps").read_text().count("/dev/shm/")
        counts.append(len(list(Path("/proc/self/fd").iterdir())) + mapped)

    new_run("data.num_workers=1", "trainer.max_epochs=1", data=tmp_path / "data").start(on_validation_batch_end=count)
    assert len(counts) == 40
    assert max(counts[20:]) <= max(counts[:10]) + 10
