"""The files that `frcnn check` writes: check.json, the labels as training reads them, and report.html."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.config.settings import Data, TrainSettings
from frcnn.data.object_sizes import Scaling, input_sides
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import Dataset
from frcnn.datasets.formats.label_files import write_coco
from frcnn.datasets.images import read_pil_image
from frcnn.datasets.layout.splits import SPLITS
from frcnn.datasets.layout.tree import stem_of
from frcnn.errors import UserError
from frcnn.reporting import pages
from frcnn.reporting.drawing import class_colour, draw_boxes
from frcnn.runs.outputs import OutputFolder

_IMAGE_SIDE = 520
_SAMPLES = 6  # images of each split, and of images with findings
_FILES_SHOWN = 200
_SPLIT_COLOURS = {"train": "#2f7ed8", "val": "#ff8c1a", "test": "#1faa59"}


def claim_audit(out: OutputFolder, data: Data) -> None:
    """Before the work, for the splits that the dataset is sure to have."""
    named = [split for split in SPLITS if data.plain[split] is not None]
    _claim(out, [*named, "train", "val"] if data.root or data.train or not named else named)


def _claim(out: OutputFolder, splits: Iterable[str]) -> None:
    out.claim(out.path / "report.html", out.path / "check.json", *(out.path / f"{split}.coco.json" for split in splits))


def write_audit(dataset: Dataset, out: OutputFolder, derived: TrainSettings | None) -> dict[str, Any]:
    """Returns the content of check.json."""
    _refuse_to_write_among_data(dataset, out.path.resolve())
    out.guard.add_inputs(dataset.inputs())
    _claim(out, dataset.splits)
    for split in SPLITS:
        file = out.path / f"{split}.coco.json"
        if split in dataset.splits:
            write_coco(dataset.splits[split], file, write=out.write)
        else:
            out.remove(file)
    summary = _summary(dataset)
    text = json.dumps(summary, indent=1, ensure_ascii=False) + "\n"
    out.write(out.path / "check.json", text.encode(errors="backslashreplace"))
    pages.write_page(
        out.path / "report.html",
        "check.html",
        write=out.write,
        title=f"Dataset check: {', '.join(root.name for root in dataset.roots)}" if dataset.roots else "Dataset check",
        summary=summary,
        roots=dataset.roots,
        groups=list(dataset.findings.groups()),
        leaks=dataset.leaks.values(),
        short=dataset.short,
        files_shown=_FILES_SHOWN,
        colours=[class_colour(label) for label in range(len(dataset.classes))],
        charts=list(_charts(dataset, derived)),
        galleries=list(_galleries(dataset)),
    )
    return summary


def _refuse_to_write_among_data(dataset: Dataset, out: Path) -> None:
    """There, our copies of the labels would be taken for a second dataset."""
    labels = [path for paths in dataset.origins.values() for path in paths]
    images = [catalog.path(0) for catalog in dataset.splits.values() if len(catalog)]
    inside = any(out.is_relative_to(root.resolve()) for root in dataset.roots)
    if inside and any(path.resolve().is_relative_to(out) for path in labels + images):
        raise UserError(f"out={out} holds the dataset's own files, which stay as they are.\nName another folder.")


def _summary(dataset: Dataset) -> dict[str, Any]:
    roots = list(map(str, dataset.roots))
    return {
        "ok": not dataset.errors(),
        "format": dataset.format,
        "root": roots[0] if len(roots) == 1 else roots or None,
        "classes": list(dataset.classes),
        "splits": {
            split: {
                "from": dataset.origin(split),
                "images": len(catalog),
                "images_without_boxes": int((np.diff(catalog.offsets) == 0).sum()),
                "boxes": len(catalog.boxes),
                "ignored_boxes": int(catalog.ignored.sum()),
                "leak": dataset.leaks[split].share if split in dataset.leaks else None,
                "objects_by_class": dict(zip(catalog.classes, catalog.class_counts().tolist(), strict=True)),
            }
            for split, catalog in dataset.splits.items()
        },
        "notices": [dataset.short(notice) for notice in dataset.findings.notices],
        "findings": [
            {
                "level": group.level,
                "kind": each.kind.name.lower(),
                "file": dataset.short(each.file) or None,
                "detail": dataset.short(each.detail),
                "boxes": each.boxes,
            }
            for group in dataset.findings.groups()
            for each in group.findings
        ],
    }


def _charts(dataset: Dataset, derived: TrainSettings | None) -> Iterator[tuple[str, str]]:
    splits = {split: catalog for split, catalog in dataset.splits.items() if catalog.class_counts().any()}
    if not splits:
        return
    sides = {split: (each.boxes[:, 2:] - each.boxes[:, :2])[~each.ignored] for split, each in splits.items()}
    yield (
        _histogram({split: np.sqrt(each.prod(1)) for split, each in sides.items()}, "object size (px)"),
        ("Object size in the images' own pixels: the square root of a box's area."),
    )
    if derived is not None:
        model, tile = derived.model, derived.data.tile
        scaling = Scaling(model.min_size, model.max_size, tile)
        resized = {split: input_sides(catalog, scaling) for split, catalog in splits.items()}
        how = f"tiles of {tile} to" if tile else "to a short side of"
        yield (
            _histogram(resized, "object size at the model's input (px)", marks=np.ravel(model.anchor_sizes)),
            f"The same after resizing {how} {model.min_size} for {model.name}. Dotted: its anchors.",
        )
    shapes = {split: each[:, 0] / each[:, 1] for split, each in sides.items()}
    yield _histogram(shapes, "box width / height"), "Shape: below 1 is tall, above 1 wide."
    counts = {split: np.diff(catalog.offsets) for split, catalog in splits.items()}
    yield _histogram(counts, "boxes in an image", whole=True), "Boxes in an image."
    shorter = {split: catalog.sizes.min(1) for split, catalog in splits.items()}
    yield _histogram(shorter, "short side of the image (px)"), "Image size."


def _histogram(values: dict[str, np.ndarray], label: str, *, whole: bool = False, marks: Any = ()) -> str:
    axes = pages.chart(label, "share of the split (%)")
    everything = np.concatenate(list(values.values()))
    low, high = everything.min(), everything.max()
    if whole:
        step = high // 40 + 1
        bins = np.arange(0, high + step + 1, step) - 0.5
        axes.locator_params("x", integer=True)
    else:
        margin = 1.1 if high > 2 * low else 2
        bins = np.geomspace(low / margin, high * margin, 32)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.5g}")
    for split, each in values.items():
        shares = np.histogram(each, bins)[0] * 100 / len(each)
        axes.stairs(shares, bins, color=_SPLIT_COLOURS[split], label=split, linewidth=1.6)
    for mark in marks:
        axes.axvline(mark, color="#59626d", linestyle=":", linewidth=1)
    axes.legend(frameon=False)
    return pages.chart_uri(axes)


def _galleries(dataset: Dataset) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    places = {
        key: (catalog, index)
        for catalog in dataset.splits.values()
        for index, path in enumerate(catalog.files())
        for key in (path, _stem(path))
    }
    flagged = []
    for group in dataset.findings.groups():
        for finding in group.findings[:2]:
            if place := places.get(finding.file) or places.get(_stem(finding.file)):
                picture, caption = _figure(dataset, *place)
                flagged.append((picture, f"{caption}: {finding.kind.headline}"))
    if flagged:
        yield "Images with findings", flagged[: 2 * _SAMPLES]
    for split, catalog in dataset.splits.items():
        if len(catalog):
            yield f"Samples of {split}", [_figure(dataset, catalog, index) for index in _samples(catalog)]


def _stem(path: str) -> str:
    return stem_of(path.rpartition(os.sep)[2])


def _samples(catalog: Catalog) -> list[int]:
    """One image for each of the commonest classes, then an even spread."""
    labels = np.argsort(-catalog.class_counts(), kind="stable")[: _SAMPLES // 2]
    images = catalog.box_images()
    by_class = [
        images[rows[len(rows) // 2]] for label in labels if len(rows := np.flatnonzero(catalog.labels == label))
    ]
    spread = np.linspace(0, len(catalog) - 1, _SAMPLES).round()
    return list(dict.fromkeys(map(int, [*by_class, *spread])))[:_SAMPLES]


def _figure(dataset: Dataset, catalog: Catalog, index: int) -> tuple[str, str]:
    height, width = catalog.sizes[index]
    scale = _IMAGE_SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    picture = read_pil_image(catalog.path(index), at_least=size[::-1], pixel_range=catalog.pixel_range)
    picture = picture.resize(size, Image.Resampling.BILINEAR)
    rows = catalog.rows(index)
    labels, ignored = catalog.labels[rows], catalog.ignored[rows]
    names = [catalog.classes[label] + " (ignored)" * int(skip) for label, skip in zip(labels, ignored, strict=True)]
    colours = ["#8d8d8d" if skip else class_colour(label) for label, skip in zip(labels, ignored, strict=True)]
    drawn = draw_boxes(
        picture, catalog.boxes[rows] * scale, names if len(names) <= 100 else [""] * len(names), colours=colours
    )
    return pages.picture_uri(drawn), f"{dataset.short(str(catalog.path(index)))}, {width}×{height}"
