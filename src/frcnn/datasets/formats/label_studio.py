"""Label Studio's JSON and JSON-MIN: a list of tasks, with regions in percent of the image."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from frcnn.datasets.findings import Kind
from frcnn.datasets.formats.geometry import Corners, around_ellipse, around_pairs
from frcnn.datasets.formats.labels import (
    LabelledImage,
    Labels,
    LeftOut,
    Parsed,
    Reading,
    Shape,
    class_field,
    class_name,
    collect,
    each_shape,
    errors_at,
    recorded_size,
    without_area,
)
from frcnn.datasets.formats.text import LabelError, json_items, number, numbers, quoted
from frcnn.datasets.images import is_image_name

OUR_MODEL = "frcnn draft"  # the model_version of the predictions that `labels=labelstudio` writes

_Result = dict[str, Any]  # what one control says about one region, with its `value` merged in
_GEOMETRY = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "vertices", "rle")
_NOT_REGIONS = ("choices", "taxonomy", "textarea", "rating", "number", "datetime", "relation", "pairwise", "ranker")
_BOOKKEEPING = ("created_at", "updated_at", "annotator")  # the text that JSON-MIN adds to a task


class _Task(NamedTuple):
    image: str
    regions: list[list[_Result]] | None  # None if nobody has finished it
    annotations: int
    has_loose_answers: bool = False  # JSON-MIN gives a region's Choice without saying which region it is
    is_draft: bool = False


def recognises(file: Path, start: str) -> bool:
    has_tasks = re.search(r'"(annotations|completions)"\s*:\s*\[', start) and re.search(r'"(result|data)"\s*:', start)
    has_regions = re.search(r'"((rectangle|polygon|ellipse|vector)labels|original_width)"', start)
    return start.lstrip().startswith("[") and bool(has_tasks or has_regions or f'"{OUR_MODEL}"' in start)


def read(reading: Reading) -> Labels:
    return collect(reading, _images, Labels("fractions"))


def results(
    boxes: Sequence[Sequence[float]],
    names: Sequence[str],
    scores: Sequence[float] | None,
    *,
    width: int,
    height: int,
    from_name: str,
    to_name: str,
) -> list[dict[str, Any]]:
    """The `result` of a prediction or an annotation. `from_name` is the <RectangleLabels> and `to_name` the <Image>."""
    found = []
    for index, ((x1, y1, x2, y2), name) in enumerate(zip(boxes, names, strict=True)):
        shares = {"x": x1 / width, "y": y1 / height, "width": (x2 - x1) / width, "height": (y2 - y1) / height}
        percent = {key: round(100 * share, 8) for key, share in shares.items()}
        result = {
            "id": f"box{index + 1}",
            "type": "rectanglelabels",
            "from_name": from_name,
            "to_name": to_name,
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "value": {**percent, "rotation": 0, "rectanglelabels": [name]},
        }
        found.append(result if scores is None else result | {"score": round(scores[index], 6)})
    return found


def _images(file: Path, reading: Reading) -> Iterator[LabelledImage | LeftOut]:
    @cache
    def class_control(drawn_with: str) -> str | None:
        """For the regions that have no label: the control that gives others like them their class, if any."""
        labels: dict[str, object] = {}
        choices: dict[str, object] = {}
        has_loose_answers = False
        for task in _tasks(file, reading):
            has_loose_answers |= task.has_loose_answers
            for region in (each for each in task.regions or () if _control(each[0]) == drawn_with):
                labels |= {_control(each): names[0] for each in region if (names := _labels(each))}
                choices |= {_control(each): names[0] for each in region if (names := _choices(each))}
        if has_loose_answers and not labels:
            reason = "its regions have no labels, and JSON-MIN does not say which region a Choice belongs to"
            raise LabelError(file, reason, "Export the project as JSON.")
        return class_field(labels or choices, file, reading)

    def shapes(region: list[_Result]) -> Iterator[Parsed]:
        first, control = region[0], reading.conventions.class_field
        if not first.keys() & _GEOMETRY and (first.get("type") in _NOT_REGIONS or "start" in first):
            yield LeftOut(f"{quoted(first.get('from_name') or first['type'])}, which is no region of the image")
            return
        corners = _corners(first)
        names = [name for each in region for name in _labels(each)]
        if control or not (names or any(key.endswith("labels") for key in first)):
            control = control or class_control(_control(first))
            answers = (_labels(each) or _choices(each) for each in region if _control(each) == control)
            names = next(answers, []) if control else [_control(first)]  # a control without labels draws one class
        if corners is None:
            yield without_area(first.get("type", "point or line"), names[0] if names else "")
            return
        is_rotated = "height" in first and number(first.get("rotation") or 0) % 180 > 0
        yield from (Shape(name, corners, rotated=is_rotated) for name in dict.fromkeys(map(class_name, names or [""])))

    named = set()
    for task in _tasks(file, reading):
        if task.regions is None:  # its image may show objects
            yield LeftOut(f"{task.image} has no finished annotation", Kind.UNUSED_IMAGE, task.image)
            continue
        if task.is_draft:
            reading.findings.notice(f"{file} has a model's drafts, and not what you corrected in Label Studio.")
        if task.annotations > 1 or task.image in named:
            reading.findings.add(Kind.SEVERAL_ANNOTATIONS, task.image, f"in {file}")
        if task.image not in named:
            named.add(task.image)
            first = next((region[0] for region in task.regions if "original_width" in region[0]), {})
            size = recorded_size(first.get("original_height"), first.get("original_width"))
            yield LabelledImage(task.image, size, each_shape(task.regions, shapes, "region number"))


def _tasks(file: Path, reading: Reading) -> Iterator[_Task]:
    for position, task in enumerate(json_items(file, reading.decoder, "Label Studio's JSON"), 1):
        with errors_at(f"task number {position}"):
            yield _full_task(task) if isinstance(task.get("data"), dict) else _minimal_task(task)


def _full_task(task: dict[str, Any]) -> _Task:
    """With its best annotation: the ground truth, or else the latest. Predictions count only in our own file."""
    annotations = task.get("annotations", task.get("completions"))
    is_draft = annotations is None  # Label Studio exports a list, also for a task that nobody has finished
    if annotations is None:
        predictions = (each for each in task.get("predictions") or () if isinstance(each, dict))
        annotations = [each for each in predictions if each.get("model_version") == OUR_MODEL]
    done = [each for each in annotations if not each.get("was_cancelled") and not each.get("skipped")]
    if not done:
        return _Task(_image_name(task["data"]), None, 0)
    best = max(reversed(done), key=lambda each: (bool(each.get("ground_truth")), str(each.get("updated_at"))))
    regions: dict[object, list[_Result]] = defaultdict(list)  # results with one id are one region
    for position, result in enumerate(best["result"]):
        regions[str(result["id"]) if result.get("id") else position].append(result | result.get("value", {}))
    for region in regions.values():
        region.sort(key=lambda each: (not each.keys() & _GEOMETRY, each.get("type") in (*_NOT_REGIONS, "labels")))
    drawn = (region[0] for region in regions.values() if region[0].keys() & _GEOMETRY)
    targets = {(str(each.get("to_name")), str(each.get("item_index"))) for each in drawn}
    if len(targets) > 1:
        raise ValueError("it has regions on several images, which is not read; export the project as COCO")
    image = _image_name(task["data"], *(name for name, _ in targets))
    return _Task(image, list(regions.values()), len(done), is_draft=is_draft)


def _minimal_task(task: dict[str, Any]) -> _Task:
    """JSON-MIN lists the regions under each control's name and without ids, so equal shapes are one region."""
    image, has_loose_answers = _image_name(task), False
    regions: dict[object, list[_Result]] = defaultdict(list)
    for control, value in task.items():
        seen: Counter[str] = Counter()
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and each.keys() & {"x", "points", "vertices", "rle", "original_width"}:
                shape = repr([each.get(key) for key in _GEOMETRY])
                seen[shape] += 1
                regions[shape, seen[shape]].append(each | {"from_name": control})
            elif isinstance(each, str) and control not in _BOOKKEEPING:
                has_loose_answers |= not is_image_name(_file_name(each))
    is_done = bool(regions or task.get("annotation_id"))
    return _Task(image, list(regions.values()) if is_done else None, 1, has_loose_answers)


