"""The run's best validation, and the two files that show it: metrics.json and report.html.

best.ckpt is its only record. It carries the detections that it scored, so that a resumed run can write the report.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from frcnn import terminal
from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError
from frcnn.evaluation.metrics import Metrics, with_details
from frcnn.evaluation.results import Results
from frcnn.files import beside_if_locked, replacing
from frcnn.runs.checkpoint import RunState, Validation, read_checkpoint


class Best(NamedTuple):
    entry: Validation
    metrics: Metrics
    results: Results

    def as_stored(self, catalog: Catalog) -> dict[str, Any]:
        """The entries to add to best.ckpt."""
        columns = {name: torch.from_numpy(column) for name, column in vars(self.results).items()}
        return {"validation": {"fingerprint": catalog.fingerprint(), "metrics": self.metrics, "results": columns}}

    def write_metrics(self, run_dir: Path) -> None:
        with beside_if_locked(run_dir / "metrics.json"), replacing(run_dir / "metrics.json") as file:
            file.write(json.dumps(self.metrics, indent=2).encode() + b"\n")


def write_final_files(
    run_dir: Path, best: Best | None, catalog: Catalog | None, history: list[Validation], about: dict[str, str]
) -> None:
    from frcnn.reporting.report import write_report  # matplotlib is slow to import, and only this needs it

    if best and catalog is not None:
        best = best._replace(metrics=with_details(best.metrics, catalog, best.results))  # too slow for every validation
        best.write_metrics(run_dir)
    with beside_if_locked(run_dir / "report.html"):
        write_report(
            run_dir / "report.html",
            catalog=catalog,
            results=best.results if best else None,
            metrics=best.metrics if best else None,
            history=history,
            about=about,
            title=f"{run_dir.name}, epoch {best.entry['epoch']}" if best else run_dir.name,
        )


def read_best(path: Path, catalog: Catalog) -> Best | None:
    """None if there is no earlier score that a new one could be compared with."""
    if not path.exists():
        return None
    try:
        checkpoint = read_checkpoint(path)
    except UserError:
        terminal.warn(f"{path} is damaged; the next validation replaces it.")
        return None
    stored = checkpoint.get("validation", {})
    if stored.get("fingerprint") != catalog.fingerprint():
        terminal.warn(f"{path} was scored on other validation images or labels; the next validation replaces it.")
        return None
    results = Results(**{name: column.numpy() for name, column in stored["results"].items()})
    return Best(RunState.of(checkpoint).history[-1], stored["metrics"], results)
