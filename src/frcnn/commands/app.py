"""Runs a command module as a Hydra app."""

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, cast
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from frcnn.commands.arguments import for_hydra, key_of
from frcnn.commands.job import Job
from frcnn.commands.keys import SHARED_RULES
from frcnn.commands.rules import check_values
from frcnn.dotted import Config, flatten, updated, within
from frcnn.errors import UserError

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
_QUIET = ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]


def run_app(name: str, command: ModuleType, arguments: list[str]) -> None:
    rules = SHARED_RULES | getattr(command, "RULES", {})
    flags = [argument for argument in arguments if "=" not in argument]
    overrides = [for_hydra(argument, rules, sweeping="-m" in flags) for argument in arguments if "=" in argument]
    jobs = []

    def task(composed: DictConfig) -> None:
        config = cast(Config, OmegaConf.to_container(composed, resolve=True))
        check_values(config, rules, {})
        config = updated(config, {k: _expanded(v) for k, v in flatten(config).items() if k in rules and rules[k].is_path})
        keys = [key_of(override).replace("/", ".") for override in HydraConfig.get().overrides.task]
        jobs.append(Job(config=config, given={k: v for k, v in flatten(config).items() if within(k, *keys)}))

    argv = [sys.argv[0], *flags, *_QUIET, *overrides]
    try:
        with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
            hydra.main(config_path=str(CONF), config_name=name, version_base="1.3")(task)()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error)) from error
    for job in jobs:
        command.run(job)


def _expanded(value: Any) -> Any:
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111
