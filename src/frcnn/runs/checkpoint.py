"""Reading and writing checkpoint files: Lightning's format, with the RunState under the key "frcnn".

PyTorch is imported only where tensors are read or written, so that finding and listing runs starts at once.
"""

import io
import math
import pickle
import struct
from collections import OrderedDict
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from frcnn import shell, terminal
from frcnn.config.dotted import Config
from frcnn.datasets.annotations import with_kept_annotations
from frcnn.errors import UserError
from frcnn.files import newest, replacing
from frcnn.model.tensor_file import DamagedCheckpoint, peek, read_tensor_file
from frcnn.runs.migrations import upgraded

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
WEIGHTS_PREFIX = "model."
VALIDATION_LOSS = "val_loss"
LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"
CHECKPOINTS = LAST, PREVIOUS, BEST  # in the order in which a resume tries them
NOT_EXPORTED = "(not exported)"  # stands in an export for a path of the user's
_ZIP_ENTRY = struct.Struct("<26xHH")  # the lengths of its name and extra field, which its content follows

Checkpoint = dict[str, Any]
Validation = dict[str, Any]  # its epoch (from 1), step, mean training loss and overall figures


def merit(entry: Validation, monitor: str) -> float:
    """The monitored figure, signed so that more is better."""
    if (value := entry.get(monitor)) is None:
        return -math.inf
    return -value if monitor == VALIDATION_LOSS else value


@dataclass(kw_only=True)
class RunState:
    """All that a checkpoint says of its run, apart from tensors. Nothing in it depends on the clock."""

    config: Config  # the settings, with all that was derived
    requested: Config = field(default_factory=dict)  # before that: later commands recognise the run by these
    classes: list[str] = field(default_factory=list)
    class_ids: list[int | str] = field(default_factory=list)
    threshold: float | dict[str, float] | None = None
    class_thresholds: dict[str, float] | None = None
    data_fingerprint: dict[str, str] = field(default_factory=dict)  # by split; empty unless frcnn trained the weights
    trained_on: str | None = None  # the images' keys, packed
    validated_on: str | None = None  # likewise, so that `select` knows them after they have moved
    leak: str | None = None  # says how many validation images have their scene in train
    step: int = 0  # stored as Lightning's "global_step"
    cursor: Config | None = None  # the epochs done, and the images done of the next
    history: list[Validation] = field(default_factory=list)
    losses: tuple[float, int] = (0.0, 0)  # sum and count of the training losses since the last validation
    best_step: int | None = None  # of the validation that best.ckpt holds
    finished: bool = False
    logger_runs: Config = field(default_factory=dict)  # the run's ids at MLflow and W&B

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """Of a checkpoint that `read_checkpoint` has checked and upgraded."""
        stored = checkpoint["frcnn"] | {"step": checkpoint.get("global_step", 0)}
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    @classmethod
    def found_in(cls, content: dict[str, Any]) -> Self | None:
        """In what `peek` or `read_outline` returns; None if that is no checkpoint of ours."""
        stored = content.get("frcnn")
        if not isinstance(stored, dict) or not isinstance(stored.get("config"), dict):
            return None
        return cls.of(content | {"frcnn": upgraded(stored)})

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's "frcnn" entry."""
        optional = ("requested", "data_fingerprint", "trained_on", "validated_on", "cursor")
        unknown = [name for name in optional if not getattr(self, name)]
        stored = {name: value for name, value in vars(self).items() if name not in ("step", *unknown)}
        return {"format_version": FORMAT_VERSION, **stored}

    @property
    def started_in(self) -> str | None:
        """The working directory of the command that wrote it."""
        return self.requested.get("started_in")

    @property
    def epoch(self) -> int:
        """The latest that has begun, counted from 1."""
        return self.cursor["epoch"] + bool(self.cursor["images"]) if self.cursor else 0

    @property
    def best(self) -> Validation:
        """The validation that best.ckpt and metrics.json hold; empty if there is none."""
        monitor = self.config.get("checkpoint", {}).get("monitor", "AP")
        # Without a `best_step`, it is the highest, and of equal ones the latest.
        ranked = sorted(self.history, key=lambda entry: (entry["step"] == self.best_step, merit(entry, monitor)))
        return ranked[-1] if ranked else {}

    def has_validated(self, step: int) -> bool:
        return bool(self.history) and self.history[-1]["step"] == step


def read_checkpoint(path: Path) -> Checkpoint:
    checkpoint = as_checkpoint(read_tensor_file(path), path)
    stored = checkpoint["frcnn"]
    stored |= {
        name: with_kept_annotations(stored[name], folder_of(path)) for name in ("config", "requested") if name in stored
    }
    return checkpoint


