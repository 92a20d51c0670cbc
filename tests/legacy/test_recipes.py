"""The recipes that follow faster-rcnn.pytorch's published runs."""

import pytest
import yaml

from frcnn.config.dotted import lookup
from frcnn.legacy.flags import PASSES, milestones

# From its README: batch size, rate, lr_decay_step, epochs, short side
PUBLISHED = {
    "voc07_vgg16": (1, 1e-3, 5, 6, 600),
    "voc07_resnet101_c4": (1, 1e-3, 5, 7, 600),
    "coco_resnet101_c4": (16, 1e-2, 4, 6, 800),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_settings_are_the_published_ones(frcnn_cli, name):
    batch_size, rate, decay_step, epochs, short_side = PUBLISHED[name]
    config = yaml.safe_load(frcnn_cli("train", f"experiment={name}", "--cfg", "job").output)
    expected = {
        "data.batch_size": batch_size,
        "data.augment.flip": 0.5,
        "data.augment.zoom": 1,
        "model.min_size": short_side,
        "optim.name": "sgd",
        "optim.lr": rate,
        "optim.schedule": "step",
        "optim.milestones": milestones(first_epoch=1, last_epoch=epochs, decay_step=decay_step),
        "trainer.max_epochs": PASSES * epochs,
    }
    assert {key: lookup(config, key) for key in expected} == expected
