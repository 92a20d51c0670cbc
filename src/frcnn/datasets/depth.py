"""Images with more than 8 bits a channel, and the range of their values that becomes black to white."""

import sys
from collections.abc import Iterator

import numpy as np
from PIL import Image

PixelRange = tuple[float, float]  # the values that become 0 and 255
_SIXTEEN_BITS = 65535
_STRIP = 256  # rows converted at once: a large image as floats would take gigabytes
_OUTLIERS = 1e-4  # the share of an image's values, at each end, that may be dead or hot pixels
_MOST_VALUES = 1 << 22  # of one image that are looked at
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def is_deep(image: Image.Image) -> bool:
    return is_deep_grey(image) or _is_deep_colour(image)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def to_eight_bits(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    """Without a range, integers span 16 bits, and floats 0 to 1, 8 bits or 16 bits, whichever first holds them."""
    pixel_range = pixel_range or _full_range(image)
    return Image.fromarray(np.concatenate([scaled(strip, pixel_range) for strip in _strips(image)]))


def scaled(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    black, white = pixel_range
    levels = (np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0) - black) * (255 / (white - black))
    return levels.round().clip(0, 255).astype(np.uint8)


def used_range(image: Image.Image) -> PixelRange:
    """The lowest and the highest value, but for a few stray pixels."""
    step = image.width * image.height // _MOST_VALUES + 1
    values = np.concatenate([strip.ravel()[::step].astype(np.float32) for strip in _strips(image)])
    values = values[np.isfinite(values)]
    if not len(values):
        return np.inf, -np.inf
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if low == high:  # the few pixels are all that there is to see
        low, high = values.min(), values.max()
    return float(low), float(high)


def common_range(ranges: list[PixelRange]) -> PixelRange | None:
    """The range that holds them all. None if the values are all equal, or fill most of 16 bits."""
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if low >= high or (low >= 0 and high <= _SIXTEEN_BITS and high - low > _SIXTEEN_BITS / 2):
        return None
    return _short(low), _short(high)


def _short(value: float) -> float:
    return int(value) if value.is_integer() else float(str(np.float32(value)))


def _full_range(image: Image.Image) -> PixelRange:
    if image.mode.startswith("I;16"):
        return 0, _SIXTEEN_BITS
    peak = max(float(np.nan_to_num(strip, posinf=0, neginf=0).max()) for strip in _strips(image))
    spans = (1, 255, _SIXTEEN_BITS) if image.mode == "F" else (_SIXTEEN_BITS,)
    return 0, next((span for span in spans if peak <= span), peak)


def _strips(image: Image.Image) -> Iterator[np.ndarray]:
    """The values as the file has them, a few rows at a time."""
    low_bytes = _low_bytes(image) if _is_deep_colour(image) else None
    image.load()
    for top in range(0, image.height, _STRIP):
        box = 0, top, image.width, min(top + _STRIP, image.height)
        values = np.asarray(image.crop(box))
        if low_bytes is not None:
            values = (values.astype(np.uint16) << 8 | np.asarray(low_bytes.crop(box)))[:, :, :3]
        yield values


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of each value, so this shows only until the image is loaded."""
    tiles = getattr(image, "tile", None)
    colours, _, layout = _raw_mode(tiles[0].args).partition(";") if tiles else ("", "", "")
    return colours in ("RGB", "RGBA", "RGBX") and layout in _OTHER_BYTE


def _low_bytes(image: Image.Image) -> Image.Image:
    """Decoded once more with the opposite byte order, the image shows the bytes that Pillow drops."""
    twin = Image.open(image.fp)  # type: ignore[attr-defined]
    for index, tile in enumerate(twin.tile):
        colours, _, layout = _raw_mode(tile.args).partition(";")
        mode = f"{colours};{_OTHER_BYTE[layout]}"
        twin.tile[index] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
    twin.load()
    return twin


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
