import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from frcnn.data.image_cache import ImageCache
from frcnn.datasets.images import read_image
from frcnn.errors import UserError


def picture(path, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.random.default_rng(0).integers(256, size=(101, 163, 3), dtype=np.uint8)).save(path, exif=exif)
    return tuple(read_image(path).shape[1:])


@pytest.mark.parametrize(("name", "orientation"), [("a.jpg", 1), ("turned.jpg", 6), ("a.png", 1)])
def test_a_kept_image_is_the_one_that_would_be_decoded(tmp_path, name, orientation):
    path, cache = tmp_path / name, ImageCache(10**6)
    size = picture(path, orientation)
    for at_least in (2 ** np.random.default_rng(0).uniform(0, 8, (150, 2))).astype(int).tolist():
        assert torch.equal(cache.read(path, size, at_least=at_least), read_image(path, at_least=at_least))


def test_no_more_is_kept_than_fits(tmp_path):
    cache, paths = ImageCache(60_000), [tmp_path / "first.jpg", tmp_path / "second.jpg"]
    for path in paths:
        size = picture(path)
        cache.read(path, size, at_least=size)
        path.unlink()
    assert cache.read(paths[0], size, at_least=size).shape[1:] == size
    with pytest.raises(UserError, match="missing"):
        cache.read(paths[1], size, at_least=size)
