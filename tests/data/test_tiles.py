import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from frcnn.data.sampler import crop_order
from frcnn.data.samples import CropSamples, EvalSamples
from frcnn.data.tiles import Crops
from frcnn.data.transforms import Resize
from frcnn.datasets.images import read_pil_image
from tests.evaluation.cases import catalog_of

PLAIN = {"flip": 0, "vertical_flip": 0, "min_sizes": [], "zoom": 1, "shift": 0, "colour": 0}
LIVELY = PLAIN | {"flip": 0.5, "zoom": 1.3, "shift": 0.1, "mosaic": 0.3}


def labelled(images, size=(400, 600), folder=None):
    """Each image is a list of (label, x1, y1, x2, y2). With `folder`, its picture is black with white objects."""
    paths = [f"{folder}/{index}.png" for index in range(len(images))]
    for path, objects in zip(paths, images, strict=True) if folder else ():
        picture = Image.new("RGB", size[::-1])
        for _, *box in objects:
            picture.paste("white", box)
        picture.save(path)
    catalog = catalog_of(images, classes=("common", "rare"), paths=paths)
    return dataclasses.replace(catalog, sizes=np.tile(size, (len(images), 1)))


def holds(frames, box):
    return ((frames[:, :2] <= box[:2]) & (frames[:, 2:] >= box[2:])).all(1)


def test_most_crops_hold_an_object_some_hold_none_and_a_rare_class_gets_more_than_its_count():
    crowd = [(0, x, y, x + 5, y + 5) for x in range(0, 70, 10) for y in range(0, 70, 10)]
    crops, random = Crops(labelled([[*crowd, (1, 590, 390, 595, 395)]]), 100), np.random.default_rng(0)
    frames = np.concatenate([crops.frames(0, random) for _ in range(1000)])
    common, rare = holds(frames, (0, 0, 5, 5)).mean(), holds(frames, (590, 390, 595, 395)).mean()
    assert (common, rare) == pytest.approx((0.85 * 7 / 8, 0.85 / 8), abs=0.03)


def test_pictures_without_objects_stay_a_small_part_of_an_epoch():
    crops = Crops(labelled([[(0, 10, 10, 15, 15)], *[[]] * 20]), 100)
    assert np.bincount(crops.pictures).tolist() == [80, *[1] * 20]


def test_an_object_larger_than_a_tile_is_shown_in_its_whole_picture():
    crops = Crops(labelled([[(0, 0, 0, 600, 400)]]), 100)
    assert crops.frames(0, np.random.default_rng(0)).tolist() == [[0, 0, 600, 400]]


@pytest.mark.parametrize("tile", [64, 200])
def test_a_crops_boxes_lie_on_its_objects(tmp_path, tile):
    objects = [(0, x, y, x + 14, y + 14) for x in range(5, 580, 45) for y in range(5, 380, 45)]
    catalog = labelled([objects], folder=tmp_path)
    samples = CropSamples(Crops(catalog, tile), catalog, Resize(128, 128), LIVELY, 0)
    for sample in (samples[epoch, index] for epoch in range(4) for index in range(min(len(samples), 8))):
        is_white, is_boxed = sample.image[0] > 200, torch.zeros(128, 128, dtype=torch.bool)
        for x1, y1, x2, y2 in torch.cat([sample.target.boxes, sample.target.ignore]).round().int().tolist():
            is_boxed[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = True
        assert not (is_white & ~is_boxed).any()
        assert all(is_white[int((y1 + y2) / 2), int((x1 + x2) / 2)] for x1, y1, x2, y2 in sample.target.boxes)


@pytest.mark.parametrize(("left", "objects", "ignored"), [(90, 2, 0), (95, 1, 1), (100, 1, 0)])
def test_an_object_that_a_tile_mostly_hides_is_neither_object_nor_background(tmp_path, left, objects, ignored):
    catalog = labelled([[(0, 10, 10, 20, 20), (1, left, 10, left + 20, 20)]], (100, 180), tmp_path)
    samples = CropSamples(Crops(catalog, 100), catalog, Resize(100, 100), PLAIN, 0)
    target = next(samples[epoch, 0].target for epoch in range(50) if samples.tiles.read(epoch, 0)[0][0] == 0)
    assert (len(target.boxes), len(target.ignore)) == (objects, ignored)


def test_an_epoch_decodes_each_picture_once_and_keeps_few_tiles(tmp_path, monkeypatch):
    for module in ("sampler", "samples"):
        monkeypatch.setattr(f"frcnn.data.{module}.CROPS_SHUFFLED", 8)
    grid = [(0, x, y, x + 5, y + 5) for x in range(10, 300, 100) for y in (10, 110)]
    catalog, decoded = labelled([grid] * 12, (200, 300), tmp_path), []
    monkeypatch.setattr(
        "frcnn.data.samples.read_pil_image", lambda path, **more: decoded.append(path) or read_pil_image(path, **more)
    )
    samples = CropSamples(Crops(catalog, 100), catalog, Resize(32, 32), LIVELY, 0)
    order = crop_order(samples.crops, epoch=0, seed=0).tolist()
    images = [samples[0, index].image for index in order]
    assert sorted(order) == list(range(36))
    assert len(decoded) == 12
    # The first have been dropped by now, and come back the same.
    assert torch.equal(samples[0, order[0]].image, images[0])
    assert len(decoded) == 13


def test_validation_gets_the_whole_picture_and_one_crop_for_the_loss(tmp_path):
    sample = EvalSamples(labelled([[(0, 0, 0, 10, 10)]], folder=tmp_path), Resize(200, 200), 100, with_loss=True)[0]
    assert (sample.picture.shape, sample.image.shape) == ((3, 400, 600), (3, 200, 200))
    assert sample.target.boxes.tolist() == [[0, 0, 20, 20]]


def test_without_the_loss_validation_cuts_no_crop(tmp_path):
    catalog = labelled([[(0, 0, 0, 10, 10)]], folder=tmp_path)
    sample = EvalSamples(catalog, Resize(200, 200), 100, with_loss=False)[0]
    assert sample.picture.shape == (3, 400, 600)
    assert sample.image.numel() == 0
