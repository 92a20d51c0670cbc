"""Tiny real runs, in this process or in a new one, with ways to interfere at any of Lightning's hooks."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from frcnn.commands import train as train_command
from frcnn.config.composing import compose_job
from frcnn.runs.checkpoint import read_checkpoint
from tests.conftest import REPOSITORY, run_frcnn

TINY = ("experiment=smoke", "trainer.accelerator=cpu")
SMALL_BACKBONE = "model.backbone=test_resnet"  # a run takes a third less time than with ResNet-18
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Hooks(Callback):
    """Calls `hook(trainer, *arguments)` at the hooks named, before any callback of the run."""

    def __init__(self, hooks):
        for name, hook in hooks.items():
            setattr(self, name, lambda trainer, module, *arguments, hook=hook, **_: hook(trainer, *arguments))


class Run:
    def __init__(self, folder, data, *settings):
        self.folder = folder
        self.start_arguments = ["train", *TINY, f"data.root={data}", f"run_dir={folder}", *settings]
        self.resume_arguments = ["train", "ckpt_path=last", f"run_dir={folder}"]

    def start(self, *settings, **options):
        return train(*self.start_arguments, *settings, **options)

    def resume(self, *settings, **options):
        return train(*self.resume_arguments, *settings, **options)

    def file(self, name="last"):
        return self.folder / "checkpoints" / f"{name}.ckpt"

    def checkpoint(self, name="last"):
        return read_checkpoint(self.file(name))

    def curve(self, tag):
        return {event.step: event.value for event in self.events().Scalars(tag)}

    def events(self):
        return EventAccumulator(str(self.folder / "tensorboard")).Reload()

    def outcome(self):
        """All that an interrupted run must have in common with an unbroken one."""
        outcome = {"metrics": json.loads((self.folder / "metrics.json").read_text())}
        for name in ("last", "best"):
            checkpoint = self.checkpoint(name)
            tensors = ("state_dict", "current_model_state", "validation", "global_step")
            stored = ("history", "threshold", "class_thresholds", "cursor", "finished")
            outcome[name] = {key: checkpoint.get(key) for key in tensors}
            outcome[name] |= {key: checkpoint["frcnn"][key] for key in stored}
            outcome[name]["moments"] = checkpoint["optimizer_states"][0]["state"]
        return outcome


def train(*arguments, status=0, whole=False, **hooks):
    """Run the command in this process and return its output.

    Unless `whole`, it skips what takes longer than a tiny run itself: Hydra, the report and TensorBoard's pictures.
    """

    def trainer_with_hooks(*, callbacks, **settings):
        return Trainer(callbacks=[Hooks(hooks), *callbacks], **settings)

    def run_without_hydra(words):
        train_command.run(compose_job("train", as_keys(words[1:])))

    with ExitStack() as patches:
        patches.enter_context(mock.patch("frcnn.training.trainer.Trainer", trainer_with_hooks))
        if not whole:
            patches.enter_context(mock.patch("frcnn.cli._dispatch", run_without_hydra))
            patches.enter_context(mock.patch("frcnn.reporting.report.write_report"))
            patches.enter_context(mock.patch("frcnn.training.callbacks.tracking._PICTURES", 0))
        outcome = run_frcnn(*arguments)
    assert outcome.status == status, outcome.output
    return outcome.output


def as_keys(overrides):
    pairs = (override.partition("=") for override in overrides)
    return {key: OmegaConf.from_dotlist([f"value={value}"]).value for key, _, value in pairs}


def stop_after(step, number=signal.SIGTERM):
    """Options for `Run.start` and `Run.resume` that send a signal during that step."""

    def send(trainer, *_):
        if trainer.global_step == step:
            signal.raise_signal(number)

    return {"on_train_batch_end": send, "status": 128 + number}


def recording(keys):
    """Options that collect (epoch, image index) of all that is trained on."""

    def record(trainer, batch, _):
        keys.extend((trainer.current_epoch, sample.index) for sample in batch)

    return {"on_train_batch_start": record}


def differences(left, right, place=""):
    """The places at which two nests of containers and tensors are not bit-identical."""
    if isinstance(left, dict) and isinstance(right, dict) and left.keys() == right.keys():
        return [found for key in left for found in differences(left[key], right[key], f"{place}/{key}")]
    same = torch.equal(left, right) if isinstance(left, torch.Tensor) else left == right
    return [] if same else [place]


class Process:
    def __init__(self, popen, log):
        self.popen, self._log = popen, log
        self._marker = f"FRCNN_TEST_RUN={log}".encode()

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.popen.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.01)

    def finish(self, status=0):
        assert self.popen.wait(240) == status, self.output
        deadline = time.monotonic() + 10
        while self.family() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not self.family(), "processes were left behind"
        return self.output

    def family(self):
        """Every live process that this one started, in whichever session or group."""
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._marker in environment.read_bytes().split(b"\0"):
                    found.append(int(environment.parent.name))
        return found


@contextmanager
def process(folder, *arguments, prelude=""):
    """The command in a process group of its own. `prelude` is Python that it and every process it starts run first."""
    scratch = folder / f"process-{time.monotonic_ns()}"
    scratch.mkdir()
    (scratch / "sitecustomize.py").write_text(prelude)
    log = scratch / "output.txt"
    search_path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    environment = {"FRCNN_TEST_RUN": str(log), "PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        popen = subprocess.Popen(
            [sys.executable, REPOSITORY / "train.py", *arguments[1:]],
            cwd=folder,
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    started = Process(popen, log)
    try:
        yield started
    finally:
        for pid in started.family():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        popen.wait()


def after_each_batch(*lines):
    """A prelude that runs `lines` after each training batch, with `step`, `rank`, `batch` and `module` at hand."""
    body = "".join(f"    {line}\n" for line in lines)
    return (
        "import os, signal, time\n"
        "from frcnn.training.callbacks.stopping import Stopping\n"
        "def end_batch(self, trainer, module, outputs, batch, index, original=Stopping.on_train_batch_end):\n"
        "    original(self, trainer, module, outputs, batch, index)\n"
        "    step, rank = module.global_step, module.global_rank\n"
        f"{body}"
        "Stopping.on_train_batch_end = end_batch\n"
    )


def interrupt_after(step):
    """A callback for `frcnn.train`."""
    return Hooks({"on_train_batch_end": stop_after(step, signal.SIGINT)["on_train_batch_end"]})


def weights_of(file):
    checkpoint = read_checkpoint(file)
    return {key: checkpoint.get(key) for key in ("state_dict", "current_model_state", "added_state", "global_step")}
