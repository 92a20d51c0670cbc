"""From one source to a catalog: read the labels, find and open the images, and leave out what is faulty."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from frcnn import shell
from frcnn.datasets.catalog import Catalog, id_array
from frcnn.datasets.cleaning import BoxCleaner, orientation_evidence, settle_orientation
from frcnn.datasets.findings import Kind, abridged
from frcnn.datasets.formats.labels import DRAWN_UPRIGHT, Conventions, Evidence, Labels, Reading, Verdict
from frcnn.datasets.formats.table import FORMATS
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.finder import NotFound
from frcnn.datasets.layout.sources import Source
from frcnn.datasets.layout.splits import SPLITS, Layout, dataset_key
from frcnn.datasets.layout.unlabelled import folders_of, unmentioned_images
from frcnn.datasets.ledger import Ledgers
from frcnn.errors import UserError

READING_KEYS = (*Conventions._fields, "encoding", "size_mismatch", "duplicate_boxes")  # of `data`: they change boxes
_LONGEST_NAME = 1024  # every path is stored at the length of the longest


class Reader:
    def __init__(self, layout: Layout, config: dict[str, Any], *, inspector: Inspector, need_images: bool) -> None:
        self.layout, self.findings, self.config = layout, layout.findings, config
        self.need_images, self.inspector = need_images, inspector
        given = {key: config[key] for key in Conventions._fields if config.get(key, "auto") != "auto"}
        self.conventions = Conventions(**given)
        self.bad_images: Counter[Source] = Counter()  # that were left out
        self._ledgers = Ledgers()
        self._first_readings: dict[Source, tuple[Labels, Reading]] = {}

    def first_reading(self, source: Source) -> tuple[Labels, Reading]:
        """Before the dataset's conventions are settled, which change no class."""
        if source not in self._first_readings:
            self._first_readings[source] = _read(source, self._conventions_of(source))
        return self._first_readings[source]

    def catalog(self, source: Source) -> Catalog:
        """Its `class_ids` are still empty: they are settled together with the other splits'."""
        labels = self._settled_labels(source)
        images = self._locate(source, labels)
        if source.site.unlabelled == "background" and not source.items:
            backgrounds = self._backgrounds(source)
            labels, images = labels.with_backgrounds(backgrounds), [*images, *backgrounds]
        label_files = [item.label for item in source.items] or [None] * len(images)
        paths = [
            image if isinstance(image, str) else name[-_LONGEST_NAME:] or label or ""
            for image, name, label in zip(images, labels.names, label_files, strict=True)
        ]
        files = [label or path for label, path in zip(label_files, paths, strict=True)]
        headers = self._headers(images)
        self._report(source, labels, files)
        usable = self._usable(source, labels, images, files)
        cleaner = BoxCleaner(labels, headers, files, usable, self.findings, self.conventions.boxes_drawn_on)
        with np.errstate(all="ignore"):
            cleaner.check_units(source.location)
            if self.conventions.box_format is None and not labels.has_fixed_order:
                cleaner.check_format(source.location)
            cleaner.to_pixels()
            cleaner.reconcile_sizes(self.config.get("size_mismatch", "stop"), self._drawn_on(source, labels, headers))
            rows, boxes, areas = cleaner.finish(keep_duplicates=self.config.get("duplicate_boxes") == "keep")
        catalog = Catalog(
            classes=tuple(labels.classes),
            class_ids=(),
            is_voc=source.format == "voc",
            image_ids=id_array(labels.image_ids),
            paths=np.array([os.fsencode(path) for path in paths], dtype=bytes),
            sizes=cleaner.sizes,
            offsets=np.searchsorted(labels.box_images[rows], np.arange(len(paths) + 1)),
            boxes=boxes,
            labels=labels.labels[rows],
            areas=areas,
            ignored=labels.ignored[rows],
        )
        self.bad_images[source] = int((~cleaner.usable).sum())
        return catalog if cleaner.usable.all() else catalog.select(np.flatnonzero(cleaner.usable))

    def _conventions_of(self, source: Source) -> Conventions:
        """data.box_format is meant for the user's own rounds, and not for drafts that we wrote."""
        file = Path(source.items[0].label or "") if source.items else source.location
        is_ours = self.conventions.box_format and (self._ledgers.is_draft(file) or self._ledgers.is_edited(file))
        return self.conventions._replace(box_format=None) if is_ours else self.conventions

    def _backgrounds(self, source: Source) -> list[str]:
        """The images that a label file leaves out of its folders, and that no other one names."""
        splits, mentioned = self.layout.sources_if_any(*SPLITS), {}
        for each in dict.fromkeys([*splits, source, *self.layout.label_files(source.site)]):
            labels, _ = self.first_reading(each)
            unused = each.site.finder.locate(sorted(labels.unused_names), near=each.location.parent, role=None)
            mentioned[each] = self._locate(each, labels), unused
        folders = {each: folders_of(mentioned[each][0]) for each in (*splits, source)}
        labelled = source.site.paired.union(*(images for both in mentioned.values() for images in both))
        backgrounds = unmentioned_images(source, folders, labelled)
        for path in backgrounds:
            self.findings.add(Kind.NO_LABEL_FILE, path)
        return backgrounds

    def _settled_labels(self, source: Source) -> Labels:
        labels, reading = self.first_reading(source)
        settle = FORMATS[source.format].settle
        if settle and reading.evidence.keys() - {DRAWN_UPRIGHT}:
            verdict = settle(self._pooled(source, lambda each: self.first_reading(each)[1].evidence))
            if verdict:
                self._announce(verdict)
                conventions: dict[str, Any] = {verdict.key: verdict.value}
                labels, reading = _read(source, self._conventions_of(source)._replace(**conventions))
        self.findings.items += reading.findings.items
        for notice in reading.findings.notices:
            self.findings.notice(notice)
        return labels

    def _drawn_on(self, source: Source, labels: Labels, headers: np.ndarray) -> str:
        """What holds for the EXIF-turned photos whose boxes fit either way."""

        def evidence(each: Source) -> Evidence:
            labels, reading = self.first_reading(each)
            tool = Evidence({DRAWN_UPRIGHT: reading.evidence[DRAWN_UPRIGHT]})
            return tool + orientation_evidence(labels, self._headers(self._locate(each, labels)))

        if self.conventions.boxes_drawn_on or not orientation_evidence(labels, headers)["either"]:
            return self.conventions.boxes_drawn_on or "stored"
        verdict = settle_orientation(self._pooled(source, evidence))
        self._announce(verdict)
        return str(verdict.value)

    def _pooled(self, source: Source, evidence: Callable[[Source], Evidence]) -> Evidence:
        """That of train and val of the source's dataset, whichever splits are opened; or else its own."""
        pooled = Evidence()
        for peer in self.layout.sources_if_any("train", "val"):
            if dataset_key(peer) == dataset_key(source):
                with suppress(UserError):  # whoever opens that split hears of it
                    pooled += evidence(peer)
        return pooled if pooled.keys() - {DRAWN_UPRIGHT} else evidence(source)

    def _announce(self, verdict: Verdict) -> None:
        chosen, other = (shell.override(f"data.{verdict.key}", each) for each in (verdict.value, verdict.otherwise))
        if verdict.is_sure:
            self.findings.notice(f"{verdict.reason}. If that is wrong, add {other}.")
        else:
            self.findings.add(Kind.OPEN_CONVENTION, "", f"{verdict.reason}. Confirm it with {chosen}, or add {other}")

    def _headers(self, images: list[str | NotFound]) -> np.ndarray:
        """(I, 3) upright height, width and orientation."""
        self.inspector.inspect(image for image in images if isinstance(image, str))
        known = self.inspector.headers
        headers = [known[image][:3] if image in known else (0, 0, 1) for image in images]
        return np.array(headers, dtype=np.int64).reshape(-1, 3)

    def _locate(self, source: Source, labels: Labels) -> list[str | NotFound]:
        site, folder = source.site, source.location.parent
        if source.items:
            return _with_recorded_names(source, labels.names)
        if not self.need_images and site.may_lack_images:
            return [NotFound()] * len(labels.names)
        return site.finder.locate(labels.names, near=folder, role=source.role)

    def _report(self, source: Source, labels: Labels, files: list[str]) -> None:
        """What finding and reading the source have noticed."""
        for file, name in source.stale:
            self.findings.add(Kind.STALE_LIST_ENTRY, name, f"listed in {file}")
        for label in source.unlisted:
            self.findings.add(Kind.UNLISTED_IMAGE, label)
        for item in source.items:
            if item.label is None:
                self.findings.add(Kind.NO_LABEL_FILE, item.image)
        for index, count in labels.rotated.items():
            self.findings.add(Kind.ROTATED_BOX, files[index], boxes=count)
        for index, ids in labels.used_ids.items():
            if len(ids) > 1:
                detail = f"{labels.classes[index]} has the ids {abridged(list(map(str, ids)))}"
                self.findings.add(Kind.MERGED_CLASSES, source.location, detail)

    def _usable(self, source: Source, labels: Labels, images: list[str | NotFound], files: list[str]) -> np.ndarray:
        """Which images can be used, with a finding for each of the others."""
        usable = np.ones(len(images), dtype=bool)
        within = "" if source.items else f"{source.location}, "
        for index, reason in labels.faults.items():
            self.findings.add(Kind.UNREADABLE_LABELS, files[index], within + reason)
            usable[index] = False
        if not self.need_images and labels.unit != "fractions":
            return usable
        claims = Counter(images) if source.items else Counter()
        for index, image in enumerate(images):
            if isinstance(image, NotFound) and not image.rivals and self._ledgers.is_draft(Path(files[index])):
                self.findings.add(Kind.ORPHAN_DRAFT, files[index])
            elif isinstance(image, NotFound):
                kind = Kind.AMBIGUOUS_IMAGE if image.rivals else Kind.MISSING_IMAGE
                what = "an orphan annotation, without its image" if source.items else f"named in {source.location}"
                self.findings.add(kind, files[index], "; ".join(filter(None, [what, image.reason])))
            elif image in self.inspector.faults:
                self.findings.add(Kind.UNREADABLE_IMAGE, image, self.inspector.faults[image])
            elif claims[image] > 1:
                self.findings.add(Kind.AMBIGUOUS_IMAGE, files[index], f"one of several label files for {image}")
            else:
                continue
            usable[index] = False
        return usable


def _read(source: Source, conventions: Conventions) -> tuple[Labels, Reading]:
    reading = Reading(
        file=source.location,
        image_files=[item.label for item in source.items],
        part=source.part,
        decoder=source.site.decoder,
        class_names=lambda folder: source.site.name_files.nearest(folder),
        conventions=conventions,
    )
    return FORMATS[source.format].read(reading), reading


def _with_recorded_names(source: Source, names: list[str]) -> list[str | NotFound]:
    """A label file's own name wins. The name recorded in it settles a tie, or finds an image that has no other."""
    images = [item.image for item in source.items]
    open_cases = [index for index, image in enumerate(images) if isinstance(image, NotFound) and names[index]]
    if not open_cases:
        return images
    near = Path(source.items[open_cases[0]].label or "").parent
    found = source.site.finder.locate([names[index] for index in open_cases], near=near, role=source.role)
    counts = Counter(found)
    for index, image in zip(open_cases, found, strict=True):
        before = images[index]
        assert isinstance(before, NotFound)
        unclaimed = image not in source.site.paired and counts[image] == 1
        if isinstance(image, str) and (image in before.rivals or (unclaimed and not before.rivals)):
            images[index] = image
    return images
