"""Which run ckpt_path means, and what may change when it goes on."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from frcnn.config.dotted import updated
from frcnn.config.settings import FindsRun
from frcnn.runs.checkpoint import read_checkpoint, write_checkpoint
from frcnn.runs.finding import find_checkpoint


@pytest.fixture(scope="module")
def template(trained_run):
    """The shared run's checkpoint without its tensors, which choosing a run never needs."""
    return read_checkpoint(trained_run / "checkpoints/last.ckpt") | {"state_dict": {}, "optimizer_states": [{}]}


@pytest.fixture
def save_run(template, tmp_path):
    """Leaves an unfinished run in runs/, saved later than those before it."""
    saved = []

    def save_run(name, settings=None, *, derived=None, finished=False):
        facts = template["frcnn"] | {"finished": finished}
        chosen = [*facts["requested"]["chosen"], *(settings or {})]
        facts["requested"] = updated(facts["requested"], (settings or {}) | {"chosen": chosen})
        facts["config"] = updated(facts["config"], (settings or {}) | (derived or {}))
        folder = tmp_path / "runs" / name
        (folder / "checkpoints").mkdir(parents=True)
        saved.append(folder)
        for file in ("best.ckpt", "previous.ckpt", "last.ckpt"):
            write_checkpoint(template | {"frcnn": facts}, folder / "checkpoints" / file)
            os.utime(folder / "checkpoints" / file, (len(saved), len(saved)))
        return folder

    return save_run


def contents(folder):
    return {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in folder.rglob("*")}


def test_bare_last_resumes_the_most_recently_saved_run_with_its_own_config(plan_of, save_run):
    save_run("z_older")
    newest = save_run("nested/a", {"optim.lr": 0.25, "model.min_size": "auto"}, derived={"model.min_size": 96})
    plan, output = plan_of("ckpt_path=last")
    assert (plan.run_dir, plan.resume_from) == (newest, newest / "checkpoints/last.ckpt")
    assert (plan.settings.optim.lr, plan.settings.model.min_size) == (0.25, 96)
    assert str(Path("runs/nested/a")) in output
    assert "Derived" not in output


def test_identity_keys_pick_the_run_and_other_keys_change_it(plan_of, save_run):
    wanted = save_run("a", {"optim.lr": 0.25, "seed": 5})
    save_run("b")
    plan, output = plan_of("ckpt_path=last", "experiment=smoke", "seed=5", "trainer.max_epochs=7", "data.num_workers=1")
    assert (plan.run_dir, plan.settings.optim.lr) == (wanted, 0.25)
    assert (plan.settings.trainer.max_epochs, plan.settings.data.num_workers) == (7, 1)
    assert "Changed: trainer.max_epochs=7 (was 2)" in output


def test_last_and_best_mean_the_same_run_for_commands_that_only_read(save_run, tmp_path):
    older, newer = save_run("a", {"seed": 5}), save_run("b")
    os.utime(older / "checkpoints/best.ckpt")
    for name in ("last", "best"):
        settings = FindsRun({"ckpt_path": name, "runs_dir": str(tmp_path / "runs"), "run_dir": None})
        assert find_checkpoint(settings) == newer / f"checkpoints/{name}.ckpt"
        assert find_checkpoint(settings, {"seed": 5}) == older / f"checkpoints/{name}.ckpt"


def test_none_found_says_where_it_looked_and_how_the_nearest_differs(frcnn_cli, plan_of, save_run, tmp_path):
    status, output = frcnn_cli("train", "ckpt_path=last")
    assert status == 2
    assert str(tmp_path / "runs") in output
    nearest = save_run("a (1)", {"seed": 5})
    save_run("b")
    arguments = ("ckpt_path=last", "seed=5", "optim.lr=0.5")
    status, output = frcnn_cli("train", *arguments)
    assert status == 2
    assert "a (1)" in output
    assert "optim.lr=0.001, not 0.5" in output

    plan, output = plan_of(*arguments, *shlex.split(output.split("add ")[-1]))
    assert (plan.run_dir, plan.settings.optim.lr, plan.requested["optim"]["lr"]) == (nearest, 0.5, 0.5)
    assert "Changed: optim.lr=0.5 (was 0.001)" in output


def test_auto_needs_the_whole_identity_and_length_but_not_the_placement(plan_of, save_run, shapes):
    same = save_run("a")
    save_run("other_seed", {"seed": 5})
    save_run("more_keys", {"trainer.val_check_interval": 2})
    save_run("longer", {"trainer.max_epochs": 3})
    command = ("ckpt_path=auto", "experiment=smoke", f"data.root={shapes}")
    plan, _ = plan_of(*command, "checkpoint.every_n_steps=1")
    assert (plan.run_dir, plan.settings.checkpoint.every_n_steps) == (same, 1)
    assert plan_of(*command, "trainer.max_epochs=4")[0].resume_from is None
    assert plan_of(*command, "run_dir=requeued")[0].resume_from is None
    assert plan_of(*command, "run_dir=requeued")[0].resume_from is None  # it died before its first save


@pytest.mark.parametrize("override", ["model=resnet18_fpn", "model.min_size=128", "optim=sgd", "weights=coco"])
def test_another_model_is_refused_pointing_to_weights(frcnn_cli, save_run, override):
    run = save_run("a")
    before = contents(run)
    status, output = frcnn_cli("train", "ckpt_path=last", f"run_dir={run}", override)
    assert status == 2
    assert override in output
    assert "weights=" in output
    assert contents(run) == before


