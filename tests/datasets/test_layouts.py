"""Choosing splits and their images: by the layout, by name and by path."""

import json
import os
import shutil

import pytest

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.findings import Kind
from frcnn.errors import UserError
from frcnn.runs.outputs import OutputFolder
from tests.datasets import exports as x
from tests.datasets import test_tool_exports as tools
from tests.datasets.exports import ALL, TEST, TRAIN, VAL


def train_and_val(root, **settings):
    return [x.contents(catalog) for catalog in x.load(root, **settings).splits.values()]


BOTH = [x.expected(TRAIN), x.expected(VAL)]


@pytest.mark.parametrize(
    ("write", "train", "val"),
    [
        (tools.official_coco, "annotations/instances_train2017.json", "annotations/instances_val2017.json"),
        (tools.official_coco, "train2017", "val2017"),
        (tools.official_voc, "VOCdevkit/VOC2007/ImageSets/Main/train.txt", "VOCdevkit/VOC2007/ImageSets/Main/val.txt"),
        (tools.official_voc, "VOCdevkit/VOC2007", "VOCdevkit/VOC2007/ImageSets/Main/cat_val.txt"),
        (tools.roboflow_coco, "train", "valid/_annotations.coco.json"),
        (tools.roboflow_voc, "train", "valid"),
        (tools.roboflow_ultralytics, "train/images", "valid/labels"),
        (tools.roboflow_ultralytics, "train", "valid"),
        (tools.roboflow_keras, "train/_annotations.txt", "valid"),
        (tools.darknet, "data/train.txt", "data/test.txt"),
        (tools.chinese_folders, "标注/训练集", "图片/验证集"),
    ],
)
def test_splits_are_named_by_path_with_or_without_a_root(write, train, val, tmp_path, monkeypatch):
    root = tmp_path / "data set"
    write(root)
    assert train_and_val(root, train=train, val=val) == BOTH
    assert train_and_val(None, train=str(root / train), val=str(root / val)) == BOTH
    monkeypatch.chdir(tmp_path)
    assert train_and_val("data set", train=f"data set/{train}", val=f"data set/{val}") == BOTH


def test_splits_are_named_and_joined_by_name(tmp_path):
    tools.official_voc(tmp_path)
    assert train_and_val(tmp_path, train="trainval", val="VOC2007/test") == [x.expected(ALL), x.expected(TEST)]
    assert train_and_val(tmp_path, train=["train", "validation"], val="test") == [x.expected(ALL), x.expected(TEST)]
    with pytest.raises(UserError, match=r"data.val: there is no file or folder minival.*test, train, trainval, val"):
        x.load(tmp_path, val="minival")


def test_coco_2014_with_the_minival_splits(tmp_path):
    def official(folder, some):
        return [scene.named(f"COCO_{folder}_{scene.name}") for scene in some]

    train, rest, mini = official("train2014", TRAIN), official("val2014", TEST), official("val2014", VAL)
    files = {"train": train, "val": rest + mini, "valminusminival": rest, "minival": mini, "trainval35k": train + rest}
    for name, some in files.items():
        x.put(tmp_path / f"annotations/instances_{name}2014.json", x.coco(some))
    x.put_images(tmp_path / "images/train2014", train)
    x.put_images(tmp_path / "images/val2014", rest + mini)
    assert train_and_val(tmp_path) == [x.expected(train), x.expected(rest + mini)]
    for names in (["train2014", "valminusminival"], "trainval35k2014"):
        assert train_and_val(tmp_path, train=names, val="minival") == [x.expected(train + rest), x.expected(mini)]


def test_joined_files_get_distinct_image_ids(tmp_path):
    tools.official_coco(tmp_path)
    dataset = x.load(tmp_path, train=["train", "val"], val="val")
    assert dataset.splits["train"].image_ids.tolist() == list(range(1, 9))
    assert "numbered from 1" in dataset.describe()


