"""The report's worst images: truth and detections side by side, and tiny mistakes enlarged."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from frcnn.datasets.images import read_picture
from frcnn.errors import UserError
from frcnn.evaluation.analysis import Analysis, Verdict
from frcnn.reporting import pages
from frcnn.reporting.drawing import close_up, draw_boxes

VERDICT_COLOURS = {
    Verdict.CORRECT: "#1faa59",
    Verdict.WRONG_CLASS: "#9a5cd0",
    Verdict.POOR_LOCATION: "#ff8c1a",
    Verdict.DUPLICATE: "#2f7ed8",
    Verdict.BACKGROUND: "#e6194b",
    Verdict.MISSED: "#f5d327",
}
COLOURS_BY_NAME = {verdict.name.lower(): colour for verdict, colour in VERDICT_COLOURS.items()}
_IGNORED_COLOUR = "#999999"
_IMAGES = 8
_LONG_SIDE = 640  # pixels
_MOST_NAMED = 12  # with more boxes than this in a picture, only the mistakes keep their names
_TINY = 24  # pixels of the shown image, under which a mistake gets a close-up
_CLOSE_UPS = 8  # of an image


def worst_images(kept: Analysis) -> list[dict[str, Any]]:
    """The images with the most false detections and unfound objects."""
    false, lacking = kept.mistakes_by_image()
    return [
        {"name": kept.catalog.path(index).name, "false": false[index], "unfound": lacking[index]}
        | side_by_side([kept], index)
        for index in np.argsort(-(false + lacking), kind="stable")[:_IMAGES].tolist()
        if false[index] + lacking[index]
    ]


def side_by_side(models: Sequence[Analysis], index: int) -> dict[str, Any]:
    """One image with its truth, and with each model's detections. A single model's tiny mistakes get close-ups."""
    catalog = models[0].catalog
    try:
        picture = read_picture(catalog.path(index), pixel_range=catalog.pixel_range)
    except UserError as error:  # it went after it was scored; the rest of the page is still worth having
        return {"error": str(error)}
    scale = _LONG_SIDE / max(picture.size)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    image = picture.resize((width, height), reducing_gap=2)

    def names(labels: np.ndarray, mistaken: np.ndarray) -> list[str]:
        named = mistaken | (len(labels) <= _MOST_NAMED)
        return [catalog.classes[label] if show else "" for label, show in zip(labels, named, strict=True)]

    def detections(kept: Analysis) -> str:
        rows = np.flatnonzero(kept.results.images == index)
        preds, colours = kept.results.select(rows), [VERDICT_COLOURS[verdict] for verdict in kept.verdicts[rows]]
        titles = names(preds.labels, ~kept.hits[rows])
        return pages.picture_uri(draw_boxes(image, preds.boxes * scale, titles, preds.scores, colours=colours))

    gts = catalog.rows(index)
    unfound = np.any([kept.unfound()[gts] for kept in models], axis=0)
    gt_colours = [
        _IGNORED_COLOUR if ignored else VERDICT_COLOURS[Verdict.MISSED if lacking else Verdict.CORRECT]
        for ignored, lacking in zip(catalog.ignored[gts], unfound, strict=True)
    ]
    truth = draw_boxes(image, catalog.boxes[gts] * scale, names(catalog.labels[gts], unfound), colours=gt_colours)
    return {
        "error": None,
        "truth": pages.picture_uri(truth),
        "detections": [detections(kept) for kept in models],
        "close_ups": _close_ups(models[0], index, picture, scale) if len(models) == 1 else [],
    }


def _close_ups(kept: Analysis, index: int, picture: Image.Image, scale: float) -> list[tuple[str, str]]:
    catalog, unfound = kept.catalog, kept.unfound()
    gts, rows = catalog.rows(index), np.flatnonzero(kept.results.images == index)
    preds = kept.results.select(rows)
    missed = zip(catalog.boxes[gts][unfound[gts]], catalog.labels[gts][unfound[gts]], itertools.repeat(Verdict.MISSED))
    false = preds.select(~kept.hits[rows])
    mistakes = [
        *missed,
        *zip(false.boxes, false.labels, map(Verdict, kept.verdicts[rows][~kept.hits[rows]]), strict=True),
    ]
    mistakes.sort(key=lambda mistake: _long_side(mistake[0]))
    return [
        (
            pages.picture_uri(close_up(picture, box.tolist(), VERDICT_COLOURS[verdict])),
            f"{catalog.classes[label]}: {verdict.name.lower().replace('_', ' ')}",
        )
        for box, label, verdict in mistakes[:_CLOSE_UPS]
        if _long_side(box) * scale < _TINY
    ]


def _long_side(box: np.ndarray) -> float:
    return float((box[2:] - box[:2]).max())
