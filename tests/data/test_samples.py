import dataclasses

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from frcnn.data.samples import EvalSamples, ImageCache, TrainSamples
from frcnn.data.transforms import Resize
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.demo import demo_root, write_shapes
from frcnn.datasets.images import read_image
from frcnn.errors import UserError
from frcnn.model.backbone import warp
from frcnn.model.padding import Pieces

AUGMENT = {"flip": 0.5, "vertical_flip": 0.5, "min_sizes": [], "zoom": 1.5, "shift": 0.1, "colour": 0.3}
SHIFTS = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]


@pytest.fixture
def catalog(shapes):
    return open_dataset({"root": str(shapes)}).splits["train"]


def test_a_sample_is_a_function_of_seed_epoch_and_index(catalog):
    def image(seed, epoch):
        return TrainSamples(catalog, Resize(64, 96), AUGMENT, seed)[epoch, 3].image

    state = torch.get_rng_state()
    assert torch.equal(image(0, 1), image(0, 1))
    assert not torch.equal(image(0, 1), image(0, 2))
    assert not torch.equal(image(0, 1), image(1, 1))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("more", [{}, {"rotation": 40}, {"mosaic": 1}, {"rotation": 180, "mosaic": 1}], ids=str)
def test_pixels_boxes_and_pieces_move_together(catalog, more):
    samples = TrainSamples(catalog, Resize(96, 128), AUGMENT | {"colour": 0} | more, 0, with_pieces=True)
    placed = []
    for sample in (samples[0, index] for index in range(len(catalog))):
        assert len(sample.pieces) == (4 if "mosaic" in more else 1)
        pieces = Pieces.of([sample.pieces])
        pixels, extents, _ = pieces.pictures
        (warped,) = warp(pixels.permute(0, 2, 3, 1).float(), extents, pieces, (96, 128), 1, tuned=False)
        shown, image = warped.sum(2) > 0, sample.image.permute(1, 2, 0)
        errors = [(warped - image.roll(shift, (0, 1)))[shown].abs().mean() for shift in SHIFTS]
        assert errors[0] < 0.9 * min(errors[1:])  # they fit best where they are, to the pixel
        for box in sample.target.boxes:
            if (box > 0).all() and (box[2:] < torch.tensor([128, 96])).all() and "mosaic" not in more:
                centre = sample.pieces[0].matrix @ torch.cat([(box[:2] + box[2:]) / 2, torch.ones(1)])
                known = catalog.boxes[catalog.rows(sample.index)].reshape(-1, 2, 2).mean(1) / [128, 96]
                placed.append(np.abs(known - centre.numpy()).max(1).min())
    assert "mosaic" in more or (len(placed) > 8 and max(placed) < 1e-4)


def test_a_mosaics_boxes_are_its_pictures_boxes(catalog):
    samples = TrainSamples(catalog, Resize(96, 128), AUGMENT | {"mosaic": 1}, 0, with_pieces=True)
    known, whole = catalog.boxes / [128, 96, 128, 96], 0
    for sample in (samples[0, index] for index in range(len(catalog))):
        for box, label in zip(sample.target.boxes, sample.target.labels, strict=True):
            for piece in sample.pieces:
                if (box[:2] > piece.region[:2]).all() and (box[2:] < piece.region[2:]).all():
                    corners = (box.reshape(2, 2) @ piece.matrix[:, :2].T + piece.matrix[:, 2]).sort(0).values
                    distances = np.abs(known - corners.flatten().numpy()).max(1)
                    assert distances.min() < 1e-4
                    assert catalog.labels[distances.argmin()] == label
                    whole += 1
    assert whole > 8


def test_crowd_boxes_become_regions_to_ignore(catalog):
    crowded = dataclasses.replace(catalog, ignored=np.arange(len(catalog.boxes)) == 0)
    sample, boxes = EvalSamples(crowded, Resize(48, 96))[0], catalog.boxes[catalog.rows(0)] / 2
    assert sample.image.shape == (3, 48, 64)
    assert sample.original_size == (96, 128)
    assert sample.target.ignore.tolist() == boxes[:1].tolist()
    assert sample.target.boxes.tolist() == boxes[1:].tolist()


def test_the_demo_is_seeded_and_written_once(tmp_path, monkeypatch):
    def content(folder, seed):
        write_shapes(tmp_path / folder, counts={"train": 2}, seed=seed)
        return [file.read_bytes() for file in sorted((tmp_path / folder / "train").iterdir())]

    assert content("a", 0) == content("b", 0) != content("c", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    written = demo_root().stat().st_ino
    assert demo_root().stat().st_ino == written
    assert list((tmp_path / "cache" / "frcnn").iterdir()) == [demo_root()]


def write_noise(path, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.random.default_rng(0).integers(256, size=(101, 163, 3), dtype=np.uint8)).save(path, exif=exif)
    return tuple(read_image(path).shape[1:])


@pytest.mark.parametrize(("name", "orientation"), [("a.jpg", 1), ("turned.jpg", 6), ("a.png", 1)])
def test_a_kept_image_is_the_one_that_would_be_decoded(tmp_path, name, orientation):
    path, cache = tmp_path / name, ImageCache(10**6)
    size = write_noise(path, orientation)
    for at_least in (2 ** np.random.default_rng(0).uniform(0, 8, (150, 2))).astype(int).tolist():
        assert torch.equal(cache.read(path, size, at_least=at_least), read_image(path, at_least=at_least))


def test_no_more_is_kept_than_fits(tmp_path):
    cache, paths = ImageCache(60_000), [tmp_path / "first.jpg", tmp_path / "second.jpg"]
    for path in paths:
        size = write_noise(path)
        cache.read(path, size, at_least=size)
        path.unlink()
    assert cache.read(paths[0], size, at_least=size).shape[1:] == size
    with pytest.raises(UserError, match="missing"):
        cache.read(paths[1], size, at_least=size)
