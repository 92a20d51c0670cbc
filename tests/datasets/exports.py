"""A few labelled pictures, and writers that store them as the labelling tools do."""

import io
import json
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from frcnn.datasets.dataset import audit_dataset, open_dataset

CLASSES = ("cat", "dog", "traffic light")
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{1:064}\nsize 4321\n"


class Scene(NamedTuple):
    name: str
    width: int
    height: int
    objects: tuple  # of (class name, x1, y1, x2, y2)

    @property
    def stem(self):
        return self.name.rpartition(".")[0]

    def named(self, name):
        return self._replace(name=name)


def scenes(prefix, count):
    rng = np.random.default_rng(zlib.crc32(prefix.encode()))
    made = []
    for index in range(count):
        width, height = (int(side) for side in rng.choice(np.arange(64, 128, 8), 2, replace=False))
        corners = [(*rng.integers(1, 30, 2).tolist(), *rng.integers(34, 64, 2).tolist()) for _ in range(2)]
        objects = tuple((CLASSES[(index + each) % 3], *box) for each, box in enumerate(corners))
        made.append(Scene(f"{prefix}{index}.jpg", width, height, objects))
    return made


TRAIN, VAL, TEST = scenes("a", 5), scenes("b", 3), scenes("c", 2)
ALL = TRAIN + VAL


def put(file, content, encoding="utf-8"):
    file = Path(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    file.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return file


def picture(scene):
    rng = np.random.default_rng(zlib.crc32(repr(scene[1:]).encode()))
    blotches = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
    return blotches.resize((scene.width, scene.height), Image.Resampling.BICUBIC)


@cache
def jpeg(scene):
    buffer = io.BytesIO()
    picture(scene).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def put_images(folder, some):
    for scene in some:
        put(folder / scene.name, jpeg(scene))


def coco(some, *, classes=CLASSES, first_id=1, prefix=""):
    boxes = [(index, *each) for index, scene in enumerate(some, first_id) for each in scene.objects]
    return {
        "images": [
            {"id": index, "file_name": prefix + scene.name, "width": scene.width, "height": scene.height}
            for index, scene in enumerate(some, first_id)
        ],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": classes.index(name) + first_id,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            for number, (image, name, x1, y1, x2, y2) in enumerate(boxes, first_id)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes, first_id)],
    }


def voc(scene):
    objects = "".join(
        f"<object><name>{name}</name><difficult>0</difficult><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in scene.objects
    )
    size = f"<size><width>{scene.width}</width><height>{scene.height}</height><depth>3</depth></size>"
    return f"<annotation>\n<filename>{scene.name}</filename>\n{size}\n{objects}</annotation>\n"


def yolo(scene, classes=CLASSES):
    w, h = scene.width, scene.height
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
        for name, x1, y1, x2, y2 in scene.objects
    )


def image_lines(some, prefix="", classes=CLASSES):
    def boxes(scene):
        return "".join(f" {x1},{y1},{x2},{y2},{classes.index(name)}" for name, x1, y1, x2, y2 in scene.objects)

    return "".join(f"{prefix}{scene.name}{boxes(scene)}\n" for scene in some)


def put_coco(file, images, some, **options):
    put_images(images, some)
    return put(file, coco(some, **options))


def put_voc(labels, images, some):
    put_images(images, some)
    for scene in some:
        put(labels / f"{scene.stem}.xml", voc(scene))


def put_yolo(labels, images, some, classes=CLASSES):
    put_images(images, some)
    for scene in some:
        put(labels / f"{scene.stem}.txt", yolo(scene, classes))


def put_list(file, some, line="{0.stem}"):
    put(file, "".join(line.format(scene) + "\n" for scene in some))


def put_names(file, classes=CLASSES):
    put(file, "\n".join(classes) + "\n")


def contents(*catalogs):
    """What was read, comparable with `expected`."""
    return sorted(
        (
            catalog.path(index).stem,
            *catalog.sizes[index].tolist()[::-1],
            sorted(
                (catalog.classes[label], *box.round(3).tolist())
                for label, box in zip(catalog.labels[rows], catalog.boxes[rows], strict=True)
            ),
        )
        for catalog in catalogs
        for index, rows in enumerate(map(catalog.rows, range(len(catalog))))
    )


def expected(some):
    return sorted((Path(scene.name).stem, scene.width, scene.height, sorted(scene.objects)) for scene in some)


def load(root, **settings):
    return open_dataset({"root": root and str(root), **settings})


def audit(root, **settings):
    return audit_dataset({"root": root and str(root), **settings})


def everything(root, **settings):
    return contents(*load(root, **settings).splits.values())


def found(dataset, kind):
    """The names of the files that have a finding of this kind."""
    return sorted({Path(each.file).name for each in dataset.findings.items if each.kind is kind})
