"""One command or Python call: its settings, and which of them the user gave."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from frcnn.config.dotted import Config, within
from frcnn.config.keys import flatten
from frcnn.config.settings import Section

S = TypeVar("S", bound=Section, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Job(Generic[S]):
    settings: S  # resolved and checked, with ~ expanded in paths
    typed: tuple[str, ...] = ()  # the keys and groups on the command line or in the call
    choices: dict[str, str | None] = field(default_factory=dict)  # the option of each config group
    from_own_files: tuple[str, ...] | None = None  # the keys and groups that the user's config files change, if any
    run_keys: Config = field(default_factory=dict)  # training's keys, given to another command to pick a run
    swept: tuple[str, ...] | None = None  # in a sweep, the keys and groups that differ between its jobs
    earlier_runs: tuple[Path, ...] | None = None  # in a sweep, those that were saved before it began, newest first
    folder: Path | None = None  # where the user told Hydra to put this job
    started: float = field(default_factory=time.time)  # trainer.budget counts from here

    @property
    def given(self) -> Config:
        """The value of each key that was typed, directly or through a group."""
        return self._values([name.replace("/", ".") for name in self.typed])

    @property
    def overrides(self) -> Config:
        """The value of each key that was typed directly. A group's option is the key `choices.GROUP`."""
        return self._values([self.as_key(name) for name in self.typed])

    def has_chosen(self, name: str) -> bool:
        """Whether the user has set this key or group, by typing it or in a config file of their own."""
        return name in (*self.typed, *(self.from_own_files or ()))

    def as_key(self, name: str) -> str:
        return f"choices.{name}" if name in self.choices else name

    def _values(self, keys: list[str]) -> Config:
        return {key: value for key, value in flatten(self.settings.plain).items() if within(key, *keys)}
