"""Which checkpoint weights=best and weights=last mean."""

import shutil
from pathlib import Path

import pytest

from frcnn.runs.checkpoint import outline_state

FIRST = Path("runs/first/checkpoints")


@pytest.fixture
def command(trained_run, shapes, tmp_path):
    shutil.copytree(trained_run, tmp_path / "runs/first")
    return "experiment=smoke", "trainer.accelerator=cpu", f"data.root={shapes}", "trainer.max_steps=1", "logger=[]"


def weights_of_later_runs():
    files = Path("runs").glob("*/checkpoints/last.ckpt")
    return [Path(outline_state(file).config["weights"]) for file in files if file.parent != FIRST]


@pytest.mark.parametrize("alias", ["best", "last"])
def test_a_new_run_says_and_stores_the_file(plan_of, command, alias):
    plan, output = plan_of(*command, f"weights={alias}")
    assert Path(plan.settings.weights) == (FIRST / f"{alias}.ckpt").absolute()
    assert f"Model: {FIRST / alias}.ckpt" in output


def test_without_a_run_it_says_where_it_looked(frcnn_cli, tmp_path):
    status, output = frcnn_cli("train", "weights=best")
    assert status == 2
    assert f"weights=best finds no saved run under {tmp_path / 'runs'}" in output


@pytest.mark.slow
def test_a_sweep_and_its_resume_start_from_one_file(frcnn_cli, plan_of, command, no_charts):
    status, output = frcnn_cli("train", "-m", *command, "weights=best", "seed=1,2")
    assert status == 0, output
    status, output = frcnn_cli("train", "-m", *command, "weights=best", "seed=1,2,3", "ckpt_path=auto")
    assert status == 0, output
    assert weights_of_later_runs() == [(FIRST / "best.ckpt").absolute()] * 3

    newest = max(Path("runs").glob("*/checkpoints/last.ckpt"), key=lambda file: file.stat().st_mtime_ns)
    for resumed in ("auto", "last", newest):
        plan, _ = plan_of(
            *command,
            "weights=best",
            "seed=3",
            "trainer.max_steps=2",
            f"ckpt_path={resumed}",
            *[f"run_dir={newest.parents[1]}"] * (resumed == "auto"),
        )
        assert plan.resume_from == newest.absolute()
    plan, _ = plan_of(*command, "weights=best", "seed=3")
    assert Path(plan.settings.weights) == newest.with_name("best.ckpt").absolute()
