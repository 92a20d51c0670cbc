"""Arguments as people type them, and their mistakes. None of this trains."""

import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from frcnn import cli, shell
from frcnn.cli.app import run_app
from frcnn.cli.arguments import read_command_line
from frcnn.config.composing import composed
from frcnn.config.job import Job

REPOSITORY = Path(__file__).parents[2]


def jobs_of(*arguments, name="train"):
    """The jobs that a command would be given."""
    jobs = []
    spy = types.ModuleType("spy")
    spy.run = jobs.append
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "spy", spy)
        run_app(name, spy, list(arguments))
    return jobs


def job_of(*arguments, name="train") -> Job:
    [job] = jobs_of(*arguments, name=name)
    return job


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_a_short_help_with_examples(frcnn_cli, name):
    status, output = frcnn_cli(name, "--help")
    assert status == 0
    assert output.count(f"frcnn {name}") >= 2
    assert len(output.splitlines()) <= 40
    assert name in frcnn_cli("--help").output


def test_help_and_a_mistyped_key_do_not_wait_for_torch(tmp_path):
    script = f"""
import sys
from frcnn.cli import main
statuses = [main([name, "--help"]) for name in {list(cli.COMMANDS)}]
statuses += [main([name, "no_such_key=1"]) for name in ("train", "eval", "predict", "export", "check", "doctor")]
print(set(statuses), sorted({{"torch", "numpy", "lightning", "matplotlib"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "{0, 2} []"


def test_train_py_is_frcnn_train(tmp_path):
    command = [sys.executable, REPOSITORY / "train.py", "optim.lrr=1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: 'optim.lrr' is not a key of `frcnn train`. Did you mean optim.lr?")


@pytest.mark.parametrize(
    ("arguments", "explanation"),
    [
        ("trian", "Did you mean `frcnn train`?"),
        ("train trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("train +optim.lrr=3", "Did you mean optim.lr?"),
        ("train batch_size=4", "Did you mean data.batch_size?"),
        ("train epochs=4", "Did you mean trainer.max_epochs?"),
        ("train augment=none", "Did you mean data/augment?"),
        ("train checkpoint=last", "'checkpoint' is a section"),
        ("train model=resnet50fpn", "Did you mean model=resnet50_fpn?"),
        ("train data=my/pictures", "use data.root=my/pictures"),
        ("train data/agument=none", "'data/agument'"),
        ("train optim.lr=fast", "optim.lr must be a number above 0"),
        ("train optim.lr=nan", "optim.lr must be a number above 0"),
        ("train optim.weight_decay=-1", "optim.weight_decay must be a number from 0"),
        ("train data.batch_size=2.5", "data.batch_size must be a whole number from 1"),
        ("train data.batch_size=true", "data.batch_size must be a whole number from 1"),
        ("train validation.loss=yes", "validation.loss must be true or false"),
        ("train data.root=", "data.root must be a path"),
        ("train trainer.accelerator=cdua", "Did you mean trainer.accelerator=cuda?"),
        ("train trainer.precision=64-true", "one of 32-true, 16-mixed, bf16-mixed"),
        ("train trainer.devices=0", "a count from 1"),
        ("train optim.lr=1e-3,3e-4", "Add -m"),
        ("train optim.lr=[1", "cannot read 'optim.lr=[1'"),
        ("train seed=${nothing}", "seed: Interpolation key 'nothing' not found"),
        ("train seed=???", "seed"),
        ("train ~optim.lr", "lacks optim.lr"),
        ("train --lr 0.1", "lr=0.1"),
        ("train --config-name nothing", "nothing"),
        ("train --config-dir nowhere", "nowhere"),
        ("train data.root=my pictures", "'data.root=my pictures'"),
        ("predict ckpt_path=best model.score_flor=0.1", "Did you mean model.score_floor?"),
        ("predict ckpt_path=a.ckpt model.min_size=640", "model.min_size cannot be changed in `frcnn predict`"),
        ("predict model=a.ckpt", "Use ckpt_path=a.ckpt"),
        ("predict weights=a.ckpt", "Did you mean ckpt_path?"),
        ("predict input=a.jpg", "Did you mean source?"),
        ("train -m optim.lr=1e-3,-1", "optim.lr=-1 is not valid"),
        ("train -m seed=1,2 run_dir=one", "Use runs_dir=one"),
        ("train --cfg job optim.lrr=1", "Did you mean optim.lr?"),
        ("train data/augment=null", "The options are flip"),
        ("train data=2007", "Did you mean data=voc2007?"),
        ("train data.classes={Käfer", "cannot read 'data.classes={Käfer'"),
        ("train -m seed=range(3,1)", "gives no values"),
        ("train -m optim.lrr=1,2", "Did you mean optim.lr?"),
        ("train -m model=vgg16,vgg17", "model=vgg17 does not exist"),
    ],
)
def test_a_mistake_is_explained_in_a_few_lines_and_leaves_nothing(frcnn_cli, tmp_path, arguments, explanation):
    status, output = frcnn_cli(*arguments.split())
    assert status == 2
    assert explanation in output
    assert output.startswith("error: ")
    assert len(output.splitlines()) <= 4
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "explanation"),
    [
        ("optim: {lrr: 1}", "Did you mean optim.lr?"),
        ("optim: {lr: [1", "mine.yaml"),
        ("seed: one", "seed must be"),
        ("3", "holds a single value"),
        ("true", "holds a single value"),
        ("[1, 2]", "error: "),
        ("defaults: 3", "experiment/mine"),
        ("# März", "UTF-8"),
    ],
)
def test_a_users_own_experiment_is_checked_too(frcnn_cli, tmp_path, content, explanation):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{content}\n", encoding="latin-1")
    status, output = frcnn_cli("train", "--config-dir", ".", "experiment=mine")
    assert status == 2
    assert explanation in output


@pytest.mark.parametrize("content", ["seed: 1", "\ufeff# @package _global_\ndefaults: [override /optim: sgd]"])
def test_an_experiment_without_its_header_is_explained(frcnn_cli, tmp_path, content):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(content, encoding="utf-8")
    status, output = frcnn_cli("train", "--config-dir", ".", "experiment=mine")
    assert status == 2
    assert "# @package _global_" in output


@pytest.mark.parametrize(
    "path",
    ["Fotos-März", "export (1)", "a,b", "lr=0.1", "2007", "1e3", "true", '[old] it\'s "new"', "C:\\data\\", "写真 #1"],
)
def test_paths_arrive_as_typed(path):
    assert job_of(f"data.root={path}").settings.data.root == path


def test_a_path_that_exists_is_never_read_as_syntax(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("[2024]", "${seed}", "a,b"):
        Path(name).mkdir()
    config = job_of("-m", "data.train=[2024]", "data.val=${seed}", "data.test=a,b").settings.plain
    assert [config["data"][split] for split in ("train", "val", "test")] == ["[2024]", "${seed}", "a,b"]


def test_home_lists_quotes_and_interpolations():
    config = job_of(
        "data.root=~/a",
        "data.train=[~/b (1).json, März]",
        "data.val='c,d'",
        "run_dir=runs/seed ${seed}",
        "data.classes={Käfer:bug,traffic light:light}",
    ).settings.plain
    assert config["data"]["root"] == str(Path.home() / "a")
    assert config["data"]["train"] == [str(Path.home() / "b (1).json"), "März"]
    assert (config["data"]["val"], config["run_dir"]) == ("c,d", "runs/seed 0")
    assert config["data"]["classes"] == {"Käfer": "bug", "traffic light": "light"}


def test_a_sweep_splits_paths_at_commas(tmp_path):
    jobs = jobs_of("data.root=März,export (1)", "-m", f"runs_dir={tmp_path}")
    assert [job.settings.data.root for job in jobs] == ["März", "export (1)"]


def test_a_sweep_over_a_groups_options(tmp_path):
    jobs = jobs_of("-m", "model=glob(resnet18*)", "experiment=null", f"runs_dir={tmp_path}")
    assert [job.settings.model.name for job in jobs] == ["resnet18_fpn", "resnet18_lite"]


def test_the_average_can_be_turned_off():
    assert job_of("ema.decay=null").settings.ema.decay is None


def test_no_key_needs_a_plus_and_none_minds_one():
    job = job_of("+trainer.max_epochs=3", "trainer.deterministic=true", "+experiment=smoke", "data.augment=none")
    assert (job.settings.trainer.max_epochs, job.settings.trainer.deterministic) == (3, True)
    assert (job.choices["experiment"], job.choices["data/augment"]) == ("smoke", "none")


def test_other_commands_take_trainings_keys_to_pick_a_run():
    job = job_of("ckpt_path=best", "optim.lr=1e-3", "model=vgg16", "data.root=elsewhere", name="eval")
    assert job.run_keys == {"optim.lr": 1e-3, "choices.model": "vgg16"}


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.text("a \\'\"${},[]()=ä\n", min_size=1, max_size=8))
@example("a\\'${b}\\\"\\")
def test_printed_commands_can_be_pasted(text):
    words = shlex.split(shell.command("train", run_dir=text, **{"data.train": [text, "b"]}))
    config, _ = composed("train", *read_command_line("train", words[words.index("train") + 1 :]).overrides)
    assert (config["run_dir"], config["data"]["train"]) == (text, [text, "b"])


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted((REPOSITORY / "conf").glob("*/**/*.yaml")), ids=lambda file: file.stem)
def test_every_option_of_every_group_passes_the_rules(file):
    group = file.parent.relative_to(REPOSITORY / "conf").as_posix()
    job = job_of(f"{group}={file.stem}")
    assert "oc.env" not in str(job.settings)  # no address of ours passes for a credential
    # Loggers can be a list, so they are settings and no choice.
    assert (list(job.settings.logger) if group == "logger" else [job.choices[group]]) == [file.stem]


def test_a_sweep_may_mix_a_folder_with_a_list_of_rounds():
    line = read_command_line("train", ["-m", "data.root=a,[a,b c],[d[1],e]"])
    assert line.overrides == ['++data.root="a",["a","b c"],["d[1]","e"]']
