"""No secret is stored or printed, and the code that needs one still gets it."""

import os
import shlex
from pathlib import Path
from unittest import mock

import pytest
import yaml
from omegaconf import OmegaConf

from frcnn.config.composing import compose_job
from frcnn.config.secrets import revealed
from tests.cli.test_arguments import job_of
from tests.config import spy
from tests.training.harness import TINY, Run, stop_after, train

SECRET = "s3cr-0f-mine"
ADDRESS = f"https://ann:{SECRET}@tracker.invalid/api"
SPY = f"callbacks.spy._target_={spy.__name__}.Spy"


@pytest.fixture(autouse=True)
def own_environment(frcnn_cli):
    with mock.patch.dict(os.environ, MY_SECRET=SECRET):
        spy.given.clear()
        yield


def files_with_the_secret():
    return [file for file in Path().rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def forget_typed_credentials():
    """As a new process has."""
    for name in [name for name in os.environ if name.startswith("FRCNN_SECRET_")]:
        del os.environ[name]


@pytest.mark.parametrize(
    ("typed", "stored", "real"),
    [
        ("${oc.env:MY_SECRET}", "${oc.env:MY_SECRET}", SECRET),
        ("${oc.decode:${oc.env:MY_SECRET}}", "${oc.env:MY_SECRET}", SECRET),
        ("${oc.env:NOT_SET,${oc.env:MY_SECRET}}", "${oc.env:MY_SECRET}", SECRET),
        ("${oc.env:NOT_SET,plain}", "plain", "plain"),
        ("seed ${seed}, ${oc.env:MY_SECRET}", "seed 0, ${oc.env:MY_SECRET}", f"seed 0, {SECRET}"),
        (ADDRESS.replace(SECRET, "${oc.env:MY_SECRET}"), ADDRESS.replace(SECRET, "${oc.env:MY_SECRET}"), ADDRESS),
        ("https://tracker.invalid/api", "https://tracker.invalid/api", "https://tracker.invalid/api"),
    ],
)
def test_a_value_from_the_environment_stays_a_reference(typed, stored, real):
    arguments = job_of(f"logger.wandb.a='{typed}'", "logger.wandb.b=${logger.wandb.a}").settings.logger["wandb"]
    assert arguments == {"a": stored, "b": stored}
    assert revealed("logger.wandb", arguments) == {"a": real, "b": real}


def test_a_config_from_the_users_own_app_keeps_its_references_but_paths_and_numbers_are_values(monkeypatch):
    monkeypatch.setenv("MY_SEED", "7")
    given = {"logger": {"wandb": {"notes": "${oc.env:MY_SECRET}"}}, "data": {"root": "/data/${oc.env:MY_SEED}"}}
    settings = compose_job("train", OmegaConf.create(given | {"seed": "${oc.decode:${oc.env:MY_SEED}}"})).settings
    assert settings.logger["wandb"] == {"notes": "${oc.env:MY_SECRET}"}
    assert (settings.data.root, settings.seed) == ("/data/7", 7)


@pytest.mark.parametrize(
    ("key", "value"), [("uri", ADDRESS), ("uri", f"https://tracker.invalid/?k={SECRET}"), ("api_key", SECRET)]
)
def test_a_typed_credential_is_kept_out_of_the_settings(frcnn_cli, key, value):
    typed = f"logger.wandb.{key}={value}"
    for job in (job_of(typed), compose_job("train", {f"logger.wandb.{key}": value})):
        assert SECRET not in str(job)
        assert revealed("logger", job.settings.logger)["wandb"] == {key: value}
    assert SECRET not in frcnn_cli("train", "--cfg", "job", typed).output


def test_a_run_stores_no_secret_and_says_what_to_give_again(shapes):
    keys = (SPY, "callbacks.spy.name=${oc.env:MY_SECRET}", f"callbacks.spy.address={ADDRESS}", "logger=[csv]")
    run, both = Run(Path("run"), shapes, *keys, "trainer.max_steps=3"), {"name": SECRET, "address": ADDRESS}
    output = run.start(whole=True, **stop_after(1))
    assert spy.given == [both]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["callbacks"]["spy"]["name"] == "${oc.env:MY_SECRET}"

    forget_typed_credentials()
    output += (asked := run.resume(**stop_after(2)))
    assert spy.given == [both]
    again = asked.partition("in place of ***, add ")[2].splitlines()[0].replace("***", ADDRESS)
    output += run.resume(*shlex.split(again), whole=True)
    assert spy.given == [both, both]
    assert SECRET not in output
    assert files_with_the_secret() == []


def test_a_resume_reads_the_variable_anew_and_names_it_when_it_is_not_set(shapes, monkeypatch):
    run = Run(Path("run"), shapes, SPY, "callbacks.spy.name=${oc.env:MY_SECRET}")
    train(*run.start_arguments, whole=True, **stop_after(1))
    monkeypatch.setenv("MY_SECRET", "rotated")
    run.resume(**stop_after(2))
    monkeypatch.delenv("MY_SECRET")
    assert "needs the environment variable MY_SECRET" in run.resume(**stop_after(3))
    assert spy.given == [{"name": SECRET}, {"name": "rotated"}]


def test_an_error_of_the_users_code_does_not_repeat_its_secret(frcnn_cli, shapes):
    keys = (f"callbacks.a._target_={spy.__name__}.Refusing", "callbacks.a.address=${oc.env:MY_SECRET}")
    status, output = frcnn_cli("train", *TINY, f"data.root={shapes}", *keys)
    assert status == 2
    assert "cannot reach ${oc.env:MY_SECRET}" in output


def test_a_sweep_records_no_credential_from_its_command_line_or_a_config_file(frcnn_cli, monkeypatch, tmp_path_factory):
    mine = tmp_path_factory.mktemp("mine")
    (mine / "experiment").mkdir()
    (mine / "experiment/mine.yaml").write_text(f"# @package _global_\nlogger: {{wandb: {{b: '{ADDRESS}'}}}}")
    loggers = []
    monkeypatch.setattr("frcnn.commands.train.run", lambda job: loggers.append(revealed("", job.settings.logger)))
    sweep = ("-m", f"logger.wandb.a={ADDRESS},{ADDRESS.replace('ann', 'bob')}", "hydra.sweep.dir=sweep")
    status, output = frcnn_cli("train", f"--config-dir={mine}", "experiment=mine", *sweep)
    assert status == 0, output
    assert [each["wandb"] for each in loggers] == [
        {"a": ADDRESS.replace("ann", who), "b": ADDRESS} for who in ("ann", "bob")
    ]
    assert Path("sweep/multirun.yaml").is_file()
    assert SECRET not in output
    assert files_with_the_secret() == []
