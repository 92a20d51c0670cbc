"""The first rows of new classes, in the default model on a transformer with random weights."""

import dataclasses

import numpy as np
import pytest
import torch

from benchmarks.contenders import train_config
from frcnn.config.settings import TrainSettings
from frcnn.data.samples import EvalSamples
from frcnn.data.transforms import Resize
from frcnn.datasets.dataset import open_dataset
from frcnn.inference.pipeline import build_resize
from frcnn.model.pretrained_heads import load_heads
from frcnn.training.derive import derive_settings
from frcnn.training.prototypes import start_from_prototypes
from frcnn.training.weights import blank_model, new_model

SMALL = ("model.min_size=64", "model.max_size=96", "model.pretrained=false")


@pytest.fixture(scope="module")
def train(shapes):
    """Five images, in which a known class, two new ones, and a new one without a box are named."""
    catalog = open_dataset({"root": str(shapes)}).splits["train"].select(np.arange(5))
    labels = np.arange(len(catalog.labels)) % 3
    return dataclasses.replace(catalog, classes=("cat", "valve", "gasket", "rivet"), labels=labels)


def settings_for(train, *keys):
    settings = TrainSettings(train_config(*SMALL, *keys))
    return settings.updated(derive_settings(settings, train))


@pytest.fixture
def started(train, monkeypatch):
    """The model of a new run, and the classifier's rows as the package has them."""
    monkeypatch.setattr("frcnn.model.pretrained.load_vit", lambda *_: None)

    def start(*keys):
        settings = settings_for(train, *keys)
        model, plain = new_model(settings, train, None), blank_model(settings, train.classes, None)
        load_heads(plain, settings.model.plain, train.classes)
        return model, plain.roi_heads.box_predictor.cls_score, build_resize(settings.model)

    return start


@torch.no_grad()
def test_a_new_class_leads_at_the_mean_of_its_boxes_and_the_others_keep_their_rows(started, train):
    model, packaged, resize = started()
    classifier, samples = model.roi_heads.box_predictor.cls_score, EvalSamples(train, resize)
    vectors = []
    for sample in map(samples.__getitem__, range(len(train))):
        boxes = sample.target.boxes
        vectors.append(model.roi_heads.vectors(model.features([sample.image]), boxes, torch.zeros(len(boxes)).long()))
    for label in (1, 2):
        mean = torch.cat(vectors)[train.labels == label].mean(0)
        torch.testing.assert_close(classifier(mean)[label + 1], packaged(mean).max() + 1, rtol=0, atol=1e-3)
    assert torch.equal(classifier.weight[[0, 1, 4]], packaged.weight[[0, 1, 4]])


def test_tiles_give_prototypes_too(started):
    model, packaged, _ = started("data.tile=96")
    rows = model.roi_heads.box_predictor.cls_score.weight
    assert rows.isfinite().all()
    assert not torch.equal(rows, packaged.weight)


def test_the_images_that_are_read_are_bounded_and_shared_among_the_classes(train):
    class Counted(EvalSamples):
        def __getitem__(self, index):
            read.append(index)
            sample = super().__getitem__(index)
            return sample._replace(target=sample.target._replace(labels=sample.target.labels[:0]))

    read, many = [], train.select(np.zeros(300, int))
    many = dataclasses.replace(many, classes=tuple(map(str, range(30))), labels=many.box_images() // 10)
    start_from_prototypes(None, Counted(many, Resize(32, 32)), range(30))
    assert len(read) == 32
    assert {index // 10 for index in read} == set(range(30))
