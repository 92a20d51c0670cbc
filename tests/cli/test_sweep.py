"""Hydra's multirun, with its own launcher and sweeper and with the two plugins that the docs show."""

import csv
import json
import re
import shlex
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from frcnn.commands.train import train
from frcnn.runs.checkpoint import read_checkpoint

DOCS = Path(__file__).parents[2] / "docs/sweeps.md"


@pytest.fixture
def tiny(shapes):
    return "experiment=smoke", f"data.root={shapes}", "data.num_workers=0", "trainer.accelerator=cpu"


def facts_of_runs(folder):
    return [read_checkpoint(file)["frcnn"] for file in sorted(folder.glob("*/checkpoints/last.ckpt"))]


def table(output):
    """The closing table's rows, in the order of the jobs."""
    lines = output[output.rindex("\n  job ") + 1 :].partition("\n\n")[0].splitlines()
    header, *rows = (re.split(r"\s{2,}", line[2:]) for line in lines)
    return sorted((dict(zip(header, row, strict=True)) for row in rows), key=lambda row: row["job"])


@pytest.mark.parametrize("way", ["auto", pytest.param("last", marks=pytest.mark.slow)])
def test_an_interrupted_sweep_skips_finished_jobs_and_resumes_the_rest(frcnn_cli, tiny, tmp_path, monkeypatch, way):
    sweep = ("train", "-m", *tiny, "optim.lr=1e-3,3e-4,1e-4", "trainer.max_steps=2")

    monkeypatch.setattr("frcnn.runs.listing.UNTRAINED_AP50", 0)  # or two steps would make no winner

    def interrupt_the_second_job(plan, *rest):
        if plan.settings.optim.lr == 3e-4:
            plan.settings.trainer.plain["max_time"] = plan.requested["trainer"]["max_time"] = 0
        train(plan, *rest)
        if plan.settings.optim.lr == 3e-4:
            raise SystemExit(128 + signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr("frcnn.commands.train.train", interrupt_the_second_job)
        status, output = frcnn_cli(*sweep)
    assert status == 143
    assert [row["state"] for row in table(output)] == ["finished", "stopped"]
    assert shlex.split(output.splitlines()[-1])[1:] == [*sweep, "ckpt_path=auto"]

    status, output = frcnn_cli(*sweep, f"ckpt_path={way}", "trainer.max_time=null")
    assert status == 0, output
    assert output.count("Resuming at epoch 1, step 1") == 1
    assert [[row["optim.lr"], row["state"]] for row in table(output)] == [
        ["0.001", "finished earlier"],
        ["0.0003", "finished"],
        ["0.0001", "finished"],
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(list(tmp_path.glob("runs/2*"))) == 3
    facts = facts_of_runs(tmp_path / "runs")
    assert [(run["config"]["optim"]["lr"], run["finished"]) for run in facts] == [
        (1e-3, True),
        (3e-4, True),
        (1e-4, True),
    ]
    assert [row["AP"] for row in table(output)] == [f"{run['history'][-1]['AP']:.3f}" for run in facts]

    saved = list(csv.DictReader(max(tmp_path.glob("runs/sweep_*/runs.csv")).read_text().splitlines()))
    assert [row["best"] for row in saved] == ["true", "false", "false"]
    assert float(saved[0]["AP"]) == max(run["history"][-1]["AP"] for run in facts)
    assert f"is job {saved[0]['job']}. To use it: ckpt_path={saved[0]['run']}/checkpoints/best.ckpt" in output


@pytest.mark.slow
def test_jobs_that_differ_only_in_length_are_separate_runs(frcnn_cli, tiny, tmp_path):
    sweep = ("train", "-m", *tiny, "trainer.max_steps=1,2", "trainer.limit_val_batches=0", "ckpt_path=last")
    assert frcnn_cli(*sweep, "hydra.sweep.dir=runs").status == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir() if path.is_dir()) == ["0", "1"]
    status, output = frcnn_cli(*sweep)
    assert status == 0
    assert [(row["state"], Path(row["run"]).name) for row in table(output)] == [
        ("finished earlier", "0"),
        ("finished earlier", "1"),
    ]


def test_a_failed_job_does_not_stop_the_others_but_shows_in_the_exit_status(frcnn_cli, tiny, shapes):
    status, output = frcnn_cli("train", "-m", *tiny, f"data.root=nowhere,{shapes}", "trainer.fast_dev_run=true")
    assert status == 2
    assert "1 of 2 jobs failed" in output
    assert [row["state"] for row in table(output)] == ["failed", "finished"]


def documented(word):
    [block] = [block for block in re.findall(r"```sh\n(.*?)```", DOCS.read_text(), re.DOTALL) if word in block]
    return shlex.split(block.replace("\\\n", " "))[1:]


@pytest.fixture
def search(frcnn_cli, monkeypatch):
    """Runs Optuna over jobs that score their own seed without training, and returns the best value."""
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")

    def run(job):
        metrics = {job.settings.checkpoint.monitor: job.settings.seed}
        return SimpleNamespace(best=True, metrics=metrics, state="finished", folder=Path())

    def search(*keys):
        keys = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweep.dir=sweep", *keys)
        status, output = frcnn_cli("train", "-m", *keys)
        assert status == 0, output
        return yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_value"]

    monkeypatch.setattr("frcnn.commands.train.run", run)
    monkeypatch.setattr("frcnn.cli.sweep_folder.close_training", lambda *_, **__: None)
    return search


@pytest.mark.parametrize(
    ("keys", "best"),
    [
        ((), 2),
        pytest.param(("checkpoint.monitor=val_loss",), 1, marks=pytest.mark.slow),
        pytest.param(("hydra.sweeper.direction=minimize",), 1, marks=pytest.mark.slow),
    ],
)
def test_optuna_seeks_the_best_value_of_the_monitored_figure(search, keys, best):
    assert search("seed=1,2", *keys) == best


@pytest.mark.filterwarnings("ignore:.*declarative_base")
def test_optuna_keeps_its_study_in_a_database(search):
    import optuna

    search("seed=1,2", "hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=mine")
    assert sorted(trial.value for trial in optuna.load_study("mine", "sqlite:///study.db").trials) == [1, 2]


@pytest.mark.slow
def test_a_database_that_cannot_be_opened_is_explained(frcnn_cli, search):
    keys = ("hydra/sweeper=optuna", "hydra.sweeper.storage=sqlite:///nowhere/study.db")
    status, output = frcnn_cli("train", "-m", "seed=1,2", *keys)
    assert status == 2
    assert "hydra.sweeper.storage cannot be opened" in output


@pytest.mark.slow
def test_the_documented_optuna_search_runs(frcnn_cli, tiny, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    status, output = frcnn_cli(*documented("sweeper=optuna"), *tiny, "hydra.sweeper.n_trials=3")
    assert status == 0, output
    [file] = tmp_path.glob("runs/sweep_*/optimization_results.yaml")
    runs = facts_of_runs(tmp_path / "runs")
    scores = [entry["AP"] for run in runs for entry in run["history"] if entry["step"] == run["best_step"]]
    assert len(scores) == 3
    assert yaml.safe_load(file.read_text())["best_value"] == max(scores)
    assert "Best parameters" in output
    winner = Path(yaml.safe_load(file.read_text())["best_run"])
    assert json.loads((winner / "metrics.json").read_text())["AP"] == max(scores)


@pytest.mark.slow
def test_a_search_without_scores_is_explained(frcnn_cli, tiny):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    status, output = frcnn_cli(*documented("sweeper=optuna"), *tiny, "trainer.limit_val_batches=0")
    assert status == 2
    assert "no score for the sweeper" in output


@pytest.mark.slow
def test_the_documented_submitit_sweep_runs(frcnn_cli, tiny, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    status, output = frcnn_cli(*documented("launcher=submitit_local"), *tiny)
    assert status == 0, output
    assert [row["state"] for row in table(output)] == ["finished", "finished"]
    assert {run["config"]["optim"]["lr"] for run in facts_of_runs(tmp_path / "runs")} == {1e-3, 3e-4}
