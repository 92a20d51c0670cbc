"""Each tool's export, found from its folder alone, gives the same boxes in the same splits."""

import pytest

from frcnn.datasets.findings import Kind
from tests.datasets import exports as x
from tests.datasets.exports import ALL, CLASSES, TEST, TRAIN, VAL

THREE = {"train": TRAIN, "val": VAL, "test": TEST}
TWO = {"train": TRAIN, "val": VAL}
NAMES_YAML = "names:\n" + "".join(f"  {index}: {name}\n" for index, name in enumerate(CLASSES))
EXPORTS = []


def export(function):
    """The function writes an export, and returns its splits, or its images if it has none."""
    EXPORTS.append(function)
    return function


def splits(*names):
    return zip(names, (TRAIN, VAL, TEST), strict=False)


def same_names(some):
    """Frames of different videos are named alike."""
    return [scene.named(f"frame_{index:06}.jpg") for index, scene in enumerate(some)]


@export
def official_coco(root):
    for name, some in splits("train2017", "val2017"):
        x.put_coco(root / f"annotations/instances_{name}.json", root / name, some)
        x.put(root / f"annotations/captions_{name}.json", x.coco(some) | {"annotations": [{"caption": "A cat."}]})
        x.put(root / f"annotations/person_keypoints_{name}.json", x.coco(some[:1]))
    x.put(root / "annotations/image_info_test2017.json", x.coco(TEST) | {"annotations": []})
    x.put_images(root / "test2017", TEST)
    return TWO


@export
def official_voc(root):
    year = root / "VOCdevkit/VOC2007"
    x.put_voc(year / "Annotations", year / "JPEGImages", ALL + TEST)
    x.put_images(year / "SegmentationClass", [scene.named(f"{scene.stem}.png") for scene in ALL])
    for name, some in [*THREE.items(), ("trainval", ALL)]:
        x.put_list(year / f"ImageSets/Main/{name}.txt", some)
        x.put_list(year / f"ImageSets/Segmentation/{name}.txt", some[:1])
        x.put_list(year / f"ImageSets/Layout/{name}.txt", some[:1], "{0.stem}  1")
        for class_name in ("cat", "train"):
            x.put_list(year / f"ImageSets/Main/{class_name}_{name}.txt", some, "{0.stem} -1")
    return THREE


@export
def voc_archives_unpacked_apart(root):
    for archive, year, lists in (
        ("VOCtrainval_06-Nov-2007", "VOC2007", {"train": TRAIN[:2], "val": VAL[:1]}),
        ("VOCtrainval_11-May-2012", "VOC2012", {"train": TRAIN[2:], "val": VAL[1:]}),
        ("VOCtest_06-Nov-2007", "VOC2007", {"test": TEST}),
    ):
        home = root / archive / "VOCdevkit" / year
        for name, some in lists.items():
            x.put_voc(home / "Annotations", home / "JPEGImages", some)
            x.put_list(home / f"ImageSets/Main/{name}.txt", some)
    return THREE


@export
def voc_with_trainval_and_val(root):
    x.put_voc(root / "Annotations", root / "JPEGImages", ALL)
    x.put_list(root / "ImageSets/Main/trainval.txt", ALL)
    x.put_list(root / "ImageSets/Main/val.txt", VAL, "{0.name}")
    return TWO


@export
def voc_lists_with_both_paths(root):
    x.put_voc(root / "annotations", root / "images", ALL)
    for name, some in splits("train", "valid"):
        x.put_list(root / f"{name}.txt", some, "./images/{0.name} ./annotations/{0.stem}.xml")
    return TWO


@export
def labelimg_voc(root):
    x.put_voc(root, root, ALL)
    x.put(root / "._a0.jpg", b"\0\5\26\7")
    x.put(root / "._a0.xml", b"\0\5\26\7")
    x.put(root / "__MACOSX/a0.xml", b"\0\5\26\7")
    x.put(root / ".ipynb_checkpoints/a0-checkpoint.xml", x.voc(TRAIN[0]))
    return ALL


