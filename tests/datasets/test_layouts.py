"""Choosing splits: by the layout, by name, by path, and by holding out."""

import os
import shutil

import pytest

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.findings import Kind
from frcnn.errors import UserError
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


class TestHoldOut:
    @staticmethod
    def held(root, **settings):
        return set(x.load(root, **settings).splits["val"].names())

    def test_it_is_stable_as_the_dataset_grows_and_moves(self, tmp_path):
        many = x.scenes("p", 100)
        x.put_voc(tmp_path / "small", tmp_path / "small", many[:60])
        x.put_coco(tmp_path / "large/labels.json", tmp_path / "large/images", many[::-1])
        large = self.held(tmp_path / "large")
        assert 10 <= len(large) <= 30
        assert self.held(tmp_path / "small") == large & {scene.name for scene in many[:60]}
        assert large < self.held(tmp_path / "large", val_fraction=0.5)

    def test_copies_stay_on_one_side(self, tmp_path):
        originals = x.scenes("p", 30)
        copies = [scene.named(f"copy of {scene.name}") for scene in originals]
        larger = [x.Scene(f"large {each.stem}.png", each.width * 2, each.height * 2, ()) for each in originals]
        x.put_voc(tmp_path, tmp_path, originals + copies + larger)
        for scene, large in zip(originals, larger, strict=True):
            x.picture(scene).resize((large.width, large.height)).save(tmp_path / large.name)
        numbers = [name.split()[-1].partition(".")[0] for name in self.held(tmp_path)]
        assert 0 < len(numbers) == 3 * len(set(numbers)) < 45

    def test_augmented_versions_stay_on_one_side(self, tmp_path):
        versions = [each.named(f"p{n // 3}_jpg.rf.{n:032x}.jpg") for n, each in enumerate(x.scenes("p", 60))]
        x.put_voc(tmp_path, tmp_path, versions)
        sources = [name.partition("_")[0] for name in self.held(tmp_path)]
        assert 0 < len(sources) == 3 * len(set(sources))

    def test_images_that_all_have_one_name_are_told_apart_by_folder(self, tmp_path):
        cases = [scene.named(f"{scene.stem}/image.jpg") for scene in x.scenes("case", 40)]
        x.put_coco(tmp_path / "labels.json", tmp_path, cases)
        assert 3 <= len(self.held(tmp_path)) <= 15

    def test_two_images_are_enough_and_one_is_explained(self, tmp_path):
        x.put_voc(tmp_path, tmp_path, TRAIN[:1])
        with pytest.raises(UserError, match="val has no usable image"):
            x.load(tmp_path)
        x.put_voc(tmp_path, tmp_path, TRAIN[:2])
        assert [len(catalog) for catalog in x.load(tmp_path).splits.values()] == [1, 1]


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
