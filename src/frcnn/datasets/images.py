"""Reading image files as 8-bit RGB, turned upright by EXIF."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from frcnn.datasets import depth
from frcnn.datasets.depth import PixelRange
from frcnn.errors import UserError, import_extra

if TYPE_CHECKING:
    from torch import Tensor

File = str | Path | bytes  # a path, or a file's content

CAMERA_SUFFIXES = frozenset({".heic", ".heif", ".mpo"})  # few tools open these, so a JPEG copy often lies beside one
IMAGE_SUFFIXES = CAMERA_SUFFIXES | frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
)
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"
LFS_POINTER_REASON = "it is only a Git LFS pointer; run `git lfs pull` in the clone to fetch the file"
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")
_TRUNCATED = "the file is truncated"
_JPEG_END = b"\xff\xd9"
_JPEG_NOISE = b"".join(b"\x5a\xc3" * 64 + bytes([0xFF, 0xD0 + restart]) for restart in (*range(8), 0))
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns about large images and damaged metadata; we have a limit and a policy for both.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class ImageError(UserError):
    def __init__(self, path: File, reason: str) -> None:
        path = f"of {len(path):,} bytes" if isinstance(path, bytes) else path
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        stop = "" if "pip install" in self.reason else "."  # which would be pasted with the command
        return f"Cannot read the image {self.path}: {self.reason}{stop}"


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_camera_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in CAMERA_SUFFIXES


def read_image(
    path: File, *, at_least: tuple[int, int] | None = None, pixel_range: PixelRange | None = None
) -> "Tensor":
    """(3, H, W) uint8. With `at_least` (height, width), a large JPEG may decode smaller, but not below that.

    `pixel_range` applies to images of more than 8 bits.
    """
    return _to_tensor(read_pil_image(path, at_least=at_least, pixel_range=pixel_range))


def to_rgb_tensor(image: Image.Image, pixel_range: PixelRange | None = None) -> "Tensor":
    """(3, H, W) uint8 from an image that is already open."""
    return _to_tensor(_upright_rgb(image, pixel_range))


def read_pil_image(
    path: File, *, at_least: tuple[int, int] | None = None, pixel_range: PixelRange | None = None
) -> Image.Image:
    """As `read_image`, but as a Pillow image."""

    def decode(ending: bytes) -> Image.Image:
        with opened(path, ending=ending) as image:
            if at_least is not None:
                height, width = max(at_least[0], 1), max(at_least[1], 1)
                image.draft(None, (height, width) if swaps_axes(orientation_of(image)) else (width, height))
            return _upright_rgb(image, pixel_range)

    try:
        return decode(b"")
    except ImageError as error:
        if error.reason != _TRUNCATED or not _lacks_only_its_end_marker(path):
            raise ImageError(path, error.reason) from None
    return decode(_JPEG_END)


def _lacks_only_its_end_marker(path: File) -> bool:
    """A JPEG decoder makes up missing pixels from whatever follows. If noise changes none, none are missing."""

    def checksum(ending: bytes) -> int | None:
        with opened(path, ending=ending) as image:
            return hash(image.tobytes()) if image.format in ("JPEG", "MPO") else None

    try:
        plain = checksum(_JPEG_END)
        return plain is not None and plain == checksum(_JPEG_NOISE + _JPEG_END)
    except ImageError:
        return False


@contextmanager
def opened(path: File, *, ending: bytes = b"") -> Iterator[Image.Image]:
    """The undecoded image. Whatever goes wrong with it inside the block becomes an ImageError.

    `ending` is appended to the file's content.
    """
    too_large = f"it has more than {MAX_PIXELS:,} pixels, which is the limit; cut it into tiles"
    try:
        with io.BytesIO(path) if isinstance(path, bytes) else Path(path).open("rb") as file:
            content = io.BytesIO(file.read().removesuffix(b"\xff") + ending) if ending else file
            with _identified(content, path) as image:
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
        raise ImageError(path, "it is empty, damaged or not an image") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        reason = _TRUNCATED if "truncated" in str(error).lower() else getattr(error, "strerror", None)
        raise ImageError(path, reason or f"it is damaged ({error})") from None


def _identified(file: BinaryIO, path: File) -> Image.Image:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        start = file.read(64)
        if start.startswith(LFS_POINTER_START):
            raise ImageError(path, LFS_POINTER_REASON) from None
        if start[4:8] != b"ftyp" or start[8:12] not in _HEIC_BRANDS:
            raise
    try:
        import_extra("pillow_heif", extra="heic").register_heif_opener()
    except UserError as error:
        raise ImageError(path, "it is HEIC, and " + " ".join(str(error).splitlines())) from None
    return Image.open(file)


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8. A missing, invalid or unreadable tag means 1, as stored."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata must not cost the image
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def swaps_axes(orientation: int) -> bool:
    return orientation >= 5


def _upright_rgb(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    original = image
    if depth.is_deep_grey(image) or (pixel_range and depth.is_deep(image)):
        image = depth.to_eight_bits(image, pixel_range)
    original.load()  # first, because Pillow turns a TIFF while loading it, and then drops the tag
    turn = _TURNS.get(orientation_of(original))
    if original.has_transparency_data and not depth.is_deep_grey(original):
        image = _on_background(image, original)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # with its tag, the upright image would be turned again
    return image


def _on_background(image: Image.Image, original: Image.Image) -> Image.Image:
    """On white, as in a viewer; or on black or grey, where white would hide what the image shows."""
    layers = original.convert("RGBA")
    alpha, colours = layers.getchannel("A"), (layers if image is original else image).convert("RGB")
    counts = alpha.histogram()
    is_band = original.format == "TIFF" and not counts[0]  # such as infrared, which is often tagged as alpha
    if is_band or sum(counts) in (counts[0], counts[255]):  # some programs leave an unused alpha at 0
        return colours
    levels = np.array(colours.convert("L").histogram(alpha))
    hidden = {level: levels[max(level - 24, 0) : level + 25].sum() / levels.sum() for level in (255, 0, 128)}
    level = min(hidden, key=lambda level: max(hidden[level], 0.1))
    return Image.composite(colours, Image.new("RGB", image.size, (level,) * 3), alpha)


def _to_tensor(image: Image.Image) -> "Tensor":
    import torch  # here, so that checking a dataset does not wait for it

    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
