import numpy as np
import pytest
from PIL import Image, ImageColor

from frcnn.reporting.drawing import class_colour, draw_boxes


def changed(before, after):
    return (np.asarray(before) != np.asarray(after)).any(axis=2)


def test_a_box_has_its_class_colour_and_the_original_is_untouched():
    image = Image.new("RGB", (200, 200))
    drawn = draw_boxes(image, [[50, 60, 150, 160]], ["dog"], [0.5], colours=[class_colour(1)])
    assert drawn.getpixel((50, 100)) == drawn.getpixel((149, 159)) == ImageColor.getrgb(class_colour(1))
    assert drawn.getpixel((100, 100)) == image.getpixel((50, 100)) == (0, 0, 0)


@pytest.mark.parametrize(("side", "least_height"), [(64, 12), (4000, 100)])
def test_labels_grow_with_the_picture_and_stay_inside_it(side, least_height):
    image = Image.new("RGB", (side, side))
    rows, columns = changed(image, draw_boxes(image, [[side - 2, 0, side, 2]], ["cat"], colours=["red"])).nonzero()
    assert np.ptp(rows) >= least_height
    assert np.ptp(columns) >= least_height


def test_other_scripts_are_drawn_as_their_own_letters():
    image = Image.new("RGB", (200, 100))
    first, second = (draw_boxes(image, [[0, 50, 90, 90]], [name], colours=["red"]) for name in ("кот", "ток"))
    assert changed(first, second).any()


def test_letters_that_no_font_has_are_warned_about(capsys):
    draw_boxes(Image.new("RGB", (50, 50)), [[0, 0, 9, 9]], ["\U000e0fff"], colours=["red"])
    assert "no installed font" in capsys.readouterr().out


def test_no_label_or_outline_hides_a_tiny_object():
    image, ball = Image.new("RGB", (1280, 720), "green"), [310, 290, 316, 296]
    drawn = draw_boxes(image, [[300, 300, 400, 500], ball], ["player", "ball"], [0.9, 0.8], colours=["blue", "red"])
    assert not changed(image, drawn)[290:296, 310:316].any()
    assert changed(image, drawn)[505:520, 305:350].all()  # the player's label has moved below it
