"""The public datasets, against the counts and faults that are known for them."""

import numpy as np
import pytest

from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.findings import Kind
from frcnn.errors import UserError
from tests.datasets import exports as x


def counts(dataset):
    return {split: (len(catalog), len(catalog.boxes)) for split, catalog in dataset.splits.items()}


def test_bccd(real_data):
    dataset = x.audit(real_data / "bccd")
    assert counts(dataset) == {"train": (205, 2805 - 1), "val": (87, 1138 - 1), "test": (72, 945)}
    assert x.found(dataset, Kind.EMPTY_BOX) == ["BloodImage_00338.xml", "BloodImage_00343.xml"]


def test_chess(real_data):
    dataset = open_dataset({"root": str(real_data / "chess")}, splits=("train", "val", "test"))
    assert counts(dataset) == {"train": (202, 2108 - 1), "val": (58, 386), "test": (29, 376)}  # one is there twice
    assert dataset.splits["test"].class_ids == tuple(range(1, 14))
    assert "bishop (1 box in train)" in dataset.describe()


def test_raccoon(real_data):
    dataset = x.audit(real_data / "raccoon")
    assert np.sum(list(counts(dataset).values()), axis=0).tolist() == [200, 217]
    assert sum(each.detail.startswith("the same as") for each in dataset.findings.items) == 4
    assert not x.found(dataset, Kind.LEAK)


def test_coco(real_data):
    dataset = x.load(real_data / "coco-100")
    assert counts(dataset) == {"train": (50, 470), "val": (50, 382)}
    assert (len(dataset.classes), dataset.splits["val"].class_ids[-1]) == (80, 90)


def test_voc(real_data):
    dataset = x.audit(real_data / "voc2007-10")
    assert counts(dataset)["test"] == (10, 27)
    assert dataset.splits["test"].ignored.sum() == 3
    assert len(x.found(dataset, Kind.LEAK)) == 10


def test_the_five_forms_of_voc_2012_agree(real_data):
    root = real_data / "voc2012-100"
    with pytest.raises(UserError, match="5 datasets"):
        x.load(root)

    def read(form):
        images = x.everything(root, train=form)
        return [(*each[:3], [box[0] for box in each[3]]) for each in images], [each[3] for each in images]

    official, official_boxes = read("voc")
    assert (len(official), sum(map(len, official_boxes))) == (100, 273)
    for form in ("cvat-voc", "cvat-yolo", "cvat-coco.json", "converted-coco.json"):
        images, boxes = read(form)
        assert images == official
        for ones, others in zip(boxes, official_boxes, strict=True):
            for name, *box in ones:
                assert min(np.abs(np.subtract(box, each[1:])).max() for each in others if each[0] == name) <= 1.001
