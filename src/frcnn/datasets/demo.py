"""The demo dataset: circles, squares and triangles among clutter, drawn from a seed and written as COCO."""

import colorsys
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageDraw

from frcnn.files import retry_while_locked, user_cache

CLASSES = ("circle", "square", "triangle")

_VERSION = 1  # in the folder's name, so that a changed generator does not meet old files
_COUNTS = {"train": 160, "val": 40, "test": 40}
_OVERSAMPLING = 2  # drawn larger and scaled down, for smooth edges

Box = tuple[int, int, int, int]


def demo_root() -> Path:
    """The demo's folder in the user's cache, written on first use and again once a cleaner has removed any of it."""
    root = user_cache() / f"shapes-v{_VERSION}"
    if root.exists() and len(list(root.glob("*/*"))) < sum(_COUNTS.values()) + len(_COUNTS):
        shutil.rmtree(root, ignore_errors=True)
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root.parent, prefix=".draft-"))
        try:
            write_shapes(draft, counts=_COUNTS, size=192)
            retry_while_locked(lambda: draft.rename(root))
        except OSError:
            if not root.exists():  # else another process was quicker
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return root


def write_shapes(folder: Path, *, counts: Mapping[str, int] | None = None, size: int = 96, seed: int = 0) -> None:
    """Write each split's images, `size` pixels high, beside its `_annotations.coco.json`."""
    for split, count in (counts or {"train": 8, "val": 4}).items():
        (folder / split).mkdir(parents=True, exist_ok=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            picture, objects = _draw_scene(size, Random(f"{seed} {split} {image_id}"))
            name = f"{split}_{image_id:04}.jpg"
            picture.save(folder / split / name, quality=92)
            images.append({"id": image_id, "file_name": name, "width": picture.width, "height": picture.height})
            for label, (x1, y1, x2, y2) in objects:
                place = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1, **place}
                )
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(content), encoding="utf-8")


def _draw_scene(height: int, random: Random) -> tuple[Image.Image, list[tuple[int, Box]]]:
    width = height * 4 // 3
    blotches = bytes(random.randrange(30, 130) for _ in range(4 * 3 * 3))
    canvas = (width * _OVERSAMPLING, height * _OVERSAMPLING)
    picture = Image.frombytes("RGB", (4, 3), blotches).resize(canvas, Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    for _ in range(12):
        ends = [(random.randrange(canvas[0]), random.randrange(canvas[1])) for _ in range(2)]
        pen.line(ends, fill=_colour(random), width=random.randint(1, 2 * _OVERSAMPLING))

    objects: list[tuple[int, Box]] = []
    for _ in range(random.randint(3, 7)):
        side = max(4, round(height * random.uniform(0.14, 0.4)))
        x, y = random.randint(0, width - side), random.randint(0, height - side)
        box = (x, y, x + side, y + side)
        if any(_hides(box, other) for _, other in objects):
            continue
        label = random.randrange(len(CLASSES))
        x1, y1, x2, y2 = (edge * _OVERSAMPLING for edge in box)
        if CLASSES[label] == "triangle":
            pen.polygon([(x1, y2 - 1), (x2 - 1, y2 - 1), (random.uniform(x1, x2 - 1), y1)], fill=_colour(random))
        else:
            (pen.ellipse if CLASSES[label] == "circle" else pen.rectangle)(
                (x1, y1, x2 - 1, y2 - 1), fill=_colour(random)
            )
        objects.append((label, box))
    return picture.reduce(_OVERSAMPLING), objects


def _hides(box: Box, other: Box) -> bool:
    width, height = (max(0, min(box[i + 2], other[i + 2]) - max(box[i], other[i])) for i in (0, 1))
    return width * height > 0.2 * min(box[2] - box[0], other[2] - other[0]) ** 2


def _colour(random: Random) -> tuple[int, ...]:
    shares = colorsys.hsv_to_rgb(random.random(), random.uniform(0.3, 1), random.uniform(0.7, 1))
    return tuple(round(255 * share) for share in shares)
