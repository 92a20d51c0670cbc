"""What `labels=` writes is what labelling tools and other trainers load. test_real_tools.py asks the tools."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from frcnn.datasets.findings import Kind
from frcnn.datasets.formats import voc
from frcnn.datasets.formats.copies import flat_stems
from frcnn.datasets.formats.writers import IMAGE_FOLDERS, LabelFolder
from frcnn.runs.outputs import OutputFolder
from tests.datasets import exports as x

SCENE = x.TRAIN[0]


@pytest.mark.parametrize(
    ("name", "kind", "copy", "kind_of_copy"),
    [
        ("a.JPEG", "JPEG", "a.JPEG", "JPEG"),
        ("a.jfif", "JPEG", "a.jpg", "JPEG"),
        ("a.jpg", "PNG", "a.png", "PNG"),
        ("a.ppm", "PPM", "a.png", "PNG"),
        ("a.gif", "GIF", "a.png", "PNG"),
    ],
)
def test_a_copy_has_a_usual_suffix_and_the_same_pixels(name, kind, copy, kind_of_copy, tmp_path):
    x.put(tmp_path / "data/a.xml", x.voc(SCENE))
    x.picture(SCENE).save(tmp_path / "data" / name, kind)
    LabelFolder(OutputFolder(tmp_path / "out"), "yolo").write(x.load(tmp_path / "data", train=".", val="."))
    with Image.open(tmp_path / "out/yolo/images/train" / copy) as written, Image.open(tmp_path / "data" / name) as own:
        assert written.format == kind_of_copy
        assert np.array_equal(written.convert("RGB"), own.convert("RGB"))
    assert x.contents(x.load(tmp_path / "out/yolo").splits["train"]) == x.expected([SCENE.named(copy)])


@pytest.mark.parametrize(
    ("names", "stems"),
    [
        (["a/cam.1.2024.jpg", "b/März [1].png"], ["cam.1.2024", "März [1]"]),
        (["a/x.jpg", "b/X.jpg", "a_x.jpg"], ["a_x-2", "b_X", "a_x"]),
        (["x.jpg", "x.png"], ["x", "x-2"]),
        (["x.bmp", "x.bmp.jpg"], ["x", "x_bmp"]),
        (["classes.jpg", "# 1.jpg", "a\nb.jpg"], ["classes_", "1", "a_b"]),
    ],
)
def test_copies_keep_their_names_where_label_files_and_lists_allow(names, stems):
    assert flat_stems([Path(name) for name in names]) == stems


def convert(tmp_path, kind, labels=None):
    x.put_images(tmp_path / "data", x.TRAIN)
    x.put(tmp_path / "data/labels.json", labels or x.coco(x.TRAIN))
    LabelFolder(OutputFolder(tmp_path / "out"), kind).write(x.load(tmp_path / "data"))
    return tmp_path / "out" / kind


@pytest.mark.parametrize(
    ("given", "written"), [([0, 1, 2], [1, 2, 3]), ([3, 7, 90], [3, 7, 90]), (["c", "d", "t"], [1, 2, 3])]
)
def test_coco_has_what_cvat_needs(given, written, tmp_path):
    labels = x.coco(x.TRAIN, first_id=0)
    for category in labels["categories"]:
        category["id"] = given[category["id"]]
    for image in labels["images"]:
        image["id"] = f"image {image['id']}"
    for box in labels["annotations"]:
        box |= {"category_id": given[box["category_id"]], "image_id": f"image {box['image_id']}"}
    folder = convert(tmp_path, "coco", labels)
    content = json.loads((folder / "annotations/instances_train.json").read_bytes())
    assert {each["name"]: each["id"] for each in content["categories"]} == dict(zip(x.CLASSES, written, strict=True))
    assert {type(each["id"]) for each in content["images"]} == {int}
    assert all(each["segmentation"] == [] for each in content["annotations"])
    assert content["licenses"] == []
    assert x.contents(*x.load(folder).splits.values()) == x.expected(x.TRAIN)


def test_voc_counts_from_0_also_after_labelimg_has_saved_every_file(tmp_path):
    folder = convert(tmp_path, "voc")
    assert ElementTree.parse(folder / "Annotations/a0.xml").findtext(".//xmin") == str(SCENE.objects[0][1])
    for file in folder.glob("Annotations/*"):
        file.write_text(file.read_text().replace(voc.OUR_MARK, "Unknown"))
    assert x.contents(*x.load(folder).splits.values()) == x.expected(x.TRAIN)


def test_the_voc_files_of_earlier_versions_still_count_from_1(tmp_path):
    text = x.voc(SCENE).replace("<size>", "<source><database>frcnn</database></source><size>")
    x.put(tmp_path / "a0.xml", text.replace("</xmin>", ".5</xmin>"))
    x.put_images(tmp_path, [SCENE])
    assert x.load(tmp_path, train=".", val=".").splits["val"].boxes[0, 0] == SCENE.objects[0][1] + 0.5


@pytest.mark.parametrize("edited", ["data.yaml", "labels/*/classes.txt"])
def test_yolo_follows_the_file_of_names_that_was_edited(edited, tmp_path):
    folder = convert(tmp_path, "yolo")
    for file in folder.glob(edited):
        file.write_text(file.read_text().replace("dog", "wolf"))
    dataset = x.load(folder)
    assert dataset.classes == ("cat", "wolf", "traffic light")
    assert not x.found(dataset, Kind.CONFLICTING_NAMES)


@pytest.mark.parametrize("kind", IMAGE_FOLDERS)
def test_odd_class_names_read_back(kind, tmp_path):
    odd = dict(zip(x.CLASSES, ("# 1", 'a:b "<&>"', "猫"), strict=True))
    labels = x.coco(x.TRAIN)
    for category in labels["categories"]:
        category["name"] = odd[category["name"]]
    assert set(x.load(convert(tmp_path, kind, labels)).classes) == set(odd.values())


def test_label_studio_gets_no_tiff_since_browsers_do_not_show_it(tmp_path):
    x.picture(SCENE).save(tmp_path / "a.tif")
    copy = LabelFolder(OutputFolder(tmp_path / "out"), "labelstudio").add_copy("a", tmp_path / "a.tif", None)
    assert copy.name == "a.png"
