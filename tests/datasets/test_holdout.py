"""Whole scenes are held out, and a leak in the user's own splits is measured."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from frcnn.datasets import dataset, inspection
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.findings import Kind
from frcnn.datasets.holdout import deal_folds, held_scenes
from frcnn.datasets.scenes import Scenes
from frcnn.errors import UserError
from tests.datasets import exports as x
from tests.datasets.exports import TRAIN

NAMINGS = {
    "by clip": lambda scene, frame, frames: f"take{scene}_{frame:03}",
    "in folders": lambda scene, frame, frames: f"day {scene}/{frame}",
    "one film": lambda scene, frame, frames: f"{scene * frames + frame:06}",
    "meaningless": lambda scene, frame, frames: hashlib.sha256(f"{scene} {frame}".encode()).hexdigest()[:12],
}


def view(scene, shift, side=16):
    """Of a wide landscape, `shift` sides from its left."""
    random = np.random.default_rng(scene)
    layers = [Image.fromarray(random.integers(0, 256, (rows, 8 * rows, 3), dtype=np.uint8)) for rows in (3, 10)]
    landscape = Image.blend(*(each.resize((512, 64), Image.Resampling.BICUBIC) for each in layers), 0.3)
    return landscape.resize((side, side), Image.Resampling.BOX, box=(64 * shift, 0, 64 * shift + 64, 64))


def footage(naming, scenes, frames, step=0.05):
    """Names, thumbnails and true scenes."""
    places = [(scene, frame) for scene in range(scenes) for frame in range(frames)]
    thumbnails = np.array([view(scene, frame * step) for scene, frame in places])
    return [NAMINGS[naming](*place, frames) for place in places], thumbnails, np.repeat(np.arange(scenes), frames)


def hold(names, thumbnails, labels=None, fraction=0.2):
    count, labels = len(names), np.zeros(len(names), int) if labels is None else labels
    catalog = Catalog(
        classes=tuple(map(str, range(labels.max() + 1))),
        class_ids=(),
        is_voc=False,
        image_ids=np.arange(count),
        paths=np.array([f"{name}.jpg".encode() for name in names]),
        sizes=np.ones((count, 2)),
        offsets=np.arange(count + 1),
        boxes=np.zeros((count, 4)),
        labels=labels,
        areas=np.ones(count),
        ignored=np.zeros(count, bool),
    )
    return held_scenes(catalog, fraction, Scenes(names, thumbnails))


def put_frames(folder, places, naming="meaningless"):
    for scene, frame in places:
        name = NAMINGS[naming](scene, frame, 10)
        x.put(folder / f"{name}.txt", "0 0.5 0.5 0.2 0.2")
        view(scene, frame * 0.03, 64).save(folder / f"{name}.jpg")


@pytest.mark.parametrize(("scenes", "frames"), [(5, 20), (60, 10)])
@pytest.mark.parametrize("naming", NAMINGS)
def test_whole_scenes_are_held_out_in_about_the_share(naming, scenes, frames):
    names, thumbnails, truth = footage(naming, scenes, frames)
    held = hold(names, thumbnails)
    assert not np.isin(truth[held], truth[~held]).any()
    assert 0.15 <= held.mean() <= 0.25


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.8])
def test_the_share_follows_the_fraction(fraction):
    assert hold(*footage("by clip", 20, 4)[:2], fraction=fraction).mean() == pytest.approx(fraction, abs=0.101)


def test_a_clips_name_joins_frames_that_look_unrelated():
    names = [f"video_{index // 5}_frame_{index % 5}" for index in range(50)]
    held = hold(names, np.array([view(index, 0) for index in range(50)]))
    assert set(held.reshape(10, 5).sum(axis=1)) == {0, 5}


def test_numbered_photographs_are_no_clips():
    names = [f"{camera}_{number}" for camera in ("IMG", "DSC", "P", "photo") for number in range(25)]
    assert len(set(Scenes(names, np.array([view(index, 0) for index in range(100)])).groups())) == 100


@pytest.mark.parametrize("naming", ["one film", "meaningless"])
def test_one_long_shot_is_cut_into_stretches(naming):
    held = hold(*footage(naming, 1, 200, step=0.03)[:2])
    assert 0.15 <= held.mean() <= 0.25
    assert np.count_nonzero(np.diff(held)) <= 6


def test_scenes_stay_on_their_side_as_scenes_and_frames_are_added():
    names, thumbnails, truth = footage("by clip", 150, 4)
    earlier = np.flatnonzero((truth < 100) & (np.arange(len(truth)) % 4 < 3))
    before = hold([names[index] for index in earlier], thumbnails[earlier])
    assert (before != hold(names, thumbnails)[earlier]).mean() <= 0.02


def test_a_class_that_one_clip_shows_stays_in_train():
    names, thumbnails, truth = footage("by clip", 10, 10)
    is_rare = hold(names, thumbnails)
    is_rare &= truth == truth[is_rare][0]
    assert not hold(names, thumbnails, is_rare.astype(int))[is_rare].any()


def test_with_a_clip_for_each_class_both_sides_have_every_class():
    names, thumbnails, truth = footage("by clip", 5, 30)
    held = hold(names, thumbnails, truth)
    assert set(truth[held]) == set(truth[~held]) == set(range(5))


def test_resized_copies_are_found_among_thousands():
    originals = np.random.default_rng(0).integers(8, 248, (1500, 16, 16, 3), dtype=np.uint8)
    copies = originals + np.random.default_rng(1).integers(0, 4, originals.shape, dtype=np.uint8)
    held = hold([NAMINGS["meaningless"](index, 0, 1) for index in range(3000)], np.concatenate([originals, copies]))
    assert (held[:1500] == held[1500:]).all()


def test_files_are_held_out_and_folded_by_scene(tmp_path):
    places = [(scene, frame) for scene in range(9) for frame in range(4)]
    put_frames(tmp_path, places)
    scene_of = {f"{NAMINGS['meaningless'](*place, 10)}.jpg": place[0] for place in places}
    data = x.load(tmp_path)
    train, val = ([scene_of[name] for name in each.names()] for each in data.splits.values())
    assert not set(train) & set(val)
    assert not data.leaks
    assert len(set(zip(train, deal_folds(data.splits["train"], 3), strict=True))) == len(set(train))
    assert x.load(tmp_path, holdout="images").leaks["val"].files


def test_twelve_bit_frames_are_compared_by_their_own_range(tmp_path):
    paths = [str(tmp_path / f"{scene}.png") for scene in range(2)]
    for scene, path in enumerate(paths):
        Image.fromarray(np.asarray(view(scene, 0, 64).convert("L")).astype(np.uint16) + 3000).save(path)
    assert inspection.Inspector(decode=False).thumbnails(paths).std() > 20


def test_a_leak_in_the_users_splits_is_measured(tmp_path, monkeypatch):
    put_frames(tmp_path / "train", [(scene, frame) for scene in range(6) for frame in range(3)])
    put_frames(tmp_path / "val", [(0, 3), (1, 3), (2, 3), (7, 0), (7, 1)])
    data = x.load(tmp_path)
    assert "60% of the val images (3 of 5) show a scene that is also in train" in data.describe()
    assert len(x.found(data, Kind.SHARED_SCENE)) == 3
    monkeypatch.setattr(dataset, "COMPARED", 9)
    assert str(x.load(tmp_path).leaks["val"]).startswith("At least")


def test_splits_of_other_clips_with_the_same_frame_numbers_do_not_leak(tmp_path):
    for scene, split in enumerate(("train", "val")):
        put_frames(tmp_path / split, [(scene, frame) for frame in range(10)], "one film")
    for file in list((tmp_path / "val").iterdir()):
        file.rename(file.with_stem(f"{int(file.stem) - 10:06}"))
    assert not x.load(tmp_path).leaks


def test_cached_thumbnails_spare_the_decoding_until_a_file_changes(tmp_path, monkeypatch):
    put_frames(tmp_path, [(scene, 0) for scene in range(3)])
    paths = sorted(map(str, tmp_path.glob("*.jpg")))
    monkeypatch.setattr(inspection, "_CACHED_BYTES", 0)
    first = inspection.Inspector(decode=False).thumbnails(paths)
    with monkeypatch.context() as patch:
        patch.delattr(inspection, "_thumbnail")
        assert np.array_equal(inspection.Inspector(decode=False).thumbnails(paths), first)
    view(9, 0, 64).save(paths[0])
    assert not np.array_equal(inspection.Inspector(decode=False).thumbnails(paths)[0], first[0])


def test_the_hold_out_of_stored_runs_stays_as_it_was(tmp_path):
    originals = x.scenes("p", 30)
    x.put_voc(tmp_path, tmp_path, originals + [scene.named(f"copy{scene.name}") for scene in originals[:15]])
    assert held(tmp_path, holdout="images") == {
        "copyp10.jpg",
        "copyp11.jpg",
        "copyp12.jpg",
        "copyp3.jpg",
        "copyp7.jpg",
        "copyp9.jpg",
        "p10.jpg",
        "p11.jpg",
        "p12.jpg",
        "p17.jpg",
        "p28.jpg",
        "p3.jpg",
        "p7.jpg",
        "p9.jpg",
    }


def held(root, **settings):
    return set(x.load(root, **settings).splits["val"].names())


def test_the_hold_out_is_stable_as_the_dataset_grows_and_moves(tmp_path):
    many = x.scenes("p", 100)
    x.put_voc(tmp_path / "small", tmp_path / "small", many[:60])
    x.put_coco(tmp_path / "large/labels.json", tmp_path / "large/images", many[::-1])
    large = held(tmp_path / "large")
    assert 10 <= len(large) <= 30
    assert held(tmp_path / "small") == large & {scene.name for scene in many[:60]}
    assert large < held(tmp_path / "large", val_fraction=0.5)


def test_copies_stay_on_one_side(tmp_path):
    originals = x.scenes("p", 30)
    copies = [scene.named(f"copy of {scene.name}") for scene in originals]
    larger = [x.Scene(f"large {each.stem}.png", each.width * 2, each.height * 2, ()) for each in originals]
    x.put_voc(tmp_path, tmp_path, originals + copies + larger)
    for scene, large in zip(originals, larger, strict=True):
        x.picture(scene).resize((large.width, large.height)).save(tmp_path / large.name)
    numbers = [name.split()[-1].partition(".")[0] for name in held(tmp_path)]
    assert 0 < len(numbers) == 3 * len(set(numbers)) < 45


def test_augmented_versions_stay_on_one_side(tmp_path):
    versions = [each.named(f"p{n // 3}_jpg.rf.{n:032x}.jpg") for n, each in enumerate(x.scenes("p", 60))]
    x.put_voc(tmp_path, tmp_path, versions)
    sources = [name.partition("_")[0] for name in held(tmp_path)]
    assert 0 < len(sources) == 3 * len(set(sources))


def test_images_that_all_have_one_name_are_told_apart_by_folder(tmp_path):
    cases = [scene.named(f"{scene.stem}/image.jpg") for scene in x.scenes("case", 40)]
    x.put_coco(tmp_path / "labels.json", tmp_path, cases)
    assert 3 <= len(held(tmp_path)) <= 15


def test_two_images_are_enough_and_one_is_explained(tmp_path):
    x.put_voc(tmp_path, tmp_path, TRAIN[:1])
    with pytest.raises(UserError, match="val has no usable image"):
        x.load(tmp_path)
    x.put_voc(tmp_path, tmp_path, TRAIN[:2])
    assert [len(catalog) for catalog in x.load(tmp_path).splits.values()] == [1, 1]
