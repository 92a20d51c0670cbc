"""From the `data` settings to checked catalogs: the one way in which every command opens a dataset."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from frcnn import shell, terminal
from frcnn.datasets import checks
from frcnn.datasets.catalog import Catalog, join
from frcnn.datasets.classes import Classes, SourceClasses
from frcnn.datasets.demo import demo_root
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.findings import ERROR, Findings, Group, abridged
from frcnn.datasets.formats.table import FORMATS
from frcnn.datasets.holdout import Leak, find_scenes, held_images, held_scenes
from frcnn.datasets.layout.sources import Source
from frcnn.datasets.layout.splits import SPLITS, Layout
from frcnn.datasets.reading import Reader
from frcnn.errors import UserError
from frcnn.terminal import plural

_COMPARED = 5000  # images of a split that training decodes to measure a leak; `check` takes all


@dataclass(frozen=True, kw_only=True)
class Dataset:
    splits: dict[str, Catalog]  # all with the same classes
    origins: dict[str, list[Path]]  # the files or folders of each split; none if it is held out of train
    format: str
    root: Path | None
    findings: Findings
    image_keys: dict[str, np.ndarray]  # of each split, a number for each image that stays when the file moves
    leaks: dict[str, Leak]  # of the splits that share scenes with train; `str` gives the line for beside the score
    trained_on_before: Sequence[int] = ()  # the keys of the images that a run's starting weights have seen

    @property
    def classes(self) -> tuple[str, ...]:
        return next(iter(self.splits.values())).classes

    def inputs(self) -> Iterator[Path]:
        """The label files or their folders, and the images."""
        for paths in self.origins.values():
            yield from paths
        for catalog in self.splits.values():
            yield from map(catalog.path, range(len(catalog)))

    def errors(self) -> list[Group]:
        return [group for group in self.findings.groups() if group.level == ERROR]

    def describe(self) -> str:
        """Splits, classes, notices and warnings, in a few lines."""
        warnings = [self.explain(group, 3) for group in self.findings.groups() if group.level != ERROR]
        return "\n".join([self.overview(), *warnings])

    def overview(self) -> str:
        counts = [(split, len(each), len(each.boxes), each.ignored.sum()) for split, each in self.splits.items()]
        header = ("split", "images", "boxes", "of them crowd or difficult")
        rows = [header, *((split, *(f"{count:,}" for count in others)) for split, *others in counts)]
        shown = [row if any(each[3] for each in counts) else row[:3] for row in rows]
        lines = terminal.table(shown[0], shown[1:]).split("\n")
        origins = ["from", *map(self.origin, self.splits)]
        return "\n".join(
            [
                f"Data: {self.format}" + (f" in {self.root}" if self.root else ""),
                *(f"{line}  {origin}" for line, origin in zip(lines, origins, strict=True)),
                f"{plural(len(self.classes), 'class')}: {abridged(list(self.classes), 20)}",
                *map(self.short, self.findings.notices),
            ]
        )

    def describe_split(self, split: str) -> str:
        place = f" in {shell.short_path(self.root)}" if self.root else ""
        return f"{split}, {plural(len(self.splits[split]), 'image')}: {self.format}{place} ({self.origin(split)})"

    def origin(self, split: str) -> str:
        return abridged([self.short(str(path)) for path in self.origins[split]], 3) or "held out of train"

    def explain(self, group: Group, limit: int) -> str:
        """The findings of one kind, with up to `limit` files."""
        lines = [f"{group.level}: {group.title}. {group.remedy}".rstrip()]
        entries = [
            self.short(": ".join(filter(None, (each.file, each.detail)))) for each in group.findings[: limit * 3]
        ]
        if all(not each.file and len(each.detail) < 50 for each in group.findings):
            lines.append(abridged(entries + [""] * (len(group.findings) - len(entries)), limit * 3))
        else:
            lines += entries[:limit] + [f"and {len(group.findings) - limit:,} more"] * (len(group.findings) > limit)
        return "\n  ".join(line.replace("\n", "\\n") for line in lines)

    def short(self, text: str) -> str:
        """With paths given from the root."""
        return text.replace(f"{self.root}{os.sep}", "") if self.root and self.root.name else text

    def refusal(self, limit: int = 5) -> UserError:
        errors = self.errors()
        lines = [f"The data{f' in {self.root}' if self.root else ''} cannot be used as it is."]
        lines += [self.explain(group, limit).removeprefix("error: ") for group in errors]
        if all(group.findings[0].kind.concerns_one_image for group in errors):
            lines.append("To go on without these images, add data.skip_bad_images=true. `frcnn check` lists them all.")
        return UserError("\n".join(lines))


def open_dataset(
    data_config: dict[str, Any],
    *,
    splits: Sequence[str] = ("train", "val"),
    need_images: bool = True,
    as_trained: bool = False,
) -> Dataset:
    """The wanted splits, after the cheap checks; a UserError if they cannot be used.

    `as_trained` says that a model was trained on these settings, so that val must be what training held out.
    """
    skipping = bool(data_config.get("skip_bad_images"))
    dataset = _load(data_config, splits, need_images, decode=skipping and need_images, trains=as_trained)
    if dataset.errors():
        raise dataset.refusal()
    return dataset


def audit_dataset(data_config: dict[str, Any]) -> Dataset:
    """Every split that there is, with every image decoded. Errors are left among the findings."""
    return _load(data_config, None, need_images=True, decode=True, trains=True)


def _load(
    config: dict[str, Any], wanted: Sequence[str] | None, need_images: bool, decode: bool, trains: bool
) -> Dataset:
    findings = Findings(skipping=bool(config.get("skip_bad_images")))
    if all(config.get(key) is None for key in ("root", *SPLITS)):
        config = config | {"root": _demo_root(config)}
    try:
        layout = Layout(config, findings)
        plan, derived = _plan(layout, wanted, trains or "train" in (wanted or ()))
    except UserError as error:
        raise UserError("\n".join(filter(None, [str(error), config.get("download")]))) from None
    reader = Reader(layout, config, need_images=need_images, decode=decode)
    splits = _read(plan, reader)
    sources = [source for each in plan.values() for source in each]
    origins = {split: [source.location for source in each] for split, each in plan.items()}
    if need_images:
        pixel_range = _pixel_range(next(iter(splits.values())), reader)
        splits = {split: replace(catalog, pixel_range=pixel_range) for split, catalog in splits.items()}
        seen = {*reader.inspector.headers, *reader.inspector.faults}
        layout.mention_left_out(sources, seen, is_everything=wanted is None)
    if derived == "held out":
        layout.mention_unlabelled_val()
        splits["train"], splits["val"] = _hold_out(splits["train"], reader)
        origins["val"] = []
    elif derived == "subtracted":
        splits["train"] = splits["train"].select(np.flatnonzero(~np.isin(splits["train"].paths, splits["val"].paths)))
        findings.notice("Training uses the images of trainval that are not in val.")
    splits = {split: splits[split] for split in wanted or SPLITS if split in splits}
    leaks = {}
    if need_images:
        checks.check_copies(splits, reader.inspector, findings)
        checks.check_borrowed_images(splits, findings)
        checks.check_pages(splits, reader.inspector, findings)
        most = None if wanted is None else _COMPARED
        leaks = checks.check_scenes(splits, reader.inspector, findings, most=most, is_held_out=derived == "held out")
    checks.check_classes(splits, findings)
    checks.check_usable(splits, findings)
    return Dataset(
        splits=splits,
        origins=origins,
        format=" and ".join(dict.fromkeys(FORMATS[source.format].title for source in sources)),
        root=layout.root,
        findings=findings,
        image_keys={split: reader.inspector.keys(catalog.files()) for split, catalog in splits.items()},
        leaks=leaks,
    )


def _hold_out(catalog: Catalog, reader: Reader) -> tuple[Catalog, Catalog]:
    if not len(catalog):
        return catalog, catalog
    fraction, how = reader.config.get("val_fraction", 0.2), reader.config.get("holdout", "scenes")
    if how == "scenes":
        held = held_scenes(catalog, fraction, find_scenes(catalog, reader.inspector))
    else:
        held = held_images(catalog, fraction, reader.inspector)
    reader.findings.notice(
        f"Validation is held out of the training images: {held.sum():,} of {len(held):,}, "
        f"{'as whole scenes' if how == 'scenes' else 'one by one'} (data.val_fraction={fraction}). "
        "To use other images, name them in data.val."
    )
    return catalog.select(np.flatnonzero(~held)), catalog.select(np.flatnonzero(held))


def _pixel_range(first: Catalog, reader: Reader) -> PixelRange | None:
    """One for all splits, from the first of them."""
    setting = reader.config.get("pixel_range", "auto")
    if not isinstance(setting, str):
        return setting[0], setting[1]
    measured = reader.inspector.pixel_range(first.files()) if setting == "auto" else None
    if measured:
        reader.findings.notice(
            f"The images with more than 8 bits use the values from {measured[0]} to {measured[1]}, "
            f"which become black and white: {shell.join(shell.override('data.pixel_range', measured))}."
        )
    return measured


def _demo_root(config: dict[str, Any]) -> Path:
    if config.get("images"):
        raise UserError("data.images names images, but no labels.\nAdd data.root=FOLDER or data.train=FILE.")
    if config.get("class_order"):
        raise UserError("this checkpoint was imported without a dataset.\nAdd data.root=FOLDER.")
    return demo_root()


def _plan(layout: Layout, wanted: Sequence[str] | None, trains: bool) -> tuple[dict[str, list[Source]], str | None]:
    """The sources to read for each split, and how val is then derived from train, if it is."""
    plan, derived = {}, None
    needed = wanted or ("train", "val")
    if "train" in needed or "val" in needed:
        val = layout.sources("val")
        train = layout.sources("train") if trains or not val else []
        if not train and val and trains and not layout.given["val"]:
            layout.findings.notice(f"{val[0].name} is the only split with labels, so it is also trained on.")
            train, val = val, []
        joined = not layout.given["train"] and any(source.role == "trainval" for source in train)
        derived = "held out" if not val else "subtracted" if joined and val[0].role == "val" else None
        if "train" in needed or not val:
            plan["train"] = train
        if val and ("val" in needed or derived):
            plan["val"] = val
    if "test" in needed or (wanted is None and layout.sources("test") not in ([], plan.get("val"))):
        plan["test"] = layout.sources("test")
    if wanted is None and not plan["train"] and not layout.root:  # checking only what was named
        return {split: sources for split, sources in plan.items() if sources}, None
    for split in (split for split, sources in plan.items() if not sources):
        missing = "val" if split == "train" and "train" not in needed else split
        raise UserError(
            f"The data has no {missing} split. {layout.available()}\n"
            f"Name a split, a label file or a folder in data.{missing}."
        )
    return plan, derived if "train" in plan else None


def _read(plan: dict[str, list[Source]], reader: Reader) -> dict[str, Catalog]:
    layout, config = reader.layout, reader.config
    parts = {split: [reader.catalog(source) for source in sources] for split, sources in plan.items()}
    if reader.findings.skipping and (total := reader.bad_images.total()):
        counts = (f"{sum(reader.bad_images[each] for each in sources):,} in {split}" for split, sources in plan.items())
        reader.findings.notice(f"Skipped {plural(total, 'bad image')}: {', '.join(counts)}.")

    def classes_of(sources: list[Source]) -> list[SourceClasses]:
        return [SourceClasses.of(reader.first_reading(source)[0]) for source in sources]

    declared = {split: classes_of(sources) for split, sources in plan.items()}
    # Most formats have no ids, so ours come from train and val, and must not depend on which splits are opened.
    if any(None in source.ids.values() for sources in declared.values() for source in sources):
        for split in {"train", "val"} - set(plan):
            with suppress(UserError):
                declared[split] = classes_of(layout.sources(split))
    names = [name for sources in declared.values() for source in sources for name in source.ids]
    checks.check_encoding(layout.decoder, names, reader.findings)
    classes = Classes({split: each for split, each in declared.items() if each}, config.get("classes"), reader.findings)
    classes.follow(config.get("class_order") or ())
    splits = {}
    for split, catalogs in parts.items():
        splits[split] = join([classes.apply(catalog, declared[split]) for catalog in catalogs])
        renumbered = not np.array_equal(splits[split].image_ids, np.concatenate([each.image_ids for each in catalogs]))
        if renumbered and any(source.format == "coco" for source in plan[split]):
            reader.findings.notice(f"Image ids repeat in {split}, so its images are numbered from 1 in our outputs.")
    return splits
