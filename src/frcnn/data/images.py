"""Decoding pictures. Training, evaluation and prediction all see the same thing: 8-bit RGB, turned upright by EXIF."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from frcnn.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
)
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns about large pictures and damaged metadata; we have a limit and a policy for both.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class ImageError(UserError):
    def __init__(self, path: str | Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.path}: {self.reason}."


def read_image(path: str | Path, *, at_least: tuple[int, int] | None = None) -> "Tensor":
    """(3, H, W) uint8. With `at_least` (height, width), a large JPEG may decode smaller, but not below that."""
    return _to_tensor(read_picture(path, at_least=at_least))


def to_rgb_tensor(image: Image.Image) -> "Tensor":
    """(3, H, W) uint8 from a picture that is already open."""
    return _to_tensor(_upright_rgb(image))


def read_picture(path: str | Path, *, at_least: tuple[int, int] | None = None) -> Image.Image:
    """As `read_image`, but as a Pillow image."""
    with opened(path) as image:
        if at_least is not None:
            height, width = max(at_least[0], 1), max(at_least[1], 1)
            image.draft(None, (height, width) if swaps_axes(orientation_of(image)) else (width, height))
        return _upright_rgb(image)


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    """The undecoded picture. Whatever goes wrong with it inside the block becomes an ImageError."""
    too_large = f"it has more than {MAX_PIXELS:,} pixels, which is the limit; cut it into tiles"
    try:
        with Path(path).open("rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(path, too_large)
            yield image
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(path, too_large) from None
    except FileNotFoundError:
        raise ImageError(path, "the file is missing") from None
    except UnidentifiedImageError:
        raise ImageError(path, "it is empty, damaged or not a picture") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        reason = "the file is truncated" if "truncated" in str(error).lower() else getattr(error, "strerror", None)
        raise ImageError(path, reason or f"it is damaged ({error})") from None


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8. A missing, invalid or unreadable tag means 1, as stored."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata must not cost the picture
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def swaps_axes(orientation: int) -> bool:
    return orientation >= 5


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()  # first, because Pillow turns a TIFF while loading it, and then drops the tag
    turn = _TURNS.get(orientation_of(image))
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
    if image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # with its tag, the upright picture would be turned again
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Integers span 16 bits; floats span 0 to 1, 8 bits or 16 bits, whichever first holds them."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    spans = (1, 255, 65535) if image.mode == "F" else (65535,)
    white = next((span for span in spans if peak <= span), peak)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _to_tensor(image: Image.Image) -> "Tensor":
    import torch  # here, so that checking a dataset does not wait for it

    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
