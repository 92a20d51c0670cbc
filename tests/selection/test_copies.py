import io
from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from frcnn.datasets.demo import _draw_scene
from frcnn.selection.copies import are_copies

SCENES = [_draw_scene(192, Random(seed))[0] for seed in range(6)]


def thumbnails(images):
    return np.stack([np.asarray(image.resize((48, 48), Image.Resampling.BILINEAR)) for image in images])


def compared(ones, others, folder=SCENES):
    return are_copies(thumbnails(ones), thumbnails(others), thumbnails(folder).mean(0, dtype=np.float32)).tolist()


def saved_again(image):
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file)


def with_object(image, x):
    """One of a twentieth of its height."""
    image = image.copy()
    ImageDraw.Draw(image).rectangle((x, 90, x + 9, 99), fill="black" if image.getpixel((x, 90))[1] > 127 else "white")
    return image


CHANGES = {
    "saved again": saved_again,
    "stretched": lambda image: image.resize((120, 120)),
    "mirrored": ImageOps.mirror,
    "trimmed": lambda image: ImageOps.crop(image, (9, 0, 2, 6)),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.85),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_image_is_a_copy(change):
    assert compared(SCENES, map(CHANGES[change], SCENES)) == [True] * 6


def test_other_scenes_are_no_copies():
    assert compared(SCENES, SCENES[1:] + SCENES[:1]) == [False] * 6


def test_a_fixed_cameras_frames_differ_once_a_small_object_has_moved():
    frames = [with_object(SCENES[0], x) for x in range(20, 140, 20)]
    assert compared(frames, frames[1:] + SCENES[:1], frames) == [False] * 6


def test_a_fixed_cameras_frames_are_copies_while_nothing_moves():
    frames = [SCENES[0], saved_again(SCENES[0])]
    assert compared(frames[:1], frames[1:], frames) == [True]


def test_blank_images_are_told_by_their_colour():
    black, dark, red = (Image.new("RGB", (48, 48), colour) for colour in ("black", "#080808", "red"))
    assert compared([black, black], [dark, red]) == [True, False]