def test_val_is_never_the_test_split_nor_what_is_trained_on(tmp_path):
    tools.roboflow_voc(tmp_path)
    assert x.everything(tmp_path, train=["train", "valid"]) == x.expected(ALL)
    shutil.rmtree(tmp_path / "valid")
    assert x.everything(tmp_path) == x.expected(TRAIN)
    shutil.rmtree(tmp_path / "train")
    with pytest.raises(UserError, match=r"(?s)no train split.*has: test.*data\.train"):
        x.load(tmp_path)


def test_a_lone_val_split_is_scored_whole_unless_it_was_trained_on(tmp_path):
    tools.fiftyone_ultralytics_with_its_default_split(tmp_path)
    config = {"root": str(tmp_path)}
    assert x.contents(open_dataset(config, splits=("val",)).splits["val"]) == x.expected(ALL)
    held_out = x.contents(open_dataset(config).splits["val"])
    assert x.contents(open_dataset(config, splits=("val",), as_trained=True).splits["val"]) == held_out


@pytest.mark.parametrize(
    ("first", "second"),
    [(tools.roboflow_coco, tools.roboflow_coco), (tools.roboflow_voc, tools.labelimg_voc), (tools.darknet, tools.vott)],
)
def test_two_datasets_are_listed_with_the_key_for_each(first, second, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first(tmp_path / "old")
    second(tmp_path / "new")
    with pytest.raises(UserError, match=r"(?s)2 datasets.*data\.root=new") as refusal:
        x.load(tmp_path)
    assert "data.root=old" in str(refusal.value)


def test_two_formats_in_one_folder_are_chosen_by_format(tmp_path):
    tools.labelimg_voc(tmp_path)
    x.put_yolo(tmp_path, tmp_path, TRAIN)
    with pytest.raises(UserError, match=r"(?s)data\.format=voc.*data\.format=yolo"):
        x.load(tmp_path)
    assert x.everything(tmp_path, format="voc") == x.expected(ALL)


def test_folders_that_belong_together_are_joined_on_request(tmp_path):
    for name, some in (("cats", TRAIN), ("dogs", VAL)):
        x.put_voc(tmp_path / name, tmp_path / name, some)
    with pytest.raises(UserError, match=r"data\.train=\[cats,dogs\]"):
        x.load(tmp_path)
    assert x.everything(tmp_path, train=["cats", "dogs"]) == x.everything(tmp_path, train=".") == x.expected(ALL)


def test_two_years_of_coco_need_a_choice(tmp_path):
    tools.official_coco(tmp_path)
    x.put_coco(tmp_path / "annotations/instances_train2014.json", tmp_path / "train2014", TEST)
    with pytest.raises(UserError, match=r"(?s)2 candidates for train.*train2014.*train2017"):
        x.load(tmp_path)
    assert train_and_val(tmp_path, train="train2017") == BOTH


def test_images_elsewhere_are_named(tmp_path):
    x.put_coco(tmp_path / "one/labels.json", tmp_path / "two/shots", ALL)
    with pytest.raises(UserError, match=r"(?s)Missing images: 8.*data\.images"):
        x.load(tmp_path / "one")
    assert x.everything(tmp_path / "one", images=str(tmp_path / "two/shots")) == x.expected(ALL)


def test_our_own_predictions_count_only_when_named(tmp_path):
    tools.roboflow_voc(tmp_path)
    x.put_voc(tmp_path / "drafts/Annotations", tmp_path / "drafts/JPEGImages", x.scenes("d", 2))
    x.put(tmp_path / "drafts/predictions.jsonl", "")
    x.put(tmp_path / "valid/detections.json", [])
    x.put(tmp_path / "train_log.txt", "第一轮训练完成", "gbk")
    assert train_and_val(tmp_path) == BOTH
    assert train_and_val(tmp_path, train=["train", "drafts"]) == [x.expected(TRAIN + x.scenes("d", 2)), BOTH[1]]


def test_a_prediction_written_into_a_split_does_not_hide_it(tmp_path):
    tools.roboflow_voc(tmp_path)
    x.put(tmp_path / "valid/predictions.jsonl", "")
    x.put_images(tmp_path / "valid/drawn", VAL)
    assert train_and_val(tmp_path) == BOTH
    assert not x.found(x.audit(tmp_path), Kind.DUPLICATE_IMAGE)


def test_linked_folders_are_followed_once(tmp_path):
    x.put_voc(tmp_path / "root/annotations", tmp_path / "disk", ALL)
    (tmp_path / "root/images").symlink_to(tmp_path / "disk")
    (tmp_path / "root/loop").symlink_to(tmp_path / "root")
    assert x.everything(tmp_path / "root") == x.expected(ALL)


def test_splits_that_link_to_one_image_folder(tmp_path):
    for name, some in (("train2017", TRAIN), ("val2017", VAL)):
        x.put_coco(tmp_path / f"root/annotations/instances_{name}.json", tmp_path / "disk", some)
        (tmp_path / "root" / name).symlink_to(tmp_path / "disk")
    assert train_and_val(tmp_path / "root") == BOTH


def test_another_splits_images_do_not_stand_in_for_a_missing_folder(tmp_path):
    for name, some in (("train", TRAIN), ("valid", VAL)):
        labels = x.coco(tools.same_names(some))
        labels["images"] = [{"id": each["id"], "file_name": each["file_name"]} for each in labels["images"]]
        x.put(tmp_path / name / "labels.json", labels)
    x.put_images(tmp_path / "train", tools.same_names(TRAIN))
    with pytest.raises(UserError, match="Are its own missing"):
        x.load(tmp_path)


def test_namesakes_that_fit_equally_are_refused(tmp_path):
    x.put_coco(tmp_path / "labels.json", tmp_path / "colour", ALL)
    x.put_images(tmp_path / "infrared", ALL)
    with pytest.raises(UserError, match=r"colour.a0\.jpg and infrared.a0\.jpg fit equally well"):
        x.load(tmp_path)
    assert x.everything(tmp_path, images="infrared") == x.expected(ALL)


def test_flattened_namesakes_are_not_given_one_file(tmp_path):
    x.put_images(tmp_path, ALL)
    x.put(tmp_path / "labels.json", x.coco([*ALL[1:], ALL[0].named("x/a0.jpg"), ALL[0].named("y/a0.jpg")]))
    with pytest.raises(UserError, match="several different names"):
        x.load(tmp_path)


def test_frames_of_many_videos_keep_to_their_folders(tmp_path):
    frames = [each.named(f"video {n // 2}/colour/{n % 2}.jpg") for n, each in enumerate(x.scenes("f", 24))]
    x.put_coco(tmp_path / "coco/labels.json", tmp_path / "coco/images", frames, prefix="D:\\clips\\")
    x.put_voc(tmp_path / "voc/Annotations", tmp_path / "voc/JPEGImages", frames)
    assert x.everything(tmp_path / "coco") == x.everything(tmp_path / "voc") == x.expected(frames)


def test_a_val_folder_whose_labels_are_lost_is_not_passed_over_in_silence(tmp_path):
    tools.roboflow_keras(tmp_path)
    x.put(tmp_path / "valid/_annotations.txt", "")
    with pytest.raises(UserError, match="val has no usable image"):
        x.load(tmp_path)
    (tmp_path / "valid/_annotations.txt").unlink()
    assert "valid holds images, but no labels" in x.load(tmp_path).describe()


def test_stale_lists_are_ignored_with_a_notice(tmp_path):
    tools.fiftyone_voc(tmp_path)
    x.put_list(tmp_path / "ImageSets/Main/train.txt", TEST)
    x.put(tmp_path / "ImageSets/Main/val.txt", "")
    dataset = x.load(tmp_path)
    assert x.contents(*dataset.splits.values()) == x.expected(ALL)
    assert "train.txt matches no labelled file" in dataset.describe()


def test_what_lists_and_files_do_not_share_is_reported(tmp_path):
    x.put_voc(tmp_path / "Annotations", tmp_path / "JPEGImages", ALL)
    x.put_images(tmp_path / "JPEGImages", TEST)
    x.put_list(tmp_path / "ImageSets/Main/train.txt", [*TRAIN[1:], TEST[0]])
    x.put_list(tmp_path / "ImageSets/Main/val.txt", [*VAL, VAL[0].named("gone.jpg")])
    dataset = x.audit(tmp_path)
    assert x.found(dataset, Kind.UNLISTED_IMAGE) == ["a0.xml"]
    assert x.found(dataset, Kind.STALE_LIST_ENTRY) == ["gone"]
    assert x.found(dataset, Kind.NO_LABEL_FILE) == ["c0.jpg"]
    assert x.found(dataset, Kind.UNLABELLED_IMAGE) == ["c1.jpg"]


def test_with_only_a_val_list_the_rest_is_trained_on(tmp_path):
    tools.fiftyone_voc(tmp_path)
    x.put_list(tmp_path / "val.txt", VAL)
    assert train_and_val(tmp_path) == BOTH


def test_names_that_end_in_a_number_are_not_taken_for_marks(tmp_path):
    train, val = ([scene.named(f"{scene.stem} 1.jpg") for scene in some] for some in (TRAIN, VAL))
    x.put_voc(tmp_path / "Annotations", tmp_path / "JPEGImages", train + val)
    x.put_list(tmp_path / "ImageSets/Main/train.txt", train)
    x.put_list(tmp_path / "ImageSets/Main/val.txt", val)
    assert train_and_val(tmp_path) == [x.expected(train), x.expected(val)]


def test_lists_by_class_that_disagree_leak_nothing(tmp_path):
    x.put_voc(tmp_path / "Annotations", tmp_path / "JPEGImages", ALL)
    main = tmp_path / "ImageSets/Main"
    x.put_list(main / "cat_train.txt", TRAIN, "{0.name} 1")
    x.put_list(main / "cat_val.txt", VAL, "{0.name} 1")
    x.put_list(main / "dog_train.txt", VAL, "{0.name} -1")
    x.put_list(main / "dog_val.txt", TRAIN, "{0.name} -1")
    assert train_and_val(tmp_path) == BOTH


def test_yolo_images_without_labels_are_backgrounds(tmp_path):
    tools.roboflow_ultralytics(tmp_path)
    empty = [scene._replace(objects=()) for scene in x.scenes("sky", 2)]
    x.put_images(tmp_path / "train/images", empty)
    x.put(tmp_path / "train/labels/sky0.txt", "")
    assert train_and_val(tmp_path) == [x.expected(TRAIN + empty), x.expected(VAL)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a0-asset.json", {"asset": {"name": "a0.jpg"}, "regions": []}, "VoTT's own JSON"),
        ("annotations.xml", "<annotations><version>1.1</version><track/></annotations>", "CVAT for images"),
        ("boxes.csv", "picture,thing,a,b,c,d", r"boxes\.csv starts with 'picture.*needs a header"),
        ("boxes.csv", x.LFS_POINTER, "git lfs pull"),
        ("labels/a0.txt", x.LFS_POINTER, "git lfs pull"),
        ("annotations/a0.xml", "<oops", r"a0\.xml: malformed XML"),
        ("labels/a0.txt", "684,8,273,116,0,0,0,0", r"a0\.txt starts with '684,8,273.*fits none"),
        ("labels/a0.txt", "Apple 10.2 20 30 40", "fits none"),
        ("a0.txt", "10 20 30 40 1", "fits none"),
        ("export.zip", "PK", "Unpack"),
        ("pets.json", "{oops", r"pets\.json: malformed JSON at line 1, column 2"),
        ("readme.md", "", "holds no COCO, VOC or YOLO labels"),
    ],
)
def test_a_folder_without_labels_is_explained(name, content, message, tmp_path):
    x.put_images(tmp_path, TRAIN)
    x.put(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        x.load(tmp_path)


def test_a_root_that_is_no_folder_never_becomes_the_demo(tmp_path):
    with pytest.raises(UserError, match=r"data\.root: the folder .*nowhere does not exist"):
        x.load(tmp_path / "nowhere")
    with pytest.raises(UserError, match="is a file, not a folder"):
        x.load(x.put(tmp_path / "data.yaml", ""))
    with pytest.raises(UserError, match=r"data\.root"):
        open_dataset({"root": ""})


@pytest.mark.parametrize("prefix", ["ab12cd34-", "0f3a9c1e__"])
def test_label_studios_upload_prefix_is_seen_through(prefix, tmp_path):
    pictures = [scene.named(f"my photo ({scene.stem}).jpg") for scene in ALL]
    uploaded = [scene.named(f"{prefix}my_photo_{scene.name}") for scene in ALL]
    x.put_images(tmp_path / "images", pictures)
    x.put(tmp_path / "result.json", x.coco(uploaded, prefix="images/"))
    x.put_names(tmp_path / "classes.txt")
    for scene in uploaded:
        x.put(tmp_path / f"labels/{scene.stem}.txt", x.yolo(scene))
    assert x.everything(tmp_path, format="coco") == x.everything(tmp_path, format="yolo") == x.expected(pictures)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
@pytest.mark.parametrize("folder", [".", "images"])
def test_a_name_that_exists_as_written_means_that_file(folder, tmp_path):
    names = [" a.jpg", "a.jpg", "x\\b.jpg", "b.jpg", "50%20c.jpg", "50 c.jpg", "D.jpg", "d.jpg"]
    scenes = [scene.named(name) for scene, name in zip(ALL, names, strict=True)]
    x.put_coco(tmp_path / "labels.json", tmp_path / folder, scenes)
    assert x.everything(tmp_path) == x.expected(scenes)


@pytest.mark.parametrize("more", ["more", "../elsewhere"])
@pytest.mark.parametrize("write", [tools.roboflow_voc, tools.roboflow_coco])
def test_naming_one_split_leaves_the_others_as_found(write, more, tmp_path):
    root, extra = tmp_path / "data", x.scenes("m", 3)
    write(root)
    x.put_voc(root / more, root / more, extra)
    assert train_and_val(root, train=["train", more]) == [x.expected(TRAIN + extra), x.expected(VAL)]
    assert train_and_val(root, train=more) == [x.expected(extra), x.expected(VAL)]
    assert train_and_val(root, val=more) == [x.expected(TRAIN), x.expected(extra)]
    assert x.contents(x.audit(root, train=["train", more]).splits["test"]) == x.expected(TEST)


def test_a_neighbouring_datasets_val_is_not_borrowed(tmp_path):
    tools.roboflow_voc(tmp_path / "old")
    x.put_voc(tmp_path / "new", tmp_path / "new", extra := x.scenes("n", 5))
    assert x.everything(tmp_path, train="new") == x.expected(extra)


def blank(prefix, count):
    return [scene._replace(objects=()) for scene in x.scenes(prefix, count)]


@pytest.mark.parametrize(
    ("unlabelled", "count", "is_used"),
    [("auto", 1, True), ("auto", 20, False), ("background", 20, True), ("beside", 20, True), ("skip", 1, False)],
)
def test_unlabelled_images_are_backgrounds_if_few_and_else_named(unlabelled, count, is_used, tmp_path):
    tools.roboflow_ultralytics(tmp_path)
    x.put_images(tmp_path / "train/images", extra := blank("sky", count))
    dataset = x.load(tmp_path, unlabelled=unlabelled)
    assert x.contents(dataset.splits["train"]) == x.expected(TRAIN + extra * is_used)
    assert len(x.found(dataset, Kind.NO_LABEL_FILE if is_used else Kind.SKIPPED_IMAGE)) == count


@pytest.mark.parametrize(
    ("folder", "split"),
    [
        ("images/train/sky/clear", "train"),
        ("images/val/backgrounds", "val"),
        ("images/negatives", "train"),
        ("backgrounds/val", "val"),
        ("images/train/unlabeled", None),
        ("screenshots", None),
    ],
)
def test_a_folder_of_its_own_holds_backgrounds(folder, split, tmp_path):
    for name, some in (("train", TRAIN), ("val", VAL)):
        x.put_yolo(tmp_path / "labels" / name, tmp_path / "images" / name, some)
    x.put_names(tmp_path / "classes.txt")
    x.put_images(tmp_path / folder, extra := blank("sky", 8))
    dataset = x.load(tmp_path)
    assert x.contents(dataset.splits["train"]) == x.expected(TRAIN + extra * (split == "train"))
    assert x.contents(dataset.splits["val"]) == x.expected(VAL + extra * (split == "val"))
    assert len(x.found(dataset, Kind.SKIPPED_IMAGE) + x.found(dataset, Kind.UNLABELLED_IMAGE)) == 8 * (split is None)
    assert x.everything(tmp_path, unlabelled="beside") == x.expected(ALL)


def test_a_batch_that_waits_for_its_labels_is_no_background(tmp_path):
    x.put_yolo(tmp_path / "labels/batch1", tmp_path / "images/batch1", ALL)
    x.put_images(tmp_path / "images/batch2", blank("sky", 8))
    assert len(x.found(x.load(tmp_path), Kind.SKIPPED_IMAGE)) == 8


@pytest.mark.parametrize("declared", ["train.txt", "data.yaml"])
def test_listed_images_are_backgrounds_however_many(declared, tmp_path):
    x.put_yolo(tmp_path / "labels", tmp_path / "images", ALL)
    x.put_images(tmp_path / "sky", extra := blank("#sky", 8))
    x.put_list(tmp_path / "train.txt", ALL + extra, "{0.name}")
    x.put(tmp_path / "data.yaml", f"names: {list(x.CLASSES)}\n" + "train: [images, sky]" * (declared == "data.yaml"))
    assert x.everything(tmp_path) == x.expected(ALL + extra)
    assert len(x.found(x.load(tmp_path, unlabelled="skip"), Kind.SKIPPED_IMAGE)) == 8


def test_other_formats_name_their_unlabelled_images_and_take_them_on_request(tmp_path):
    tools.roboflow_voc(tmp_path / "voc")
    tools.roboflow_coco(tmp_path / "coco")
    for name in ("voc", "coco"):
        x.put_images(tmp_path / name / "train", extra := blank("sky", 1))
        assert "sky0.jpg" in x.load(tmp_path / name).describe()
        assert x.everything(tmp_path / name) == x.expected(ALL)
        assert x.everything(tmp_path / name, unlabelled="background") == x.expected(ALL + extra)


@pytest.mark.parametrize("by_name", [False, True])
def test_backgrounds_of_a_shared_folder_go_to_train_and_are_no_other_files_images(by_name, tmp_path):
    for split, some in (("train", TRAIN), ("val", VAL), ("test", TEST)):
        x.put_coco(tmp_path / f"{split}.json", tmp_path / "images", some)
    x.put_images(tmp_path / "images", beside := blank("sky", 2))
    x.put_images(tmp_path / "images/negatives", apart := blank("sea", 1))
    named = {split: str(tmp_path / f"{split}.json") for split in ("train", "val") if by_name}
    dataset = x.load(None if by_name else tmp_path, unlabelled="background", **named)
    assert x.contents(dataset.splits["train"]) == x.expected(TRAIN + beside + apart)
    assert x.contents(dataset.splits["val"]) == x.expected(VAL)
    assert dataset.splits["train"].image_ids.tolist() == list(range(1, 9))
    assert x.found(dataset, Kind.NO_LABEL_FILE) == ["sea0.jpg", "sky0.jpg", "sky1.jpg"]


def test_label_folders_that_share_their_images_give_the_backgrounds_to_train(tmp_path):
    x.put_voc(tmp_path / "labels/train", tmp_path / "images", TRAIN)
    x.put_voc(tmp_path / "labels/val", tmp_path / "images", VAL)
    x.put_images(tmp_path / "images", extra := blank("sky", 2))
    assert train_and_val(tmp_path, unlabelled="background") == [x.expected(TRAIN + extra), x.expected(VAL)]


def test_an_image_in_none_of_a_tables_splits_is_no_background(tmp_path):
    x.put_images(tmp_path, ALL + TEST + (extra := blank("sky", 1)))
    rows = [
        ",".join(map(str, (scene.name, *box, split)))
        for split, some in (("train", TRAIN), ("val", VAL), ("", TEST))
        for scene in some
        for box in scene.objects
    ]
    x.put(tmp_path / "labels.csv", "\n".join(["filename,class,xmin,ymin,xmax,ymax,split", *rows]))
    assert train_and_val(tmp_path, unlabelled="background") == [x.expected(TRAIN + extra), x.expected(VAL)]


@pytest.mark.parametrize(
    ("file", "content", "kind"),
    [
        ("c0.xml", x.voc(TEST[0]), Kind.UNLABELLED_IMAGE),
        (
            "c0.json",
            {"imagePath": "c0.jpg", "shapes": [{"label": "cat", "points": [[1, 1], [9, 9]]}]},
            Kind.SKIPPED_IMAGE,
        ),
    ],
    ids=["voc", "labelme"],
)
def test_an_image_that_is_labelled_in_another_format_is_named_and_no_background(file, content, kind, tmp_path):
    x.put_yolo(tmp_path, tmp_path, ALL)
    x.put_names(tmp_path / "classes.txt")
    x.put_images(tmp_path, TEST[:1])
    x.put(tmp_path / file, content)
    assert x.everything(tmp_path, format="yolo") == x.expected(ALL)
    assert x.found(x.load(tmp_path, format="yolo"), kind) == ["c0.jpg"]


@pytest.mark.parametrize("labels", [".", "Annotations"])
def test_a_dataset_inside_another_is_read_once(labels, tmp_path):
    x.put_voc(tmp_path / labels, tmp_path, TRAIN)
    x.put_voc(tmp_path / "more/images", tmp_path / "more/images", VAL)
    assert x.everything(tmp_path, train=".") == x.expected(TRAIN)
    assert "Not used: more/images" in x.load(tmp_path, train=".").describe()
    assert x.everything(tmp_path, train=[".", "more/images", "more"]) == x.expected(ALL)


def test_overlapping_lists_give_each_image_once(tmp_path):
    tools.official_voc(tmp_path)
    assert train_and_val(tmp_path, train=["train", "trainval"], val="test")[0] == x.expected(ALL)


def test_a_named_val_list_is_not_trained_on(tmp_path):
    x.put_voc(tmp_path / "data", tmp_path / "data", ALL)
    x.put_list(tmp_path / "chosen.txt", VAL, "data/{0.name}")
    assert train_and_val(tmp_path / "data", val=str(tmp_path / "chosen.txt")) == BOTH


def test_a_named_test_list_is_neither_trained_on_nor_held_out(tmp_path):
    x.put_voc(tmp_path / "data", tmp_path / "data", ALL + TEST)
    x.put_list(tmp_path / "chosen.txt", TEST, "data/{0.name}")
    splits = x.load(tmp_path / "data", test=str(tmp_path / "chosen.txt")).splits
    names = sorted(catalog.path(row).name for catalog in splits.values() for row in range(len(catalog)))
    assert names == sorted(scene.name for scene in ALL)


@pytest.mark.parametrize("out", [".", "train", "train/images", "runs/folds/0a1b"])
def test_what_a_ledger_lists_is_no_data_unless_it_is_named(out, tmp_path):
    tools.roboflow_ultralytics(tmp_path)
    folder, drafts = OutputFolder(tmp_path / out), x.scenes("d", 3)
    folder.write(folder.path / "1.train.json", json.dumps(x.coco(TRAIN)).encode())
    for scene in drafts:
        folder.write(folder.path / "voc" / scene.name, x.jpeg(scene))
        folder.write(folder.path / "voc" / f"{scene.stem}.xml", x.voc(scene).encode())
    x.put(tmp_path / "runs/first/config.yaml", "")
    x.put_images(tmp_path / "runs/first/checkpoints", drafts)
    assert train_and_val(tmp_path) == BOTH
    assert not x.found(x.audit(tmp_path), Kind.UNLABELLED_IMAGE)
    assert x.everything(folder.path / "voc") == x.expected(drafts)
    assert train_and_val(tmp_path, val=f"{out}/voc")[1] == x.expected(drafts)


def test_a_folder_that_is_too_deep_is_named(tmp_path):
    x.put_voc(tmp_path, tmp_path, ALL)
    x.put_images(tmp_path.joinpath(*"abcdefghijklm"), TEST)
    assert "more than 12 folders down" in x.load(tmp_path).describe()
