"""What an image file tells without being decoded: its size, its orientation, and whether it is complete."""

import hashlib
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from PIL import ExifTags, Image, ImageSequence

from frcnn.datasets import depth
from frcnn.datasets.images import MAX_PIXELS, ImageError, opened, orientation_of, read_pil_image, swaps_axes

PEEK = 4096  # bytes read at each end of the file
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)
_PNG_METADATA = (b"eXIf", b"Raw profile", b"XML:com.adobe.xmp", b"acTL")


class Header(NamedTuple):
    height: int  # upright
    width: int
    orientation: int
    length: int  # of the file
    signature: int  # of its length and both its ends, so equal for identical files
    is_deep: bool  # it has more than 8 bits a channel
    pages: int  # or frames; only the first is read


def read_header(path: str) -> Header:
    header = read_header_if_small(path, MAX_PIXELS)
    assert header is not None
    return header


def read_header_if_small(path: str, most_pixels: int) -> Header | None:
    """None for a larger image that might have to be decoded."""
    try:
        with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
            start = end = file.read(PEEK)
            length = len(start)
            if length == PEEK:
                length = file.seek(-PEEK, os.SEEK_END) + PEEK
                end = file.read(PEEK)
    except (OSError, TypeError) as error:
        reason = "the file is missing" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", None)
        raise ImageError(path, reason or "it is not a regular file") from None
    if not length:
        raise ImageError(path, "the file is empty")
    height, width = _plain_size(start, end)
    orientation, deep, pages = 1, False, 1
    if not 0 < height * width <= MAX_PIXELS:
        with opened(path) as image:
            if image.width * image.height > most_pixels:
                return None
            deep = depth.is_deep(image)
            orientation = orientation_of(image)  # which decodes a PNG, to find a tag after its pixels
            # Pillow gives a TIFF's size upright already.
            width, height = image.size[:: -1 if swaps_axes(orientation) and image.format != "TIFF" else 1]
            complete = _ends_properly(image, start, end, length)
            pages = _count_pages(image)
        if not complete:
            del image  # a PNG's pixels
            read_pil_image(path, at_least=(1, 1))  # some cameras append data, so only decoding can tell
    digest = hashlib.sha256(length.to_bytes(8) + start + end).digest()
    return Header(height, width, orientation, length, int.from_bytes(digest[:8]), deep, pages)


def _count_pages(image: Image.Image) -> int:
    """Without previews: a camera's further images, and the smaller levels of a pyramid."""
    size, pages = image.size, 1
    with suppress(Exception):  # damage after the first page must not cost the image
        if image.format != "TIFF":
            return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        for page in ImageSequence.Iterator(image):
            is_preview = page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101 or 2 * page.width <= size[0] + 1  # type: ignore[attr-defined]
            pages += page.tell() > 0 and not is_preview
    return pages


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _plain_size(start: bytes, end: bytes) -> tuple[int, int]:
    """Height and width of a complete 8-bit JPEG or PNG without metadata, far faster than Pillow. Else zeros."""
    if start.startswith(_PNG) and end[-8:-4] == b"IEND" and b"IDAT" in start[33:] and start[24] <= 8:
        if not any(mark in start or mark in end for mark in _PNG_METADATA):
            width, height = struct.unpack_from(">II", start, 16)
            return height, width
    elif start.startswith(_JPEG) and end.endswith(b"\xff\xd9"):
        position, size = 2, (0, 0)
        while position + 10 < len(start) and start[position] == 0xFF and (marker := start[position + 1]) != 0xE1:
            if marker == 0xDA:
                return size
            if marker in _JPEG_FRAMES and start[position + 4] == 8:
                size = struct.unpack_from(">HH", start, position + 5)
            position += 2 + (start[position + 2] << 8 | start[position + 3])
    return 0, 0


def _ends_properly(image: Image.Image, start: bytes, end: bytes, length: int) -> bool:
    if image.format == "TIFF":
        tags = image.tag_v2  # type: ignore[attr-defined]
        pieces = zip(tags.get(273) or tags.get(324) or (), tags.get(279) or tags.get(325) or (), strict=False)
        return max((offset + count for offset, count in pieces), default=length + 1) <= length
    if image.format == "BMP":
        return int.from_bytes(start[2:6], "little") == length
    if image.format == "WEBP":
        return int.from_bytes(start[4:8], "little") + 8 <= length
    return end[-8:-4] == b"IEND" if image.format == "PNG" else start.startswith(_JPEG) and end.endswith(b"\xff\xd9")
