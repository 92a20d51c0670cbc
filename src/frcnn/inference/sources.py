"""What a user gives a detector: the files and addresses behind `source`, and an image in any of its forms."""

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from frcnn import terminal
from frcnn.addresses import Address
from frcnn.datasets.depth import PixelRange, scaled
from frcnn.datasets.images import IMAGE_SUFFIXES, ImageError, opened, read_image, to_rgb_tensor
from frcnn.errors import UserError
from frcnn.files import LEDGER
from frcnn.inference.video import VIDEO_SUFFIXES

_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_CLUTTER = ("._", ".DS_Store", LEDGER)  # how the names start that nobody would miss
_CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
_ROUNDING = 1e-3  # interpolation leaves floats slightly outside their range

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray | Tensor
LeaveOut = Callable[[Path], set[Path]]  # from a folder that is searched to the files below it that are not wanted


class Source(NamedTuple):
    place: Path | Address | int  # an int is a camera's index
    name: Path  # relative to the folder that holds all the sources
    is_video: bool = True


def find_sources(patterns: Sequence[str], *, leave_out: LeaveOut = lambda _: set()) -> list[Source]:
    """Files, folder trees and globs, in order, and then addresses; or one camera."""
    if len(patterns) == 1 and patterns[0].isdecimal() and not Path(patterns[0]).exists():
        return [Source(int(patterns[0]), Path(f"camera{patterns[0]}"))]
    if not patterns:
        raise UserError("the list of sources is empty.\nGive an image, a video, a folder, a glob or an address.")
    local = [pattern for pattern in patterns if "://" not in pattern]
    sources = _local_sources(local, functools.cache(leave_out)) if local else []
    shown: Counter[str] = Counter()
    for url in dict.fromkeys(pattern for pattern in patterns if "://" in pattern):
        address = Address(url, repeat=shown[str(Address(url))])
        shown[str(Address(url))] += 1
        sources.append(Source(address, Path(address.file_name)))
    return sources


def _local_sources(patterns: Sequence[str], leave_out: LeaveOut) -> list[Source]:
    files: dict[str, Path] = {}  # by absolute path
    others: dict[str, Path] = {}
    for pattern in patterns:
        wanted, unwanted = _files(pattern, leave_out)
        files |= {os.path.abspath(file): file for file in wanted}  # noqa: PTH100 (a link keeps its own name)
        others |= {os.path.abspath(file): file for file in unwanted}  # noqa: PTH100
    if names := [str(file) for absolute, file in others.items() if absolute not in files]:
        count = terminal.plural(len(names), "file")
        terminal.say(f"Left out {count}, hidden or not named as an image or video: {terminal.first_few(names)}")
    try:
        root = Path(os.path.commonpath([Path(absolute).parent for absolute in files]))
    except ValueError:
        raise UserError("the sources lie on different drives.\nPredict on one drive at a time.") from None
    return [Source(file, Path(absolute).relative_to(root), _is_video(file)) for absolute, file in files.items()]


def _files(pattern: str, leave_out: LeaveOut) -> tuple[list[Path], list[Path]]:
    """Those to read, and the others."""
    path = Path(pattern)
    if path.is_dir():
        base, matches = path, list(_walk(path, set()))
        nothing = f"there are no images or videos in {path}.\nThese are read: {' '.join(sorted(_SUFFIXES))}."
    elif path.exists():
        return [path], []
    elif re.match(r"(rtsp|http)s?:", pattern):  # not shown, since it may hold a password
        raise UserError("the source is not a valid address.\nGive it as text that starts as in rtsp://, not as a Path.")
    elif glob.escape(pattern) == pattern:
        raise UserError(
            f"source {path.absolute()} does not exist.\nGive an image, a video, a folder, a glob or a camera's index."
        )
    else:
        base = next(parent for parent in path.parents if parent.is_dir())  # brackets in its name are no pattern
        names = sorted(glob.iglob(str(path.relative_to(base)), root_dir=base, recursive=True))  # noqa: PTH207
        matches = [file for name in names for file in _walk(base / name, set())]
        nothing = f"no image or video matches {pattern}.\n* matches within a folder, and ** across folders."
    wanted: list[Path] = []
    others: list[Path] = []
    for file in matches:
        is_output = any(file in leave_out(base / step) for step in file.relative_to(base).parents)
        if not is_output and not file.name.startswith(_CLUTTER):
            is_wanted = (file.suffix.lower() in _SUFFIXES or file.is_dir()) and not file.name.startswith(".")
            (wanted if is_wanted else others).append(file)
    if not wanted:
        raise UserError(nothing)
    return wanted, others


