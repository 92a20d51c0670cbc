"""Drafts give way to their corrections."""

import pytest

from tests.datasets import exports as x
from tests.datasets import tool_files
from tests.inference.drafts import write_drafts

DRAFTS = [each._replace(objects=each.objects[:1]) for each in x.ALL]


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
