import math

import numpy as np
import pytest

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.findings import Kind
from frcnn.errors import UserError
from tests.datasets import exports as x
from tests.datasets import test_tool_exports as tools
from tests.datasets.exports import ALL, CLASSES, TEST, TRAIN, VAL


def put_splits(root, train):
    x.put_coco(root / "val.json", root / "images", VAL)
    x.put_images(root / "images", TRAIN)
    x.put(root / "train.json", train)


@pytest.mark.parametrize(
    ("bbox", "kind", "kept"),
    [
        ([10, 10, 0, 20], Kind.EMPTY_BOX, None),
        ([10.3, 10, 1, 20], Kind.EMPTY_BOX, None),
        ([30, 10, -20, 20], Kind.INVERTED_BOX, None),
        ([10, math.nan, 20, 20], Kind.NON_FINITE_BOX, None),
        ([10, 10, math.inf, 20], Kind.NON_FINITE_BOX, None),
        ([10, 10, None, 20], Kind.NON_FINITE_BOX, None),
        ([0.1, 0.2, 0.5, 0.5], Kind.NORMALISED_BOX, None),
        ([500, 10, 20, 20], Kind.OUTSIDE_BOX, None),
        ([-5, 10, 25, 500], Kind.CLIPPED_BOX, [0, 10, 20, TRAIN[0].height]),
        (x.coco(TRAIN)["annotations"][0]["bbox"], Kind.DUPLICATE_BOX, None),
    ],
)
def test_a_faulty_box_is_reported_by_file_and_costs_no_other(bbox, kind, kept, tmp_path):
    labels = x.coco(TRAIN)
    labels["annotations"].append({"image_id": 1, "category_id": 1, "bbox": bbox})
    put_splits(tmp_path, labels)
    dataset = x.load(tmp_path)
    first = TRAIN[0]._replace(objects=(*TRAIN[0].objects, *([("cat", *kept)] if kept else [])))
    assert x.contents(dataset.splits["train"]) == x.expected([first, *TRAIN[1:]])
    assert [(each.kind, each.boxes) for each in dataset.findings.items if each.file] == [(kind, 1)]
    assert "a0.jpg" in dataset.describe()


@pytest.mark.parametrize(
    ("change", "setting", "added"),
    [({}, "drop", 0), ({}, "keep", 1), ({"category_id": 3}, "drop", 1), ({"iscrowd": 1}, "drop", 1)],
)
def test_only_an_exact_copy_of_a_box_is_dropped_unless_it_is_to_be_kept(change, setting, added, tmp_path):
    labels = x.coco(TRAIN)
    labels["annotations"].insert(0, labels["annotations"][0] | change)
    put_splits(tmp_path, labels)
    assert len(x.load(tmp_path, duplicate_boxes=setting).splits["train"].boxes) == 2 * len(TRAIN) + added


@pytest.mark.parametrize("with_area", [True, False])
def test_corners_in_a_coco_file_are_refused_until_declared(with_area, tmp_path):
    some = x.scenes("a", 20)
    labels = x.coco(some)
    for row in labels["annotations"]:
        left, top, width, height = row["bbox"]
        row.update(bbox=[left, top, left + width, top + height], area=row["area"] if with_area else None)
    x.put_images(tmp_path, some)
    x.put(tmp_path / "labels.json", labels)
    with pytest.raises(UserError, match=r"labels\.json: .*data\.box_format=xyxy"):
        x.load(tmp_path)
    assert x.everything(tmp_path, box_format="xyxy") == x.expected(some)


def test_sizes_in_a_list_of_corners_are_refused_until_declared(tmp_path):
    some = [scene._replace(objects=(("cat", 40, 30, 60, 40),)) for scene in ALL]
    x.put_images(tmp_path, some)
    x.put_list(tmp_path / "boxes.txt", some, "{0.name} 40,30,20,10,cat")
    with pytest.raises(UserError, match=r"data\.box_format=xywh"):
        x.load(tmp_path)
    assert x.everything(tmp_path, box_format="xywh") == x.expected(some)


def test_a_file_of_normalised_boxes_is_refused(tmp_path):
    labels = x.coco(TRAIN)
    for row in labels["annotations"]:
        row["bbox"] = [value / 128 for value in row["bbox"]]
    put_splits(tmp_path, labels)
    with pytest.raises(UserError, match=r"train\.json: its boxes look normalised"):
        x.load(tmp_path)


def test_resized_images_stop_training_until_the_user_says_what_is_right(tmp_path):
    put_splits(tmp_path, x.coco(TRAIN))
    first = TRAIN[0]
    x.picture(first).resize((first.width * 2, first.height * 3)).save(tmp_path / "images/a0.jpg")
    with pytest.raises(UserError, match=rf"(?s)size_mismatch=scale.*a0\.jpg: labelled as {first.width}×{first.height}"):
        x.load(tmp_path)
    boxes = np.array([each[1:] for each in first.objects])
    for policy, factors in (("scale", [2, 3, 2, 3]), ("keep", 1)):
        train = x.load(tmp_path, size_mismatch=policy).splits["train"]
        assert train.boxes[train.rows(0)].tolist() == (boxes * factors).tolist()


def test_a_recorded_size_that_the_boxes_refute_is_only_a_warning(tmp_path):
    labels = x.coco(TRAIN)
    labels["images"][0] |= {"width": 10, "height": 10}
    put_splits(tmp_path, labels)
    dataset = x.load(tmp_path)
    assert x.contents(dataset.splits["train"]) == x.expected(TRAIN)
    assert x.found(dataset, Kind.WRONG_RECORDED_SIZE) == ["a0.jpg"]


