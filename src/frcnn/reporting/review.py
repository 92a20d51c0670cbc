"""The page of `frcnn review`: each suspect as a crop, with its label and the suggestion."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_picture
from frcnn.errors import UserError
from frcnn.evaluation.suspects import Kind, Suspect
from frcnn.files import Write
from frcnn.reporting import pages
from frcnn.reporting.drawing import draw_boxes

_USUALLY_SHOWN, _MOST_SHOWN = 100, 400
_SIDE = 256  # pixels of a crop on the page
_SURROUNDINGS, _LEAST_WINDOW = 1.8, 64  # a crop's side: against its box's, and in the picture's pixels
_COLOURS = {"label": "#ff8c1a", "suggestion": "#17becf", "other labels": "#dddddd"}
_TITLES = {
    Kind.MISSING: "object without a label",
    Kind.WRONG_CLASS: "wrong class",
    Kind.BAD_BOX: "badly placed box",
    Kind.SPURIOUS: "label on nothing",
}


def write_review(
    file: Path,
    catalog: Catalog,
    suspects: Sequence[Suspect],
    *,
    applied: int,
    about: Mapping[str, str],
    warnings: Sequence[str],
    write: Write,
) -> None:
    """`applied` is how many of the first suggestions a copy of the dataset has."""
    shown = suspects[: min(max(_USUALLY_SHOWN, applied), _MOST_SHOWN)]
    counts = Counter(suspect.kind for suspect in suspects)
    pages.write_page(
        file,
        "review.html",
        write=write,
        title="Suspect labels",
        about=about,
        warnings=warnings,
        counts={title: counts[kind] for kind, title in _TITLES.items()},
        total=len(suspects),
        applied=applied,
        colours=_COLOURS,
        titles=_TITLES,
        shown=list(zip(shown, _crops(catalog, shown), strict=True)),
    )


def _crops(catalog: Catalog, suspects: Sequence[Suspect]) -> list[dict[str, Any]]:
    """Each picture is decoded once."""
    by_picture = defaultdict(list)
    for place, suspect in enumerate(suspects):
        by_picture[suspect.source].append(place)
    indices = {catalog.path(index): index for index in range(len(catalog))}
    crops: dict[int, dict[str, Any]] = {}
    for source, places in by_picture.items():
        try:
            picture = read_picture(source, pixel_range=catalog.pixel_range)
        except UserError as error:  # a results file is reviewed without its pictures too
            crops |= {place: {"error": str(error)} for place in places}
            continue
        labelled = catalog.boxes[catalog.rows(indices[source])]
        for place in places:
            crops[place] = {"error": None, "uri": pages.picture_uri(_crop(picture, suspects[place], labelled))}
    return [crops[place] for place in range(len(suspects))]


def _crop(picture: Image.Image, suspect: Suspect, labelled: np.ndarray) -> Image.Image:
    own = np.array([suspect.box, suspect.suggested_box or suspect.box])
    low, high = own[:, :2].min(axis=0), own[:, 2:].max(axis=0)
    sides = np.minimum(max(_LEAST_WINDOW, _SURROUNDINGS * (high - low).max()), picture.size)
    corner = np.clip((low + high - sides) / 2, 0, picture.size - sides)
    scale = _SIDE / sides.max()
    width, height = np.maximum(1, (sides * scale).round()).astype(int).tolist()
    left, top, right, bottom = np.append(corner, np.minimum(corner + sides, picture.size)).tolist()
    crop = picture.resize((width, height), box=(left, top, right, bottom))

    boxes = {"label": own[:0] if suspect.label is None else own[:1], "other labels": labelled}
    if suspect.kind in (Kind.MISSING, Kind.BAD_BOX):
        boxes = {"suggestion": own[1:]} | boxes
    colours = [_COLOURS[name] for name, each in boxes.items() for _ in each]
    placed = (np.concatenate(list(boxes.values())) - np.tile(corner, 2)) * scale
    return draw_boxes(crop, placed, [""] * len(placed), colours=colours)
