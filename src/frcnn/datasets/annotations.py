"""Labels that the user has in memory, and the copy of them that a run keeps in its folder."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from frcnn.config.dotted import Config, lookup, updated
from frcnn.errors import UserError
from frcnn.files import user_cache, write_file

_FILES_KEPT = 100
_FOLDER = "annotations"  # in the cache, and in a run's folder
_FILE = re.compile(rf".*[/\\]{_FOLDER}[/\\]([0-9a-f]{{24}}\.json)")
_SPLITS = ("train", "val", "test")


class Annotations(os.PathLike[str]):
    """One split, for wherever a label file's path may stand, such as `data.train`.

    It is that path: the labels become a COCO file in the user's cache, named by its content. So they are checked as
    any others are. A run keeps a copy, with which the command line can resume and score it.

    Each image has a path, (B, 4) boxes of x1, y1, x2, y2 in pixels, and B labels. A label is a class's name, or its
    place in `classes`, which also gives the classes' order.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        boxes: Sequence[Any],
        labels: Sequence[Any],
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        if not len(paths) == len(boxes) == len(labels):
            raise UserError(
                f"Annotations has {len(paths)} paths, {len(boxes)} lists of boxes and {len(labels)} lists of labels.\n"
                "Give one of each for every image."
            )
        files = [_existing(path) for path in paths]
        names = [_names(each, classes, file) for each, file in zip(labels, files, strict=True)]
        order = sorted({name for each in names for name in each}) if classes is None else map(str, classes)
        ids = {name: number for number, name in enumerate(dict.fromkeys(order), 1)}
        objects: list[dict[str, Any]] = []
        for image, file in enumerate(files):
            for (x1, y1, x2, y2), name in zip(
                _corners(boxes[image], len(names[image]), file), names[image], strict=True
            ):
                box = [x1, y1, x2 - x1, y2 - y1]
                objects.append({"id": len(objects) + 1, "image_id": image + 1, "category_id": ids[name], "bbox": box})
        coco = {
            "images": [{"id": number, "file_name": file} for number, file in enumerate(files, 1)],
            "annotations": objects,
            "categories": [{"id": number, "name": name} for name, number in ids.items()],
        }
        self._content = json.dumps(coco).encode()

    def __fspath__(self) -> str:
        folder = user_cache() / _FOLDER
        file = folder / f"{hashlib.sha256(self._content).hexdigest()[:24]}.json"
        if not file.exists():
            write_file(file, self._content)
        file.touch()
        with suppress(OSError):  # another process may be tidying too
            for old in sorted(folder.glob(f"{'[0-9a-f]' * 24}.json"), key=os.path.getmtime)[:-_FILES_KEPT]:
                old.unlink()
        return str(file)


def keep_annotations(config: Config, run_dir: Path) -> None:
    """Copy the files of `Annotations` that a run's settings name into its folder, since the cache forgets them."""
    for value in (lookup(config, f"data.{split}") for split in _SPLITS):
        for path in value if isinstance(value, list) else [value]:
            found = _FILE.fullmatch(str(path))
            if found and Path(path).is_file() and not (copy := run_dir / _FOLDER / found[1]).exists():
                write_file(copy, Path(path).read_bytes())


def with_kept_annotations(config: Config, run_dir: Path) -> Config:
    """A saved run's settings, with each such file where it is now. Its name tells its content, so any copy will do."""

    def located(path: Any) -> Any:
        if isinstance(path, list):
            return [located(each) for each in path]
        found = _FILE.fullmatch(str(path))
        # The cache's path first, since a call with the same labels has that one, and must recognise the run.
        places = [folder / _FOLDER / found[1] for folder in (user_cache(), run_dir)] if found else []
        return next((str(place) for place in places if place.is_file()), path)

    named = {key: lookup(config, key) for key in (f"data.{split}" for split in _SPLITS)}
    return updated(config, {key: located(value) for key, value in named.items() if value is not None})


def _existing(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Annotations takes the paths of images, not a {type(path).__name__}.\nSave them as files.")
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise UserError(f"Annotations: {file} is not a file.\nGive absolute paths, or ones from the working directory.")
    return str(file)


def _names(labels: Any, classes: Sequence[str] | None, file: str) -> list[str]:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(labels, list | tuple):
        raise UserError(f"Annotations: the labels of {file} are {labels!r}.\nGive a list, with one for each box.")
    names = []
    for label in labels:
        if isinstance(label, str) and (classes is None or label in classes):
            names.append(str(label))
        elif isinstance(label, Integral) and classes is not None and 0 <= int(label) < len(classes):
            names.append(str(classes[int(label)]))
        else:
            raise UserError(
                f"Annotations: {file} has the label {label!r}, which is not a class.\n"
                "Give names, or numbers from 0 together with classes=[...]."
            )
    return names


def _corners(boxes: Any, count: int, file: str) -> list[list[float]]:
    import numpy as np  # here, since every command imports this file before it can print its help

    with suppress(TypeError, ValueError):
        array = np.array(boxes.tolist() if hasattr(boxes, "tolist") else boxes, dtype=float)
        if (array.shape == (count, 4) or array.size == count == 0) and np.isfinite(array).all():
            return array.reshape(-1, 4).tolist()
    raise UserError(
        f"Annotations: the boxes of {file} are not {count} rows of four finite numbers.\n"
        "Give x1, y1, x2, y2 in pixels for each of its labels."
    )
