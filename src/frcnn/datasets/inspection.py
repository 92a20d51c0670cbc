"""Looking at the image files of a dataset, each once: their headers, thumbnails and keys, and their copies."""

import base64
import hashlib
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from frcnn.datasets.depth import PixelRange, common_range, used_range
from frcnn.datasets.headers import PEEK, Header, read_header, read_header_if_small
from frcnn.datasets.images import ImageError, opened, read_pil_image
from frcnn.errors import RunError, UserError
from frcnn.files import replacing, user_cache
from frcnn.terminal import Bar

_THUMBNAIL, _DETAIL = 16, 64  # sides at which images are compared: all of them, then the closest
_CLOSEST = 3
_THREADS, _HEADERS_AT_ONCE = 8, 256
_PIXELS_AT_ONCE = 100_000_000  # in all threads; one takes up to 8 bytes while it is decoded and converted
_RANGE_SAMPLE = 256  # images whose values decide a dataset's pixel range
_CACHED_BYTES, _CACHED_SETS = 100 << 20, 8  # less is decoded in a moment
# Different images in these formats may have the same length and the same ends, so their keys have their names too.
_UNCOMPRESSED = (".bmp", ".tif", ".tiff", ".ppm", ".pgm")
_KEY = np.dtype("<u8")
T = TypeVar("T")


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
        small = partial(read_header_if_small, most_pixels=_PIXELS_AT_ONCE // _THREADS)
        results = dict(_for_each(small, {_THREADS: new}, "Opening images", _HEADERS_AT_ONCE))
        if large := [path for path, result in results.items() if result is None]:
            results.update(_for_each(read_header, {1: large}, "Opening large images", 1))
        for path, result in results.items():
            if isinstance(result, ImageError):
                self.faults[path] = result.reason
            elif result is not None:
                self.headers[path] = result
        if self.decode:
            for path, reason in self._decode([path for path in new if path in self.headers], "Decoding images").items():
                self.faults[path] = reason
                del self.headers[path]

    def keys(self, paths: Sequence[str]) -> np.ndarray:
        """A number for each image, by which a checkpoint knows it after it has moved; 0 if it was not opened."""
        keys = np.zeros(len(paths), _KEY)
        for index, path in enumerate(paths):
            if path in self.headers:
                name = path.rpartition(os.sep)[2] if path.lower().endswith(_UNCOMPRESSED) else ""
                keys[index] = self.headers[path].signature ^ zlib.crc32(os.fsencode(name))
        return keys

    def pixel_range(self, paths: Iterable[str]) -> PixelRange | None:
        """The values that those with more than 8 bits use; None if there are none, or their full range suits."""

        def measure(path: str) -> PixelRange:
            with opened(path) as image:
                return used_range(image)

        deep = sorted(path for path in paths if path in self.headers and self.headers[path].is_deep)
        if not deep:
            return None
        sample = deep[:: math.ceil(len(deep) / _RANGE_SAMPLE)]
        results = _for_each(measure, self._by_threads(sample), "Measuring pixel values", 1)
        ranges = [result for _, result in results if not isinstance(result, ImageError)]
        return common_range(ranges) if ranges else None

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

    def thumbnails(self, paths: Sequence[str]) -> np.ndarray:
        """(I, 16, 16, 3), and black for an image that cannot be read. Those of a large dataset are cached."""
        self.inspect(paths)
        readable = [path for path in dict.fromkeys(paths) if path in self.headers]
        new = [path for path in readable if path not in self._thumbnails and not self.headers[path].is_deep]
        if sum(self.headers[path].length for path in new) > _CACHED_BYTES:
            self._decode_with_cache(new)
        else:
            self._decode(new, "Comparing images")
        deep = self._by_threads([path for path in readable if self.headers[path].is_deep])
        found = self._thumbnails | dict(_for_each(_deep_thumbnail, deep, "Comparing images", 1))
        thumbnails = np.zeros((len(paths), 3 * _THUMBNAIL**2), np.uint8)
        for row, thumbnail in zip(thumbnails, map(found.get, paths), strict=True):
            row[:] = thumbnail if isinstance(thumbnail, np.ndarray) else 0
        return thumbnails.reshape(-1, _THUMBNAIL, _THUMBNAIL, 3)

    def same_images(self, paths: Sequence[str]) -> list[tuple[int, int]]:
        """Pairs of indices whose images are so surely one that either may be dropped."""
        pairs = self.identical(paths)
        copies = {other for _, other in pairs}
        # The thumbnails of deep images may all look black.
        rest = [
            index
            for index, path in enumerate(paths)
            if index not in copies and path in self.headers and not self.headers[path].is_deep
        ]
        alike = self.lookalikes([paths[index] for index in rest], strictly=True)
        return pairs + [(rest[one], rest[other]) for one, other in alike]

    def lookalikes(self, paths: Sequence[str], among: int = 4096, *, strictly: bool = False) -> list[tuple[int, int]]:
        """Pairs of indices that show one image, saved again or at another size.

        Each is compared with at most `among` of about its brightness, which keeps the time linear.
        `strictly`, images of two sizes must agree everywhere too.
        """
        self._decode([path for path in paths if path in self.headers and path not in self._thumbnails], "Comparing")
        known = np.array([index for index, path in enumerate(paths) if path in self._thumbnails], dtype=int)
        if not len(known):
            return []
        thumbnails = np.stack([self._thumbnails[paths[index]] for index in known])
        detail = lru_cache(maxsize=1024)(lambda index: _thumbnail(paths[index], _DETAIL))
        pairs = []
        for one, options in _close_thumbnails(thumbnails, among):
            index = int(known[one])
            for other in known[options].tolist():
                difference = np.abs(detail(index).astype(int) - detail(other))
                if _same_image(self.headers[paths[index]], self.headers[paths[other]], difference, strictly):
                    pairs.append((min(index, other), max(index, other)))
                    break
        return pairs

    def _decode(self, paths: list[str], title: str) -> dict[str, str]:
        """Keeps the thumbnails, and returns the faults."""
        faults = {}
        for path, result in _for_each(_thumbnail, self._by_threads(paths), title, 1 + len(paths) // 1000):
            if isinstance(result, ImageError):
                faults[path] = result.reason
            else:
                self._thumbnails[path] = result
        return faults

    def _decode_with_cache(self, paths: list[str]) -> None:
        """Every start of a run, every rank and every `eval` would otherwise decode the whole dataset."""
        files = [(path, self.headers[path].signature, Path(path).stat().st_mtime_ns) for path in paths]
        cache = user_cache() / "thumbnails" / f"{hashlib.sha256(ascii(files).encode()).hexdigest()[:24]}.npy"
        with suppress(OSError, ValueError, EOFError):
            self._thumbnails.update(zip(paths, np.load(cache), strict=True))
            return
        if not self._decode(paths, "Comparing images"):
            with suppress(OSError, RunError, UserError), replacing(cache, sync=False) as stream:
                np.save(stream, [self._thumbnails[path] for path in paths])
                for old in sorted(cache.parent.glob("*.npy"), key=os.path.getmtime, reverse=True)[_CACHED_SETS - 1 :]:
                    old.unlink()

    def _by_threads(self, paths: list[str]) -> dict[int, list[str]]:
        """By how many may be decoded together. A lock would not do: each thread keeps the memory that it has freed."""
        groups = defaultdict(list)
        for path in paths:
            fitting = _PIXELS_AT_ONCE // (self.headers[path].height * self.headers[path].width)
            groups[min(max(fitting, 1), _THREADS)].append(path)
        return groups

    def _digest(self, path: str) -> bytes:
        if path not in self.headers or self.headers[path].length <= 2 * PEEK:
            return b""  # the signature covered it all
        with Path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            key = (status.st_dev, status.st_ino) if status.st_ino else path
            if key not in self._digests:
                self._digests[key] = hashlib.file_digest(file, "sha256").digest()
        return self._digests[key]


def pack_keys(*keys: Sequence[int] | np.ndarray) -> str:
    """All of them as one text, which is quick to copy with a checkpoint's other state."""
    joined = np.unique(np.concatenate([np.asarray(each, _KEY) for each in keys]))
    return base64.b64encode(joined.astype(_KEY).tobytes()).decode()


def unpack_keys(text: str) -> list[int]:
    return np.frombuffer(base64.b64decode(text), _KEY).tolist()


def _for_each(
    read: Callable[[str], T], by_threads: dict[int, list[str]], title: str, at_once: int
) -> Iterator[tuple[str, T | ImageError]]:
    """In threads, which hide the wait for a slow disk, and behind a progress bar."""

    def read_some(paths: list[str]) -> list[tuple[str, T | ImageError]]:
        return [(path, _or_fault(read, path)) for path in paths]

    with Bar(title, total=sum(map(len, by_threads.values()))) as bar:
        for threads, paths in by_threads.items():
            batches = (paths[start : start + at_once] for start in range(0, len(paths), at_once))
            pool = ThreadPoolExecutor(threads)
            try:
                results = pool.map(read_some, batches) if threads > 1 else map(read_some, batches)
                for pair in chain.from_iterable(results):
                    yield pair
                    bar.advance()
            finally:
                pool.shutdown(cancel_futures=True)


def _or_fault(read: Callable[[str], T], path: str) -> T | ImageError:
    try:
        return read(path)
    except ImageError as error:
        return ImageError(path, error.reason)  # without the traceback, which would keep pixels alive


def _thumbnail(path: str, side: int = _THUMBNAIL) -> np.ndarray:
    with opened(path) as image:
        image.verify()  # a PNG's checksums, which decoding passes over
    image = read_pil_image(path, at_least=(8 * side, 8 * side))
    return np.asarray(image.resize((side, side), Image.Resampling.BOX)).ravel()


def _deep_thumbnail(path: str) -> np.ndarray:
    """By the image's own range of values, since 12 bits of 16 would look black."""
    with opened(path) as image:
        pixel_range = common_range([used_range(image)])
    small = read_pil_image(path, pixel_range=pixel_range).resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX)
    return np.asarray(small).ravel()


def _close_thumbnails(thumbnails: np.ndarray, among: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each thumbnail with the few that it most nearly equals. Only those of about the same brightness are compared."""
    brightness = thumbnails.mean(axis=1)
    order = np.argsort(brightness, kind="stable")
    brightness = brightness[order]
    for start in range(0, len(order), 256):
        rows = order[start : start + 256]
        first = max(int(np.searchsorted(brightness, brightness[start] - 2)), start - among)
        columns = order[first : start + 256]
        ones, others = (thumbnails[each].astype(np.float32) - 128 for each in (rows, columns))
        squared = (ones**2).sum(1)[:, None] + (others**2).sum(1) - 2 * ones @ others.T
        contrast = ones.reshape(len(rows), -1, 3).std(axis=1).mean(axis=1)
        near = squared < ones.shape[1] * (0.12 * contrast[:, None]) ** 2
        near &= np.arange(first, first + len(columns)) < np.arange(start, start + len(rows))[:, None]
        for row in np.flatnonzero(near.any(axis=1)):
            options = np.flatnonzero(near[row])
            yield rows[row], columns[options[np.argsort(squared[row, options], kind="stable")[:_CLOSEST]]]


def _same_image(one: Header, other: Header, difference: np.ndarray, strictly: bool) -> bool:
    """Frames of a fixed camera have one size and differ in a small spot, so equal sizes must agree everywhere."""
    leeway = max(1, 4 * _DETAIL / min(one.height, one.width))  # in a small image, JPEG noise is not averaged away
    if (one.height, one.width) == (other.height, other.width):
        return difference.max() <= 8 * min(leeway, 4)
    if strictly and difference.max() > 16 * min(leeway, 4):
        return False
    return abs(one.height * other.width / (one.width * other.height) - 1) < 0.02 and difference.mean() <= 10
