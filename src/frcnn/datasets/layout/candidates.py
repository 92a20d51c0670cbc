"""Telling the datasets in one folder apart, and asking the user to choose among them."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from frcnn import shell
from frcnn.datasets.findings import some
from frcnn.datasets.formats.table import FORMATS
from frcnn.datasets.layout.site import Source
from frcnn.datasets.vocabulary import fold
from frcnn.errors import UserError


def datasets(sources: list[Source]) -> dict[tuple[str, Path | None], list[Source]]:
    grouped = defaultdict(list)
    for source in sources:
        grouped[dataset_key(source)].append(source)
    return {key: _with_default_as_val(members) for key, members in grouped.items()}


def _with_default_as_val(members: list[Source]) -> list[Source]:
    """CVAT calls the images that were given no split `default`. Beside train, and without val, they are val."""
    roles = {each.role for each in members}
    if "train" not in roles or "val" in roles:
        return members
    return [
        replace(each, role="val") if each.role is None and fold(each.name) == "default" else each for each in members
    ]


def alternatives(members: list[Source]) -> list[list[Source]]:
    """Several sources, none of which is a split, are as many datasets."""
    return [members] if any(each.role for each in members) else [[each] for each in members]


def dataset_key(source: Source) -> tuple[str, Path | None]:
    """The years of the VOC challenge are one dataset."""
    return source.format, None if is_voc_year(source) else source.home


def is_voc_year(source: Source) -> bool:
    return source.format == "voc" and bool(re.fullmatch(r"voc20\d\d", fold(source.home.name)))


def ambiguity(
    what: str, split: str, options: list[list[Source]], root: Path | None, where: Path | None = None
) -> UserError:
    lines = [f"{where or root} holds {what}. Choose with one of these:"]
    for members in options[:20]:
        first = next((each for each in members if each.role == split), members[0])
        others = [each for option in options if option is not members for each in option]
        if first.site.tree.has_images_below(first.home) and not any(
            each.location.is_relative_to(first.home) for each in others
        ):
            key, value = "data.root", shell.short_path(first.home)
        elif all(each.format != first.format for each in others):
            key, value = "data.format", first.format
        else:
            key, value = f"data.{split}", first.part or relative(root, first.location)
        holds = some([relative(root, each.location) for each in members], 3)
        lines.append(f"  {shell.join(shell.override(key, value))}  ({FORMATS[first.format].title}: {holds})")
    if len({each.format for option in options for each in option}) == 1 and all(len(o) == 1 for o in options):
        both = [option[0].part or relative(root, option[0].location) for option in options[:20]]
        lines.append(f"If they belong together, join them: {shell.join(shell.override(f'data.{split}', both))}")
    if not any(each.role for option in options for each in option):
        lines.append("If they are splits of one dataset, name them in data.train, data.val and data.test.")
    return UserError("\n".join(lines))


def relative(root: Path | None, path: Path) -> str:
    return path.relative_to(root).as_posix() if root and path.is_relative_to(root) else str(path)
