"""What a command's `run` receives."""

from dataclasses import dataclass
from pathlib import Path

from frcnn.dotted import Config


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config  # resolved and checked, with ~ expanded in paths
    given: Config  # dotted key -> value, for every key that the command line sets, directly or through a group

    def checkpoint(self) -> Path:
        """The file that `ckpt_path`, `runs_dir` and `run_dir` name."""
        from frcnn.training.runs import find_checkpoint

        return find_checkpoint(self.config)
