"""Which pictures a run's starting weights were trained on. Validation scores on those are too good."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from frcnn import shell, terminal
from frcnn.config.dotted import Config
from frcnn.datasets.dataset import Dataset, open_dataset
from frcnn.datasets.provenance import unpacked
from frcnn.errors import UserError
from frcnn.runs.finding import followed, peek_at_facts
from frcnn.runs.plan import Plan


def with_exposure(dataset: Dataset, plan: Plan) -> Dataset:
    """The dataset with `trained_on_before` filled in, after a warning if validation has any of those pictures."""
    if plan.saved is not None:
        file, seen = plan.saved.file, unpacked(plan.saved.facts.get("trained_on", ""))
    elif plan.settings.weights is not None and plan.settings.weights != "coco":
        file = Path(plan.settings.weights)
        seen = _trained_on(peek_at_facts(file))
    else:
        return dataset
    val, keys = dataset.splits["val"], dataset.pictures["val"]
    # A picture that is in both of today's splits has had its warning as a leak.
    exposed = np.flatnonzero(np.isin(keys, np.array(seen, keys.dtype)) & ~np.isin(keys, dataset.pictures["train"]))
    if len(exposed):
        terminal.warn(
            f"{shell.short_path(file)} was trained on {len(exposed):,} of the {len(val):,} validation images, such as "
            f"{val.path(exposed[0]).name}, so the scores will be too good. Name images that it never saw in data.val."
        )
    return replace(dataset, trained_on_before=seen)


def _trained_on(facts: Config | None) -> list[int]:
    if facts is None:
        return []
    if "trained_on" in facts:
        return unpacked(facts["trained_on"])
    # Version 0.1.0 kept no list, but its data may still be there, unchanged.
    if fingerprint := (facts.get("data_fingerprint") or {}).get("train"):
        with suppress(UserError):
            data = followed(facts["config"], facts["requested"].get("started_in"))["data"]
            earlier = open_dataset(data, splits=("train",))
            if earlier.splits["train"].fingerprint() == fingerprint:
                return earlier.pictures["train"].tolist()
    return []
