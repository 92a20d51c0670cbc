import numpy as np
import pytest
import torch
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.transforms.v2 import functional as F

from frcnn.data.transforms import Augment, Resize, View

EVERYTHING = Augment(flip=0.5, vertical_flip=0.5, min_sizes=[64, 96], zoom=2, shift=0.3, colour=0.2)


@pytest.mark.parametrize("size", [(480, 640), (333, 500), (1371, 2048), (500, 97), (427, 640)])
def test_sizes_are_torchvisions(size):
    stock = GeneralizedRCNNTransform(200, 333, [0], [1]).eval().resize(torch.zeros(1, *size))[0]
    assert Resize(200, 333)(torch.zeros(3, *size, dtype=torch.uint8)).shape[1:] == stock.shape[1:]


def test_a_sliver_keeps_a_pixel():
    assert Resize(64, 96).size_for(1, 4096) == (1, 96)


@pytest.mark.parametrize("seed", range(60))
def test_boxes_stay_on_their_objects(seed):
    random = np.random.default_rng(seed)
    size = tuple(random.integers(60, 200, 2).tolist())
    (y, x), (height, width) = random.integers(0, 30, 2), random.integers(20, 30, 2)
    image = torch.zeros(3, *size, dtype=torch.uint8)
    image[0, y : y + height, x : x + width] = 255
    view = EVERYTHING.draw(size, Resize(80, 160), random)
    seen = view.image(image).int()
    (box,), (enough,) = view.boxes(np.array([[x, y, x + width, y + height]], float), size)
    assert seen.shape == (3, *view.window)
    ys, xs = torch.where(seen[0] - seen[1] > 80)
    if len(xs):
        assert box == pytest.approx(np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]), abs=1.5)
    else:
        assert not enough


def test_a_mostly_hidden_object_is_no_longer_one():
    view = View(scaled=(99, 99), window=(50, 50), corner=(0, 10), mirrored=False, upside_down=False, colour=(1, 1, 1))
    boxes, enough = view.boxes(np.array([[0.0, 0, 12, 10], [5, 0, 25, 10]]), (99, 99))
    assert boxes.tolist() == [[0, 0, 2, 10], [0, 0, 15, 10]]
    assert enough.tolist() == [False, True]


def test_colour_changes_are_torchvisions():
    image = torch.tensor([150, 90, 100], dtype=torch.uint8)[:, None, None].repeat(1, 16, 16)
    image[:, :8] -= 40
    view = View(
        scaled=(16, 16), window=(16, 16), corner=(0, 0), mirrored=False, upside_down=False, colour=(1.2, 0.8, 1.3)
    )
    expected = F.adjust_saturation(F.adjust_contrast(F.adjust_brightness(image, 1.2), 0.8), 1.3)
    assert (view.image(image).int() - expected).abs().max() <= 3