def _walk(path: Path, above: set[Path]) -> Iterator[Path]:
    """Files, and the folders that are not entered: hidden ones, and those that cannot be read."""
    if not path.is_dir() or (above and path.name.startswith(".")):
        yield path
    elif (real := path.resolve()) not in above:  # a link may lead back up
        try:
            entries = sorted(path.iterdir())
        except OSError:
            yield path
            return
        for entry in entries:
            yield from _walk(entry, above | {real})


def _is_video(file: Path) -> bool:
    """By its name or, if that says nothing, by its content."""
    if file.suffix.lower() in _SUFFIXES or not file.is_file():
        return file.suffix.lower() in VIDEO_SUFFIXES
    try:
        with opened(file):
            return False
    except ImageError:
        return True


def to_pixels(image: ImageLike, pixel_range: PixelRange | None = None) -> Tensor:
    if isinstance(image, str | os.PathLike):
        return read_image(_image_file(os.fspath(image)), pixel_range=pixel_range)
    if isinstance(image, bytes | bytearray | memoryview):
        return read_image(bytes(image), pixel_range=pixel_range)
    if isinstance(image, Image.Image):
        return to_rgb_tensor(image, pixel_range)
    if isinstance(image, np.ndarray):
        return _from_array(image, pixel_range, usual_axis=2)
    if isinstance(image, Tensor):
        values = (image.float() if image.is_floating_point() else image).numpy(force=True)
        return _from_array(values, pixel_range, usual_axis=0)
    raise TypeError(
        f"an image is a path, a file's bytes, a PIL image, an array or a tensor, not {type(image).__name__}"
    )


def _image_file(name: str) -> Path:
    file = Path(name).expanduser()
    if "://" in name or file.suffix.lower() in VIDEO_SUFFIXES or os.path.isdir(file):  # noqa: PTH112 (it never raises)
        kind = "an address" if "://" in name else f"the folder {name}" if file.is_dir() else f"the video {name}"
        raise UserError(f"{kind} is not an image.\nUse: for found in detector.stream(source): ...")
    return file


def _from_array(values: np.ndarray, pixel_range: PixelRange | None, *, usual_axis: int) -> Tensor:
    """`usual_axis` is where the channels are if the shape leaves that open."""
    shape = values.shape
    if values.ndim == 2:
        values, usual_axis = values[None], 0
    axes = [axis for axis in (usual_axis, 2 - usual_axis) if values.ndim == 3 and values.shape[axis] in _CHANNELS]
    if not axes or not values.size:
        raise UserError(
            f"an image of shape {shape} cannot be read.\n"
            "Give H×W, H×W×C or C×H×W with 1, 3 or 4 channels, and several images as a list."
        )
    values = np.moveaxis(values, axes[0], 2)
    colours = _eight_bits(values[:, :, :3], pixel_range)
    if values.shape[2] == 4 and not pixel_range:  # what is transparent gets a background, as in a file
        return to_rgb_tensor(Image.fromarray(np.dstack([colours, _eight_bits(values[:, :, 3], None)])))
    return torch.from_numpy(np.array(colours)).permute(2, 0, 1).expand(3, -1, -1)


def _eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    white = {"f": 1, "b": 1, "u": 65535 if values.itemsize == 2 else 255}.get(values.dtype.kind, 255)
    fits = -_ROUNDING <= values.min() <= values.max() <= white + _ROUNDING
    if pixel_range and (not fits or pixel_range[1] <= white):  # the values are those of the training images' files
        return scaled(values, pixel_range)
    if not fits:
        raise UserError(
            f"an image of {values.dtype} must hold values from 0 to {white}, not {values.min()} to {values.max()}.\n"
            "Give uint8 RGB pixels, not normalised: the model does that itself."
        )
    return (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)