def checkpoint_in(run_dir: Path, name: str) -> Path:
    """LAST, PREVIOUS or BEST of a run, or what was saved beside it while it was locked. It need not exist."""
    return newest(run_dir / "checkpoints" / name)


def folder_of(checkpoint: Path) -> Path:
    """That of its run or, for a lone file, the one that it lies in."""
    folder = Path(checkpoint).absolute().parent
    return folder.parent if folder.name == "checkpoints" else folder


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and "frcnn" in content


def as_checkpoint(checkpoint: Any, path: Path) -> Checkpoint:
    """The content of the file at `path`, checked and upgraded."""
    stored = checkpoint.get("frcnn") if isinstance(checkpoint, dict) else None
    if not isinstance(stored, dict):
        if isinstance(checkpoint, dict) and {"model", "pooling_mode"} <= checkpoint.keys():
            raise UserError(
                f"{path} was written by faster-rcnn.pytorch.\n"
                f"Convert it first: {shell.command('import', source=Path(path), out=Path(path).with_suffix('.ckpt'))}"
            )
        raise UserError(
            f"{path} is a PyTorch file, but not a checkpoint of frcnn.\n"
            "To start a run from a torchvision state dict, pass it as weights=FILE."
        )
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {version!r}; this frcnn reads format {FORMAT_VERSION}.\n"
            "Install the version of frcnn that wrote it, or a newer one."
        )
    parts = {**stored, "state_dict": checkpoint.get("state_dict")}
    for name, kind in {"state_dict": dict, "config": dict, "classes": list, "class_ids": list}.items():
        if not isinstance(parts.get(name), kind):
            raise DamagedCheckpoint(f"{path} is incomplete: it has no {name}.\nUse another checkpoint.")
    return checkpoint | {"frcnn": upgraded(stored)}


def read_newest(last: Path) -> tuple[Path, Checkpoint]:
    """Read a run's last.ckpt or, with a notice, the save before it if that one is damaged."""
    try:
        return last, read_checkpoint(last)
    except DamagedCheckpoint as damage:
        previous = last.with_name(PREVIOUS)
        try:
            checkpoint = read_checkpoint(previous)
        except UserError:
            best = last.with_name(BEST)
            has_best = best != last and best.exists()
            remedy = f"Go on from {best} by passing it as ckpt_path." if has_best else "Start a new run."
            raise DamagedCheckpoint(f"{last} is damaged, and no earlier save can be read.\n{remedy}") from damage
        terminal.warn(f"{last} is damaged; falling back to the save before it (step {checkpoint['global_step']}).")
        return previous, checkpoint


def peek_state(path: Path) -> RunState | None:
    """The state of the run that wrote a file; None if it is damaged, or no run's."""
    state = RunState.found_in(peek(path))
    if state is None or not state.requested:
        return None
    state.config, state.requested = (
        with_kept_annotations(each, folder_of(path)) for each in (state.config, state.requested)
    )
    return state


def outline_state(path: Path) -> RunState | None:
    """Quicker than `peek_state`, but a file that is damaged further on passes."""
    return RunState.found_in(read_outline(path))


def read_outline(path: Path) -> dict[str, Any]:
    """Like `peek`, but with None for each tensor, and so in milliseconds.

    It reads the first entry of PyTorch's zip file alone: the zip's index has a line for each tensor, and is slow.
    """
    try:
        with path.open("rb") as file:
            file.seek(sum(_ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))), io.SEEK_CUR)
            content = _OutlineReader(file).load()
    except Exception:  # a damaged file can make the unpickler raise nearly anything
        return {}
    return content if isinstance(content, dict) else {}


class _OutlineReader(pickle.Unpickler):
    """Imports nothing, and so runs nothing."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else lambda *arguments: None

    def persistent_load(self, storage: Any) -> None:
        return None


def is_resumable(path: Path) -> bool:
    """Whether a file holds an optimiser's state, ours or another trainer's, or has the place of one that should."""
    if path.name in CHECKPOINTS and "checkpoints" in (path.absolute().parent.name, path.parent.resolve().name):
        return True
    return path.is_file() and not peek(path).keys().isdisjoint({"optimizer_states", "optimizer"})


def write_checkpoint(checkpoint: Checkpoint, path: Path, *, keep_old_as: Path | None = None) -> None:
    import torch

    with replacing(Path(path), keep_old_as=keep_old_as) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            # A failed write resurfaces as a complaint about the archive's length.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def model_weights(checkpoint: Checkpoint) -> dict[str, "Tensor"]:
    """The weights to predict with (the average, in a run with EMA), under the detector's own names."""
    return {name.removeprefix(WEIGHTS_PREFIX): weight for name, weight in checkpoint["state_dict"].items()}
