"""From the config that a Hydra app has composed to a checked Job."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from frcnn import shell
from frcnn.config.composing import CONF, Choices, checked_job, choices_of, default_groups, group_override, plain
from frcnn.config.dotted import Config
from frcnn.config.earlier_default import with_fitting_model
from frcnn.config.job import Job
from frcnn.config.keys import flatten
from frcnn.runs.migrations import is_released


def current_job(name: str, composed: DictConfig) -> Job[Any]:
    settings = HydraConfig.get()
    overrides = cast(list[str], OmegaConf.to_container(settings.overrides.task, resolve=False))

    def job_with(more: dict[str, str]) -> Job[Any]:
        added = [group_override(*each) for each in more.items()]
        config = plain(hydra.compose(settings.job.config_name, [*overrides, *added]) if more else composed)
        choices = choices_of(settings) | more
        job = checked_job(name, config, _defaults(name, choices), choices, typed=[*map(shell.key_of, overrides)])
        return replace(job, from_own_files=_from_own_files(flatten(config), choices)) if name == "train" else job

    return with_fitting_model(name, job_with)


def _from_own_files(flat: Config, choices: Choices) -> tuple[str, ...] | None:
    """None if all files are frcnn's. An option that is not a default or released may be the user's, even in conf/."""
    settings = HydraConfig.get()
    sources = {source.provider: source.path for source in settings.runtime.config_sources}
    if Path(sources["main"]) != CONF:
        return (*flat, *choices)
    entries = yaml.safe_load((CONF / "train.yaml").read_bytes())["defaults"]
    usual = {group: option for entry in entries if isinstance(entry, dict) for group, option in entry.items()}
    ours = {
        group: option for group, option in choices.items() if option == usual.get(group) or is_released(group, option)
    }
    if ours == choices and settings.job.config_name == "train":
        return None
    groups = tuple(f"{group}={option}" for group, option in ours.items() if option)
    defaults = flatten(_composed("train", groups, tuple(sources.values())))
    keys = [key for key, value in flat.items() if key not in defaults or defaults[key] != value]
    return (*keys, *(group for group, option in choices.items() if option != usual.get(group)))


def _defaults(name: str, choices: Choices) -> Config:
    settings = HydraConfig.get()
    sources = {source.provider: source.path for source in settings.runtime.config_sources}
    primary = name if Path(sources["main"], f"{name}.yaml").is_file() else settings.job.config_name
    return _composed(primary, tuple(default_groups(choices)), tuple(sources.values()))


@functools.cache  # a sweep's jobs mostly ask for the same
def _composed(primary: str | None, chosen: tuple[str, ...], search_path: tuple[str, ...]) -> Config:
    return plain(hydra.compose(primary, list(chosen)), resolve=False)
