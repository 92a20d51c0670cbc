"""`frcnn runs`, and what other commands say about the checkpoint that they got."""

import csv
import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import frcnn
from frcnn.cli.sweep_folder import close_training
from frcnn.config.dotted import updated
from frcnn.runs.checkpoint import read_checkpoint, read_outline, write_checkpoint
from frcnn.runs.folder import is_in_use, locked
from tests.released.conftest import FILES


@pytest.fixture
def add_run(trained_run, frcnn_cli):
    """Saves a run with this AP and these typed keys. It has no weights, so nothing can read them."""
    template = read_outline(trained_run / "checkpoints/best.ckpt")

    def add(name, ap, keys=None, *, labels="a", scored=None, **facts):
        folder, keys = Path("runs", name), keys or {}
        requested = updated(template["frcnn"]["requested"], keys)
        requested["chosen"] = [*requested["chosen"], *keys]
        scores = {"AP": ap, "AP50": 2 * ap}
        facts = {"finished": True, "history": [{"step": 80, **scores}], "data_fingerprint": {"val": labels}} | facts
        checkpoint = {"frcnn": template["frcnn"] | facts | {"requested": requested}, "state_dict": {}}
        checkpoint |= {"validation": {"fingerprint": scored}} if scored else {}
        for file in ("best.ckpt", "last.ckpt"):
            write_checkpoint(checkpoint | {"global_step": 80, "training_seconds": 3725}, folder / "checkpoints" / file)
        (folder / "metrics.json").write_text(json.dumps(scores))
        return folder

    return add


def test_runs_come_best_first_within_a_dataset_with_only_the_settings_that_differ(add_run, frcnn_cli):
    add_run("a", 0.1, {"data.root": "/cells"})
    add_run("b", 0.3, {"data.root": "/cells", "optim.lr": 0.5}, finished=False)
    add_run("c", 0.4, {"data.root": "/birds"}, labels="b")
    add_run("d", 0.2, {"data.root": "/cells", "choices.model": "vgg16", "optim.betas": [0.8, 0.9]})
    status, output = frcnn_cli("runs", "out=table.csv")
    assert status == 0
    assert "* runs/b" in output
    assert "1:02:05" in output
    assert "the newest run, runs/d" in output
    rows = list(csv.DictReader(Path("table.csv").read_text().splitlines()))
    assert [(row["run"], row["data"], row["best"], row["state"]) for row in rows] == [
        ("runs/c", "birds", "true", "finished"),
        ("runs/b", "cells", "true", "stopped"),
        ("runs/d", "cells", "false", "finished"),
        ("runs/a", "cells", "false", "finished"),
    ]
    assert list(rows[0])[4:] == ["AP", "AP50", "steps", "seconds", "bytes", "model", "optim.lr", "optim.betas"]
    assert int(rows[0]["bytes"]) == sum(file.stat().st_size for file in Path("runs/c").rglob("*.*"))
    assert [row["AP"] for row in frcnn.list_runs()] == [0.4, 0.3, 0.2, 0.1]


def test_what_only_follows_from_another_preset_is_no_column(add_run):
    add_run("a", 0.1)
    file = add_run("b", 0.2, {"choices.model": "vgg16"}) / "checkpoints/last.ckpt"
    write_checkpoint(updated(read_checkpoint(file), {"frcnn.requested.model.backbone": "vgg16"}), file)
    assert list(frcnn.list_runs()[0])[-2:] == ["bytes", "model"]


def test_scores_on_changed_labels_are_not_ranked_together(add_run):
    add_run("a", 0.3, {"data.root": "/cells"})
    add_run("b", 0.1, {"data.root": "/cells"}, labels="mended")
    assert [(row["data"], row["best"]) for row in frcnn.list_runs()] == [("cells (1)", True), ("cells (2)", True)]


@pytest.mark.parametrize(
    ("doubtful", "caveat"),
    [
        ({"scored": "two images"}, "part of val"),
        ({"keys": {"trainer.limit_val_batches": 1}}, "part of val"),
        ({"data_fingerprint": {"train": "a", "val": "a"}}, "scored on train"),
    ],
)
def test_a_score_that_is_not_of_the_validation_split_never_beats_one_that_is(add_run, doubtful, caveat):
    add_run("doubtful", 0.4, **doubtful)
    assert [row["best"] for row in frcnn.list_runs()] == [False]
    add_run("whole", 0.2, {"trainer.limit_val_batches": 1000}, scored="a")
    first, second = frcnn.list_runs()
    assert [(row["run"], row["best"]) for row in (first, second)] == [("runs/whole", True), ("runs/doubtful", False)]
    assert second["data"] == f"{first['data']}, {caveat}"


