"""From one source to a catalog: read the labels, find and open the images, and leave out what is faulty."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from frcnn.data.catalog import Catalog, id_array
from frcnn.data.cleaning import Frames, clean_boxes
from frcnn.data.findings import Findings, Kind
from frcnn.data.formats.coco import read_coco
from frcnn.data.formats.labels import Labels
from frcnn.data.formats.voc import read_voc
from frcnn.data.formats.yolo import read_image_lines, read_yolo
from frcnn.data.inspection import Inspector
from frcnn.data.layout.finder import NotFound
from frcnn.data.layout.site import Source

_LONGEST_NAME = 1024  # every path is stored at the length of the longest


@dataclass(kw_only=True)
class Reader:
    findings: Findings
    inspector: Inspector
    need_images: bool
    box_format: str | None
    size_mismatch: str

    def labels(self, source: Source, findings: Findings) -> Labels:
        files = [item.label for item in source.items]
        if source.format == "coco":
            return read_coco(source.location, findings, self.box_format)
        if source.format == "lines":
            return read_image_lines(source.location, source.site.class_names(source.location.parent), self.box_format)
        if source.format == "voc":
            return read_voc(files, self.box_format)
        return read_yolo(files, source.site.class_names, self.box_format)

    def catalog(self, source: Source, labels: Labels) -> Catalog:
        """Its `class_ids` are still empty: they are settled together with the other splits'."""
        images = self._locate(source, labels)
        self.inspector.inspect(image for image in images if isinstance(image, str))
        paths = [
            image if isinstance(image, str) else name[-_LONGEST_NAME:] or label or ""
            for image, name, label in zip(images, labels.names, _label_files(source, len(images)), strict=True)
        ]
        files = [label or path for label, path in zip(_label_files(source, len(images)), paths, strict=True)]
        usable = self._usable(source, labels, images, files)
        headers = [self.inspector.headers.get(path, (0, 0, 1))[:3] for path in paths]
        frames = Frames(np.array(headers, dtype=np.int64).reshape(-1, 3), files, usable)
        rows, boxes, areas = clean_boxes(
            labels,
            frames,
            self.findings,
            origin=source.location,
            size_mismatch=self.size_mismatch,
            question_format=self.box_format is None,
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
