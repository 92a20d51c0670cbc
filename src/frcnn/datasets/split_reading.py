"""From the planned sources to a catalog for each split of each round, all with the same classes."""

from collections import Counter, defaultdict
from contextlib import suppress

import numpy as np

from frcnn.datasets import checks
from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.classes import Classes, SourceClasses
from frcnn.datasets.findings import abridged
from frcnn.datasets.layout.plan import Plan
from frcnn.datasets.layout.sources import Source
from frcnn.datasets.layout.splits import SPLITS
from frcnn.datasets.reading import Reader
from frcnn.errors import UserError
from frcnn.terminal import plural


def read_splits(plans: list[Plan], readers: list[Reader], *, skips_test: bool) -> list[dict[str, Catalog]]:
    """Each round's splits, with the classes of all. With `skips_test`, a test split adds no class and no finding."""
    findings, config = readers[0].findings, readers[0].config
    parts: list[dict[str, list[Catalog]]] = [{} for _ in plans]
    declared: dict[str, list[SourceClasses]] = defaultdict(list)
    skipped: Counter[str] = Counter()
    for plan, reader, catalogs in zip(plans, readers, parts, strict=True):
        for split, sources in plan.sources.items():
            if split == "test" and skips_test:  # read only to keep later rounds from training on its images
                with suppress(UserError), findings.muted():
                    catalogs[split] = [reader.catalog(source) for source in sources]
            else:
                catalogs[split] = [reader.catalog(source) for source in sources]
                declared[split] += _classes_of(sources, reader)
                skipped[split] += sum(reader.bad_images[source] for source in sources)
    if findings.skipping and skipped.total():
        counts = ", ".join(f"{count:,} in {split}" for split, count in skipped.items())
        findings.notice(f"Skipped {plural(skipped.total(), 'bad image')}: {counts}.")

    # Most formats have no ids, so ours come from train and val, and must not depend on which splits are opened.
    if len(plans) == 1 and any(None in source.ids.values() for sources in declared.values() for source in sources):
        for split in {"train", "val"} - set(declared):
            with suppress(UserError):
                declared[split] = _classes_of(plans[0].layout.sources(split), readers[0])
    names = [name for sources in declared.values() for source in sources for name in source.ids]
    for plan in plans:
        checks.check_encoding(plan.layout.decoder, names, findings)
    classes = Classes({split: each for split, each in declared.items() if each}, config.get("classes"), findings)
    classes.follow(config.get("class_order") or ())
    if len(plans) > 1:  # an image may change its split, so all have the same class ids
        every = [source for split in SPLITS for source in declared[split]]
        declared = dict.fromkeys(SPLITS, every)
    rounds = [
        {
            split: _joined(plan, split, [classes.apply(each, declared[split]) for each in catalogs[split]])
            for split in catalogs
        }
        for plan, catalogs in zip(plans, parts, strict=True)
    ]
    _mention_added_classes(plans, rounds)
    return rounds


def _classes_of(sources: list[Source], reader: Reader) -> list[SourceClasses]:
    return [SourceClasses.of(reader.first_reading(source)[0]) for source in sources]


def _joined(plan: Plan, split: str, catalogs: list[Catalog]) -> Catalog:
    joined = join(catalogs)
    renumbered = not np.array_equal(joined.image_ids, np.concatenate([each.image_ids for each in catalogs]))
    if renumbered and any(source.format == "coco" for source in plan.sources[split]):
        plan.layout.findings.notice(f"Image ids repeat in {split}, so its images are numbered from 1 in our outputs.")
    return joined


def _mention_added_classes(plans: list[Plan], rounds: list[dict[str, Catalog]]) -> None:
    known: set[str] = set()
    for plan, splits in zip(plans, rounds, strict=True):
        used = {each.classes[label] for each in splits.values() for label in np.unique(each.labels)}
        if known and (added := sorted(used - known)):
            plan.layout.findings.notice(
                f"{plan.layout.root} is the first round with {abridged(added)}. "
                "If earlier images show such objects, label them too: unlabelled ones are learnt as background."
            )
        known |= used
