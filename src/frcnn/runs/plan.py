"""A job once its run is chosen: all that the ranks have to agree on before they train."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from frcnn import shell
from frcnn.config.dotted import Config
from frcnn.config.keys import LENGTH_KEYS
from frcnn.config.settings import TrainSettings
from frcnn.runs.checkpoint import RunState


@dataclass(frozen=True, kw_only=True)
class Saved:
    """What a checkpoint says of its run; the tensors are left to Lightning."""

    file: Path
    state: RunState
    is_own: bool  # the run goes on in this checkpoint's folder; otherwise it forks

    @property
    def folder(self) -> Path:
        file = self.file.absolute()
        return file.parents[1] if file.parent.name == "checkpoints" else file.parent

    @property
    def epoch(self) -> int:
        """The latest that has begun, counted from 1."""
        assert self.state.cursor is not None
        return self.state.cursor["epoch"] + bool(self.state.cursor["images"])


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: TrainSettings
    requested: Config  # the settings before anything was derived, by which later commands recognise the run
    started: float  # the job's `time.time()`
    saved: Saved | None = None
    changes: Config = field(default_factory=dict)  # from the saved run's settings

    @property
    def run_dir(self) -> Path:
        assert self.settings.run_dir is not None, "the folder has not been made yet"
        return Path(self.settings.run_dir)

    @property
    def resume_from(self) -> Path | None:
        return None if self.saved is None else self.saved.file.absolute()

    @property
    def logger_runs(self) -> Config:
        """The ids of this run at MLflow and W&B. A fork gets new ones."""
        return self.saved.state.logger_runs if self.saved and self.saved.is_own else {}

    @property
    def is_finished(self) -> bool:
        if self.saved is None or not self.saved.state.finished:
            return False
        return not self.changes.keys() & LENGTH_KEYS or self.is_past_end

    @property
    def is_past_end(self) -> bool:
        """Whether the checkpoint has trained for longer than is now asked for."""
        if self.saved is None:
            return False
        trainer = self.settings.trainer
        limits = [(self.saved.state.step, trainer.max_steps), (self.saved.epoch, trainer.max_epochs)]
        return any(isinstance(limit, int) and begun > limit for begun, limit in limits)

    def as_message(self) -> Config:
        """For the other ranks of a cluster. They read the checkpoint's state themselves."""
        saved = self.saved and asdict(self.saved) | {
            "file": str(self.resume_from),
            "state": {"config": {}, "step": self.saved.state.step},
        }
        return {"settings": self.settings.plain, "requested": self.requested, "started": self.started, "saved": saved}

    @classmethod
    def from_message(cls, message: Config) -> "Plan":
        saved = message["saved"] and Saved(
            file=Path(message["saved"]["file"]),
            state=RunState(**message["saved"]["state"]),
            is_own=message["saved"]["is_own"],
        )
        settings = TrainSettings(message["settings"])
        return cls(settings=settings, requested=message["requested"], started=message["started"], saved=saved)


def resume_command(run_dir: Path, **overrides: object) -> str:
    return shell.command("train", ckpt_path="last", run_dir=run_dir, **overrides)
