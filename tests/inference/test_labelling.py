"""Drafts, the user's own labels in their place, and training on the folder before and after it is corrected."""

import json

import pytest
import yaml

from frcnn.datasets.formats.writers import IMAGE_FOLDERS
from frcnn.datasets.own_labels import OwnLabels
from tests.datasets import exports as x
from tests.inference.drafts import write_drafts

DRAFTS = [*x.ALL, x.TEST[0].named("cam.1 (2).jpg"), x.TEST[1]._replace(objects=())]
OWN = [x.ALL[0]._replace(objects=(("bird", 2, 3, 20, 30), ("dog", 4, 5, 30, 40))), x.ALL[1]._replace(objects=())]


@pytest.fixture
def photos(tmp_path):
    x.put_images(tmp_path / "mine/images", DRAFTS)
    return tmp_path / "mine/images"


def read(root):
    return x.contents(*x.load(root).splits.values())


@pytest.mark.parametrize("kind", IMAGE_FOLDERS)
def test_drafts_train_as_they_are_under_their_names_with_validation_held_out(kind, photos, tmp_path):
    folder = write_drafts(photos, tmp_path / "round", kind, DRAFTS)
    for root in (folder, folder.parent):
        assert read(root) == x.expected(DRAFTS)
        assert x.load(root).origin("val") == "held out of train"
        assert [each.kind.name for each in x.load(root).findings.items if "CLASS" not in each.kind.name] == []


def test_other_trainers_get_a_train_and_a_val_that_share_no_image(photos, tmp_path):
    folder = write_drafts(photos, tmp_path / "round", "yolo", DRAFTS)
    settings = yaml.safe_load((folder / "data.yaml").read_bytes())
    train, val = ((folder / settings[split]).read_text().splitlines() for split in ("train", "val"))
    assert len(val) == 2
    assert sorted(folder / line for line in train + val) == sorted(folder.glob("images/*"))
    assert (folder / "labels/classes.txt").read_text().splitlines() == list(x.CLASSES)


def put_own(layout, photos):
    classes = ("dog", "bird")
    if layout == "yolo":
        for scene in OWN:
            x.put(photos.parent / f"labels/{scene.stem}.txt", x.yolo(scene, classes))
        x.put_names(photos.parent / "classes.txt", classes)
    elif layout == "voc":
        for scene in OWN:
            x.put(photos / f"{scene.stem}.xml", x.voc(scene))
    else:
        x.put(photos.parent / "annotations/instances_default.json", x.coco(OWN, classes=classes))


@pytest.mark.parametrize(
    ("layout", "kind"),
    [("yolo", "coco"), ("voc", "yolo"), ("coco", "voc"), ("voc", "labelstudio"), ("coco", "labelme")],
)
def test_a_picture_keeps_the_users_own_labels(layout, kind, photos, tmp_path, capsys):
    put_own(layout, photos)
    assert read(write_drafts(photos, tmp_path / "round", kind, DRAFTS)) == x.expected(OWN + DRAFTS[2:])
    assert "Kept your own labels for 2 of 10 pictures" in "".join(capsys.readouterr())


def test_label_studio_gets_own_labels_as_annotations_and_drafts_as_predictions(photos, tmp_path):
    put_own("voc", photos)
    tasks = json.loads((write_drafts(photos, tmp_path / "round", "labelstudio", DRAFTS) / "tasks.json").read_bytes())
    assert [list(task)[1] for task in tasks] == ["annotations"] * 2 + ["predictions"] * 8
    assert tasks[2]["data"] == {"image": "/data/local-files/?d=round/labelstudio/images/a2.jpg"}


def test_predictions_in_an_export_of_label_studio_are_no_labels(photos, tmp_path):
    put_own("voc", photos)
    file = write_drafts(photos, tmp_path / "round", "labelstudio", DRAFTS) / "tasks.json"
    x.put(file, [{"annotations": []} | task for task in json.loads(file.read_bytes())])
    assert x.contents(x.load(file.parent, train=".", val=".").splits["val"]) == x.expected(OWN)


def test_the_labels_of_a_namesake_in_another_folder_are_not_taken(tmp_path):
    namesake = x.ALL[0]._replace(objects=OWN[0].objects)
    x.put_yolo(tmp_path / "mine/labels/old", tmp_path / "mine/images/old", [namesake], ("dog", "bird"))
    x.put_images(tmp_path / "mine/kept", [namesake])
    x.put(tmp_path / "mine/labels.json", x.coco([namesake], classes=("dog", "bird"), prefix="kept/"))
    x.put_images(tmp_path / "mine/images/new", x.ALL)
    assert read(write_drafts(tmp_path / "mine/images/new", tmp_path / "round", "coco", x.ALL)) == x.expected(x.ALL)


def test_own_labels_that_cannot_be_read_are_named(photos, tmp_path, capsys):
    put_own("voc", photos)
    x.put(photos / "a0.xml", x.voc(OWN[0])[:-30])
    write_drafts(photos, tmp_path / "round", "coco", DRAFTS)
    assert "a0.xml" in "".join(capsys.readouterr())


def test_without_a_model_pictures_are_plain_copies(photos, tmp_path):
    folder = write_drafts(photos, tmp_path / "round", None, None)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {each.name: x.jpeg(each) for each in DRAFTS}


@pytest.mark.parametrize("kind", [None, *IMAGE_FOLDERS])
def test_without_a_model_no_picture_becomes_a_background(kind, photos, tmp_path):
    put_own("voc", photos)
    folder = write_drafts(photos, tmp_path / "round", kind, None)
    assert folder.name == (kind or "voc")
    assert x.contents(x.load(folder, train=".", val=".").splits["val"]) == x.expected(OWN)


def test_drafting_again_keeps_what_was_corrected_and_renews_the_rest(photos, tmp_path):
    first = write_drafts(photos, tmp_path / "first", "yolo", [each._replace(objects=()) for each in DRAFTS])
    corrected = DRAFTS[0]._replace(objects=(("dog", 4, 5, 30, 40),))
    x.put(first / "labels/a0.txt", x.yolo(corrected))
    second = write_drafts(first / "images", tmp_path / "second", "yolo", DRAFTS)
    assert read(second) == x.expected([corrected, *DRAFTS[1:]])


@pytest.mark.parametrize("kind", IMAGE_FOLDERS)
def test_drafting_again_keeps_the_own_labels_that_were_copied(kind, photos, tmp_path):
    put_own("voc", photos)
    first = write_drafts(photos, tmp_path / "first", kind, [each._replace(objects=()) for each in DRAFTS])
    second = write_drafts(first / IMAGE_FOLDERS[kind], tmp_path / "second", "yolo", DRAFTS)
    assert read(second) == x.expected(OWN + DRAFTS[2:])
    assert "drafts for 8 of the 10 images" in x.load(second).describe()


@pytest.mark.parametrize(("root", "box"), [("mine", [4, 5, 20, 25]), ("other", [4, 5, 24, 30])])
def test_a_models_conventions_hold_for_the_labels_of_its_own_dataset(root, box, photos, tmp_path):
    scene = x.ALL[0]._replace(objects=(("dog", 4, 5, 24, 30),))
    x.put(photos.parent / "labels.json", x.coco([scene]))
    own = OwnLabels([photos / scene.name], {"root": str(tmp_path / root), "box_format": "xyxy"})
    catalog, rows = own.of(photos / scene.name)
    assert catalog.boxes[rows].tolist() == [box]
