"""The runs in a folder, and the table that compares them. No weights are read and PyTorch is not imported."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from frcnn import shell, terminal
from frcnn.config.dotted import Config, listed, lookup, within
from frcnn.config.keys import DATA_PATH_KEYS, flatten, kind_of
from frcnn.config.settings import Kind
from frcnn.files import json_object, newest
from frcnn.runs.checkpoint import BEST, CHECKPOINTS, RunState, checkpoint_in, read_outline
from frcnn.runs.finding import newest_save, runs_below
from frcnn.runs.folder import has_config, is_in_use

Row = dict[str, Any]  # by column; None where a run has no such figure

UNTRAINED_AP50 = 0.1  # below this a model has learnt next to nothing
_LONGEST_SETTING = 40  # letters, in the terminal
_FORMULA = re.compile(r"[=+@\t\r]|-(?![\d.e-]+$)")  # what a spreadsheet would run


@dataclass(frozen=True)
class SavedRun:
    folder: Path

    @cached_property
    def outline(self) -> Config:
        """Of its newest checkpoint that can be read; empty if there is none."""
        outlines = (read_outline(checkpoint_in(self.folder, name)) for name in CHECKPOINTS)
        outline = next((each for each in outlines if lookup(each, "frcnn.requested")), {})
        return {name: outline[name] for name in ("frcnn", "global_step", "training_seconds") if name in outline}

    @cached_property
    def saved(self) -> RunState:
        return RunState.found_in(self.outline) or RunState(config={})

    @cached_property
    def requested(self) -> Config:
        if self.outline:
            return self.saved.requested
        with suppress(OSError, yaml.YAMLError):
            if isinstance(config := yaml.safe_load((self.folder / "config.yaml").read_bytes()), dict):
                return config
        return {}

    @cached_property
    def scores(self) -> Config:
        """Of its best validation."""
        metrics = json_object(newest(self.folder / "metrics.json"))
        scores = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        history = self._at_best[0].history
        return scores | {"val_loss": history[-1].get("val_loss") if history else None}

    @cached_property
    def _at_best(self) -> tuple[RunState, str | None]:
        """Its state then, and the fingerprint of what was scored. A later resume may have changed the data."""
        outline = read_outline(self.best)
        return RunState.found_in(outline) or self.saved, lookup(outline, "validation.fingerprint")

    @property
    def validation(self) -> str | None:
        """The same for runs whose validation split has the same images and labels."""
        return self._at_best[0].data_fingerprint.get("val")

    @property
    def part(self) -> str | None:
        """The same for runs that were scored on the same part of that split; None for all of it."""
        if (scored := self._at_best[1]) is not None:
            return None if scored == self.validation else scored
        limit = repr(lookup(self.requested, "trainer.limit_val_batches"))
        return None if limit in ("None", "1.0") else limit

    @property
    def caveat(self) -> str:
        """Why its score is not that of the validation split; empty if it is."""
        if self.validation is None or self.scores.get("AP") is None:
            return ""
        if self.validation == self._at_best[0].data_fingerprint.get("train"):
            return "scored on train"
        return "part of val" if self.part else ""

    @property
    def best(self) -> Path:
        return checkpoint_in(self.folder, BEST)

    @property
    def state(self) -> str:
        if is_in_use(self.folder):
            return "running"
        if not self.outline:
            return "damaged" if newest_save(self.folder) else "not saved"
        return "finished" if self.saved.finished else "stopped"


def saved_runs(runs_dir: Path) -> list[SavedRun]:
    folders = runs_below(runs_dir, lambda folder: has_config(folder) or newest_save(folder))
    return [SavedRun(folder) for folder in sorted(folders)]


def data_places(config: Config) -> list[Path]:
    """The folder of each round, or else a label file; none for the demo."""
    roots, train, val = (listed(lookup(config, f"data.{key}")) for key in ("root", "train", "val"))
    return list(map(Path, roots or train[:1] or val[:1]))


def _data_name(requested: Config) -> str:
    if not (places := data_places(requested)):
        return "demo" if requested else ""
    names = [place.name for place in places]
    if len(set(names)) < len(names):  # as in round1/yolo and round2/yolo
        names = [place.parent.name for place in places]
    return "+".join(names if len(names) <= 3 else [names[0], "...", names[-1]])


def ranked_rows(runs: Sequence[SavedRun]) -> list[Row]:
    """By dataset and then best first: by the figure that all of them monitor, or else by AP."""
    monitors = {lookup(run.requested, "checkpoint.monitor") for run in runs} - {None}
    monitor = monitors.pop() if len(monitors) == 1 else "AP"
    if monitor == "val_loss" and len({lookup(run.requested, "model.name") for run in runs}) > 1:
        monitor = "AP"  # each model has losses of its own

    def rank(run: SavedRun) -> tuple[bool, str, float]:
        score = run.scores.get(monitor)
        if score is None or run.validation is None:
            return True, "", 0
        return False, run.caveat, score if monitor == "val_loss" else -score

    settings, rows = _differing_settings(runs), []
    for name, peers in _by_dataset(runs).items():
        peers.sort(key=rank)
        winner = _winner([run for run in peers if not rank(run)[0]])
        rows += [
            {
                "run": shell.short_path(run.folder),
                "best": run is winner,
                "data": f"{name}, {run.caveat}" if run.caveat else name,
                "state": run.state,
                **{figure: run.scores.get(figure) for figure in ("AP", "AP50", monitor)},
                "steps": run.outline.get("global_step"),
                "seconds": run.outline.get("training_seconds"),
                "bytes": _size(run.folder),
                **settings[run.folder],
            }
            for run in peers
        ]
    return rows


def _winner(ranked: Sequence[SavedRun]) -> SavedRun | None:
    """The first, if it has learnt something. A score on a part of the split wins only where all are on that part."""
    if not ranked or ranked[0].scores.get("AP50", 0) < UNTRAINED_AP50:
        return None
    is_one_part = len(ranked) > 1 and all(run.part and run.part == ranked[0].part for run in ranked)
    return ranked[0] if is_one_part or not ranked[0].caveat else None


def _by_dataset(runs: Sequence[SavedRun]) -> dict[str, list[SavedRun]]:
    """Runs go together by their validation labels, wherever those lay. Two versions of a folder get a number each."""
    namesakes: dict[str, dict[str | None, list[SavedRun]]] = defaultdict(dict)
    names: dict[str, str] = {}
    for run in sorted(runs, key=lambda run: run.validation is None):
        name = _data_name(run.requested)
        if run.validation is not None:
            name = names.setdefault(run.validation, name)
        version = run.validation or next(reversed(namesakes[name]), None)
        namesakes[name].setdefault(version, []).append(run)
    return {
        f"{name} ({number})" if len(versions) > 1 else name: peers
        for name, versions in sorted(namesakes.items())
        for number, peers in enumerate(versions.values(), 1)
    }


def _differing_settings(runs: Sequence[SavedRun]) -> dict[Path, Row]:
    """Each run's values of the keys that differ, without those that only follow from another preset or dataset."""
    flat = {run.folder: flatten(run.requested) for run in runs}
    chosen = {key for run in runs for key in run.requested.get("chosen", ())}

    def grouped(key: Callable[[SavedRun], Any]) -> list[list[Config]]:
        groups = defaultdict(list)
        for run in runs:
            groups[repr(key(run))].append(flat[run.folder])
        return list(groups.values())

    together, by_data = [list(flat.values())], grouped(lambda run: run.validation)
    by_presets = grouped(lambda run: run.requested.get("choices"))

    def differs(key: str) -> bool:
        if kind_of(key) is Kind.COMMAND or within(key, "logger"):  # a logger's address may hold a password
            return False
        is_own_choice = key in chosen or within(key, "choices")
        groups = by_data if key in DATA_PATH_KEYS else together if is_own_choice else by_presets
        # A key that only some runs have, such as +optim.betas, differs too.
        return any(
            len({repr(each.get(key)) for each in group if key in each or (key in chosen and "chosen" in each)}) > 1
            for group in groups
        )

    keys = dict.fromkeys(key for each in flat.values() for key in each)
    differing = sorted(filter(differs, keys), key=lambda key: not within(key, "choices"))
    return {folder: {_column(key): each.get(key) for key in differing} for folder, each in flat.items()}


