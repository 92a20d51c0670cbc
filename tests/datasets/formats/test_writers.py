"""Copies of images are of kinds that labelling tools and other trainers load."""

import numpy as np
import pytest
from PIL import Image

from frcnn.datasets.formats.writers import LabelFolder
from frcnn.runs.outputs import OutputFolder
from tests.datasets import exports as x

SCENE = x.TRAIN[0]


@pytest.mark.parametrize(
    ("name", "kind", "copy", "kind_of_copy"),
    [
        ("a.JPEG", "JPEG", "a.JPEG", "JPEG"),
        ("a.jfif", "JPEG", "a.jpg", "JPEG"),
        ("a.jpg", "PNG", "a.png", "PNG"),
        ("a.ppm", "PPM", "a.png", "PNG"),
        ("a.gif", "GIF", "a.png", "PNG"),
    ],
)
def test_a_copy_has_a_usual_suffix_and_the_same_pixels(name, kind, copy, kind_of_copy, tmp_path):
    x.put(tmp_path / "data/a.xml", x.voc(SCENE))
    x.picture(SCENE).save(tmp_path / "data" / name, kind)
    LabelFolder(OutputFolder(tmp_path / "out"), "yolo").write(x.load(tmp_path / "data", train=".", val="."))
    with Image.open(tmp_path / "out/yolo/images/train" / copy) as written, Image.open(tmp_path / "data" / name) as own:
        assert written.format == kind_of_copy
        assert np.array_equal(written.convert("RGB"), own.convert("RGB"))
    assert x.contents(x.load(tmp_path / "out/yolo").splits["train"]) == x.expected([SCENE.named(copy)])