def _image_name(data: dict[str, Any], drawn_on: str = "") -> str:
    names = {key: _file_name(value) for key, value in data.items() if isinstance(value, str)}
    images = {key: name for key, name in names.items() if is_image_name(name)}
    if name := images.get(drawn_on) or images.get("image") or data.get("image"):
        return str(name)
    if len(set(images.values())) != 1:
        raise ValueError(f"its data names {len(images) or 'no'} images, not one; export the project as COCO")
    return images.popitem()[1]


def _file_name(address: str) -> str:
    """From an upload's path, the address of a local file, or a signed URL."""
    return unquote(address.partition("?d=")[2]) or address.partition("?")[0]


def _control(result: _Result) -> str:
    return str(result.get("from_name", ""))


def _labels(result: _Result) -> list[object]:
    return [name for key, value in result.items() if key.endswith("labels") for name in _listed(value)]


def _choices(result: _Result) -> list[object]:
    """A taxonomy gives the path to each of its choices."""
    return _listed(result.get("choices")) + [path[-1] for path in result.get("taxonomy") or ()]


def _listed(value: Any) -> list[object]:
    return [value] if isinstance(value, str) else list(value or ())


def _corners(region: _Result) -> Corners | None:
    """In fractions; None for a point or a line. Shapes are turned in pixels, so the image's proportions matter."""
    degrees = number(region.get("rotation") or 0)
    ratio = number(region["original_width"]) / (number(region["original_height"]) or math.nan) if degrees else 1
    if "rle" in region:
        raise ValueError("it is a brush mask, which is not read; export the project as COCO")
    if "points" in region or "vertices" in region:
        if "vertices" in region and not region.get("closed"):
            return None
        ratio, box = 1, around_pairs(region["points"] if "points" in region else _curve(region["vertices"]))
    elif "radiusX" in region:
        x, y, radius_x, radius_y = numbers(region[key] for key in ("x", "y", "radiusX", "radiusY"))
        box = around_ellipse(x * ratio, y, radius_x * ratio, radius_y, degrees)
    elif "height" in region or "rectangle" in str(region.get("type")):  # turned clockwise about its top left corner
        x, y, width, height = numbers(region[key] for key in ("x", "y", "width", "height"))
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        offsets = [(a, b) for a in (0, width * ratio) for b in (0, height)]
        box = around_pairs((x * ratio + a * cos - b * sin, y + a * sin + b * cos) for a, b in offsets)
    elif "x" in region:
        return None
    else:
        raise ValueError(f"its type {quoted(region.get('type'))} is not read; draw it as a rectangle or a polygon")
    ratio = ratio or math.nan
    return box[0] / ratio / 100, box[1] / 100, box[2] / ratio / 100, box[3] / 100


def _curve(vertices: list[dict[str, Any]]) -> Iterator[tuple[float, float]]:
    """Points along a closed path. A Bézier vertex has a control point before it and one after it."""

    def point(vertex: dict[str, Any], control: str = "") -> complex:
        chosen = (vertex.get("isBezier") and vertex.get(control)) or vertex
        return complex(number(chosen["x"]), number(chosen["y"]))

    for start, end in zip(vertices, vertices[1:] + vertices[:1], strict=True):
        a, b, c, d = point(start), point(start, "controlPoint2"), point(end, "controlPoint1"), point(end)
        for t in (step / 32 for step in range(1 if (b, c) == (a, d) else 32)):
            along = (1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d
            yield along.real, along.imag