def _column(key: str) -> str:
    """A group is named as it is typed, unless one of the table's own columns has that name."""
    return "data group" if key == "choices.data" else key.removeprefix("choices.")


def _size(folder: Path) -> int:
    size = 0
    with suppress(OSError):  # a running job replaces its files
        for entry in list(os.scandir(folder)):
            is_folder = entry.is_dir(follow_symlinks=False)
            size += _size(Path(entry)) if is_folder else entry.stat(follow_symlinks=False).st_size
    return size


def table(rows: Sequence[Row]) -> str:
    columns = [column for column in _columns(rows) if column != "best"]
    header = [{"seconds": "time", "bytes": "size"}.get(column, column) for column in columns]
    lines = terminal.table(header, [[_cell(column, row.get(column)) for column in columns] for row in rows]).split("\n")
    marks = [" ", *("*" if row.get("best") else " " for row in rows)]
    return "\n".join(f"{mark} {line}" for mark, line in zip(marks, lines, strict=True))


def legend(rows: Sequence[Row]) -> str:
    if any(row.get("best") for row in rows):
        return "* has the best score among the runs with the same validation images and labels."
    return f"No run stands out: none has an AP50 of {UNTRAINED_AP50} or more on a whole validation split."


def _cell(column: str, value: Any) -> str:
    if value is None:
        return "-"
    if column == "seconds":
        return f"{value // 3600}:{value // 60 % 60:02}:{value % 60:02}"
    if column == "bytes":
        return terminal.gib(value) if value >= 2**30 else f"{value / 2**20:.0f} MiB"
    if column.startswith(("AP", "AR", "VOC", "val_loss")):
        return f"{value:.3f}"
    text = _text(value)
    return text if column == "run" or len(text) <= _LONGEST_SETTING else "..." + text[3 - _LONGEST_SETTING :]


def as_csv(rows: Sequence[Row]) -> bytes:
    columns = _columns(rows)
    lines = [
        columns,
        *([_text(row[column]) if row.get(column) is not None else "" for column in columns] for row in rows),
    ]
    buffer = io.StringIO()
    csv.writer(buffer).writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in line] for line in lines)
    return buffer.getvalue().encode(errors="backslashreplace")


def _columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else shell.literal(value)
