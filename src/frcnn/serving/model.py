"""A Detector behind a queue: one thread decodes the next images while another runs the model."""

import asyncio
import functools
import hashlib
import itertools
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from torch import Tensor

from frcnn import terminal
from frcnn.config.settings import ServeSettings
from frcnn.data.tiles import tile_count
from frcnn.datasets import images
from frcnn.inference.detector import Detector
from frcnn.inference.prediction import DetectOptions, Prediction
from frcnn.serving import limits


class _Job(NamedTuple):
    pixels: Tensor
    options: DetectOptions
    result: Future[Prediction]


class ServedModel:
    def __init__(self, detector: Detector, file: Path, settings: ServeSettings) -> None:
        self.detector, self.name, self.settings = detector, file.name, settings
        self.default_options = self.options()
        self.default_classes = list(itertools.compress(detector.classes, self.default_options.thresholds.isfinite()))
        with file.open("rb") as content:
            self.digest = hashlib.file_digest(content, "sha256").hexdigest()
        detector.batch_size = settings.batch_size or detector.batch_size
        self._decoded = asyncio.Semaphore(2 * detector.batch_size)  # the others wait as files, which are far smaller
        self._waiting: deque[_Job] = deque()
        self._decoder, self._runner = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._runner.shutdown(cancel_futures=True)

    def options(self, **asked: Any) -> DetectOptions:
        """The command's own, but for those that are asked for."""
        own = {name: getattr(self.settings, name) for name in ("threshold", "classes", "tile", "tile_overlap")}
        return self.detector.check_options(**own | {name: value for name, value in asked.items() if value is not None})

    async def detect(self, content: bytes, options: DetectOptions, request: Request) -> tuple[Prediction, Tensor]:
        """The objects in an image file, and its upright pixels."""
        await asyncio.to_thread(_check_header, content, options)  # so that a refusal does not wait its turn
        async with self._decoded:
            if await request.is_disconnected():
                raise ClientDisconnect
            decode = functools.partial(images.read_image, content, pixel_range=self.detector.card.pixel_range)
            job = _Job(await asyncio.wrap_future(self._decoder.submit(decode)), options, Future())
            self._waiting.append(job)
            self._runner.submit(self._run_batch)
            found = await asyncio.wrap_future(job.result)
        if found.capped and options.thresholds.min() > 0:
            warn_once(self.detector.card.cap_warning("an image"))
        return found, job.pixels

    def _run_batch(self) -> None:
        """Takes those that wait now, and never waits for more."""
        taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), self.detector.batch_size))]
        wanted = [job for job in taken if job.result.set_running_or_notify_cancel()]
        for _, alike in itertools.groupby(wanted, lambda job: (job.options.thresholds.tolist(), job.options[1:])):
            jobs = list(alike)
            try:
                predictions = self.detector.predict_batch([job.pixels for job in jobs], jobs[0].options)
            except Exception as error:  # such as a GPU out of memory: these requests fail, and the next go on
                for job in jobs:
                    job.result.set_exception(error)
            else:
                for job, found in zip(jobs, predictions, strict=True):
                    job.result.set_result(found)


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    terminal.warn(message)


def _check_header(content: bytes, options: DetectOptions) -> None:
    too_large = f"The image is over the limit of {limits.MAX_PIXELS:,} pixels. Shrink it, or use `frcnn predict`."
    try:
        with images.opened(content) as image:
            kind, (width, height) = image.format, image.size
    except images.ImageError as error:
        if f"{images.MAX_PIXELS:,} pixels" in error.reason:
            raise HTTPException(413, too_large) from None
        raise
    # Pillow knows more formats, and hands some of them to other programs.
    if kind not in map(Image.registered_extensions().get, images.IMAGE_SUFFIXES):
        raise images.ImageError(content, f"{kind} files are not read; send a JPEG, PNG, WebP or TIFF file")
    if width * height > limits.MAX_PIXELS:
        raise HTTPException(413, too_large)
    if options.tile and (count := tile_count(height, width, options.tile, options.overlap)) > limits.MAX_TILES:
        raise HTTPException(
            413,
            f"Tiles of {options.tile} px cut this image into {count:,}, and the limit is {limits.MAX_TILES:,}. "
            "Use a larger tile, or `frcnn predict`.",
        )