def test_losses_of_different_models_are_not_ranked(add_run):
    for name, ap, loss in (("a", 0.2, 0.1), ("b", 0.3, 0.9)):
        add_run(name, ap, {"checkpoint.monitor": "val_loss", "model.name": name}, history=[{"val_loss": loss}])
    assert frcnn.list_runs()[0]["run"] == "runs/b"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"ap": 0.2}, {"ap": 0.3}, "is job 1. To use it: ckpt_path=runs/1/checkpoints/best.ckpt"),
        ({"ap": 0.2, "scored": "part"}, {"ap": 0.3, "scored": "part"}, "part of val is job 1"),
        ({"ap": 0.2, "scored": "part"}, {"ap": 0.3, "scored": "other part"}, "There is no winner"),
        ({"ap": 0.0}, {"ap": 0.001}, "There is no winner"),
        ({"ap": 0.2}, {"ap": 0.3, "labels": "other"}, "Job 1 has no rival"),
    ],
)
def test_a_sweeps_winner_has_learnt_something_and_beaten_its_like(add_run, capsys, first, second, expected):
    folders = [add_run(str(job), **options) for job, options in enumerate((first, second))]
    records = [{"job": job, "folder": str(each), "state": "finished", "swept": {}} for job, each in enumerate(folders)]
    close_training(records, Path("sweep"), overwrite=False)
    output = capsys.readouterr().out
    assert expected in output
    assert ("The winner" in output) == ("is job" in expected)


def test_released_damaged_and_unsaved_runs_are_listed(trained_run, frcnn_cli):
    shutil.copytree(FILES / "finished", "runs/released")
    for name in ("=damaged", "unsaved"):
        Path("runs", name, "checkpoints").mkdir(parents=True)
        shutil.copy(trained_run / "config.yaml", Path("runs", name))
    Path("runs/=damaged/checkpoints/last.ckpt").write_bytes(b"PK\x03\x04" + bytes(100))
    Path("runs/=damaged/metrics.json").write_text("{")
    states = {Path(row["run"]).name: row["state"] for row in frcnn.list_runs()}
    assert states == {"released": "finished", "=damaged": "damaged", "unsaved": "not saved"}

    Path("runs/=damaged").rename("=damaged")
    frcnn.list_runs({"runs_dir": ".", "out": "table.csv"})
    assert "\n'=damaged," in Path("table.csv").read_text()


def test_a_run_is_running_while_a_process_holds_it_and_asking_keeps_the_lock(add_run):
    folder = add_run("a", 0.1, finished=False)
    code = "import sys; from frcnn import cli; cli.main(['runs']); assert 'torch' not in sys.modules"
    with locked(folder):
        assert frcnn.list_runs()[0]["state"] == "running"
        assert (
            "running" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        )
    assert not is_in_use(folder)


def test_an_outline_has_a_checkpoints_facts_and_runs_nothing(trained_run, tmp_path):
    file = trained_run / "checkpoints/last.ckpt"
    outline, checkpoint = read_outline(file), read_checkpoint(file)
    assert (outline["frcnn"], outline["global_step"]) == (checkpoint["frcnn"], checkpoint["global_step"])
    assert outline["training_seconds"] >= 0

    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with zipfile.ZipFile(tmp_path / "a.ckpt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"step": 1, "object": Touches()}))
    assert read_outline(tmp_path / "a.ckpt")["step"] == 1
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("other", "newest", "is_beaten", "is_untrained"),
    [
        ((0.23, "a"), 0.02, True, True),
        ((0.40, "a"), 0.20, True, False),
        ((0.41, "a"), 0.40, False, False),
        ((0.40, "other labels"), 0.20, False, False),
    ],
)
def test_best_says_what_it_got_and_warns_of_a_better_run(add_run, frcnn_cli, other, newest, is_beaten, is_untrained):
    add_run("earlier", other[0], labels=other[1])
    add_run("newest", newest)
    output = frcnn_cli("export", "ckpt_path=best", "format=weights").output
    assert "Model: runs/newest/checkpoints/best.ckpt" in output
    assert f"validation AP {newest:.3f}" in output
    assert "3 classes: " in output
    assert "trained for 80 steps on " in output
    assert ("To use it: ckpt_path=runs/earlier/checkpoints/best.ckpt" in output) == is_beaten
    assert ("all but untrained" in output) == is_untrained
