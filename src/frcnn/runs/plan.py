"""A job once its run is chosen: all that the ranks have to agree on before they train."""

from dataclasses import dataclass, field
from pathlib import Path

from frcnn import shell
from frcnn.config.dotted import Config
from frcnn.config.keys import LENGTH_KEYS
from frcnn.config.settings import TrainSettings
from frcnn.runs.checkpoint import RunState


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: TrainSettings
    requested: Config  # the settings before anything was derived, by which later commands recognise the run
    started: float  # the job's `time.time()`
    resume_from: Path | None = None  # the checkpoint to go on from
    saved: RunState | None = None  # its state; the tensors are left to Lightning
    is_own: bool = False  # the run goes on in that checkpoint's folder; otherwise it forks
    changes: Config = field(default_factory=dict)  # from the saved run's settings

    @property
    def run_dir(self) -> Path:
        assert self.settings.run_dir is not None, "the folder has not been made yet"
        return Path(self.settings.run_dir)

    @property
    def is_finished(self) -> bool:
        if self.saved is None or not self.saved.finished:
            return False
        return not self.changes.keys() & LENGTH_KEYS or self.is_past_end

    @property
    def is_past_end(self) -> bool:
        """Whether the checkpoint has trained for longer than is now asked for."""
        if self.saved is None:
            return False
        trainer = self.settings.trainer
        limits = [(self.saved.step, trainer.max_steps), (self.saved.epoch, trainer.max_epochs)]
        return any(isinstance(limit, int) and begun > limit for begun, limit in limits)

    def as_message(self) -> Config:
        """For the other ranks of a cluster. Of the saved state, they need only how far it got."""
        saved = self.saved and {name: getattr(self.saved, name) for name in ("step", "cursor", "finished")}
        file = self.resume_from and str(self.resume_from)
        return vars(self) | {"settings": self.settings.plain, "resume_from": file, "saved": saved}

    @classmethod
    def from_message(cls, message: Config) -> "Plan":
        file, saved = message["resume_from"], message["saved"]
        objects: Config = {
            "settings": TrainSettings(message["settings"]),
            "resume_from": file and Path(file),
            "saved": saved and RunState(config={}, **saved),
        }
        return cls(**message | objects)


def resume_command(run_dir: Path, **overrides: object) -> str:
    return shell.command("train", ckpt_path="last", run_dir=run_dir, **overrides)