@export
def labelimg_yolo(root):
    x.put_yolo(root, root, ALL)
    x.put_names(root / "classes.txt")
    x.put(root / "notes.txt", "Remember the blurred ones.")
    return ALL


@export
def labelimg_yolo_with_another_order_in_each_folder(root):
    for (name, some), classes in zip(splits("Train", "Validation"), (CLASSES, CLASSES[::-1]), strict=True):
        x.put_yolo(root / name, root / name, some, classes)
        x.put_names(root / name / "classes.txt", classes)
    return TWO


@export
def labelimg_sorted_into_folders_by_class(root):
    for name, some in splits("training", "validation"):
        x.put_voc(root / name / "cats", root / name / "cats", some[:1])
        x.put_voc(root / name / "dogs", root / name / "dogs", some[1:])
    return TWO


@export
def cvat_coco_task(root):
    x.put_coco(root / "annotations/instances_default.json", root / "images/default", ALL)
    return ALL


@export
def cvat_coco_project(root):
    for name, some in splits("Train", "Validation", "Test"):
        x.put_coco(root / f"annotations/instances_{name}.json", root / "images" / name, same_names(some))
    return {split: same_names(some) for split, some in THREE.items()}


@export
def cvat_coco_project_with_images_in_no_split(root):
    for name, some in splits("Train", "default"):
        x.put_coco(root / f"annotations/instances_{name}.json", root / "images" / name, some)
    return TWO


@export
def cvat_coco_task_for_each_split(root):
    for name, some in splits("train", "val"):
        x.put_coco(root / name / "annotations/instances_default.json", root / name / "images", same_names(some))
    return {split: same_names(some) for split, some in TWO.items()}


