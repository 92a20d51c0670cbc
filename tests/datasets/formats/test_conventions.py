"""What files leave open is settled once for a dataset, or the user is told the key that settles it."""

import re

import numpy as np
import pytest
from PIL import Image

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.findings import Kind
from frcnn.errors import UserError
from tests.datasets import exports as x
from tests.datasets import tool_files as files
from tests.datasets.exports import ALL, TRAIN, VAL
from tests.datasets.test_images import BOX, TO_STORED, save, stored, white_box


def doubts(dataset):
    return " ".join(each.detail for each in dataset.findings.items if each.kind is Kind.OPEN_CONVENTION)


def only_val(root):
    return open_dataset({"root": str(root)}, splits=("val",)).splits["val"]


def put_rows(root, change, some=ALL):
    x.put_images(root / "images", some)
    x.put_names(root / "classes.txt")
    for scene in some:
        rows = (change(int(label), *map(float, box)) for label, *box in map(str.split, x.yolo(scene).splitlines()))
        x.put(root / f"labels/{scene.stem}.txt", "\n".join(" ".join(map(str, row)) for row in rows))


# Small objects all over the picture, as in most datasets.
SPREAD = [
    x.Scene(
        f"s{n}.jpg",
        128,
        96,
        (("cat", 13 * n, 80 - 9 * n, 13 * n + 30, 96 - 9 * n), ("dog", 98, 9 * n, 128, 9 * n + 20)),
    )
    for n in range(8)
]
EXTRAS = {
    "one point": lambda cx, cy, w, h: (cx, cy),
    "corners": lambda cx, cy, w, h: (cx - w / 2, cy - h / 2, cx + w / 2, cy - h / 2, cx + w / 2, cy + h / 2, 0, 0),
    "visibility": lambda cx, cy, w, h: (cx, cy, 2, 0, 0, 0),
    "odd count": lambda cx, cy, w, h: (cx, cy, 1, cx, cy - h / 3, 1, cx, cy, 1),
    "scored points": lambda cx, cy, w, h: (cx, cy, 0.93),
    "score and track": lambda cx, cy, w, h: (0.9, 17),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_what_follows_a_yolo_box_is_no_polygon(name, tmp_path):
    put_rows(tmp_path, lambda label, *box: (label, *box, *EXTRAS[name](*box)), SPREAD)
    dataset = x.load(tmp_path)
    assert x.contents(*dataset.splits.values()) == x.expected(SPREAD)
    assert "keypoints" in doubts(dataset)
    assert "data.yolo_rows=box" in doubts(dataset)
    assert not doubts(x.load(tmp_path, yolo_rows="box"))


@pytest.mark.parametrize("some", [ALL, SPREAD])
@pytest.mark.parametrize("corners", [(0, 1, 2), (0, 1, 2, 3)])
def test_polygons_of_one_length_stay_polygons(corners, some, tmp_path):
    def outline(label, cx, cy, w, h):
        points = [
            (cx + w / 2, cy + h / 2),
            (cx - w / 2, cy + h / 2),
            (cx - w / 2, cy - h / 2),
            (cx + w / 2, cy - h / 2),
        ]
        return label, *(value for corner in corners for value in points[corner])

    put_rows(tmp_path, outline, some)
    dataset = x.load(tmp_path)
    assert x.contents(*dataset.splits.values()) == x.expected(some)
    assert not doubts(dataset)


def test_a_score_is_found_in_either_column_or_else_asked_about(tmp_path):
    put_rows(tmp_path, lambda label, *box: (label, 0.9, *box), SPREAD)
    assert x.everything(tmp_path) == x.expected(SPREAD)
    put_rows(tmp_path, lambda label, *box: (label, *box, 0.9), SPREAD)
    assert x.everything(tmp_path) == x.expected(SPREAD)
    assert not doubts(x.load(tmp_path))
    central = [scene._replace(objects=(("cat", 48, 36, 80, 60),)) for scene in SPREAD]
    put_rows(tmp_path, lambda label, *box: (label, 0.6, *box), central)
    assert re.search("sixth column.*data.yolo_rows=score_first", doubts(x.load(tmp_path)))
    assert x.everything(tmp_path, yolo_rows="score_first") == x.expected(central)


def test_label_studios_notes_give_the_class_numbers(tmp_path):
    numbered = ("dog", "traffic light", "cat")
    x.put_yolo(tmp_path / "labels", tmp_path / "images", ALL, numbered)
    x.put_names(tmp_path / "classes.txt")
    x.put(
        tmp_path / "notes.json", {"categories": [{"id": str(numbered.index(each)), "name": each} for each in x.CLASSES]}
    )
    assert x.everything(tmp_path) == x.expected(ALL)
    x.put_names(tmp_path / "classes.txt", ("Hund", "Ampel", "Katze"))
    dataset = x.load(tmp_path)
    assert dataset.classes == ("Hund", "Ampel", "Katze")
    assert x.found(dataset, Kind.CONFLICTING_NAMES) == ["notes.json"]


def test_cvats_masks_are_objects_and_cocos_crowds_are_not(tmp_path):
    def ignored(marked, extra, **settings):
        labels = x.coco(ALL)
        for row in labels["annotations"][:marked]:
            row |= {"iscrowd": 1, "segmentation": {"counts": [5, 5], "size": [2, 5]}, **extra}
        x.put(tmp_path / "labels.json", labels)
        dataset = x.load(tmp_path, train=".", val=".", **settings)
        return dataset.splits["val"].ignored.sum(), doubts(dataset)

    x.put_images(tmp_path, ALL)
    of_cvat = {"attributes": {"occluded": False}}
    count, doubt = ignored(3, of_cvat)
    assert count == 0
    assert "data.iscrowd=crowd" in doubt
    assert ignored(3, of_cvat, iscrowd="crowd") == ignored(3, {}) == (3, "")
    count, doubt = ignored(12, {})
    assert count == 12
    assert "data.iscrowd=object" in doubt
    assert ignored(12, {}, iscrowd="object") == (0, "")


def shifted(some, by):
    return [
        scene._replace(objects=tuple((n, a + by, b + by, c, d) for n, a, b, c, d in scene.objects)) for scene in some
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<object>", "<source><image>Unknown</image></source><object><occluded>0</occluded>"),
        ("<size>", "<owner><name>Label Studio</name></owner><size>"),
    ],
)
def test_cvat_and_label_studio_count_voc_from_zero(old, new, tmp_path):
    x.put_images(tmp_path, ALL)
    for scene in shifted(ALL, -1):
        x.put(tmp_path / f"{scene.stem}.xml", x.voc(scene).replace(old, new))
    assert x.everything(tmp_path) == x.expected(ALL)
    assert "data.voc_origin=1" in x.load(tmp_path).describe()
    assert x.everything(tmp_path, voc_origin=1) == x.expected(shifted(ALL, -1))


