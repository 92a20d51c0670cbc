"""A sweep's folder: a record for each job, and the closing table. Outputs or the user's files may lie among them."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from frcnn import shell, terminal
from frcnn.errors import RunError, UserError
from frcnn.files import head, json_object, starts_with, write_file
from frcnn.runs import listing
from frcnn.runs.outputs import Guard, OutputFolder

RECORD, TABLE = ".job.json", "runs.csv"
_SETTINGS, _SEARCH_RESULT = "multirun.yaml", "optimization_results.yaml"  # written by Hydra and by its sweepers

Record = dict[str, Any]


def claim(folder: Path, *, is_search: bool, overwrite: bool) -> None:
    """Refuse a folder in which the sweep would replace a file of the user's."""
    OutputFolder(folder, overwrite=overwrite, key="hydra.sweep.dir").claim(folder / TABLE)
    guard = Guard(overwrite=overwrite, key="hydra.sweep.dir")
    is_earlier_sweep = b".sweep.SweepStart" in head(folder / _SETTINGS, 1 << 20)
    files = [folder / _SETTINGS, folder / _SEARCH_RESULT] if is_search else [folder / _SETTINGS]
    for file in files:
        guard.check(file, lambda _: is_earlier_sweep)
    for record in folder.glob(f"*/{RECORD}"):
        guard.check(record, _is_record)
    for link in filter(Path.is_symlink, files):  # Hydra would write through it
        link.unlink()


def write_record(record: Path, **columns: object) -> None:
    write_file(record, json.dumps(columns).encode())


def add_to_record(record: Path, **columns: object) -> None:
    if row := json_object(record):  # it may have moved, along with a run whose folder it shares
        write_record(record, **row | columns)


def read_records(folder: Path) -> list[Record]:
    return sorted(map(json_object, _records(folder)), key=lambda row: row["job"])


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


def close_training(records: list[Record], folder: Path, *, overwrite: bool) -> None:
    """A job that failed or was interrupted has no folder in its record, and gets its swept settings alone."""
    jobs: dict[str, list[Record]] = defaultdict(list)  # a search may ask for one run twice
    for record in records:
        if "folder" in record:
            jobs[shell.short_path(Path(record["folder"]))].append(record)
    runs = {name: listing.SavedRun(Path(name)) for name in jobs}
    pairs: list[tuple[Record, listing.Row]] = [
        (record, row | {"best": row["best"] and place == 0})
        for row in listing.ranked_rows(list(runs.values()))
        for place, record in enumerate(jobs[row["run"]])
    ]
    pairs += [(record, {}) for record in records if "folder" not in record]
    rows: list[listing.Row] = [
        {"job": record["job"]} | row | {"state": record["state"]} | _unlisted(record, row) for record, row in pairs
    ]
    terminal.say("\n" + listing.table(rows) + "\n")
    _say_winners([row for row in rows if row.get("AP") is not None], runs)
    if runs:
        try:
            OutputFolder(folder, overwrite=overwrite).write(folder / TABLE, listing.as_csv(rows))
            terminal.say(f"The table is in {shell.short_path(folder / TABLE)}")
        except (UserError, RunError) as error:  # which must not hide how the sweep itself ended
            terminal.warn(f"the table was not saved: {error}")


def _say_winners(scored: list[listing.Row], runs: dict[str, listing.SavedRun]) -> None:
    """A job wins only against others with the same validation data."""
    if scored and not any(row["best"] for row in scored):
        terminal.say(f"There is no winner. {listing.legend(scored)}", style="bold")
    for row in (row for row in scored if row["best"]):
        others = [each for each in scored if each["run"] != row["run"]]
        rival = next((each for each in others if each["data"] == row["data"]), None)
        path = shell.argument("ckpt_path", runs[row["run"]].best)
        if others and rival is None:
            terminal.say(f"* Job {row['job']} has no rival with the same validation data. To use it: {path}")
            continue
        terminal.say(f"* The winner on {row['data']} is job {row['job']}. To use it: {path}", style="bold")
        if rival is not None:
            command = shell.command("compare", ckpt_path=[rival["run"], row["run"]])
            terminal.say(f"  To see whether its lead is more than noise: {command}")


def _unlisted(record: Record, row: listing.Row) -> listing.Row:
    return {key: value for key, value in record["swept"].items() if key not in row}


def name_the_best_trial(records: list[Record], folder: Path) -> None:
    """A sweeper's result has the best value and parameters; this adds the run that they belong to."""
    file = folder / _SEARCH_RESULT
    with suppress(FileNotFoundError):
        result = yaml.safe_load(file.read_bytes())
        for record in records:
            if "score" in record and record["score"] == result.get("best_value"):
                named = result | {"best_run": record["folder"]}
                write_file(file, yaml.safe_dump(named, sort_keys=False, allow_unicode=True).encode())
                return


def _records(folder: Path) -> list[Path]:
    return list(filter(_is_record, folder.rglob(RECORD)))


def _is_record(file: Path) -> bool:
    return starts_with(file, b'{"job": ')
