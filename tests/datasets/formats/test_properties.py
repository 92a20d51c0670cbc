"""Any catalog survives each format, and damaged files raise nothing but our own error."""

import json
import random
import re
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.formats.label_files import write_coco, write_voc, write_yolo, write_yolo_settings
from frcnn.errors import UserError
from tests.datasets import exports as x
from tests.datasets import test_tool_exports as tools
from tests.datasets.tool_files import WRITERS

NAMES = st.text("abAB09äß猫 &<>'\"#:,-", min_size=1, max_size=6).filter(lambda name: name == " ".join(name.split()))


@st.composite
def datasets(draw):
    classes = tuple(draw(st.lists(NAMES, min_size=1, max_size=4, unique=True)))
    scenes = []
    for index in range(draw(st.integers(1, 4))):
        width, height = draw(st.integers(8, 40)), draw(st.integers(8, 40))
        objects = []
        for _ in range(draw(st.integers(0 if index else 1, 3))):
            left, top = draw(st.integers(0, 4 * width - 8)), draw(st.integers(0, 4 * height - 8))
            right, bottom = draw(st.integers(left + 5, 4 * width)), draw(st.integers(top + 5, 4 * height))
            objects.append((draw(st.sampled_from(classes)), left / 4, top / 4, right / 4, bottom / 4))
        folder, stem = draw(st.sampled_from(["", "x/", "x/y z/"])), draw(st.sampled_from(["a", "a.b", "é &", "50%"]))
        scenes.append(x.Scene(f"{folder}{stem}{index}.jpg", width, height, tuple(objects)))
    return classes, scenes


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(datasets(), st.randoms(use_true_random=False))
def test_any_catalog_reads_back_from_each_format(dataset, rng):
    classes, scenes = dataset
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)

        def read(name):
            config = {"root": str(root / name), "val": ".", "images": str(root / "images")}
            return open_dataset(config, splits=("val",)).splits["val"]

        labels = x.coco(scenes, classes=classes)
        for row in labels["annotations"][1:]:
            row["iscrowd"] = rng.randint(0, 1)
        x.put_images(root / "images", scenes)
        x.put(root / "original/labels.json", labels)
        catalog = read("original")

        write_coco(catalog, root / "coco/labels.json")
        write_voc(catalog, root / "voc")
        x.put_yolo(root / "yolo/labels", root / "images", scenes, classes)
        x.put(root / "yolo/data.yaml", "names: " + json.dumps(classes, ensure_ascii=False))
        x.put(root / "lines/boxes.txt", x.image_lines(scenes, classes=classes))
        x.put_names(root / "lines/classes.txt", classes)
        write_yolo(replace(catalog, ignored=catalog.ignored & False), root / "our yolo/labels")
        write_yolo_settings(classes, {}, root / "our yolo")
        for name in ("original", "coco", "voc", "yolo", "our yolo", "lines"):
            assert x.contents(read(name)) == x.expected(scenes), name
        for copy in map(read, ("coco", "voc")):
            assert sorted(copy.boxes[copy.ignored].tolist()) == sorted(catalog.boxes[catalog.ignored].tolist())


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=10, derandomize=True, database=None, deadline=None)
@given(datasets())
def test_any_catalog_reads_back_from_each_tools_own_files(name, dataset):
    classes, scenes = dataset
    if name in ("kitti", "dota"):  # whose rows cannot tell a class such as `a 0` or `#` from a number or a comment
        assume(all(re.fullmatch(r"[^#]\S*(?<!,)", each) for each in classes))
    with tempfile.TemporaryDirectory() as temporary:
        x.put_images(Path(temporary, "images"), scenes)
        WRITERS[name](Path(temporary, "labels"), scenes)
        catalog = open_dataset({"root": temporary, "val": "."}, splits=("val",)).splits["val"]
        assert x.contents(catalog) == x.expected(scenes)


SPLINTERS = [bytes([each]) for each in b'\0\xff\xfe-",.<&\n\\ '] + [b"9" * 30]
SPLINTERS += rb"1e999 NaN null [] {} true ../ %00 \ud800 \u0000".split()
ODD_VALUES = [None, True, -1, 1e308, 10**400, "", "x", "\0", "a" * 5000, [], [[]], [None] * 4, {}, {"counts": "?"}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(data, rng):
    if data.startswith((b"{", b"[")) and not data.startswith(b'{"images"') and rng.random() < 0.6:
        labels = json.loads(data)
        holder, key = rng.choice(list(places(labels)))
        holder[key] = rng.choice(ODD_VALUES)
        return json.dumps(labels).encode()
    if data.startswith(b'{"images"') and rng.random() < 0.6:
        labels = json.loads(data)
        row = rng.choice(rng.choice(list(labels.values())))
        for key in rng.sample([*row, "segmentation", "attributes"], 2):
            row[key] = rng.choice(ODD_VALUES)
        return json.dumps(labels).encode()
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        data = data[:start] + rng.choice([b"", *SPLINTERS]) + data[start + rng.choice([0, 1, 5, 10_000]) :]
    return data


@pytest.mark.parametrize("rounds", [15, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "write", [tools.roboflow_coco, tools.vott, tools.cvat_ultralytics, tools.darknet, tools.roboflow_keras]
)
def test_damaged_files_raise_only_our_error_and_let_no_bad_box_through(write, rounds, tmp_path):
    write(tmp_path)
    survives_damage(tmp_path, rounds)


@pytest.mark.parametrize("rounds", [15, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WRITERS)
def test_the_same_holds_for_the_tools_own_files(name, rounds, tmp_path):
    for split, some in (("train", x.TRAIN[:2]), ("val", x.VAL[:1])):
        x.put_images(tmp_path / split / "images", some)
        WRITERS[name](tmp_path / split / "labels", some)
    survives_damage(tmp_path, rounds)


def survives_damage(tmp_path, rounds):
    files = sorted(file for file in tmp_path.rglob("*.*") if file.suffix != ".jpg")
    rng = random.Random(rounds)
    for _ in range(rounds):
        file = rng.choice(files)
        original = file.read_bytes()
        file.write_bytes(damaged(original, rng))
        with suppress(UserError):
            for catalog in x.load(tmp_path).splits.values():
                limits = catalog.sizes[catalog.box_images()][:, ::-1]
                starts, ends = catalog.boxes[:, :2], catalog.boxes[:, 2:]
                assert ((starts >= 0) & (ends > starts + 1) & (ends <= limits)).all()
        file.write_bytes(original)