@pytest.mark.parametrize("train", [shifted(TRAIN, 0.5), [TRAIN[0]._replace(objects=(("cat", 0, 5, 30, 30),))]])
def test_the_training_files_settle_the_origin_for_val_too(train, tmp_path):
    for split, some in (("train", train), ("val", VAL)):
        x.put_voc(tmp_path / split, tmp_path / split, shifted(some, -1))
    assert x.contents(x.load(tmp_path).splits["train"]) == x.expected(train)
    assert x.contents(only_val(tmp_path)) == x.expected(VAL)


def test_one_file_with_fractions_does_not_move_the_others(tmp_path):
    some = [*shifted(ALL[:1], 0.5), *ALL[1:]]
    x.put_voc(tmp_path, tmp_path, some)
    assert x.everything(tmp_path) == x.expected(some)


def put_photos(root, boxes, **extra):
    """Upright they are 96 wide and 64 high, and the labels record 64 and 96."""
    scenes = [x.Scene(f"{root.name}{index}.jpg", 64, 96, (("cat", *box),)) for index, box in enumerate(boxes)]
    x.put(root / "labels.json", x.coco(scenes) | extra)
    for scene in scenes:
        save(root / scene.name, 6)


def test_photos_whose_boxes_fit_either_way_follow_the_others(tmp_path):
    put_photos(tmp_path / "val", [BOX])
    put_photos(tmp_path / "train", [BOX, (70, 10, 90, 30)])
    assert only_val(tmp_path).boxes.tolist() == [list(BOX)]
    assert x.load(tmp_path).splits["train"].boxes.tolist() == [list(BOX), [70, 10, 90, 30]]
    put_photos(tmp_path / "train", [BOX, white_box(stored(6))])
    assert only_val(tmp_path).boxes.tolist() == [[56, 8, 80, 24]]
    assert not doubts(x.load(tmp_path))


