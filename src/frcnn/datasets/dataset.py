"""From the `data` settings to checked catalogs: the one way in which every command opens a dataset."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from frcnn import shell, terminal
from frcnn.config.dotted import listed
from frcnn.datasets import checks
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.demo import demo_root
from frcnn.datasets.depth import PixelRange
from frcnn.datasets.drafts import unchecked_drafts
from frcnn.datasets.findings import ERROR, Findings, Group, abridged
from frcnn.datasets.formats.table import FORMATS
from frcnn.datasets.holdout import COMPARED, Leak, find_scenes, held_images, held_scenes
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.plan import MissingSplit, Plan, plan_folder, plan_rounds
from frcnn.datasets.layout.splits import SPLITS
from frcnn.datasets.reading import Reader
from frcnn.datasets.rounds import Round, Side, by_split, join_rounds
from frcnn.datasets.split_reading import read_splits
from frcnn.errors import UserError
from frcnn.terminal import plural


@dataclass(frozen=True, kw_only=True)
class Dataset:
    splits: dict[str, Catalog]  # all with the same classes
    origins: dict[str, list[Path]]  # the files or folders of each split
    holds_out: bool  # val has images that were held out of train's origins
    format: str
    roots: tuple[Path, ...]  # one for each round; none if only splits were named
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
                f"Data: {self.format}{self._place(str)}",
                *(f"{line}  {origin}" for line, origin in zip(lines, origins, strict=True)),
                f"{plural(len(self.classes), 'class')}: {abridged(list(self.classes), 20)}",
                *map(self.short, self.findings.notices),
            ]
        )

    def describe_split(self, split: str) -> str:
        place = self._place(shell.short_path)
        return f"{split}, {plural(len(self.splits[split]), 'image')}: {self.format}{place} ({self.origin(split)})"

    def origin(self, split: str) -> str:
        held_out = ["held out of train"] if split == "val" and self.holds_out else []
        return abridged([*held_out, *(self.short(str(path)) for path in self.origins[split])], 3)

    def _place(self, shown: Callable[[Path], str]) -> str:
        if len(self.roots) > 1:
            return f" in {len(self.roots)} rounds: {', '.join(map(shell.short_path, self.roots))}"
        return f" in {shown(self.roots[0])}" if self.roots else ""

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
        """With paths given from the root, or from the folder that holds all rounds."""
        top = self._top
        return text.replace(f"{top}{os.sep}", "") if top and top.name else text

    @cached_property
    def _top(self) -> Path | None:
        with suppress(ValueError):  # there is no root, or they lie on several drives
            return Path(os.path.commonpath(self.roots))
        return None

    def refusal(self, limit: int = 5) -> UserError:
        errors = self.errors()
        lines = [f"The data{self._place(str)} cannot be used as it is."]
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
    findings, inspector = Findings(skipping=bool(config.get("skip_bad_images"))), Inspector(decode=decode)
    plans = _plans(config, findings, wanted, trains)
    readers = [Reader(plan.layout, config, inspector=inspector, need_images=need_images) for plan in plans]
    rounds = read_splits(plans, readers, skips_test=wanted is not None and "test" not in wanted)
    if need_images:
        pixel_range = _pixel_range([each[split] for each in rounds for split in list(each)[:1]], readers[0])
        rounds = [{split: replace(each[split], pixel_range=pixel_range) for split in each} for each in rounds]
        for plan in plans:
            sources = [source for each in plan.sources.values() for source in each]
            plan.layout.mention_left_out(sources, {*inspector.headers, *inspector.faults}, is_everything=wanted is None)
    drafts = {file for each in map(unchecked_drafts, plans, rounds) for file in each}
    sides = _joined_rounds(list(map(_by_side, plans, rounds, readers)), plans, drafts, readers[0])
    found = by_split(sides)
    splits = {split: found[split] for split in wanted or SPLITS if split in found}
    holds_out, leaks = Side.HELD_OUT in sides, {}
    if need_images:
        checks.check_copies(splits, inspector, findings)
        checks.check_borrowed_images(splits, findings)
        checks.check_pages(splits, inspector, findings)
        most = None if wanted is None else COMPARED
        leaks = checks.check_scenes(splits, inspector, findings, most=most, is_held_out=holds_out)
    checks.check_classes(splits, findings)
    checks.check_usable(splits, findings)
    read = [(split, source) for plan in plans for split, sources in plan.sources.items() for source in sources]
    return Dataset(
        splits=splits,
        origins={split: [source.location for name, source in read if name == split] for split in SPLITS},
        holds_out=holds_out,
        format=" and ".join(dict.fromkeys(FORMATS[source.format].title for _, source in read)),
        roots=tuple(plan.layout.root for plan in plans if plan.layout.root),
        findings=findings,
        image_keys={split: inspector.keys(catalog.files()) for split, catalog in splits.items()},
        leaks=leaks,
    )


def _plans(config: dict[str, Any], findings: Findings, wanted: Sequence[str] | None, trains: bool) -> list[Plan]:
    roots = listed(config.get("root"))
    if not roots and all(config.get(split) is None for split in SPLITS):
        roots = [_demo_root(config)]
    try:
        if len(roots) > 1:
            return plan_rounds(config, findings, wanted)
        config = config | {"root": roots[0] if roots else None}
        return [plan_folder(config, findings, wanted, trains=trains or "train" in (wanted or ()))]
    except UserError as error:
        kind = MissingSplit if isinstance(error, MissingSplit) else UserError
        raise kind("\n".join(filter(None, [str(error), config.get("download")]))) from None


def _by_side(plan: Plan, splits: dict[str, Catalog], reader: Reader) -> Round:
    sides = {Side[split.upper()]: catalog for split, catalog in splits.items()}
    for split in (split for split in plan.subtracted if {"train", split} <= set(splits)):
        is_scored = np.isin(sides[Side.TRAIN].paths, splits[split].paths)
        if 0 < is_scored.sum() < len(is_scored):  # all of them is a deliberate trial of overfitting
            sides[Side.TRAIN] = sides[Side.TRAIN].select(np.flatnonzero(~is_scored))
            reader.findings.notice(f"Training leaves out the {plural(int(is_scored.sum()), 'image')} of {split}.")
    if plan.derived == "held out":
        plan.layout.mention_unlabelled_val()
        sides[Side.TRAIN], sides[Side.HELD_OUT] = _hold_out(sides[Side.TRAIN], reader)
    return sides


def _hold_out(catalog: Catalog, reader: Reader) -> tuple[Catalog, Catalog]:
    if not len(catalog):
        return catalog, catalog
    fraction, by_scene = _hold_out_settings(reader.config)
    if by_scene:
        held = held_scenes(catalog, fraction, find_scenes(catalog, reader.inspector))
    else:
        held = held_images(catalog, fraction, reader.inspector)
    return catalog.select(np.flatnonzero(~held)), catalog.select(np.flatnonzero(held))


def _hold_out_settings(config: dict[str, Any]) -> tuple[float, bool]:
    return config.get("val_fraction", 0.2), config.get("holdout", "scenes") == "scenes"


def _joined_rounds(rounds: list[Round], plans: list[Plan], drafts: set[str], reader: Reader) -> Round:
    """Says what is held out of them."""
    sides = rounds[0]
    if len(rounds) > 1:
        folders = tuple(f"{plan.layout.root}{os.sep}" for plan in plans)
        joined = join_rounds(rounds, drafts, reader.inspector, reader.findings)
        sides = {side: replace(catalog, rounds=folders) for side, catalog in joined.items()}
    if Side.HELD_OUT in sides and sides[Side.TRAIN]:
        held, (fraction, by_scene) = len(sides[Side.HELD_OUT]), _hold_out_settings(reader.config)
        reader.findings.notice(
            f"Validation is held out of the training images: {held:,} of {held + len(sides[Side.TRAIN]):,}, "
            f"{'as whole scenes' if by_scene else 'one by one'} (data.val_fraction={fraction}). "
            "To use other images, name them in data.val."
        )
    return sides


def _pixel_range(firsts: list[Catalog], reader: Reader) -> PixelRange | None:
    """One for all splits, from the first split of each round."""
    setting = reader.config.get("pixel_range", "auto")
    if not isinstance(setting, str):
        return setting[0], setting[1]
    files = (file for catalog in firsts for file in catalog.files())
    measured = reader.inspector.pixel_range(files) if setting == "auto" else None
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
