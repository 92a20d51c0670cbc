"""Looking at the image files of a dataset, each once, and finding those that show the same picture."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn.data.headers import PEEK, Header, read_header
from frcnn.data.images import ImageError, read_picture
from frcnn.progress import Bar

_THUMBNAIL = 16


class Inspector:
    def __init__(self, *, decode: bool) -> None:
        self.decode = decode
        self.headers: dict[str, Header] = {}
        self.faults: dict[str, str] = {}
        self._thumbnails: dict[str, np.ndarray] = {}
        self._digests: dict[object, bytes] = {}

    def inspect(self, paths: Iterable[str]) -> None:
        """Enter each file into `headers` or `faults`."""
        new = [path for path in dict.fromkeys(paths) if path not in self.headers and path not in self.faults]
        with Bar("Opening images", total=len(new)) as bar:
            for path in new:
                try:
                    self.headers[path] = read_header(path)
                except ImageError as error:
                    self.faults[path] = error.reason
                bar.advance()
        if self.decode:
            for path, reason in self._decode([path for path in new if path in self.headers], "Decoding images").items():
                self.faults[path] = reason
                del self.headers[path]

    def identical(self, paths: Sequence[str]) -> list[tuple[int, int]]:
        """Pairs of indices whose files are equal byte for byte: each with the first of its kind."""
        alike = defaultdict(list)
        for index, path in enumerate(paths):
            alike[self.headers[path].signature if path in self.headers else path].append(index)
        pairs = []
        for indices in (each for each in alike.values() if len(each) > 1):
            firsts: dict[bytes, int] = {}
            for index in indices:
                if (first := firsts.setdefault(self._digest(paths[index]), index)) != index:
                    pairs.append((first, index))
        return pairs

    def lookalikes(self, paths: Sequence[str]) -> list[tuple[int, int]]:
        """Pairs of indices that show one picture, saved again or at another size."""
        self._decode([path for path in paths if path in self.headers and path not in self._thumbnails], "Comparing")
        known = np.array([index for index, path in enumerate(paths) if path in self._thumbnails], dtype=int)
        if not len(known):
            return []
        thumbnails = np.stack([self._thumbnails[paths[index]] for index in known])
        sizes = np.array([self.headers[paths[index]][:2] for index in known])
        return [(int(known[one]), int(known[other])) for one, other in _close_pairs(thumbnails, sizes)]

    def _decode(self, paths: list[str], title: str) -> dict[str, str]:
        """Keeps the thumbnails, and returns the faults."""
        faults = {}
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        try:
            with Bar(title, total=len(paths)) as bar:
                for path, result in zip(paths, pool.map(_thumbnail, paths), strict=True):
                    if isinstance(result, str):
                        faults[path] = result
                    else:
                        self._thumbnails[path] = result
                    bar.advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return faults

    def _digest(self, path: str) -> bytes:
        if path not in self.headers or self.headers[path].length <= 2 * PEEK:
            return b""  # the signature covered it all
        with Path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            key = (status.st_dev, status.st_ino) if status.st_ino else path
            if key not in self._digests:
                self._digests[key] = hashlib.file_digest(file, "sha256").digest()
        return self._digests[key]


def _thumbnail(path: str) -> np.ndarray | str:
    try:
        picture = read_picture(path, at_least=(8 * _THUMBNAIL, 8 * _THUMBNAIL))
    except ImageError as error:
        return error.reason
    return np.asarray(picture.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)).ravel()


def _close_pairs(thumbnails: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each thumbnail with one that it nearly equals. Only those of about the same brightness are compared."""
    brightness = thumbnails.mean(axis=1)
    order = np.argsort(brightness, kind="stable")
    brightness = brightness[order]
    for start in range(0, len(order), 256):
        rows = order[start : start + 256]
        first = int(np.searchsorted(brightness, brightness[start] - 2))
        columns = order[first : start + 256]
        ones, others = (thumbnails[each].astype(np.float32) - 128 for each in (rows, columns))
        squared = (ones**2).sum(1)[:, None] + (others**2).sum(1) - 2 * ones @ others.T
        contrast = ones.reshape(len(rows), -1, 3).std(axis=1).mean(axis=1)
        near = squared < ones.shape[1] * (0.12 * contrast[:, None]) ** 2
        near &= np.arange(first, first + len(columns)) < np.arange(start, start + len(rows))[:, None]
        for row in np.flatnonzero(near.any(axis=1)):
            options = np.flatnonzero(near[row])
            for column in options[np.argsort(squared[row, options], kind="stable")[:8]]:
                one, other = rows[row], columns[column]
                if _same_picture(np.abs(ones[row] - others[column]).max(), sizes[one], sizes[other]):
                    yield min(one, other), max(one, other)
                    break


def _same_picture(largest_difference: float, size: np.ndarray, other_size: np.ndarray) -> bool:
    """Frames of a fixed camera have one size and differ in a small spot, so equal sizes must agree closely."""
    if (size == other_size).all():
        return largest_difference <= 4
    return bool(abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) < 0.02)
