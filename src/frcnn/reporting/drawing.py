"""Labelled boxes on an image, legible at any size and in any script for which the machine has a font."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from frcnn import terminal

_PALETTE = (
    *("#2f7ed8", "#ff8c1a", "#1faa59", "#e6194b", "#9a5cd0", "#17becf", "#f5d327", "#f032e6", "#9a6324", "#a6e22e"),
    *("#003f88", "#ffb3a7", "#006d5b", "#800020", "#d4b9ff", "#9fe7f5", "#7a7a00", "#ff69b4", "#555555", "#aaffc3"),
)
_SMALLEST_FONT = 11  # pixels
_LABEL_SHARE = 0.12  # of the image: in a crowded one, labels shrink so as to cover no more
_LONGEST_NAME = 40
_TINY_BOX = 1.5  # in font sizes: a label could hide all of it


def class_colour(label: int) -> str:
    return _PALETTE[label % len(_PALETTE)]


def draw_boxes(
    image: Image.Image,
    boxes: Any,
    names: Sequence[str],
    scores: Any = None,
    *,
    colours: Sequence[str],
    ids: Sequence[int] | None = None,
) -> Image.Image:
    """A copy of `image` with each box (x1, y1, x2, y2; list, array or tensor) and its name; "" draws no label."""
    canvas = image.convert("RGB")
    if not len(names):
        return canvas
    titles = [_one_line(name) for name in names]
    texts = titles
    if scores is not None:
        texts = [title and f"{title} {float(score):.2f}" for title, score in zip(titles, scores, strict=True)]
    if ids is not None:
        texts = [f"#{number} {text}" for number, text in zip(ids, texts, strict=True)]
    size = _font_size(canvas, texts)
    stroke = max(1, round(size / 7))
    corners = np.array([[float(value) for value in box] for box in boxes])
    is_tiny = (corners[:, 2:] - corners[:, :2]).max(axis=1) < _TINY_BOX * size
    corners[is_tiny] += (stroke + 1) * np.array([-1, -1, 1, 1])  # so that the outline lies around the object
    items = list(zip(corners.tolist(), titles, texts, colours, strict=True))[::-1]  # the best, first, ends on top

    pen, kept_clear = ImageDraw.Draw(canvas), np.zeros((canvas.height, canvas.width), dtype=bool)
    for x1, y1, x2, y2 in corners[is_tiny].clip(min=0).astype(int).tolist():
        kept_clear[y1:y2, x1:x2] = True
    for (x1, y1, x2, y2), _, _, colour in items:
        pen.rectangle((x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)), outline=colour, width=stroke)
    for box, title, text, colour in items:
        font = _font(_font_file(title), size)
        width, height = font.getlength(text) + size / 2, size * 1.3
        if text and (place := _label_place(box, width, height, kept_clear)):
            left, top = place
            pen.rectangle((left, top, left + width, top + height), fill=colour)
            ink = "black" if ImageColor.getcolor(colour, "L") > 130 else "white"  # type: ignore[operator]
            pen.text((left + size / 4, top + size), text, fill=ink, font=font, anchor="ls")
    return canvas


def _label_place(box: list[float], width: float, height: float, kept_clear: np.ndarray) -> tuple[float, float] | None:
    """Above its box, or else on a side where it hides no tiny object; None if there is no such side."""
    x1, y1, x2, y2 = box
    for left, top in ((x1, y1 - height if y1 >= height else y1), (x1, y2), (x2, y1), (x1 - width, y1)):
        left, top = max(0.0, min(left, kept_clear.shape[1] - width)), max(0.0, min(top, kept_clear.shape[0] - height))
        if not kept_clear[round(top) + 1 : round(top + height) - 1, round(left) + 1 : round(left + width) - 1].any():
            return left, top
    return None


def _one_line(name: str) -> str:
    text = terminal.printable(name).replace("\n", " ")
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"


def _font_size(image: Image.Image, texts: Sequence[str]) -> int:
    area = image.width * image.height
    letters = max(1, sum(map(len, texts)))
    return max(_SMALLEST_FONT, round(min(math.sqrt(area) / 40, math.sqrt(_LABEL_SHARE * area / letters))))


@functools.lru_cache(maxsize=64)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@functools.cache
def _font_file(text: str) -> str:
    """The font that matplotlib ships or, where that lacks some letters, an installed one that has them."""
    import matplotlib

    shipped = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if text.isascii() or _has_letters(shipped, text):
        return shipped
    for file in _installed_fonts():
        if _has_letters(file, text + "0."):
            return file
    terminal.warn(f"no installed font has all the letters of '{text}'. Install one, such as Noto Sans, to draw them.")
    return shipped


@functools.cache
def _installed_fonts() -> list[str]:
    """Plain sans-serif faces first."""
    from matplotlib import font_manager

    def oddness(file: str) -> tuple[int, str]:
        name = Path(file).name.lower()
        return sum(word in name for word in ("serif", "bold", "italic", "oblique", "thin", "light", "mono")), file

    return sorted(font_manager.findSystemFonts(), key=oddness)


def _has_letters(file: str, text: str) -> bool:
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(file)
        return face.scalable and all(face.get_char_index(ord(letter)) for letter in text)
    except (OSError, RuntimeError):  # a damaged or bitmap-only font
        return False
