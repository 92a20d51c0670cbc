"""A number for each picture, by which a checkpoint remembers what it was trained on after the files have moved."""

import base64
import os
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import Header

# Different pictures in these formats may have the same length and the same ends, so their names count too.
_UNCOMPRESSED = (".bmp", ".tif", ".tiff", ".ppm", ".pgm")
_KEY = np.dtype("<u8")


def picture_keys(catalog: Catalog, headers: Mapping[str, Header]) -> np.ndarray:
    """0 for a picture that was not opened."""
    keys = np.zeros(len(catalog), _KEY)
    for index, path in enumerate(map(os.fsdecode, catalog.paths.tolist())):
        if path in headers:
            name = path.rpartition(os.sep)[2] if path.lower().endswith(_UNCOMPRESSED) else ""
            keys[index] = headers[path].signature ^ zlib.crc32(os.fsencode(name))
    return keys


def packed(*keys: Sequence[int] | np.ndarray) -> str:
    """All of them as one text, which is quick to copy with a checkpoint's other state."""
    joined = np.unique(np.concatenate([np.asarray(each, _KEY) for each in keys]))
    return base64.b64encode(joined.astype(_KEY).tobytes()).decode()


def unpacked(text: str) -> list[int]:
    return np.frombuffer(base64.b64decode(text), _KEY).tolist()
