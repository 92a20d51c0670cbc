"""Whatever a caller has a picture in, as the (3, H, W) uint8 RGB tensor that the model takes."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from frcnn.addresses import masked
from frcnn.datasets.depth import PixelRange, scaled
from frcnn.datasets.images import read_image, to_rgb_tensor
from frcnn.errors import UserError
from frcnn.inference.video import VIDEO_SUFFIXES

ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray | Tensor

_CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
_ROUNDING = 1e-3  # interpolation leaves floats slightly outside their range


def to_pixels(image: ImageLike, pixel_range: PixelRange | None = None) -> Tensor:
    if isinstance(image, str | os.PathLike):
        return read_image(_picture_file(os.fspath(image)), pixel_range=pixel_range)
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


def _picture_file(name: str) -> Path:
    file = Path(name).expanduser()
    if "://" in name or file.suffix.lower() in VIDEO_SUFFIXES or os.path.isdir(file):  # noqa: PTH112 (it never raises)
        kind = "an address" if "://" in name else "a folder" if file.is_dir() else "a video"
        raise UserError(f"{masked(name)} is {kind}, not a picture.\nUse: for found in detector.stream(source): ...")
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
    colours = np.moveaxis(values, axes[0], 2)[:, :, :3]
    return torch.from_numpy(np.array(_eight_bits(colours, pixel_range))).permute(2, 0, 1).expand(3, -1, -1)


def _eight_bits(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    white = {"f": 1, "b": 1, "u": 65535 if values.itemsize == 2 else 255}.get(values.dtype.kind, 255)
    fits = -_ROUNDING <= values.min() <= values.max() <= white + _ROUNDING
    if pixel_range and (not fits or pixel_range[1] <= white):  # the values are those of the training pictures' files
        return scaled(values, pixel_range)
    if not fits:
        raise UserError(
            f"an image of {values.dtype} must hold values from 0 to {white}, not {values.min()} to {values.max()}.\n"
            "Give uint8 RGB pixels, not normalised: the model does that itself."
        )
    return (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)
