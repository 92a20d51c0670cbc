"""Copies of images for a labelling tool: their names in one flat folder, and content that it loads."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from frcnn.datasets.depth import PixelRange
from frcnn.datasets.formats.names import is_name_list
from frcnn.datasets.images import is_image_name, opened, orientation_of, read_pil_image
from frcnn.datasets.vocabulary import caseless
from frcnn.files import UniqueNames

# The kinds of image that all tools load, and the suffixes by which they find them.
_PORTABLE = {
    "JPEG": (".jpg", ".jpeg"),
    "MPO": (".jpg", ".jpeg"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
}
_LOSSLESS = ("GIF", "PPM", "PNG", "BMP", "TIFF")
_NOT_IN_LISTS = re.compile("[\x00-\x1f\\\\\ud800-\udfff]")


def flat_stems(names: Sequence[Path]) -> list[str]:
    """Each image's own stem if no other has it, or else one made of its whole path. Label files go by the stem."""
    own = [_listable(name.stem) for name in names]
    counts = Counter(map(caseless, own))

    def is_unique(stem: str) -> bool:
        names_another = is_image_name(stem) and stem.rpartition(".")[0] in counts  # a.png.txt could be for a.png
        return counts[stem] == 1 and not names_another

    kept = {index: stem for index, stem in enumerate(own) if is_unique(caseless(stem))}
    others = {
        index: _listable("_".join((*name.parent.parts, name.stem)).replace(".", "_"))
        for index, name in enumerate(names)
        if index not in kept
    }
    taken = UniqueNames()
    stems = {index: claim_stem(taken, stem) for index, stem in (kept | others).items()}
    return [stems[index] for index in range(len(names))]


def claim_stem(taken: UniqueNames, stem: str) -> str:
    """With room for any suffix."""
    return taken.claim(Path(f"{stem}.jpeg")).stem


def _listable(stem: str) -> str:
    """One that survives as a line of a list, and whose label file is no classes.txt."""
    stem = _NOT_IN_LISTS.sub("_", stem).strip().lstrip("#. ") or "image"
    return f"{stem}_" if is_name_list(f"{stem}.txt") else stem


def portable_copy(
    file: Path, pixel_range: PixelRange | None, *, upright: bool = False, for_browser: bool = False
) -> tuple[str, bytes]:
    """A suffix and content that every tool loads: the file's own bytes, where they will do.

    `upright` turns the pixels of a photo that has an EXIF orientation, which some tools follow and some do not.
    """
    with opened(file) as image:
        kind, must_turn = image.format or "", upright and orientation_of(image) != 1
    if kind in _PORTABLE and not must_turn and not (for_browser and kind == "TIFF"):
        content = file.read_bytes()
    else:
        kind = "PNG" if kind in _LOSSLESS else "JPEG"
        content = encode_image(read_pil_image(file, pixel_range=pixel_range), kind)
    return file.suffix if file.suffix.lower() in _PORTABLE[kind] else _PORTABLE[kind][0], content


def encode_image(image: Image.Image, kind: str) -> bytes:
    content = io.BytesIO()
    image.save(content, kind, quality=95)
    return content.getvalue()
