"""Runs a command module, which has HELP and `run(job)`, as a Hydra app."""

import argparse
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from frcnn.addresses import masked
from frcnn.cli import sweep, sweep_folder
from frcnn.cli.arguments import MAPPING_RESOLVER, read_mapping
from frcnn.cli.command_line import CommandLine, read_command_line
from frcnn.cli.jobs import current_job
from frcnn.config.composing import CONF
from frcnn.config.keys import flatten, rules_of
from frcnn.config.mistakes import from_hydra
from frcnn.config.rules import PATH
from frcnn.config.settings import Writes
from frcnn.errors import UserError, explained_torchvision
from frcnn.shell import key_of

# Hydra writes and logs nothing: the commands choose their own folders.
_QUIET = ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
_HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir")

OmegaConf.register_new_resolver(MAPPING_RESOLVER, read_mapping)


def run_app(name: str, command: ModuleType, arguments: list[str]) -> None:
    rules = rules_of("train") | rules_of(name)  # the other commands take training's keys to pick a run
    own_keys = flatten(yaml.safe_load((CONF / f"{name}.yaml").read_bytes()) or {})
    line = read_command_line(name, arguments, rules | dict.fromkeys(_HYDRA_FOLDERS, PATH), own_keys)
    line = _without_passwords(line) if name == "predict" else line
    typed = set(map(key_of, line.overrides))
    hydra_folder = _HYDRA_FOLDERS[line.is_sweep] in typed
    sweeps_in_given_folder = "hydra.sweep.dir" in typed  # even without -m: a config file may start the sweep
    try:
        swept = sweep.checked_keys(name, line.overrides) if line.is_sweep else ()
        task = Task(name, command.__name__, swept=swept, in_hydras_folder=hydra_folder)
        # Else a mistake would be reported by every job, or by none.
        if line.is_sweep or sweeps_in_given_folder or "--cfg" in line.flags:
            claims = sweeps_in_given_folder and "--cfg" not in line.flags
            _run_hydra(dataclasses.replace(task, only_check=True, claims_folder=claims), sweep.first_job(line), [])
        with sweep.bookkeeping(name, arguments, own_folder=not (hydra_folder or sweeps_in_given_folder)) as overrides:
            _run_hydra(task, line, overrides)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise from_hydra(name, error) from error


def _without_passwords(line: CommandLine) -> CommandLine:
    """Hydra prints the command line for --cfg and --info, and records that of a sweep."""
    shown = [masked(override) for override in line.overrides]
    if line.is_sweep and shown != line.overrides:
        raise UserError(
            "a sweep records its command line, and this one holds a password.\n"
            "Put the address into an environment variable, and give 'source=${oc.env:NAME}'."
        )
    return dataclasses.replace(line, overrides=shown) if {"--cfg", "--info"} & line.flags.keys() else line


@dataclasses.dataclass
class Task:
    """What Hydra calls for each job. A launcher may pickle it and call it on another machine."""

    name: str
    module: str
    swept: tuple[str, ...]
    in_hydras_folder: bool
    only_check: bool = False
    claims_folder: bool = False
    failure: Exception | None = None

    def run(self, composed: DictConfig) -> Any:
        if HydraConfig.get().mode == RunMode.MULTIRUN:  # by -m, or by a config file
            with sweep.job_record(self.swept) as (swept, record):
                return sweep.for_sweeper(self._run_job(composed, swept=swept, record=record))
        try:
            return self._run_job(composed)
        except Exception as failure:  # past Hydra, which would print a line of its own first
            self.failure = failure
            return None

    def _run_job(self, composed: DictConfig, **in_sweep: Any) -> Any:
        command = importlib.import_module(self.module)
        job = current_job(self.name, composed)
        if self.claims_folder:
            settings = HydraConfig.get()
            is_search = settings.runtime.choices["hydra/sweeper"] != "basic"
            overwrite = isinstance(job.settings, Writes) and job.settings.overwrite
            sweep_folder.claim(Path(settings.sweep.dir), is_search=is_search, overwrite=overwrite)
        if self.only_check:
            return None
        folder = Path(HydraConfig.get().runtime.output_dir) if self.in_hydras_folder else None
        with explained_torchvision():
            return command.run(dataclasses.replace(job, folder=folder, **in_sweep))


def _run_hydra(task: Task, line: CommandLine, overrides: list[str]) -> None:
    app = hydra.main(config_path=str(CONF), config_name=task.name, version_base="1.3")(task.run)
    with _as_hydra_expects([*_QUIET, *overrides, *line.overrides, *line.flag_words()]), _help_unchecked():
        try:
            app()
        except ValueError as error:  # how Hydra refuses a malformed config file
            if line.is_sweep or isinstance(error, OmegaConfBaseException):  # a job's own, or explained above
                raise
            raise from_hydra(task.name, error) from error
        except OSError as error:
            if "Invalid loaded object type" not in str(error):  # how OmegaConf refuses a file of one number or date
                raise
            raise UserError(
                "a config file that the command line names holds a single value.\nWrite its settings as `key: value`."
            ) from error
    if task.failure is not None:
        raise task.failure


@contextmanager
def _as_hydra_expects(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and raises its errors, instead of printing them and exiting, only with this variable."""
    outer_arguments, outer_setting = sys.argv[1:], os.environ.get("HYDRA_FULL_ERROR")
    sys.argv[1:], os.environ["HYDRA_FULL_ERROR"] = arguments, "1"
    try:
        yield
    finally:
        sys.argv[1:] = outer_arguments
        if outer_setting is None:
            del os.environ["HYDRA_FULL_ERROR"]


@contextmanager
def _help_unchecked() -> Iterator[None]:
    """Hydra 1.3 gives argparse a help that is no string, which Python 3.14 refuses. No public hook comes between."""
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None
    try:
        yield
    finally:
        del parser._check_help  # the inherited method shows again
