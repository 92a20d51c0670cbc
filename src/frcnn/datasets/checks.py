"""Checks on whole splits: copies and leaks, and the balance of classes."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import permutations

import numpy as np

from frcnn import shell
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.findings import Findings, Kind, abridged
from frcnn.datasets.formats.text import Decoder
from frcnn.datasets.holdout import Leak, measure_leak
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.vocabulary import caseless
from frcnn.terminal import plural

RARE = 10  # a class with fewer training objects is rare
_SAME_EDGE = 1.5  # pixels by which two formats may round one box apart


def check_copies(splits: Mapping[str, Catalog], inspector: Inspector, findings: Findings) -> None:
    paths = [path for catalog in splits.values() for path in catalog.files()]
    owners = [split for split, catalog in splits.items() for _ in range(len(catalog))]
    images = [(catalog, index) for catalog in splits.values() for index in range(len(catalog))]
    copies = {other: (one, "the same as") for one, other in inspector.identical(paths)}
    if inspector.decode:
        distinct = [index for index in range(len(paths)) if index not in copies]
        for one, other in inspector.lookalikes([paths[index] for index in distinct]):
            if distinct[other] in copies:
                one, other = other, one
            copies.setdefault(distinct[other], (distinct[one], "looks like a resized or re-saved copy of"))
    for index, (first, relation) in sorted(copies.items()):
        if owners[index] == owners[first]:
            detail = "listed twice" if paths[index] == paths[first] else f"{relation} {paths[first]}"
            findings.add(Kind.DUPLICATE_IMAGE, paths[index], detail)
        elif paths[index] == paths[first]:
            findings.add(Kind.LEAK, paths[index], f"in {owners[first]} and {owners[index]}")
        else:
            findings.add(Kind.LEAK, paths[index], f"in {owners[index]}; {relation} {paths[first]} in {owners[first]}")
        if difference := _label_difference(*images[index], *images[first]):
            findings.add(Kind.CONFLICTING_LABELS, paths[index], f"{difference} {paths[first]}")


def _label_difference(one: Catalog, index: int, other: Catalog, other_index: int) -> str | None:
    """How an image's labels differ from those of its copy, which may have another size."""
    rows, other_rows = one.rows(index), other.rows(other_index)
    labels, other_labels = one.labels[rows], other.labels[other_rows]
    if len(labels) != len(other_labels):
        return f"{plural(len(labels), 'box')}, against {len(other_labels):,} in"
    if sorted(labels) != sorted(other_labels):
        return "other classes than"
    sizes = np.array([one.sizes[index], other.sizes[other_index]])
    scale, other_scale = np.tile((sizes.min(axis=0) / sizes)[:, ::-1], 2)
    others = other.boxes[other_rows] * other_scale
    for label, box in zip(labels, one.boxes[rows] * scale, strict=True):
        if np.abs(others[other_labels == label] - box).max(axis=1).min() > _SAME_EDGE:
            return "other boxes than"
    return None


def check_borrowed_images(splits: Mapping[str, Catalog], findings: Findings) -> None:
    """A split whose own images are missing may find namesakes among another's; the labels then give it away."""
    for (name, one), (other_name, other) in permutations(splits.items(), 2):
        places = {path: index for index, path in enumerate(other.paths.tolist())} if len(one) <= len(other) else {}
        twins = [places.get(path) for path in one.paths.tolist()]
        if len(one) > 1 and len(one.boxes) and None not in twins:
            boxes = (
                (one.boxes[one.rows(index)], other.boxes[other.rows(twin or 0)]) for index, twin in enumerate(twins)
            )
            if not any(len(a) and len(b) and np.abs(a[0] - b).max(axis=1).min() <= 2 for a, b in boxes):
                detail = f"every image of {name} is one of {other_name}'s with other boxes, such as {one.path(0)}"
                findings.add(Kind.UNUSABLE_SPLIT, "", f"{detail}. Are its own missing? Name them with data.images")
                return


def check_pages(splits: Mapping[str, Catalog], inspector: Inspector, findings: Findings) -> None:
    for path in (path for catalog in splits.values() for path in catalog.files()):
        if (pages := inspector.headers[path].pages) > 1:
            findings.add(Kind.SEVERAL_PAGES, path, f"{pages:,} pages")


def check_scenes(
    splits: Mapping[str, Catalog], inspector: Inspector, findings: Findings, *, most: int | None, is_held_out: bool
) -> dict[str, Leak]:
    """The leaks of train's scenes into the other splits. Our own hold-out gets its figure, but no advice."""
    copies = {finding.file for finding in findings.items if finding.kind is Kind.LEAK}
    train, leaks = splits.get("train"), {}
    for split, catalog in splits.items():
        if train and catalog and split != "train" and (leak := measure_leak(split, catalog, train, inspector, most)):
            leaks[split] = leak
            findings.notice(str(leak))
            for path in () if is_held_out and split == "val" else leak.files:
                if path not in copies:
                    findings.add(Kind.SHARED_SCENE, path, f"in {split}")
    return leaks


def check_encoding(decoder: Decoder, classes: list[str], findings: Findings) -> None:
    """Show the names that a guessed encoding gave, and those that a given one could not read."""
    names = [name for name in dict.fromkeys(classes) if not name.isascii()]
    garbled = decoder.encoding and any("\ufffd" in name for name in names)
    has_lost_images = any(finding.kind is Kind.MISSING_IMAGE for finding in findings.items)
    if garbled or (decoder.guessed_from and (names or has_lost_images)):
        how = "guessed to be" if decoder.guessed_from else "read as"
        detail = f"{how} data.encoding={decoder.encoding}" + (f", which gives {abridged(names, 20)}" if names else "")
        findings.add(Kind.GUESSED_ENCODING, decoder.guessed_from or "", detail)


def check_classes(splits: Mapping[str, Catalog], findings: Findings) -> None:
    classes = next(iter(splits.values())).classes
    spellings = defaultdict(list)
    for name in classes:
        spellings[caseless(name)].append(name)
    for first, *others in (names for names in spellings.values() if len(names) > 1):
        merge = shell.join(shell.override("data.classes", dict.fromkeys(others, first)))
        detail = f"{' and '.join([first, *others])} stay separate classes; to merge them, add {merge}"
        findings.add(Kind.SIMILAR_CLASSES, "", detail)
    if "train" not in splits:
        return
    counts = {split: catalog.class_counts() for split, catalog in splits.items() if len(catalog)}
    for label, name in enumerate(classes):
        absent = [split for split in counts if not counts[split][label]]
        if len(absent) == len(counts):
            findings.add(Kind.UNUSED_CLASS, "", name)
        elif absent:
            findings.add(Kind.ABSENT_CLASS, "", f"{name} (not in {' or '.join(absent)})")
        if "train" in counts and 0 < counts["train"][label] < RARE:
            findings.add(Kind.RARE_CLASS, "", f"{name} ({plural(counts['train'][label], 'box')} in train)")


def check_usable(splits: Mapping[str, Catalog], findings: Findings) -> None:
    """Only where no other error explains it already."""
    if any(findings.level(finding.kind) == "error" for finding in findings.items):
        return
    for split, catalog in splits.items():
        if not len(catalog):
            findings.add(
                Kind.UNUSABLE_SPLIT, "", f"{split} has no usable image. Add some, or name others in data.{split}"
            )
        elif split == "train" and not catalog.class_counts().any():
            reason = "every box is crowd or difficult" if len(catalog.boxes) else "there is no usable box"
            findings.add(Kind.UNUSABLE_SPLIT, "", f"train has no object to learn from: {reason}. Check the export")
