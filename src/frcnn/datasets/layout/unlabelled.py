"""Images without labels: which of them `data.unlabelled` takes as backgrounds, and naming those that are left out."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from frcnn.datasets.findings import Kind
from frcnn.datasets.layout.sources import Item, LabelSurvey, Site, Source
from frcnn.datasets.layout.tree import stem_of
from frcnn.datasets.vocabulary import (
    is_background_folder,
    is_dataset_part,
    is_plain_split,
    is_unlabelled_folder,
    role_of,
)
from frcnn.terminal import plural

_FEW = 0.2  # of the images; where more have no label file, the labelling is probably unfinished


def with_backgrounds(sources: list[Source], survey: LabelSurvey) -> list[Source]:
    """The sources, of which each folder of label files also gets the images without one that show no object."""
    backgrounds: dict[Source, tuple[Item, ...]] = defaultdict(tuple)
    for format_name in dict.fromkeys(source.format for source in sources if source.items):
        members = [source for source in sources if source.format == format_name and source.items]
        site, folders = members[0].site, {each: folders_of(item.image for item in each.items) for each in members}
        owners = _owners(folders, site.unlabelled)
        separate = _separate_folders(site, folders, survey.unread_stems())
        unconverted = survey.stems_in_other_formats(format_name) if site.unlabelled == "auto" else set()
        for source, own in folders.items():
            paths = site.images_in(folder for folder in own if owners.get(folder) is source)
            labelled = {stem_of(path) for path in paths if path in site.paired}
            beside = [path for path in paths if stem_of(path) not in labelled]
            taken = _taken(source, own, beside, separate[source])
            taken = [path for path in taken if stem_of(path.rpartition(os.sep)[2]) not in unconverted]
            site.skipped.update({*beside, *site.images_in(separate[source])}.difference(taken))
            backgrounds[source] = tuple(Item(None, path) for path in taken)
    return [replace(source, items=source.items + backgrounds[source]) for source in sources]


def unmentioned_images(
    source: Source, folders: Mapping[Source, list[Path]], mentioned: Collection[object]
) -> list[str]:
    """What `background` adds to a file that holds a whole split. `folders` are those of each split's images."""
    own = {folder for folder, owner in _owners(folders, "background").items() if owner is source}
    named = [
        folder for folder in source.site.finder.files if is_background_folder(folder.name) and folder.parent in own
    ]
    stems = {stem_of(path) for path in mentioned if isinstance(path, str)}
    return [path for path in source.site.images_in(sorted(own.union(named))) if stem_of(path) not in stems]


def folders_of(images: Iterable[object]) -> list[Path]:
    """Of those that were found."""
    return [Path(each) for each in sorted({path.rpartition(os.sep)[0] for path in images if isinstance(path, str)})]


def report_unused(site: Site, folders: Iterable[Path], used: Collection[str], *, has_lists: bool) -> None:
    """A finding for each image in the folders that is not `used`, with a remedy where `data.unlabelled` is one."""
    for folder in folders:
        paths = [f"{folder}{os.sep}{name}" for name in site.finder.files[folder]]
        unused = [path for path in paths if path not in used]
        if unused == paths and "test" in map(role_of, filter(is_plain_split, folder.parts[-2:])):
            site.findings.notice(f"Not used: the {plural(len(paths), 'image')} of {folder}, without labels.")
            continue
        for path in unused:
            is_skipped = path in site.skipped and (site.unlabelled == "skip" or not has_lists)
            site.findings.add(Kind.SKIPPED_IMAGE if is_skipped else Kind.UNLABELLED_IMAGE, path)


def _taken(source: Source, own: list[Path], beside: list[str], separate: list[Path]) -> list[str]:
    """The backgrounds among the images `beside` labelled ones in the source's `own` folders, or in `separate` ones."""
    site, is_yolo = source.site, source.format == "yolo"
    if site.unlabelled == "background":
        return beside + site.images_in(separate)
    if site.unlabelled != "auto":
        return beside if site.unlabelled == "beside" and is_yolo else []
    batches = {re.sub(r"\d+", "0", str(folder)) for folder in own}  # such as batch2 beside a labelled batch1

    def holds_backgrounds(folder: Path) -> bool:
        parts = folder.relative_to(source.home).parts if folder.is_relative_to(source.home) else (folder.name,)
        awaits_labels = re.sub(r"\d+", "0", str(folder)) in batches or any(map(is_unlabelled_folder, parts))
        return any(map(is_background_folder, parts)) or (is_yolo and not awaits_labels)

    are_few = len(beside) <= math.ceil(_FEW * (len(beside) + len(source.items)))
    return (beside if is_yolo and are_few else []) + site.images_in(filter(holds_backgrounds, separate))


def _owners(folders: Mapping[Source, list[Path]], unlabelled: str) -> dict[Path, Source]:
    """Who gets each folder's unlabelled images. Of several sources, none does, or with `background` training's."""
    users = defaultdict(list)
    for source in sorted(folders, key=lambda source: source.role in ("val", "test")):
        for folder in folders[source]:
            users[folder].append(source)
    return {folder: each[0] for folder, each in users.items() if len(each) == 1 or unlabelled == "background"}


def _separate_folders(site: Site, folders: dict[Source, list[Path]], unread: set[str]) -> dict[Source, list[Path]]:
    """The folders without any labelled image that lie among a source's images, or that are named as backgrounds."""
    separate: dict[Source, list[Path]] = defaultdict(list)
    tops, homes = defaultdict(set), defaultdict(set)
    for source, own in folders.items():
        homes[source.home, "train" if source.role in (None, "trainval") else source.role].add(source)
        for folder in own:
            top = next(
                (each for each in site.steps_up(folder) if is_dataset_part(each.name) or role_of(each.name)), folder
            )
            if top != site.root:
                tops[top].add(source)
    for folder, names in site.finder.files.items():
        if any(f"{folder}{os.sep}{name}" in site.paired or stem_of(name) in unread for name in names):
            continue
        for above in folder.parents:
            parts = folder.relative_to(above).parts
            role = next(filter(None, map(role_of, parts)), None)
            found = [source for source in tops.get(above, ()) if role in (None, source.role)]
            if not found and any(map(is_background_folder, parts)):
                found = list(homes.get((above, role or "train"), ()))
            if len(found) == 1:
                separate[found[0]].append(folder)
            if found:
                break
    return separate
