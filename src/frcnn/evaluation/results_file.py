"""COCO results files: written with the dataset's own ids, and read as other tools write them."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frcnn import terminal
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.formats.text import MAX_DATASET_FILE_BYTES, Decoder, LabelError, number, quoted
from frcnn.evaluation.matching import to_xywh
from frcnn.evaluation.results import Results
from frcnn.files import Write, write_file

_FORMAT = 'COCO results are a list of {"image_id", "category_id", "bbox": [x, y, width, height], "score"}.'
_SAME_DATA = (
    "Score against the labels that the results were made for, with the same ids. "
    "To score some classes only, name them in data.classes."
)
_SKIPPED = -1
_ENOUGH_TO_TELL = 10  # boxes; a few may look like corners by chance
_OPTIONAL_SPACE = re.compile(r"\s*")


def write_results(file: Path, catalog: Catalog, results: Results, *, write: Write = write_file) -> None:
    """Nothing is rounded, so that scoring the file gives the same figures."""
    columns = (catalog.image_ids[results.images], results.labels, to_xywh(results.boxes), results.scores)
    lines = (
        json.dumps({"image_id": image_id, "category_id": catalog.class_ids[label], "bbox": box, "score": score})
        for image_id, label, box, score in zip(*(column.tolist() for column in columns), strict=True)
    )
    write(file, ("[\n" + ",\n".join(lines) + "\n]\n").encode())


def read_results(file: Path, catalog: Catalog, *, skip_other_classes: bool = False) -> Results:
    """Read a list of results, one result a line, a whole COCO file, or predict's predictions.jsonl.

    Images and classes are found by the catalog's ids, or by name where the file gives names. A class that the catalog
    lacks is an error, since ids that count from 0 instead of 1 show in no other way, unless `skip_other_classes`.
    """
    images = _Lookup("image", catalog.image_ids.tolist(), [_short_forms(name) for name in catalog.names()])
    classes = _Lookup("category", catalog.class_ids, [[name] for name in catalog.classes])
    rows = []
    try:
        for entry in _entries(_parse(file)):
            image = images.find(entry.get("image_id"), _short_forms(entry.get("file_name") or ""))
            try:
                label = classes.find(entry.get("category_id"), [entry["label"]] if "label" in entry else [])
            except _Unknown:
                if not skip_other_classes:
                    raise
                label = _SKIPPED
            rows.append((image, label, *_box(entry), _score(entry)))
    except _Unknown as error:
        raise LabelError(file, f"result number {len(rows) + 1}: {error}", _SAME_DATA) from None
    except ValueError as error:
        raise LabelError(file, f"result number {len(rows) + 1}: {error}", _FORMAT) from None

    table = np.array(rows, np.float64).reshape(-1, 7)
    unscored = np.isnan(table[:, 6])
    if unscored.any() and not unscored.all():
        raise LabelError(file, f"result number {unscored.argmax() + 1} has no score, but others have", _FORMAT)
    if unscored.any():
        terminal.say(f"{file} has no scores, so each box counts as a detection with score 1.")
    results = Results(
        images=table[:, 0].astype(np.int64),
        labels=table[:, 1].astype(np.int64),
        boxes=table[:, 2:6],
        scores=np.where(unscored, 1.0, table[:, 6]),
    )
    _check_units(file, catalog, results)
    if skipped := (results.labels == _SKIPPED).sum():
        terminal.say(f"Left out {skipped:,} detections of classes that data.classes does not keep.")
    return results.select(results.labels != _SKIPPED)


class _Unknown(ValueError):
    """An image or class that the labels do not have."""


class _Lookup:
    """Places in the catalog by id, or by a name that only one entry has."""

    def __init__(self, what: str, ids: Sequence[Any], names: Sequence[Iterable[str]]) -> None:
        self._what, self._ids = what, ids
        self._by_id = {_id_text(each): place for place, each in enumerate(ids)}
        self._by_name: dict[str, int | None] = {}
        for place, forms in enumerate(names):
            for name in set(map(_spelling, forms)):
                self._by_name[name] = None if name in self._by_name else place

    def find(self, given_id: Any, given_names: Sequence[Any]) -> int:
        if given_id is None and not given_names:
            raise ValueError(f"it has no {self._what}_id")
        if not given_names and (place := self._by_id.get(_id_text(given_id))) is not None:
            return place
        # Some tools put the name where the id belongs.
        for name in given_names or (_short_forms(given_id) if isinstance(given_id, str) else []):
            if (place := self._by_name.get(_spelling(name))) is not None:
                return place
        if given_names:
            raise _Unknown(f"the labels have no one {self._what} named {quoted(given_names[0])}")
        ids = ", ".join(map(quoted, self._ids[:8])) + (", ..." if len(self._ids) > 8 else "")
        raise _Unknown(f"{self._what}_id {quoted(given_id)} is not among the labels' {self._what} ids ({ids})")


def _spelling(name: Any) -> str:
    """macOS writes "ö" as two characters."""
    return unicodedata.normalize("NFC", str(name).strip())


def _id_text(value: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    if isinstance(value, str) and re.fullmatch(r"\s*-?(0|[1-9]\d{0,30})(\.0+)?\s*", value):
        return str(int(value.partition(".")[0]))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _short_forms(path: Any) -> list[str]:
    """`a/b.jpg` is also known as `b.jpg` and as `b`."""
    parts = re.split(r"[/\\]", str(path))
    forms = [*("/".join(parts[start:]) for start in range(len(parts))), parts[-1].rpartition(".")[0]]
    return [form for form in forms if form]


def _parse(file: Path) -> list[Any]:
    """The JSON values in a file: one, or one a line."""
    text = Decoder().read(file, MAX_DATASET_FILE_BYTES).rstrip().rstrip("\x1a")
    values: list[Any] = []
    position, decoder = 0, json.JSONDecoder()
    try:
        while position < len(text) or not values:
            value, position = decoder.raw_decode(text, _OPTIONAL_SPACE.match(text, position).end())  # type: ignore[union-attr]
            values.append(value)
    except json.JSONDecodeError as error:
        reason = f"malformed JSON at line {error.lineno}, column {error.colno}: {error.msg}" if text else "it is empty"
        raise LabelError(file, reason, _FORMAT) from None
    except (RecursionError, ValueError):
        raise LabelError(file, "it is nested too deeply, or has a number of thousands of digits", _FORMAT) from None
    return values


def _entries(values: list[Any]) -> Iterator[dict[str, Any]]:
    """Each detection as a COCO result; one whose image or class has a name also has "file_name" or "label"."""
    for value in (each for listed in values for each in _objects(listed)):
        if {"source", "detections"} <= value.keys():
            yield from (found | {"file_name": value["source"]} for found in _objects(value["detections"]))
        elif "annotations" in value:  # its ids may be its own
            images = {_id_text(each.get("id")): each.get("file_name") for each in _objects(value.get("images", []))}
            classes = {_id_text(each.get("id")): each.get("name") for each in _objects(value.get("categories", []))}
            for entry in _objects(value["annotations"]):
                image = images.get(_id_text(entry.get("image_id")))
                label = classes.get(_id_text(entry.get("category_id")))
                yield entry | ({"file_name": image} if image else {}) | ({"label": label} if label else {})
        else:
            yield value


def _objects(items: Any) -> Iterator[dict[str, Any]]:
    for item in items if isinstance(items, list) else [items]:
        if not isinstance(item, dict):
            raise ValueError(f"{quoted(item)} is not a JSON object")
        yield item


def _box(entry: dict[str, Any]) -> tuple[float, float, float, float]:
    key = "box" if "box" in entry and "bbox" not in entry else "bbox"  # ours has corners; COCO's a corner and a size
    values = [number(value) for value in entry[key]] if isinstance(entry.get(key), list) else []
    if len(values) != 4 or not all(map(math.isfinite, values)):
        raise ValueError(f"its {key}, {quoted(entry.get(key))}, is not four finite numbers")
    x1, y1, x2, y2 = values if key == "box" else (*values[:2], values[0] + values[2], values[1] + values[3])
    if x2 < x1 or y2 < y1:
        raise ValueError(f"its {key}, {quoted(entry[key])}, has a negative width or height")
    return x1, y1, x2, y2


def _score(entry: dict[str, Any]) -> float:
    """NaN if it has none."""
    key = next((key for key in ("score", "confidence", "conf") if key in entry), None)
    if key is None:
        return math.nan
    if not math.isfinite(score := number(entry[key])):
        raise ValueError(f"its {key}, {quoted(entry[key])}, is not a finite number")
    return score


def _check_units(file: Path, catalog: Catalog, results: Results) -> None:
    """Boxes in other units would only show as a low AP."""
    if not len(results):
        return
    xywh, limits = to_xywh(results.boxes), catalog.sizes[results.images, ::-1]
    if 0 < xywh.max() <= 1:
        raise LabelError(file, "every number in its boxes is 1 or less, so they are fractions and not pixels", _FORMAT)
    outside = ((results.boxes[:, 2:] > 1.05 * limits) & (limits > 0)).any(axis=1).mean()
    if outside > 0.1:
        like_corners = (xywh[:, 2:] >= xywh[:, :2]).all()
        if like_corners and len(results) >= _ENOUGH_TO_TELL:
            raise LabelError(file, "its boxes are two corners, and not x, y, width, height", _FORMAT)
        cause = "two corners, not x, y, width, height" if like_corners else "in the pixels of resized images"
        terminal.warn(f"{outside:.0%} of the boxes in {file} reach beyond their image. Are they {cause}?")
