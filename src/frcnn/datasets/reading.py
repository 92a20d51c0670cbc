"""From one source to a catalog: read the labels, find and open the images, and leave out what is faulty."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from frcnn import shell
from frcnn.datasets.catalog import Catalog, id_array
from frcnn.datasets.cleaning import Frames, clean_boxes, orientation_evidence, settle_orientation
from frcnn.datasets.findings import Findings, Kind, some
from frcnn.datasets.formats.labels import DRAWN_UPRIGHT, Conventions, Evidence, Labels, Reading, Verdict
from frcnn.datasets.formats.table import FORMATS
from frcnn.datasets.inspection import Inspector
from frcnn.datasets.layout.finder import NotFound
from frcnn.datasets.layout.sources import Source
from frcnn.errors import UserError

_LONGEST_NAME = 1024  # every path is stored at the length of the longest


@dataclass(kw_only=True)
class Reader:
    findings: Findings
    inspector: Inspector
    need_images: bool
    conventions: Conventions
    size_mismatch: str
    # Those whose evidence settles a source's conventions. They must not depend on which splits are opened.
    peers: Callable[[Source], list[Source]]
    _first_readings: dict[Source, tuple[Labels, Reading]] = field(default_factory=dict)

    def first_reading(self, source: Source) -> tuple[Labels, Reading]:
        """Before the dataset's conventions are settled, which change no class."""
        if source not in self._first_readings:
            self._first_readings[source] = _read(source, self.conventions)
        return self._first_readings[source]

    def catalog(self, source: Source) -> Catalog:
        """Its `class_ids` are still empty: they are settled together with the other splits'."""
        labels = self._settled_labels(source)
        images = self._locate(source, labels)
        paths = [
            image if isinstance(image, str) else name[-_LONGEST_NAME:] or label or ""
            for image, name, label in zip(images, labels.names, _label_files(source, len(images)), strict=True)
        ]
        files = [label or path for label, path in zip(_label_files(source, len(images)), paths, strict=True)]
        headers = self._headers(images)
        frames = Frames(headers, files, self._usable(source, labels, images, files))
        rows, boxes, areas = clean_boxes(
            labels,
            frames,
            self.findings,
            origin=source.location,
            size_mismatch=self.size_mismatch,
            question_format=self.conventions.box_format is None and not labels.is_fixed,
            drawn_on=self.conventions.boxes_drawn_on,
            undecided_on=self._drawn_on(source, labels, headers),
        )
        catalog = Catalog(
            classes=tuple(labels.classes),
            class_ids=(),
            is_voc=source.format == "voc",
            image_ids=id_array(labels.image_ids),
            paths=np.array([os.fsencode(path) for path in paths], dtype=bytes),
            sizes=frames.sizes,
            offsets=np.searchsorted(labels.box_images[rows], np.arange(len(paths) + 1)),
            boxes=boxes,
            labels=labels.labels[rows],
            areas=areas,
            ignored=labels.ignored[rows],
        )
        return catalog if frames.usable.all() else catalog.select(np.flatnonzero(frames.usable))

    def _settled_labels(self, source: Source) -> Labels:
        labels, reading = self.first_reading(source)
        settle = FORMATS[source.format].settle
        if settle and reading.evidence.keys() - {DRAWN_UPRIGHT}:
            verdict = settle(self._pooled(source, lambda each: self.first_reading(each)[1].evidence))
            if verdict:
                self._announce(verdict)
                conventions: dict[str, Any] = {verdict.key: verdict.value}
                labels, reading = _read(source, self.conventions._replace(**conventions))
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
        """That of the source's dataset, or else its own."""
        pooled = Evidence()
        for peer in self.peers(source):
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
        if not self.need_images and site.is_incidental:
            return [NotFound()] * len(labels.names)
        return site.finder.locate(labels.names, near=folder, role=source.role)

    def _usable(self, source: Source, labels: Labels, images: list[str | NotFound], files: list[str]) -> np.ndarray:
        """Which images can be used, with a finding for each of the others."""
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
                detail = f"{labels.classes[index]} has the ids {some(list(map(str, ids)))}"
                self.findings.add(Kind.MERGED_CLASSES, source.location, detail)
        usable = np.ones(len(images), dtype=bool)
        within = "" if source.items else f"{source.location}, "
        for index, reason in labels.faults.items():
            self.findings.add(Kind.UNREADABLE_LABELS, files[index], within + reason)
            usable[index] = False
        if not self.need_images and labels.unit != "fractions":
            return usable
        claims = Counter(images) if source.items else Counter()
        for index, image in enumerate(images):
            if isinstance(image, NotFound):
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


def _label_files(source: Source, count: int) -> list[str | None]:
    return [item.label for item in source.items] or [None] * count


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