@export
def cvat_voc_with_sub_folders(root):
    nested = [each.named(f"{day}/{each.name}") for day, some in splits("day 1", "day 2") for each in same_names(some)]
    x.put_voc(root / "Annotations", root / "JPEGImages", nested)
    for task in ("Main", "Action", "Layout"):
        x.put_list(root / f"ImageSets/{task}/default.txt", nested)
    x.put(root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:128,0,0::\n")
    return nested


@export
def cvat_voc_task_for_each_split(root):
    for name, some in splits("train", "val"):
        x.put_voc(root / name / "Annotations", root / name / "JPEGImages", same_names(some))
        x.put_list(root / name / "ImageSets/Main/default.txt", same_names(some))
    return {split: same_names(some) for split, some in TWO.items()}


@export
def cvat_darknet(root):
    for name, some in splits("Train", "Validation"):
        x.put_yolo(root / f"obj_{name}_data", root / f"obj_{name}_data", same_names(some))
        x.put_list(root / f"{name}.txt", same_names(some), f"data/obj_{name}_data/{{0.name}}")
    x.put_names(root / "obj.names")
    settings = "classes = 3\nTrain = data/Train.txt\nValidation = data/Validation.txt\nnames = data/obj.names\n"
    x.put(root / "obj.data", settings + "backup = backup/\n")
    return {split: same_names(some) for split, some in TWO.items()}


@export
def cvat_ultralytics(root):
    x.put_yolo(root / "labels/train", root / "images/train", ALL)
    x.put_list(root / "train.txt", ALL, "data/images/train/{0.name}")
    x.put(root / "data.yaml", NAMES_YAML + "path: .\ntrain: train.txt\n")
    return ALL


@export
def roboflow_coco(root):
    for name, some in splits("train", "valid", "test"):
        labels = x.coco(some, classes=("animals", *CLASSES), first_id=0)
        for category in labels["categories"]:
            category["supercategory"] = "animals" if category["id"] else "none"
        x.put_images(root / name, some)
        x.put(root / name / "_annotations.coco.json", labels)
    x.put(root / "README.roboflow.txt", "Pets - v1\n")
    return THREE


@export
def roboflow_voc(root):
    for name, some in splits("train", "valid", "test"):
        x.put_voc(root / name, root / name, some)
    return THREE


@export
def roboflow_ultralytics(root):
    for name, some in splits("train", "valid", "test"):
        x.put_yolo(root / name / "labels", root / name / "images", some)
    settings = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 3\n"
    x.put(root / "data.yaml", f"{settings}names: {list(CLASSES)}\n\nroboflow:\n  version: 1\n")
    return THREE


@export
def roboflow_ultralytics_without_the_splits_that_it_declares(root):
    x.put_yolo(root / "train/labels", root / "train/images", ALL)
    x.put(root / "data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + NAMES_YAML)
    return ALL


@export
def roboflow_darknet(root):
    for name, some in splits("train", "valid", "test"):
        x.put_yolo(root / name, root / name, some)
        x.put_names(root / name / "_darknet.labels")
    return THREE


@export
def roboflow_keras(root):
    for name, some in splits("train", "valid", "test"):
        x.put_images(root / name, some)
        x.put(root / name / "_annotations.txt", x.image_lines(some))
        x.put_names(root / name / "_classes.txt")
    return THREE


@export
def keras_lists_from_another_machine(root):
    spaced = {split: [scene.named(f"my photo {scene.name}") for scene in some] for split, some in TWO.items()}
    for split, some in spaced.items():
        x.put_images(root / "pictures", some)
        x.put(root / f"2007_{split}.txt", x.image_lines(some, "C:\\Users\\Jo Doe\\pictures\\"))
    x.put_names(root / "model_data/my_classes.txt")
    return spaced


@export
def label_studio_coco(root):
    home = root / "project-3-at-2024-05-01-test"
    x.put_coco(home / "result.json", home / "images", ALL, first_id=0, prefix="../../label-studio/media/upload/3/")
    return ALL


@export
def label_studio_coco_from_local_storage(root):
    spaced = [scene.named(f"käfer {scene.name}") for scene in ALL]
    x.put_images(root / "images", spaced)
    x.put(root / "result.json", x.coco(ALL, first_id=0, prefix="/data/local-files/?d=home%2Fk%C3%A4fer%20"))
    return spaced


@export
def label_studio_yolo(root):
    x.put_yolo(root / "labels", root / "images", ALL)
    x.put_names(root / "classes.txt")
    x.put(root / "notes.json", {"categories": x.coco(ALL, first_id=0)["categories"], "info": {"year": 2024}})
    return ALL


@export
def vott(root):
    home = root / "test-project-PascalVOC-export"
    encoded = {split: [scene.named(f"my%20{scene.name}") for scene in some] for split, some in TWO.items()}
    for split, some in encoded.items():
        x.put_voc(home / "Annotations", home / "JPEGImages", some)
        for name in CLASSES:
            lines = [f"{scene.name} {1 if name in dict(o[:2] for o in scene.objects) else -1}" for scene in some]
            x.put(home / f"ImageSets/Main/{name}_{split}.txt", "\r\n".join(lines))
    x.put(home / "pascal_label_map.pbtxt", "item {\n id: 1\n name: 'cat'\n}\n")
    return encoded


@export
def fiftyone_coco(root):
    for name, some in splits("train", "validation", "test"):
        x.put_coco(root / name / "labels.json", root / name / "data", same_names(some), first_id=0)
    x.put(root / "info.json", {"name": "pets", "classes": list(CLASSES)})
    return {split: same_names(some) for split, some in THREE.items()}


@export
def fiftyone_voc(root):
    x.put_voc(root / "labels", root / "data", ALL)
    return ALL


@export
def fiftyone_darknet(root):
    x.put_yolo(root / "data", root / "data", ALL)
    x.put_list(root / "images.txt", ALL, "data/{0.name}")
    x.put_names(root / "obj.names")
    return ALL


@export
def fiftyone_ultralytics_with_its_default_split(root):
    x.put_yolo(root / "labels/val", root / "images/val", ALL)
    x.put(root / "dataset.yaml", NAMES_YAML + "path: /home/someone/export\nval: ./images/val/\n")
    return ALL


@export
def ultralytics(root):
    for name, some in splits("train", "val"):
        x.put_yolo(root / "labels" / name, root / "images" / name, same_names(some))
        x.put(root / "labels" / f"{name}.cache", b"\x93NUMPY")
    x.put(root / "pets.yaml", "path: ../datasets/pets\ntrain: images/train # 5\nval: images/val\ntest:\n" + NAMES_YAML)
    return {split: same_names(some) for split, some in TWO.items()}


@export
def ultralytics_with_folders_that_only_the_yaml_explains(root):
    for name, some in (("monday", TRAIN[:2]), ("tuesday", TRAIN[2:]), ("friday", VAL)):
        x.put_yolo(root / "datasets/pets/labels" / name, root / "datasets/pets/images" / name, some)
    settings = "path: ../datasets/pets\ntrain: [images/monday, images/tuesday]\nval: D:\\pets\\images\\friday\n"
    x.put(root / "cfg/data.yaml", settings + NAMES_YAML)
    return TWO


@export
def ultralytics_autosplit(root):
    x.put_yolo(root / "labels", root / "images", ALL)
    for name, some in splits("train", "val"):
        x.put_list(root / f"autosplit_{name}.txt", some, "./images/{0.name}")
    x.put_names(root / "classes.txt")
    return TWO


@export
def darknet(root):
    x.put_yolo(root / "data/obj", root / "data/obj", ALL)
    x.put_list(root / "data/train.txt", TRAIN, "/content/darknet/data/obj/{0.name}")
    x.put_list(root / "data/test.txt", VAL, "/content/darknet/data/obj/{0.name}")
    x.put(root / "data/obj.data", "classes=3\ntrain=data/train.txt\nvalid=data/test.txt\nnames=data/pets.names\n")
    x.put_names(root / "data/pets.names")
    x.put_names(root / "data/coco.names", ("person", "bicycle", "car"))
    return TWO


@export
def split_folders_beside_their_label_folders(root):
    for name, some in splits("train", "val"):
        x.put_voc(root / f"{name}_annotations", root / f"{name}_images", same_names(some))
    return {split: same_names(some) for split, some in TWO.items()}


@export
def one_folder_of_images_for_all_splits(root):
    for name, some in splits("train", "val"):
        x.put_coco(root / f"pets_{name}.json", root / "images", some)
    x.put(root / "pets.json", x.coco(ALL))
    return TWO


@export
def german_folders(root):
    for name, some in splits("TRAINING", "Validierung"):
        x.put_voc(root / name / "Beschriftungen", root / name / "Bilder", some)
    return TWO


@export
def chinese_folders(root):
    for name, some in splits("训练集", "验证集", "测试集"):
        x.put_voc(root / "标注" / name, root / "图片" / name, some)
    return THREE


@export
def folders_in_a_language_that_we_do_not_know(root):
    for day, some in splits("maanantai", "tiistai"):
        x.put_voc(root / "merkinnät" / day, root / "kuvat" / day, same_names(some))
    return same_names(TRAIN) + same_names(VAL)


@pytest.mark.parametrize("below", [".", "Downloads/export (1)/my data"])
@pytest.mark.parametrize("write", EXPORTS)
def test_export_is_read_from_its_folder_alone(write, below, tmp_path):
    truth = write(tmp_path / below)
    dataset = x.audit(tmp_path)
    if isinstance(truth, dict):
        read = {split: x.contents(catalog) for split, catalog in dataset.splits.items()}
        assert read == {split: x.expected(some) for split, some in truth.items()}
    else:
        assert list(dataset.splits) == ["train", "val"]
        assert x.contents(*dataset.splits.values()) == x.expected(truth)
    assert sorted(dataset.classes) == list(CLASSES)
    assert {finding.kind for finding in dataset.findings.items} <= {Kind.RARE_CLASS, Kind.ABSENT_CLASS}


@pytest.mark.parametrize("write", EXPORTS)
def test_no_other_image_stands_in_for_a_missing_one(write, tmp_path):
    write(tmp_path)
    x.load(tmp_path).splits["train"].path(0).unlink()
    assert len(x.found(x.audit(tmp_path), Kind.MISSING_IMAGE)) == 1
