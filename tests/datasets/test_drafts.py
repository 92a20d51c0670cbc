"""Drafts give way to their corrections."""

import pytest

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.findings import Kind
from tests.datasets import exports as x
from tests.datasets import tool_files
from tests.inference.drafts import write_drafts

DRAFTS = [each._replace(objects=each.objects[:1]) for each in x.ALL]
EARLIER = x.scenes("e", 10)


@pytest.fixture
def draft(tmp_path):
    x.put_images(tmp_path / "new", DRAFTS)
    return lambda kind: write_drafts(tmp_path / "new", tmp_path / "round", kind, DRAFTS)


@pytest.mark.parametrize("kind", ["labelstudio", "coco", "yolo"])
def test_an_export_that_is_saved_in_the_round_replaces_its_drafts(kind, draft):
    out = draft(kind).parent
    tool_files.label_studio(out, x.ALL)
    assert x.everything(out) == x.expected(x.ALL)
    assert "Not used: the drafts" in x.load(out).describe()


@pytest.mark.parametrize("with_images", [False, True])
def test_cvats_export_may_be_unpacked_among_the_drafts(with_images, draft):
    folder = draft("coco")
    x.put(folder / "annotations/instances_default.json", x.coco(x.ALL))
    x.put_images(folder / "images/default", x.ALL if with_images else [])
    assert x.everything(folder) == x.everything(folder.parent) == x.expected(x.ALL)


def test_drafts_that_were_corrected_in_place_do_not_give_way(draft):
    folder = draft("yolo")
    x.put(folder / "labels/a0.txt", x.yolo(x.ALL[0]))
    tool_files.label_studio(folder, x.VAL)
    assert x.everything(folder) == x.expected([x.ALL[0], *DRAFTS[1:]])


def after_a_round(folder, **settings):
    first = folder.parent.with_name("first")
    x.put_voc(first, first, EARLIER)
    return open_dataset({"root": [first, folder.parent], **settings})


@pytest.mark.parametrize("kind", ["coco", "yolo", "labelme"])
def test_a_round_that_nobody_corrected_is_trained_on_but_not_scored(kind, draft, tmp_path):
    dataset = after_a_round(draft(kind))
    assert x.contents(*dataset.splits.values()) == x.expected(EARLIER + DRAFTS)
    assert dataset.splits["val"].files() == x.load(tmp_path / "first").splits["val"].files()
    assert "Nobody has corrected the drafts for 8 of the 8 images" in dataset.describe()


def test_in_a_corrected_round_the_unchanged_drafts_count_as_correct(draft, tmp_path):
    folder = draft("yolo")
    x.put(folder / "labels/a0.txt", x.yolo(x.ALL[0]))
    dataset = after_a_round(folder)
    assert len(dataset.splits["val"]) > len(x.load(tmp_path / "first").splits["val"])
    assert "The drafts for 7 of the 8 images" in dataset.describe()


def test_uncorrected_drafts_replace_no_earlier_labels(draft, tmp_path):
    folder = draft("yolo")
    x.put_voc(tmp_path / "first", tmp_path / "first", x.ALL[:4])
    x.put_images(tmp_path / "first", DRAFTS[:4])
    dataset = open_dataset({"root": [tmp_path / "first", folder]})
    assert x.contents(*dataset.splits.values()) == x.expected(x.ALL[:4] + DRAFTS[4:])


@pytest.mark.parametrize("clear", [lambda file: file.write_text(""), lambda file: file.unlink()])
def test_an_image_whose_drafts_were_all_deleted_shows_no_object(clear, draft):
    folder = draft("yolo")
    clear(folder / "labels/a0.txt")
    assert x.everything(folder) == x.expected([DRAFTS[0]._replace(objects=()), *DRAFTS[1:]])


@pytest.mark.parametrize("kind", ["yolo", "voc"])
def test_an_unwanted_image_may_be_deleted_without_its_draft(kind, draft):
    folder = draft(kind)
    next(folder.rglob("a0.jpg")).unlink()
    assert x.everything(folder) == x.expected(DRAFTS[1:])
    assert len(x.found(x.load(folder), Kind.ORPHAN_DRAFT)) == 1


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_the_box_format_of_an_earlier_round_does_not_apply_to_drafts(kind, draft):
    dataset = after_a_round(draft(kind), box_format="xyxy")
    assert x.contents(*dataset.splits.values()) == x.expected(EARLIER + DRAFTS)
