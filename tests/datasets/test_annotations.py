"""Labels in memory."""

import numpy as np
import pytest
import torch

import frcnn
from frcnn.datasets.dataset import open_dataset


def test_labels_in_memory_are_read_as_given(shapes):
    catalog = open_dataset({"root": str(shapes)}).splits["train"]
    rows = [catalog.rows(index) for index in range(len(catalog))]
    paths = [catalog.path(index) for index in range(len(catalog))]
    boxes, labels = [torch.tensor(catalog.boxes[each]) for each in rows], [catalog.labels[each] for each in rows]
    given = frcnn.Annotations(paths, boxes, labels, classes=catalog.classes)
    read = frcnn.DetectionDataModule(train=given, val=given).train
    assert read.classes == catalog.classes
    assert [read.path(index) for index in range(len(read))] == paths
    assert np.array_equal(read.labels, catalog.labels)
    assert np.allclose(read.boxes, catalog.boxes)


@pytest.mark.parametrize(
    ("boxes", "labels", "explanation"),
    [
        ([], [], "1 paths, 0 lists"),
        ([[[1, 2, 3]]], [["a"]], "four finite numbers"),
        ([[[1, 2, 3, float("nan")]]], [["a"]], "four finite numbers"),
        ([[[1, 2, 3, 4]]], [[0]], "classes=[...]"),
        ([[[1, 2, 3, 4]]], ["a"], "Give a list"),
    ],
)
def test_faulty_labels_in_memory_are_explained(shapes, boxes, labels, explanation):
    with pytest.raises(frcnn.UserError) as refusal:
        frcnn.Annotations([next(shapes.glob("train/*.jpg"))], boxes, labels)
    assert explanation in str(refusal.value)
