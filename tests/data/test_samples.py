import dataclasses

import numpy as np
import pytest
import torch

from frcnn.data.dataset import open_dataset
from frcnn.data.demo import demo_root, write_shapes
from frcnn.data.samples import EvalSamples, TrainSamples
from frcnn.data.transforms import Resize

AUGMENT = {"flip": 0.5, "vertical_flip": 0.5, "min_sizes": [], "zoom": 1.5, "shift": 0.1, "colour": 0.3}


@pytest.fixture
def catalog(shapes):
    return open_dataset({"root": str(shapes)}).splits["train"]


def test_a_sample_is_a_function_of_seed_epoch_and_index(catalog):
    def image(seed, epoch):
        return TrainSamples(catalog, Resize(64, 96), AUGMENT, seed)[epoch, 3].image

    state = torch.get_rng_state()
    assert torch.equal(image(0, 1), image(0, 1))
    assert not torch.equal(image(0, 1), image(0, 2)) and not torch.equal(image(0, 1), image(1, 1))
    assert torch.equal(state, torch.get_rng_state())


def test_crowd_boxes_become_regions_to_ignore(catalog):
    crowded = dataclasses.replace(catalog, ignored=np.arange(len(catalog.boxes)) == 0)
    sample, boxes = EvalSamples(crowded, Resize(48, 96))[0], catalog.boxes[catalog.rows(0)] / 2
    assert sample.image.shape == (3, 48, 64) and sample.original_size == (96, 128)
    assert sample.target.ignore.tolist() == boxes[:1].tolist() and sample.target.boxes.tolist() == boxes[1:].tolist()


def test_the_demo_is_seeded_and_written_once(tmp_path, monkeypatch):
    def content(folder, seed):
        write_shapes(tmp_path / folder, counts={"train": 2}, seed=seed)
        return [file.read_bytes() for file in sorted((tmp_path / folder / "train").iterdir())]

    assert content("a", 0) == content("b", 0) != content("c", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    written = demo_root().stat().st_ino
    assert demo_root().stat().st_ino == written and list((tmp_path / "cache" / "frcnn").iterdir()) == [demo_root()]
