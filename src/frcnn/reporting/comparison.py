"""The page of `frcnn compare`: the difference, each class's share in it, and the pictures that changed most."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from frcnn.datasets.catalog import Catalog
from frcnn.evaluation.comparison import Comparison, Contender, at_best_threshold, better_side, verdict
from frcnn.evaluation.intervals import SEED_NOISE
from frcnn.evaluation.metrics import shown, shown_interval
from frcnn.files import Write
from frcnn.reporting import pages
from frcnn.reporting.gallery import COLOURS_BY_NAME, side_by_side


def write_comparison(
    file: Path,
    catalog: Catalog,
    contenders: Sequence[Contender],
    compared: Comparison,
    *,
    about: Mapping[str, str],
    warnings: Sequence[str],
    write: Write,
) -> None:
    kept = [at_best_threshold(catalog, each)[0] for each in contenders]
    classes = [{"name": name} | row for name, row in compared["per_class"].items() if row["objects"]]
    pages.write_page(
        file,
        "compare.html",
        write=write,
        title="A against B",
        about=about,
        warnings=warnings,
        compared=compared,
        verdict=verdict(compared),
        seed_noise=SEED_NOISE,
        classes=sorted(classes, key=lambda row: -abs(row["AP"]["value"])),
        reach=max([0.01, *(abs(end) for row in classes for end in _ends(row["AP"]))]),
        changed=[
            each | {"name": Path(each["source"]).name} | side_by_side(kept, each["index"])
            for each in compared["most_changed"]
        ],
        colours=COLOURS_BY_NAME,
        shown=shown,
        shown_interval=shown_interval,
        better_side=better_side,
    )


def _ends(interval: Mapping[str, Any]) -> list[float]:
    return [interval[end] for end in ("value", "low", "high") if interval[end] is not None]
