"""Which sources to read for each split: of one folder, or of each round that `data.root` lists."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from frcnn.config.dotted import listed
from frcnn.datasets.findings import Findings
from frcnn.datasets.layout.sources import Source
from frcnn.datasets.layout.splits import SPLITS, Layout, existing_path
from frcnn.datasets.layout.tree import absolute
from frcnn.datasets.vocabulary import is_plain_split, role_of
from frcnn.errors import UserError

Derived = Literal["held out", "subtracted"] | None


class MissingSplit(UserError):
    """The data can be read, but lacks a split that is wanted."""


class Plan(NamedTuple):
    layout: Layout
    sources: dict[str, list[Source]]  # of each split to read
    derived: Derived  # val is held out of train, or train gives up the images of val

    @property
    def subtracted(self) -> list[str]:
        """The splits whose images are not trained on, even if train has them."""
        return ["val"] * (self.derived == "subtracted") + ["test"] * _named_apart(self.layout, "test")


def plan_folder(config: dict[str, Any], findings: Findings, wanted: Sequence[str] | None, *, trains: bool) -> Plan:
    """`wanted` is None for every split that there is."""
    layout, needed = Layout(config, findings), wanted or ("train", "val")
    sources: dict[str, list[Source]] = {}
    derived: Derived = None
    if wanted and not trains and (whole := _test_folder(layout)):
        if "test" not in wanted:
            raise _missing("val", [layout])
        return Plan(layout, {"test": whole}, None)
    if "train" in needed or "val" in needed:
        train, val, derived = _train_and_val(layout, trains=trains)
        if "train" in needed or not val:
            sources["train"] = train
        if val and ("val" in needed or derived):
            sources["val"] = val
    if "test" in needed or (wanted is None and layout.sources("test") not in ([], sources.get("val"))):
        sources["test"] = layout.sources("test")
    elif "train" in sources and _named_apart(layout, "test") and (test := layout.sources_if_any("test")):
        sources["test"] = test
    if wanted is None and not sources["train"] and not layout.root:  # checking only what was named
        return Plan(layout, {split: each for split, each in sources.items() if each}, None)
    for split in (split for split, each in sources.items() if not each):
        raise _missing("val" if split == "train" and "train" not in needed else split, [layout])
    return Plan(layout, sources, derived if "train" in sources else None)


def plan_rounds(config: dict[str, Any], findings: Findings, wanted: Sequence[str] | None) -> list[Plan]:
    """Every split of every round, since each may decide the side of a later round's image."""
    layouts, has_val = _layouts(config, findings), bool(config.get("val"))
    plans: list[Plan] = []
    for layout in layouts:
        try:
            train, val, derived = _train_and_val(layout, trains=True, splits_val=not plans)
        except UserError as error:
            advice = f"\nPut such a data.root in the list, in place of round {len(plans) + 1}."
            raise UserError(f"{error}{advice if 'data.root=' in str(error) else ''}") from None
        sources = {"train": train, "val": val, "test": layout.sources("test")}
        for split in ("val", "test"):
            if config.get(split) and not layout.given[split]:  # the user has named all of that split
                sources[split] = []
        if sources["test"] == sources["val"] and "test" not in (wanted or ()):
            sources["test"] = []
        has_val = has_val or bool(sources["val"])
        if not sources["val"]:
            derived = None if has_val else "held out"
        plans.append(Plan(layout, {split: each for split, each in sources.items() if each}, derived if train else None))
    found = {split for plan in plans for split in plan.sources} | {"val" for plan in plans if plan.derived}
    for split in (split for split in wanted or ("train", "val") if split not in found):
        raise _missing(split, layouts)
    return plans


def _test_folder(layout: Layout) -> list[Source]:
    """The labels of a root that is itself a test split, as in data.root=export/test."""
    name = layout.root.name if layout.root else ""
    if any(layout.given.values()) or not is_plain_split(name) or role_of(name) != "test":
        return []
    sources = layout.sources_if_any(*SPLITS)
    return [] if any(source.role for source in sources) else sources


def _train_and_val(
    layout: Layout, *, trains: bool, splits_val: bool = True
) -> tuple[list[Source], list[Source], Derived]:
    """With `splits_val`, a dataset that has only val is trained on too."""
    val = layout.sources("val")
    train = layout.sources("train") if trains or not val else []
    if not train and val and trains and splits_val and not layout.given["val"]:
        layout.findings.notice(f"{val[0].name} is the only split with labels, so it is also trained on.")
        train, val = val, []
    if not val:
        return train, val, "held out"
    is_joined = not layout.given["train"] and val[0].role == "val" and any(each.role == "trainval" for each in train)
    return train, val, "subtracted" if is_joined or (train and _named_apart(layout, "val")) else None


def _named_apart(layout: Layout, split: str) -> bool:
    """The user has named this split but not train, which as found may hold its images too."""
    return bool(layout.given[split]) and not layout.given["train"]


def _layouts(config: dict[str, Any], findings: Findings) -> list[Layout]:
    """A round takes data.format, and the entries of data.train, data.val, data.test and data.images, if it has them.

    A split that lies in no round goes with the first, and a folder of images with all.
    """
    roots = [absolute(str(root)) for root in listed(config["root"])]
    folders = {each: [root for root in roots if existing_path(each, root)] for each in listed(config.get("images"))}
    configs: list[dict[str, Any]] = [
        config | {"root": root, "images": [each for each, owners in folders.items() if root in owners or not owners]}
        for root in roots
    ]
    probes = [Layout(each, Findings()) for each in configs]
    if config.get("format", "auto") != "auto" and any(probe.available() for probe in probes):
        configs = [
            each if probe.available() else each | {"format": "auto"}
            for each, probe in zip(configs, probes, strict=True)
        ]
        probes = [Layout(each, Findings()) for each in configs]
    for split in SPLITS:
        for each in configs:
            each[split] = []
        for entry in listed(config.get(split)):
            owners = [each for each, probe in zip(configs, probes, strict=True) if probe.holds(split, str(entry))]
            for each in owners or configs[:1]:
                each[split].append(entry)
    return [Layout(each, findings) for each in configs]


def _missing(split: str, layouts: Sequence[Layout]) -> MissingSplit:
    available = " ".join(layout.available() for layout in layouts)
    return MissingSplit(
        f"The data has no {split} split. {available}\nName a split, a label file or a folder in data.{split}."
    )