def test_another_group_and_a_length_in_steps_take_effect(plan_of, save_run):
    run = save_run("a")
    plan, output = plan_of("ckpt_path=last", f"run_dir={run}", "data/augment=none", "trainer.max_steps=20")
    assert plan.settings.data.augment.flip == 0
    assert "data.augment.flip=0.0 (was 0.5)" in output
    assert (plan.settings.trainer.max_steps, plan.settings.trainer.max_epochs) == (20, None)


def test_a_length_that_the_run_has_passed_is_refused(frcnn_cli, save_run):
    save_run("a")
    status, output = frcnn_cli("train", "ckpt_path=last", "trainer.max_steps=2")
    assert status == 2
    assert "past the end" in output


def test_a_finished_run_says_so_and_changes_nothing(frcnn_cli, trained_run):
    before = contents(trained_run)
    status, output = frcnn_cli("train", "ckpt_path=last", f"runs_dir={trained_run.parent}", "data.num_workers=1")
    assert status == 0
    assert "has already finished" in output
    status, output = frcnn_cli("train", "ckpt_path=last", f"run_dir={trained_run}", "optim.lr=0.5")
    assert status == 2
    assert "no effect" in output
    assert contents(trained_run) == before


def test_a_moved_run_is_extended_on_moved_data(frcnn_cli, trained_run, shapes, tmp_path):
    shutil.copytree(trained_run, tmp_path / "moved")
    shutil.copytree(shapes, tmp_path / "data")
    before = contents(trained_run)
    status, output = frcnn_cli("train", "ckpt_path=last", "run_dir=moved", "data.root=data", "trainer.max_epochs=3")
    assert status == 0, output
    assert "warning: the labels" not in output, output
    facts = read_checkpoint(tmp_path / "moved/checkpoints/last.ckpt")["frcnn"]
    assert [entry["epoch"] for entry in facts["history"]] == [1, 2, 3]
    assert facts["config"]["data"]["root"] == str(tmp_path / "data")
    assert contents(trained_run) == before


def test_data_that_is_gone_is_asked_for_unless_it_moved_with_the_project(
    frcnn_cli, plan_of, save_run, shapes, tmp_path
):
    save_run("a", {"started_in": str(tmp_path / "old"), "data.root": str(tmp_path / "old/pictures")})
    status, output = frcnn_cli("train", "ckpt_path=last")
    assert status == 2
    assert "no longer at" in output
    assert "data.root=FOLDER" in output
    shutil.copytree(shapes, tmp_path / "pictures")
    assert plan_of("ckpt_path=last")[0].settings.data.root == str(tmp_path / "pictures")


def edited(shapes, folder, edit):
    shutil.copytree(shapes, folder)
    for file in folder.rglob("*.json"):
        labels = json.loads(file.read_text())
        edit(labels)
        file.write_text(json.dumps(labels))
    return f"data.root={folder}"


@pytest.mark.parametrize("finished", [False, True])
def test_changed_classes_are_refused(frcnn_cli, save_run, shapes, tmp_path, finished):
    root = edited(shapes, tmp_path / "renamed", lambda labels: labels["categories"][-1].update(name="zebra"))
    status, output = frcnn_cli("train", "ckpt_path=last", f"run_dir={save_run('a', finished=finished)}", root)
    assert status == 2
    assert "new: zebra" in output
    assert "weights=" in output


def test_changed_labels_are_reported(plan_of, save_run, shapes, tmp_path):
    root = edited(shapes, tmp_path / "corrected", lambda labels: labels["annotations"].pop())
    _, output = plan_of("ckpt_path=last", f"run_dir={save_run('a')}", root)
    assert "warning: the labels or file names of train and val have changed" in output


def test_best_and_other_files_fork_but_a_runs_last_file_goes_on(frcnn_cli, plan_of, save_run, tmp_path):
    run = save_run("a")
    before = contents(run)
    for asked in ("best", run / "checkpoints/previous.ckpt"):
        plan, _ = plan_of(f"ckpt_path={asked}")
        assert plan.resume_from.parent == run / "checkpoints"
        assert plan.run_dir != run
    assert plan_of(f"ckpt_path={run}/checkpoints/last.ckpt", "run_dir=fork")[0].run_dir == tmp_path / "fork"
    assert frcnn_cli("train", f"ckpt_path={run}/checkpoints/best.ckpt", f"run_dir={run}").status == 2
    assert contents(run) == before
    assert plan_of(f"ckpt_path={run}/checkpoints/last.ckpt")[0].run_dir == run


def test_a_damaged_last_falls_back_within_its_run_never_to_another(frcnn_cli, plan_of, save_run):
    save_run("older")
    run = save_run("a")
    (run / "checkpoints/last.ckpt").write_bytes(b"PK cut short")
    plan, output = plan_of("ckpt_path=last", "experiment=smoke")
    assert plan.resume_from == run / "checkpoints/previous.ckpt"
    assert "damaged" in output
    (run / "checkpoints/previous.ckpt").write_bytes(b"")
    status, output = frcnn_cli("train", "ckpt_path=last")
    assert status == 2
    assert "best.ckpt" in output


def test_a_run_from_two_gpus_goes_on_on_the_cpu(plan_of, save_run):
    on_gpus = {"trainer.accelerator": "gpu", "trainer.devices": [2, 3], "trainer.precision": "16-mixed"}
    save_run("a", on_gpus, derived={"trainer.accelerator": "cuda"})
    plan, output = plan_of("ckpt_path=last", "trainer.accelerator=cpu")
    assert [plan.settings.trainer.plain[key] for key in ("accelerator", "devices", "precision")] == [
        "cpu",
        1,
        "32-true",
    ]
    assert "the run had trainer.precision=16-mixed" in output
    assert [plan.requested["trainer"][key] for key in ("devices", "precision")] == [1, "32-true"]  # for next time
