"""Real signals to real processes."""

import os
import shlex
import signal
from pathlib import Path

import pytest

from tests.training.harness import after_each_batch, differences, process, train

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="watches processes through /proc")

SETTINGS = ("ema.decay=0.9", "data.num_workers=2")


def waiting_at(step, marker):
    """A prelude that holds the run at a step until the test removes the file that says so."""
    return after_each_batch(
        f"if step == {step}: open({str(marker)!r}, 'w').close()",
        f"while os.path.exists({str(marker)!r}): time.sleep(0.01)",
    )


@pytest.mark.parametrize(
    ("number", "to"),
    [
        (signal.SIGINT, "group"),
        pytest.param(signal.SIGTERM, "group", marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, "process", marks=pytest.mark.slow),
    ],
)
def test_signal_saves_and_the_printed_command_resumes(new_run, one_thread, tmp_path, number, to):
    if signal.getsignal(number) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("under nohup")
    unbroken, run, marker = new_run(*SETTINGS), new_run(*SETTINGS), tmp_path / "waiting"
    with process(tmp_path, *run.start_arguments, prelude=waiting_at(5, marker)) as training:
        unbroken.start()
        training.wait_until(marker.exists)
        assert len(training.family()) == 5
        (os.killpg if to == "group" else os.kill)(training.popen.pid, number)
        marker.unlink()
        output = training.finish(128 + number)
    assert "Traceback" not in output
    assert "Warning" not in output
    assert run.checkpoint()["global_step"] == 5
    train(*shlex.split(output.splitlines()[-1])[1:], whole=True)
    assert differences(run.outcome(), unbroken.outcome()) == []


def test_report_b_machine_dies_mid_epoch_and_a_bare_resume_loses_nothing(new_run, one_thread, tmp_path):
    unbroken, run, marker = new_run(*SETTINGS), new_run(*SETTINGS), tmp_path / "waiting"
    arguments = (*run.start_arguments, "checkpoint.every_n_steps=2")
    with process(tmp_path, *arguments, prelude=waiting_at(7, marker)) as training:
        unbroken.start()
        training.wait_until(marker.exists)
        training.popen.kill()
        training.finish(-signal.SIGKILL)
    assert "epoch 2, step 6" in train("train", "ckpt_path=last", f"runs_dir={tmp_path}", whole=True)
    assert differences(run.outcome(), unbroken.outcome()) == []


@pytest.mark.slow
def test_second_interrupt_exits_at_once(new_run, tmp_path):
    run, marker = new_run(*SETTINGS), tmp_path / "waiting"
    with process(tmp_path, *run.start_arguments, prelude=waiting_at(6, marker)) as training:
        training.wait_until(marker.exists)
        # The run stays held in its step, so only the second interrupt can end it.
        training.wait_until(lambda: os.killpg(training.popen.pid, signal.SIGINT) or "at once." in training.output)
        assert "Traceback" not in training.finish(130)
    assert run.checkpoint()["global_step"] == 4
