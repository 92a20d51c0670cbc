"""The pages' images: truth beside detections, and crops round single boxes. None is decoded larger than needed."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_pil_image
from frcnn.errors import UserError
from frcnn.evaluation.analysis import Analysis, Verdict
from frcnn.evaluation.results import group_rows
from frcnn.evaluation.suspects import Kind, Suspect
from frcnn.reporting import pages
from frcnn.reporting.drawing import draw_boxes

VERDICT_COLOURS = {
    Verdict.CORRECT: "#1faa59",
    Verdict.WRONG_CLASS: "#9a5cd0",
    Verdict.POOR_LOCATION: "#ff8c1a",
    Verdict.DUPLICATE: "#2f7ed8",
    Verdict.BACKGROUND: "#e6194b",
    Verdict.MISSED: "#f5d327",
}
SUSPECT_COLOURS = {"label": "#ff8c1a", "suggestion": "#17becf", "other labels": "#dddddd"}
_IGNORED_COLOUR = "#999999"
_IMAGES, _CLOSE_UPS = 8, 8  # on a page, and of an image
_LONG_SIDE = 640  # pixels on the page
_MOST_NAMED = 12  # with more boxes than this in an image, only the mistakes keep their names
_TINY = 24  # pixels on the page, under which a mistake gets a close-up


class _Crop(NamedTuple):
    side: int  # pixels on the page
    surroundings: float  # its window's side against the box's
    least_window: int  # in the image's pixels

    def window_side(self, box: np.ndarray) -> float:
        return max(self.least_window, self.surroundings * _long_side(box))


_CLOSE_UP, _SUSPECT = _Crop(120, 3, 32), _Crop(256, 1.8, 64)


class _Photo:
    """An image in the pixels of its labels, decoded finely enough for `zoom` pixels on the page to each of those."""

    def __init__(self, catalog: Catalog, index: int, zoom: float) -> None:
        height, width = catalog.sizes[index].tolist()  # 0 where labels that were read without their images give none
        zoom = max(zoom, _LONG_SIDE / max(1, height, width))
        at_least = (round(zoom * height), round(zoom * width)) if height and width else None
        self._image = read_pil_image(catalog.path(index), at_least=at_least, pixel_range=catalog.pixel_range)
        self.size = np.array((width, height) if at_least else self._image.size, float)

    def whole(self) -> tuple[Image.Image, float]:
        """With the factor for its boxes."""
        return self._view(np.zeros(2), self.size, _LONG_SIDE)

    def crop(self, style: _Crop, around: np.ndarray, boxes: np.ndarray, colours: Sequence[str]) -> str:
        sides = np.minimum(style.window_side(around), self.size)
        corner = np.clip((around[:2] + around[2:] - sides) / 2, 0, self.size - sides)
        view, scale = self._view(corner, sides, style.side)
        rows = np.flatnonzero(((boxes[:, :2] < corner + sides) & (boxes[:, 2:] > corner)).all(axis=1)).tolist()
        placed = (boxes[rows] - np.tile(corner, 2)) * scale
        return pages.picture_uri(draw_boxes(view, placed, [""] * len(rows), colours=[colours[row] for row in rows]))

    def _view(self, corner: np.ndarray, sides: np.ndarray, long_side: int) -> tuple[Image.Image, float]:
        scale = long_side / sides.max()
        width, height = np.maximum(1, (sides * scale).round()).astype(int).tolist()
        shares = np.minimum(1, np.array([corner, corner + sides]) / self.size)
        left, top, right, bottom = (shares * self._image.size).ravel().tolist()
        return self._image.resize((width, height), box=(left, top, right, bottom), reducing_gap=2), scale


def worst_images(kept: Analysis) -> list[dict[str, Any]]:
    """The images with the most false detections and unfound objects."""
    false, lacking = kept.mistakes_by_image()
    return [
        {"false": false[index], "unfound": lacking[index]} | side_by_side([kept], index)
        for index in np.argsort(-(false + lacking), kind="stable")[:_IMAGES].tolist()
        if false[index] + lacking[index]
    ]


def side_by_side(models: Sequence[Analysis], index: int) -> dict[str, Any]:
    """One image with its truth, and with each model's detections. A single model's tiny mistakes get close-ups."""
    catalog, name = models[0].catalog, models[0].catalog.path(index).name
    tiny = _tiny_mistakes(models[0], index) if len(models) == 1 else []
    zoom = max((_CLOSE_UP.side / _CLOSE_UP.window_side(box) for box, *_ in tiny), default=0)
    try:
        photo = _Photo(catalog, index, zoom)
    except UserError as error:  # it went after it was scored; the rest of the page is still worth having
        return {"name": name, "error": str(error)}
    image, scale = photo.whole()

    def drawn(boxes: np.ndarray, labels: np.ndarray, scores: Any, mistaken: np.ndarray, colours: list[str]) -> str:
        named = mistaken | (len(labels) <= _MOST_NAMED)
        names = [catalog.classes[label] if show else "" for label, show in zip(labels, named, strict=True)]
        return pages.picture_uri(draw_boxes(image, boxes * scale, names, scores, colours=colours))

    def detections(kept: Analysis) -> str:
        own = kept.select(kept.results.images == index)
        colours = [VERDICT_COLOURS[verdict] for verdict in own.verdicts]
        return drawn(own.results.boxes, own.results.labels, own.results.scores, ~own.hits, colours)

    gts = catalog.rows(index)
    unfound = np.any([kept.unfound()[gts] for kept in models], axis=0)
    gt_colours = [
        _IGNORED_COLOUR if ignored else VERDICT_COLOURS[Verdict.MISSED if lacking else Verdict.CORRECT]
        for ignored, lacking in zip(catalog.ignored[gts], unfound, strict=True)
    ]
    return {
        "name": name,
        "error": None,
        "truth": drawn(catalog.boxes[gts], catalog.labels[gts], None, unfound, gt_colours),
        "detections": [detections(kept) for kept in models],
        "close_ups": [
            (photo.crop(_CLOSE_UP, box, box[None], [VERDICT_COLOURS[verdict]]), catalog.classes[label], verdict)
            for box, label, verdict in tiny
        ],
    }


def _tiny_mistakes(kept: Analysis, index: int) -> list[tuple[np.ndarray, int, Verdict]]:
    """The smallest unfound objects and false detections, each with its class."""
    catalog, gts = kept.catalog, np.r_[kept.catalog.rows(index)]
    false = kept.select((kept.results.images == index) & ~kept.hits)
    mistakes = [(catalog.boxes[row], catalog.labels[row], Verdict.MISSED) for row in gts[kept.unfound()[gts]]]
    mistakes += zip(false.results.boxes, false.results.labels, map(Verdict, false.verdicts), strict=True)
    mistakes.sort(key=lambda mistake: _long_side(mistake[0]))
    limit = _TINY * catalog.sizes[index].max() / _LONG_SIDE
    return [mistake for mistake in mistakes[:_CLOSE_UPS] if _long_side(mistake[0]) < limit]


def suspect_crops(catalog: Catalog, suspects: Sequence[Suspect]) -> list[dict[str, Any]]:
    """Each suspect with its label and the suggestion. An image is decoded once."""
    indices = {catalog.path(index): index for index in range(len(catalog))}
    boxes = np.array([[each.box, each.suggested_box or each.box] for each in suspects]).reshape(-1, 2, 4)
    around = np.hstack([boxes[:, :, :2].min(axis=1), boxes[:, :, 2:].max(axis=1)])
    crops: dict[int, dict[str, Any]] = {}
    for index, places in group_rows(np.array([indices[each.source] for each in suspects], int)).items():
        try:
            photo = _Photo(catalog, index, _SUSPECT.side / min(map(_SUSPECT.window_side, around[places])))
        except UserError as error:  # a results file is reviewed without its images too
            crops |= {place: {"error": str(error)} for place in places}
            continue
        for place in places:
            suspect = suspects[place]
            shown = {
                "suggestion": [suspect.suggested_box] if suspect.kind in (Kind.MISSING, Kind.BAD_BOX) else [],
                "label": [] if suspect.label is None else [suspect.box],
                "other labels": catalog.boxes[catalog.rows(index)].tolist(),
            }
            colours = [SUSPECT_COLOURS[name] for name, each in shown.items() for _ in each]
            uri = photo.crop(_SUSPECT, around[place], np.array([*itertools.chain(*shown.values())]), colours)
            crops[place] = {"error": None, "uri": uri}
    return [crops[place] for place in range(len(suspects))]


def _long_side(box: np.ndarray) -> float:
    return float((box[2:] - box[:2]).max())
