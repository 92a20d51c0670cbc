"""Lightning's loggers in a run of ours. MLflow has a local store, and W&B is offline."""

import csv
import sys
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger

import frcnn
from tests.cli.test_arguments import job_of
from tests.training.harness import interrupt_after, stop_after

EACH_STEP = {"trainer.log_every_n_steps": 1, "trainer.max_steps": 3, "trainer.limit_val_batches": 1}


def column(files, name):
    rows = [row for file in sorted(files) for row in csv.DictReader(file.read_text().splitlines())]
    return [int(row["step"]) for row in rows if row.get(name)]


@pytest.mark.parametrize(
    ("override", "loggers"),
    [
        ("logger=csv", {"csv"}),
        ("logger=[tensorboard,mlflow]", {"tensorboard", "mlflow"}),
        ("logger=null", set()),
        ("logger.wandb.offline=true", {"tensorboard", "wandb"}),
    ],
)
def test_the_key_chooses_the_loggers(override, loggers):
    assert job_of(override).settings.logger.keys() == loggers


def test_a_list_of_loggers_gets_every_step_across_a_resume(new_run):
    run = new_run("logger=[csv,tensorboard]", "trainer.logger=null", *(f"{k}={v}" for k, v in EACH_STEP.items()))
    run.start(**stop_after(2))
    run.resume()
    files = list(run.folder.glob("csv/version_*/metrics.csv"))
    assert column(files, "train/loss") == list(run.curve("train/loss")) == [1, 2, 3]
    assert column(files, "val/AP") == list(run.curve("val/AP")) == [3]


@pytest.mark.slow
def test_objects_take_the_place_of_the_default(tiny):
    run = frcnn.train(tiny | EACH_STEP, logger=[CSVLogger("logs"), TensorBoardLogger("boards")])
    assert column(Path("logs").rglob("metrics.csv"), "train/loss_classifier") == [1, 2, 3]
    assert list(Path("boards").rglob("events.*"))
    assert not (run.folder / "tensorboard").exists()
    assert not (frcnn.train(tiny | EACH_STEP, logger=False).folder / "tensorboard").exists()


@pytest.mark.slow
def test_any_logger_can_be_named(tiny):
    mine = {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": "logs"}
    run = frcnn.train(tiny | EACH_STEP | {"logger.mine": mine})
    assert column(Path("logs").rglob("metrics.csv"), "val/AP") == [3]
    assert (run.folder / "tensorboard").is_dir()


@pytest.mark.parametrize(
    ("settings", "explanation"),
    [
        ({"logger": "wanb"}, "logger=wandb"),
        ({"logger.csv.colour": 1}, "logger=csv cannot be set up"),
        ({"logger.tensorboard.colour": 1}, "logger=tensorboard cannot be set up"),
        ({"logger.comet.project": "a"}, "logger.NAME._target_"),
        ({"logger": "wandb"}, "pip install"),
    ],
)
def test_a_logger_that_cannot_work_is_explained_and_leaves_no_run(tiny, monkeypatch, settings, explanation):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(frcnn.UserError, match=explanation):
        frcnn.train(tiny | settings)
    assert list(Path().glob("runs/*")) == []


@pytest.mark.slow
@pytest.mark.parametrize("way", ["key", "object"])
def test_a_resumed_run_goes_on_in_its_mlflow_run_and_a_fork_does_not(tiny, tmp_path, monkeypatch, way):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    mlflow = pytest.importorskip("mlflow")
    store = f"sqlite:///{tmp_path / 'runs/mlflow.db'}"
    Path("runs").mkdir()

    def train(settings, **parts):
        if way == "key":
            return frcnn.train(settings | {"logger": "mlflow"}, **parts)
        return frcnn.train(settings, logger=MLFlowLogger("frcnn", tracking_uri=store), **parts)

    def runs():
        return client.search_runs([client.get_experiment_by_name("frcnn").experiment_id])

    with pytest.raises(KeyboardInterrupt):
        train(tiny | EACH_STEP | {"data.classes": {"circle": "Kreis (groß)"}}, callbacks=interrupt_after(2))
    client = mlflow.MlflowClient(store)
    assert [run.info.status for run in runs()] == ["KILLED"]
    ours = train({"ckpt_path": "last", "trainer.max_steps": 4})
    [run] = runs()
    assert (run.info.status, run.data.params["optim.lr"]) == ("FINISHED", "0.001")
    assert sorted(each.step for each in client.get_metric_history(run.info.run_id, "train/loss")) == [1, 2, 3, 4]
    assert run.data.metrics["val/AP"] == pytest.approx(ours.metrics["AP"])
    train({"ckpt_path": ours.best, "trainer.max_steps": 5})
    assert len(runs()) == 2


@pytest.mark.slow
def test_a_resumed_run_goes_on_in_its_wandb_run(tiny, tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("frcnn.training.callbacks.tracking._PICTURES", 1)
    wandb = pytest.importorskip("wandb")
    try:
        with pytest.raises(KeyboardInterrupt):
            frcnn.train(tiny | EACH_STEP | {"logger": "wandb"}, callbacks=interrupt_after(2))
        resumed, other = frcnn.train({"ckpt_path": "last"}), frcnn.train(tiny | EACH_STEP | {"logger": "wandb"})
    finally:
        wandb.teardown()
    first, second = sorted(resumed.folder.glob("wandb/offline-run-*/*.wandb"))
    [third] = other.folder.glob("wandb/offline-run-*/*.wandb")
    assert first.name == second.name != third.name
    assert b"train/loss" in first.read_bytes()
    assert b"val/AP" in second.read_bytes()
    assert list(second.parent.glob("files/media/images/val_images*"))