def test_bad_images_stop_training_together_or_are_skipped_and_counted(tmp_path):
    tools.roboflow_coco(tmp_path)
    (tmp_path / "train/a0.jpg").unlink()
    x.put(tmp_path / "train/a1.jpg", "<html>Not found</html>")
    x.put(tmp_path / "valid/b0.jpg", x.jpeg(VAL[0])[:-300])
    with pytest.raises(UserError, match=r"(?s)a0\.jpg.*a1\.jpg.*b0\.jpg: the file is truncated.*skip_bad_images=true"):
        x.load(tmp_path)
    dataset = x.load(tmp_path, skip_bad_images=True)
    assert [x.contents(each) for each in dataset.splits.values()] == [x.expected(TRAIN[2:]), x.expected(VAL[1:])]
    assert "Skipped 3 bad images: 2 in train, 1 in val" in dataset.describe()


def test_skipping_finds_damage_that_only_decoding_shows(tmp_path):
    tools.roboflow_voc(tmp_path)
    (tmp_path / "train/a0.jpg").unlink()
    x.picture(TRAIN[0]).save(tmp_path / "train/a0.png")
    data = (tmp_path / "train/a0.png").read_bytes()
    x.put(tmp_path / "train/a0.png", data[:100] + b"\xff" * 500 + data[600:])
    assert x.contents(x.load(tmp_path, skip_bad_images=True).splits["train"]) == x.expected(TRAIN[1:])


def test_copies_and_leaks_are_warnings(tmp_path):
    x.put_voc(tmp_path / "train", tmp_path / "train", [*TRAIN, TRAIN[0].named("again.jpg")])
    x.put_voc(tmp_path / "val", tmp_path / "val", [*VAL, TRAIN[1].named("leak.jpg"), TRAIN[2].named("saved.jpg")])
    x.picture(TRAIN[2]).save(tmp_path / "val/saved.jpg", quality=70)
    assert x.found(x.load(tmp_path), Kind.LEAK) == ["leak.jpg"]
    audited = x.audit(tmp_path)
    assert x.found(audited, Kind.DUPLICATE_IMAGE) == ["again.jpg"]
    assert x.found(audited, Kind.LEAK) == ["leak.jpg", "saved.jpg"]
    assert not audited.errors()


def test_frames_of_a_fixed_camera_are_no_copies(tmp_path):
    frames = [x.Scene(f"{index}.png", 640, 480, (("cat", 9 * index, 9, 9 * index + 8, 17),)) for index in range(4)]
    for scene in frames:
        x.put(tmp_path / f"{scene.stem}.xml", x.voc(scene))
        picture = x.picture(frames[0])
        picture.paste("white", scene.objects[0][1:])
        picture.save(tmp_path / scene.name, compress_level=1)
    dataset = x.audit(tmp_path)
    assert not x.found(dataset, Kind.DUPLICATE_IMAGE) + x.found(dataset, Kind.LEAK)


def test_classes_that_differ_by_case_stay_apart_with_a_warning(tmp_path):
    tools.roboflow_voc(tmp_path)
    x.put(tmp_path / "valid/b0.xml", x.voc(VAL[0]).replace("cat", "Cat"))
    description = x.load(tmp_path).describe()
    assert "Cat and cat stay separate" in description
    assert "Cat (not in train)" in description


def test_voc_class_ids_do_not_depend_on_the_splits_that_are_opened(tmp_path):
    tools.roboflow_voc(tmp_path)
    x.put(tmp_path / "test/c0.xml", x.voc(TEST[0]).replace("cat", "ant"))
    for split, whole in x.audit(tmp_path).splits.items():
        alone = open_dataset({"root": str(tmp_path)}, splits=(split,)).splits[split]
        assert np.take(alone.class_ids, alone.labels).tolist() == np.take(whole.class_ids, whole.labels).tolist()


@pytest.mark.parametrize(
    ("setting", "renamed", "ids"),
    [
        (["dog", "cat"], {"dog": "dog", "cat": "cat"}, (2, 1)),
        ("dog", {"dog": "dog"}, (2,)),
        ({"cat": "pet", "dog": "pet"}, {"cat": "pet", "dog": "pet", "traffic light": "traffic light"}, (1, 3)),
        ({"cat": "dog", "traffic light": None}, {"cat": "dog", "dog": "dog"}, (2,)),
        (["cat:pet", "dog:pet"], {"cat": "pet", "dog": "pet"}, (1,)),
    ],
)
def test_classes_are_selected_renamed_and_merged(setting, renamed, ids, tmp_path):
    tools.roboflow_coco(tmp_path)
    val = x.load(tmp_path, classes=setting).splits["val"]
    assert (val.classes, val.class_ids) == (tuple(dict.fromkeys(renamed.values())), ids)
    kept = [
        scene._replace(objects=tuple((renamed[name], *box) for name, *box in scene.objects if name in renamed))
        for scene in VAL
    ]
    assert x.contents(val) == x.expected(kept)


def test_an_unknown_class_is_refused_with_those_that_exist(tmp_path):
    tools.roboflow_coco(tmp_path)
    with pytest.raises(UserError, match=f"no class kat. It has: {', '.join(CLASSES)}"):
        x.load(tmp_path, classes=["kat", "dog"])


def test_the_fingerprint_follows_labels_and_not_the_place(tmp_path):
    def fingerprint(name):
        return x.load(tmp_path / name).splits["train"].fingerprint()

    for name in ("here", "there"):
        tools.roboflow_voc(tmp_path / name)
    assert fingerprint("here") == fingerprint("there")
    x.put(tmp_path / "there/train/a0.xml", x.voc(TRAIN[0]).replace("cat", "dog"))
    assert fingerprint("here") != fingerprint("there")