def test_photos_that_nothing_decides_get_a_warning_unless_label_studio_wrote_them(tmp_path):
    put_photos(tmp_path, [BOX, BOX])
    assert "data.boxes_drawn_on=upright" in doubts(x.load(tmp_path))
    assert x.load(tmp_path, boxes_drawn_on="upright").splits["val"].boxes.tolist() == [list(BOX)]
    put_photos(tmp_path, [BOX, BOX], info={"contributor": "Label Studio"})
    assert x.load(tmp_path).splits["val"].boxes.tolist() == [list(BOX)]


def test_yolo_boxes_drawn_on_the_stored_picture_are_turned_on_request(tmp_path):
    for orientation in TO_STORED:
        save(tmp_path / f"{orientation}.jpg", orientation)
        seen = stored(orientation)
        x.put(tmp_path / f"{orientation}.txt", x.yolo(x.Scene("", *seen.size, (("cat", *white_box(seen)),))))
    assert {each[3][0][1:] for each in x.everything(tmp_path, boxes_drawn_on="stored")} == {BOX}


@pytest.mark.parametrize("policy", ["stop", "scale", "keep"])
@pytest.mark.parametrize("write", [files.cvat, files.labelme])
def test_swapped_sides_stop_whatever_the_remedy_for_resized_images(write, policy, tmp_path):
    write(tmp_path, [x.Scene("a.jpg", 60, 100, (("cat", 5, 70, 30, 95),))])
    Image.new("RGB", (100, 60)).save(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=r"swapped.*probably turned"):
        x.load(tmp_path, size_mismatch=policy)


def test_sides_that_only_the_record_has_swapped_can_be_kept(tmp_path):
    files.cvat(tmp_path, [x.Scene("a.jpg", 60, 100, (("cat", 5, 5, 30, 30),))])
    Image.new("RGB", (100, 60)).save(tmp_path / "a.jpg")
    val = x.load(tmp_path, train=".", val=".", size_mismatch="keep").splits["val"]
    assert np.array_equal(val.boxes, [[5, 5, 30, 30]])


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp932", "ネコ イヌ トリ"),
        ("big5", "貓 狗 汽車"),
        ("cp1250", "kůň žába člověk"),
        ("cp1251", "кошка собака птица"),
    ],
)
def test_a_guessed_encoding_is_shown_and_can_be_overridden(encoding, names, tmp_path):
    x.put_yolo(tmp_path, tmp_path, ALL)
    x.put(tmp_path / "classes.txt", "\r\n".join(names.split()), encoding)
    dataset = x.load(tmp_path)
    assert dataset.classes == tuple(names.split())
    assert re.search(rf"classes\.txt: .*data\.encoding=.*{', '.join(names.split())}", dataset.describe())
    assert not x.found(x.load(tmp_path, encoding=encoding), Kind.GUESSED_ENCODING)
    assert x.load(tmp_path, encoding="cp437").classes[0] == names.split()[0].encode(encoding).decode("cp437")


def test_all_files_of_a_dataset_share_one_guess(tmp_path):
    names = ("příšera", "žába", "kůň", "člověk", "řeřicha", "é", "ďábel", "štěně")
    some = [scene._replace(objects=((name, 1, 1, 30, 30),)) for scene, name in zip(ALL, names, strict=True)]
    x.put_images(tmp_path, some)
    for scene in some:
        x.put(tmp_path / f"{scene.stem}.xml", x.voc(scene), "cp1250")
    assert x.everything(tmp_path) == x.expected(some)


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "niño"), ("cp932", "ネコ"), ("cp949", "고양이"), ("utf-16", "猫")]
)
def test_a_spreadsheets_encoding_is_told_from_the_table_alone(encoding, name, tmp_path):
    x.put_images(tmp_path, ALL)
    x.put(tmp_path / "a.csv", "кошка,собака,птица\n" * 50, "cp1251")
    x.put(tmp_path / "boxes.csv", "".join(f"{scene.name},1,2,30,40,{name}\r\n" for scene in ALL), encoding)
    assert x.load(tmp_path).classes == (name,)
