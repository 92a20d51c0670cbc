"""The files that a sweep keeps in Hydra's folder. The jobs' outputs, or the user's files, may lie among them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from frcnn.files import head, starts_with, write_file
from frcnn.runs.outputs import Guard, OutputFolder

RECORD, TABLE = ".job.json", "runs.csv"
_SETTINGS, SEARCH_RESULT = "multirun.yaml", "optimization_results.yaml"  # written by Hydra and by its sweepers


def claim(folder: Path, *, is_search: bool, overwrite: bool) -> None:
    """Refuse a folder in which the sweep would replace a file of the user's."""
    OutputFolder(folder, overwrite=overwrite, key="hydra.sweep.dir").claim(folder / TABLE)
    guard = Guard(overwrite=overwrite, key="hydra.sweep.dir")
    is_earlier_sweep = b".sweep.SweepStart" in head(folder / _SETTINGS, 1 << 20)
    files = [folder / name for name in (_SETTINGS, *[SEARCH_RESULT] * is_search)]
    for file in files:
        guard.check(file, lambda _: is_earlier_sweep)
    for record in folder.glob(f"*/{RECORD}"):
        guard.check(record, _is_record)
    for link in filter(Path.is_symlink, files):  # Hydra would write through it
        link.unlink()


def write_record(record: Path, **columns: object) -> None:
    write_file(record, json.dumps(columns).encode())


def add_to_record(record: Path, **columns: object) -> None:
    if row := read_record(record):
        write_record(record, **row | columns)


def read_record(record: Path) -> dict[str, Any]:
    """Empty if it has moved, along with a run whose folder it shares."""
    return json.loads(record.read_bytes()) if record.exists() else {}


def rows(folder: Path) -> list[dict[str, Any]]:
    return sorted(map(read_record, _records(folder)), key=lambda row: row["job"])


def tidy(folder: Path) -> None:
    """Remove the sweep's own files from a folder that was made for it, and the folders that this leaves empty."""
    files = [*_records(folder), folder / _SETTINGS]
    folders = {parent for file in files for parent in file.parents if parent.is_relative_to(folder)}
    for file in files:
        with suppress(OSError):
            file.unlink()
    for each in sorted(folders, reverse=True):
        with suppress(OSError):
            each.rmdir()


def _records(folder: Path) -> list[Path]:
    return list(filter(_is_record, folder.rglob(RECORD)))


def _is_record(file: Path) -> bool:
    return starts_with(file, b'{"job": ')
