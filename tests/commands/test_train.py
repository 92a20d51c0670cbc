"""A new run: what it writes, what it says at the end, and what it refuses."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from frcnn import terminal
from frcnn.errors import UserError
from frcnn.runs.folder import Transcript, create_folder, locked

SMOKE = ("train", "experiment=smoke", "trainer.accelerator=cpu", "data.num_workers=0")


def test_a_run_writes_its_folder_and_ends_with_commands_that_work(frcnn_cli, shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "Fotos-März (1)")
    status, output = frcnn_cli(*SMOKE, "data.root=Fotos-März (1)", "runs_dir=my runs", "trainer.max_steps=3")
    assert status == 0, output
    assert {path.name for path in tmp_path.iterdir()} == {"Fotos-März (1)", "my runs"}
    [run] = (tmp_path / "my runs").iterdir()
    for name in ("metrics.json", "report.html", "tensorboard", "checkpoints/last.ckpt", "checkpoints/best.ckpt"):
        assert (run / name).exists()
    config = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
    assert config["data"]["root"] == str(tmp_path / "Fotos-März (1)")
    assert (config["trainer"]["max_steps"], config["trainer"]["max_epochs"]) == (3, None)

    headline = f"AP50 {json.loads((run / 'metrics.json').read_text())['AP50']:.3f}"
    closing = output[output.index("Finished.") :]
    assert headline in closing
    assert run.name in closing
    assert headline in (run / "train.log").read_text(encoding="utf-8")
    suggested = {words[1]: words[1:] for words in map(shlex.split, closing.split("Try next:\n")[1].splitlines())}
    for name in ("predict", "eval"):
        status, output = frcnn_cli(*suggested[name])
        assert status == 0, output


def test_without_validation_there_are_no_scores(frcnn_cli, shapes, tmp_path):
    status, output = frcnn_cli(
        *SMOKE, f"data.root={shapes}", "trainer.limit_val_batches=0", "trainer.max_steps=1", "hydra.run.dir=here"
    )
    assert status == 0
    assert "no scores" in output
    assert [file.name for file in (tmp_path / "here/checkpoints").iterdir()] == ["last.ckpt"]
    status, output = frcnn_cli("eval", "ckpt_path=best", "run_dir=here")
    assert status == 2
    assert "Use ckpt_path=last" in output


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({}, "pictures"),
        ({"train/_annotations.coco.json": '{"images": [', "train/a.jpg": ""}, "_annotations.coco.json"),
        ({"Annotations/a.xml": "<annotation><object>", "JPEGImages/a.jpg": ""}, "a.xml"),
    ],
    ids=["missing folder", "malformed JSON", "malformed XML"],
)
def test_bad_data_is_named_and_no_run_is_begun(frcnn_cli, tmp_path, files, named):
    for name, content in files.items():
        (tmp_path / "pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pictures" / name).write_text(content)
    status, output = frcnn_cli(*SMOKE, "data.root=pictures")
    assert status == 2
    assert named in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("override", "explanation"),
    [
        ("weights=nothing.pth", "nothing.pth is not a file"),
        ("ckpt_path=nothing.ckpt", "nothing.ckpt does not exist"),
        ("trainer.max_time=soon", "not a length of time"),
        ("trainer.max_epochs=null", "no length"),
        ("trainer.overfit_batches=2", "limit_train_batches"),
        ("optim.momentum=0.5", "no effect on adamw"),
    ],
)
def test_settings_are_refused_before_data_is_read(frcnn_cli, tmp_path, override, explanation):
    status, output = frcnn_cli(*SMOKE, "data.root=never/looked/at", override)
    assert status == 2
    assert explanation in output
    assert list(tmp_path.iterdir()) == []


def test_a_new_run_never_overwrites_an_old_one(frcnn_cli, trained_run, tmp_path):
    status, output = frcnn_cli(*SMOKE, f"run_dir={trained_run}")
    assert status == 2
    assert "already holds a run" in output
    assert "ckpt_path=last" in output
    assert len({create_folder(tmp_path, "same second") for _ in range(3)}) == 3


def test_a_run_refused_at_the_last_moment_leaves_its_folder_free(frcnn_cli, shapes, tmp_path):
    status, output = frcnn_cli(*SMOKE, f"data.root={shapes}", "model.pretrained=nothing.pth", "run_dir=mine")
    assert status == 2
    assert "nothing.pth" in output
    assert list(tmp_path.iterdir()) == []


def test_a_file_in_place_of_runs_dir_is_explained(frcnn_cli, shapes, tmp_path):
    (tmp_path / "runs").touch()
    status, output = frcnn_cli(*SMOKE, f"data.root={shapes}")
    assert status == 2
    assert "A file is in the way" in output


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_the_lock_holds_while_its_process_lives_and_not_for_its_workers(tmp_path):
    holder = """
import os, pathlib, sys
from frcnn.runs.folder import locked
with locked(pathlib.Path(sys.argv[1])):
    if os.fork():
        print("locked", flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", holder, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as one:
        assert one.stdout.readline() == b"locked\n"
        with pytest.raises(UserError, match=rf"in use by another process \(process {one.pid}\)"), locked(tmp_path):
            pass
        one.kill()  # its forked child lives on until its input closes
        one.wait()
        with locked(tmp_path):
            pass


def test_the_log_has_what_was_said_before_the_folder_existed_and_the_error(tmp_path):
    with pytest.raises(UserError), Transcript() as transcript:
        terminal.say("before")
        transcript.keep_in(tmp_path)
        raise UserError("after")
    terminal.say("outside")
    assert [line.split(" ", 2)[2] for line in (tmp_path / "train.log").read_text().splitlines()] == [
        "before",
        "error: after",
    ]
