"""data.root as a list of rounds."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from frcnn.datasets.dataset import audit_dataset, open_dataset
from frcnn.datasets.findings import Kind
from frcnn.errors import UserError
from tests.datasets import exports as x

FIRST, SECOND, THIRD = x.scenes("p", 15), x.scenes("q", 15), x.scenes("r", 10)
BIRD = (("bird", 5, 6, 40, 41),)


def put_round(folder, some):
    x.put_voc(folder, folder, some)
    return folder


def load(*roots, splits=("train", "val"), **settings):
    return open_dataset({"root": list(map(str, roots)), **settings}, splits=splits)


def stems(catalog):
    return {Path(file).stem for file in catalog.files()}


def scene_of(file):
    return next(scene for scene in FIRST if scene.name == Path(file).name)


def put_version(folder, name, original, change=None):
    """Another file of the picture, with the one label BIRD."""
    content = x.jpeg(original)
    image = Image.open(io.BytesIO(content))
    if change:
        image, buffer = change(image), io.BytesIO()
        image.save(buffer, "JPEG", quality=85)
        content = buffer.getvalue()
    x.put(folder / f"{name}.jpg", content)
    x.put(folder / f"{name}.xml", x.voc(x.Scene(f"{name}.jpg", *image.size, BIRD)))


def darkened(image):
    return ImageEnhance.Brightness(image).enhance(0.7)


@pytest.fixture
def first(tmp_path):
    return put_round(tmp_path / "round1", FIRST)


@pytest.fixture
def second(tmp_path):
    return put_round(tmp_path / "round2", SECOND)


def test_formats_mix_and_classes_are_matched_by_name(first, tmp_path):
    yolo, coco, birds = tmp_path / "yolo", tmp_path / "coco", [scene._replace(objects=BIRD) for scene in x.TEST]
    x.put_yolo(yolo / "labels", yolo / "images", SECOND, classes=x.CLASSES[::-1])
    x.put_names(yolo / "classes.txt", x.CLASSES[::-1])
    x.put_coco(coco / "labels.json", coco, birds, classes=("bird",))
    dataset = load(first, yolo, coco)
    assert x.contents(*dataset.splits.values()) == x.expected(FIRST + SECOND + birds)
    assert len(set(dataset.splits["val"].class_ids)) == 4
    assert "coco is the first round with bird." in dataset.describe()


def test_images_keep_their_sides_and_ids_as_rounds_are_added(first, second, tmp_path):
    roots = [first, second, put_round(tmp_path / "round3", THIRD)]
    datasets = [x.load(first), *(load(*roots[:count]) for count in (1, 2, 3))]
    for split in ("train", "val"):
        sides = [list(zip(each.splits[split].files(), each.splits[split].image_ids, strict=True)) for each in datasets]
        assert [sides[-1][: len(side)] for side in sides] == sides
        assert len(sides[1]) < len(sides[2]) < len(sides[3])
    assert load(*roots, splits=("val",)).splits["val"].files() == datasets[-1].splits["val"].files()


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    "change", [None, Image.Image.copy, lambda image: image.resize(np.multiply(image.size, 2).tolist())]
)
def test_the_later_labels_win_and_the_image_keeps_its_side(first, second, split, change):
    originals = x.load(first).splits[split].files()[:3]
    for number, file in enumerate(originals):
        put_version(second, f"again{number}", scene_of(file), change)
    dataset = load(first, second)
    again = [boxes for stem, _, _, boxes in x.contents(dataset.splits[split]) if stem.startswith("again")]
    assert again == [list(BIRD)] * len(originals)
    assert sum(map(len, dataset.splits.values())) == len(FIRST + SECOND)
    assert f"round2/again0.jpg: replaces round1/{Path(originals[0]).name} in {split}" in dataset.describe().replace(
        "\\", "/"
    )


@pytest.mark.parametrize("split", ["train", "val"])
def test_near_copies_join_the_side_of_their_scene(first, second, split):
    originals = x.load(first).splits[split].files()
    for number, file in enumerate(originals):
        put_version(second, f"near{number}", scene_of(file), darkened)
    near = {f"near{number}" for number in range(len(originals))}
    assert stems(load(first, second).splits[split]) >= near | {Path(file).stem for file in originals}


def test_frames_of_a_fixed_camera_are_no_copies_at_another_size(tmp_path):
    for name, left, size in (("round1", 20, (512, 512)), ("round2", 300, (400, 400))):
        frame = x.picture(FIRST[0]).resize((512, 512))
        frame.paste("white", (left, 200, left + 16, 216))
        put_version(put_round(tmp_path / name, x.scenes(name, 4)), "frame", FIRST[0], lambda _: frame.resize(size))  # noqa: B023
    assert sum(map(len, load(tmp_path / "round1", tmp_path / "round2").splits.values())) == 10


@pytest.fixture
def with_splits(tmp_path):
    for split, some in (("train", FIRST[:9]), ("valid", FIRST[9:12]), ("test", FIRST[12:])):
        put_round(tmp_path / "export" / split, some)
    return tmp_path / "export"


def test_a_round_with_splits_keeps_them_and_nothing_leaks_into_them(with_splits, second):
    put_version(second, "near_val", FIRST[9], darkened)
    put_version(second, "same_as_test", FIRST[12])
    dataset = load(with_splits, second)
    assert x.contents(dataset.splits["train"]) == x.expected(FIRST[:9] + SECOND)
    assert x.contents(dataset.splits["val"]) == x.expected(FIRST[9:12])
    assert x.found(dataset, Kind.WITHHELD_IMAGE) == ["near_val.jpg"]
    assert stems(load(with_splits, second, splits=("test",)).splits["test"]) == {"same_as_test", "p13", "p14"}


def test_a_later_rounds_splits_add_to_the_hold_out(second, with_splits):
    assert stems(load(second, with_splits).splits["val"]) == stems(x.load(second).splits["val"]) | {"p9", "p10", "p11"}


def test_a_faulty_test_split_does_not_stop_training(with_splits, second):
    x.put(with_splits / "test/p12.jpg", b"")
    assert not load(with_splits, second).errors()
    assert audit_dataset({"root": [with_splits, second]}).errors()


def test_a_named_split_is_looked_for_in_each_round_and_then_outside(with_splits, second, tmp_path):
    outside = put_round(tmp_path / "elsewhere/fixed", THIRD)
    for val, expected in (("test", FIRST[12:]), (str(outside), THIRD), (str(second), SECOND)):
        dataset = load(with_splits, second, val=val)
        assert x.contents(dataset.splits["val"]) == x.expected(expected)
        assert stems(dataset.splits["train"]).isdisjoint(stems(dataset.splits["val"]))
    with pytest.raises(UserError, match="there is no file or folder nowhere"):
        load(with_splits, second, val="nowhere")


def test_a_later_export_of_everything_replaces_the_first(first, tmp_path):
    relabelled = [scene._replace(objects=BIRD) for scene in FIRST]
    everything = put_round(tmp_path / "all", relabelled + SECOND)
    x.put_images(everything, FIRST)
    dataset = load(first, everything)
    assert x.contents(*dataset.splits.values()) == x.expected(relabelled + SECOND)
    for split, earlier in x.load(first).splits.items():
        assert stems(dataset.splits[split]) >= stems(earlier)


def test_a_round_may_have_one_image_or_only_a_test_split(first, with_splits, tmp_path):
    single, tests = put_round(tmp_path / "single", THIRD[:1]), put_round(tmp_path / "tests/test", SECOND).parent
    assert stems(load(first, single, tests).splits["train"]) == stems(x.load(first).splits["train"]) | {"r0"}
    assert stems(load(first, tests, splits=("test",)).splits["test"]) == {scene.stem for scene in SECOND}
    assert len(load(with_splits, tests, splits=("test",), test=str(with_splits / "test")).splits["test"]) == 3


def test_a_clip_that_goes_on_in_a_later_round_stays_on_its_side(tmp_path):
    def clips(frame):
        return [scene.named(f"clip{clip}_frame{frame}.jpg") for clip, scene in enumerate(x.scenes(f"f{frame}", 15))]

    roots = [put_round(tmp_path / f"round{frame}", clips(frame)) for frame in (1, 2)]
    held = {stem.partition("_")[0] for stem in stems(x.load(roots[0]).splits["val"])}
    assert stems(load(*roots).splits["val"]) == {f"{clip}_frame{frame}" for clip in held for frame in (1, 2)}


def test_a_format_chooses_only_in_the_rounds_that_have_it(first, tmp_path):
    second = tmp_path / "round2"
    x.put_yolo(second / "drafts/labels", second / "drafts/images", THIRD)
    x.put_coco(second / "corrected/labels.json", second / "corrected", SECOND)
    with pytest.raises(UserError, match="in the list, in place of round 2"):
        load(first, second)
    assert x.contents(*load(first, second, format="coco").splits.values()) == x.expected(FIRST + SECOND)


def test_the_fingerprint_stays_when_one_round_moves(first, second, tmp_path):
    before = load(first, second).splits["train"].fingerprint()
    (tmp_path / "away").mkdir()
    assert load(first, second.rename(tmp_path / "away/renamed")).splits["train"].fingerprint() == before


def test_rounds_without_brackets_get_the_right_spelling(first, second, monkeypatch):
    monkeypatch.chdir(first.parent)
    with pytest.raises(UserError, match=r"data.root=\[round1,round2\]"):
        x.load(Path("round1,round2").absolute())


def test_a_round_without_labels_is_named(first, tmp_path):
    x.put_images(tmp_path / "round2", SECOND[:2])
    with pytest.raises(UserError, match="round2 holds no"):
        load(first, tmp_path / "round2")


def test_check_reports_copies_whose_labels_conflict(first):
    scene = FIRST[0]
    (name, x1, *rest), other = scene.objects
    labels = {
        "rounded": ((name, x1 + 1, *rest), other),
        "moved": ((name, x1 + 3, *rest), other),
        "renamed": (("bird", x1, *rest), other),
        "fewer": (other,),
    }
    for stem, objects in labels.items():
        x.put(first / f"z_{stem}.jpg", x.jpeg(scene))
        x.put(first / f"z_{stem}.xml", x.voc(scene._replace(name=f"z_{stem}.jpg", objects=objects)))
    dataset = x.audit(first, val=str(put_round(first.parent / "val", x.VAL)))
    assert x.found(dataset, Kind.CONFLICTING_LABELS) == ["z_fewer.jpg", "z_moved.jpg", "z_renamed.jpg"]


def clip_frames(frame, clips=range(15)):
    """Of which no two look alike."""
    return [x.scenes(f"f{frame}", 15)[clip].named(f"take{clip}_frame_{frame}.jpg") for clip in clips]


def test_a_frame_stays_with_its_clip_though_it_looks_like_one_of_another(tmp_path):
    first = put_round(tmp_path / "round1", clip_frames(1))
    held, trained = (Path(x.load(first).splits[split].files()[0]) for split in ("val", "train"))
    name = trained.stem.replace("frame_1", "frame_2")
    second = put_round(tmp_path / "round2", SECOND)
    put_version(second, name, FIRST[0], lambda _: darkened(Image.open(held)))
    assert name in stems(load(first, second).splits["train"])


def test_the_leak_counts_clips_that_go_on_in_another_round(tmp_path):
    first = put_round(tmp_path / "round1", clip_frames(1))
    trained = [int(stem.split("_")[0].removeprefix("take")) for stem in stems(x.load(first).splits["train"])]
    leaking = put_round(tmp_path / "round2/val", clip_frames(2, sorted(trained)[:3]))
    dataset = load(first, leaking.parent)
    assert sorted(dataset.leaks["val"].files) == sorted(map(str, leaking.glob("*.jpg")))
