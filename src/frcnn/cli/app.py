"""Runs a command module, which has HELP and `run(job)`, as a Hydra app."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from frcnn import shell, terminal
from frcnn.cli import sweep, sweep_folder
from frcnn.cli.arguments import HYDRA_FOLDERS, MAPPING_RESOLVER, CommandLine, read_command_line, read_mapping
from frcnn.config.composing import CONF, choices_of, make_job, plain
from frcnn.config.job import Job
from frcnn.config.mistakes import from_hydra
from frcnn.config.secrets import redacted
from frcnn.config.settings import TrainSettings, Writes
from frcnn.errors import UserError, explained_torchvision
from frcnn.runs.finding import runs_by_age, with_found_weights
from frcnn.runs.presets import overrides_from_weights

# Hydra writes and logs nothing: the commands choose their own folders.
_QUIET = ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]

OmegaConf.register_new_resolver(MAPPING_RESOLVER, read_mapping)


def run_app(name: str, command: ModuleType, arguments: list[str]) -> None:
    line = read_command_line(name, arguments)
    typed = set(map(shell.key_of, line.overrides))
    in_hydras_folder = HYDRA_FOLDERS[line.is_sweep] in typed
    has_sweep_folder = "hydra.sweep.dir" in typed  # even without -m: a config file may start the sweep
    try:
        swept = sweep.checked_keys(name, line.overrides) if line.is_sweep else ()
        task = Task(name, command.__name__, swept=swept, in_hydras_folder=in_hydras_folder)
        if line.flags.keys() & {"--cfg", "--info"}:
            _show_config(task, line)
            return
        if line.is_sweep or has_sweep_folder:  # or a mistake would be reported by every job
            _run_hydra(replace(task, only_check=True, claims_folder=has_sweep_folder), sweep.first_job(line))
        with sweep.session(name, arguments, own_folder=not (in_hydras_folder or has_sweep_folder)) as overrides:
            _run_hydra(task, replace(line, overrides=[*overrides, *line.overrides]))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise from_hydra(name, error) from error


@dataclass
class Task:
    """What Hydra calls for each job. A launcher may pickle it and call it on another machine."""

    name: str
    module: str
    swept: tuple[str, ...]
    in_hydras_folder: bool
    only_check: bool = False
    claims_folder: bool = False
    earlier_runs: dict[str, tuple[Path, ...]] = field(default_factory=dict)  # by runs_dir; copies share it
    outcome: Any = None  # of a single job: its result, or its exception

    def run(self, composed: DictConfig) -> float | None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:  # by -m, or by a config file
            return sweep.run_job(self.name, self.swept, lambda swept: self._run_job(composed, swept))
        try:
            self.outcome = self._run_job(composed)
        except Exception as failure:  # past Hydra, which would print a line of its own first
            self.outcome = failure
        return None

    def _run_job(self, composed: DictConfig, swept: tuple[str, ...] | None = None) -> tuple[Job[Any], Any]:
        hydra_settings = HydraConfig.get()
        job = _current_job(self.name, composed)
        if self.claims_folder:
            overwrite = isinstance(job.settings, Writes) and job.settings.overwrite
            folder = Path(hydra_settings.sweep.dir)
            sweep_folder.claim(folder, is_search=sweep.is_search(hydra_settings), overwrite=overwrite)
        if isinstance(job.settings, TrainSettings) and (self.only_check or swept is not None):
            runs_dir = job.settings.runs_dir  # listed before the first job, so that weights=best means none of them
            if runs_dir not in self.earlier_runs:
                self.earlier_runs[runs_dir] = runs_by_age(Path(runs_dir).absolute())
            job = replace(job, earlier_runs=self.earlier_runs[runs_dir])
        if self.only_check:
            return job, None
        if self.in_hydras_folder:
            job = replace(job, folder=Path(hydra_settings.runtime.output_dir))
        with explained_torchvision():
            return job, importlib.import_module(self.module).run(replace(job, swept=swept))


def _current_job(name: str, composed: DictConfig) -> Job[Any]:
    settings = HydraConfig.get()
    overrides = cast(list[str], OmegaConf.to_container(settings.overrides.task))
    main = next(source.path for source in settings.runtime.config_sources if source.provider == "main")
    own_primary = (Path(main), settings.job.config_name) != (CONF, name)
    typed = [*map(shell.key_of, overrides)]
    return make_job(name, plain(composed), choices_of(settings), typed=typed, own_primary=own_primary)


def _show_config(task: Task, line: CommandLine) -> None:
    """Hydra's --cfg and --info, checked first, and with the model that a run would get."""
    if "--cfg" in line.flags:
        job, _ = _run_hydra(replace(task, only_check=True), sweep.first_job(line))
        if isinstance(job.settings, TrainSettings):
            line = replace(line, overrides=[*line.overrides, *overrides_from_weights(with_found_weights(job))])
    with redirect_stdout(io.StringIO()) as shown:
        _run_hydra(task, line)
    terminal.say(redacted(shown.getvalue().rstrip("\n")))


def _run_hydra(task: Task, line: CommandLine) -> Any:
    app = hydra.main(config_path=str(CONF), config_name=task.name, version_base="1.3")(task.run)
    with _hydra_environment([*_QUIET, *line.overrides, *line.flag_words()]):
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
    if isinstance(task.outcome, Exception):
        raise task.outcome
    return task.outcome


@contextmanager
def _hydra_environment(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and raises its errors, instead of printing them and exiting, only with this variable."""
    outer_arguments, outer_setting = sys.argv[1:], os.environ.get("HYDRA_FULL_ERROR")
    sys.argv[1:], os.environ["HYDRA_FULL_ERROR"] = arguments, "1"
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None  # Hydra 1.3 gives argparse a help that is no string, which Python 3.14 refuses
    try:
        yield
    finally:
        del parser._check_help  # the inherited method shows again
        sys.argv[1:] = outer_arguments
        if outer_setting is None:
            del os.environ["HYDRA_FULL_ERROR"]
