"""The Python API: load a trained model and call it on images.

What only a checkpoint or tiles need is imported where it is used, so that an .onnx file starts without Hydra and
torchvision.
"""

import math
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn

from frcnn import terminal
from frcnn.data.tiles import OVERLAP, SMALLEST_TILE
from frcnn.errors import UserError
from frcnn.evaluation.thresholds import AskedThreshold, Threshold, by_label
from frcnn.inference.live import RETRIES
from frcnn.inference.model_card import ModelCard
from frcnn.inference.onnx_model import OnnxModel, is_onnx
from frcnn.inference.prediction import DetectOptions, KeptImage, Prediction, known_classes
from frcnn.inference.sources import ImageLike, Source, find_sources, to_pixels
from frcnn.inference.streaming import Stream
from frcnn.model.structures import Detections

if TYPE_CHECKING:
    from frcnn.inference.pipeline import Pipeline
    from frcnn.runs.checkpoint import Checkpoint

_OVERLAP_OF_OTHER_TILES = 0.25  # more than in training, since such a model has seen few cut objects
_GPU_BATCH = 8

Classes = str | Iterable[Any] | None
Place = str | os.PathLike[str] | int


class Detector:
    """A trained model.

    >>> detector = Detector.load("best.ckpt")
    >>> found = detector("photo.jpg")
    >>> found.names, found.scores, found.boxes
    """

    def __init__(self, model: "Pipeline | OnnxModel", card: ModelCard, *, agnostic_nms: bool = False) -> None:
        self._model = model
        self.card = card
        self.agnostic_nms = agnostic_nms  # for calls that do not say
        on_gpu = isinstance(model, nn.Module) and self.device.type == "cuda"
        self.batch_size = _GPU_BATCH if on_gpu else 1  # images or tiles in one pass
        self._has_warned = False  # of the cap

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        runs_dir: str | os.PathLike[str] = "runs",
        device: str | torch.device = "auto",
        agnostic_nms: bool = False,
        backbone: nn.Module | None = None,
        max_detections: int | None = None,
        score_floor: float | None = None,
        nms_iou: float | None = None,
        test_flip: bool | None = None,
        size: int | None = None,
        proposals: int | None = None,
    ) -> "Detector":
        """Read a checkpoint or an exported .onnx file. No code that it names is ever run.

        "best" and "last" are those checkpoints of the most recent run in `runs_dir`. `agnostic_nms` is the default
        of the calls.

        A model that was trained with a `backbone` of your own needs that again. The arguments after it replace the
        model's own settings: a smaller input `size` (the short side) or fewer `proposals` trade accuracy for speed.
        """
        file = Path(path).expanduser()
        if path in ("best", "last"):
            from frcnn.runs.finding import newest_checkpoint

            file = newest_checkpoint("path", str(path), Path(runs_dir).expanduser())
        settings = {
            "max_detections": max_detections,
            "score_floor": score_floor,
            "nms_iou": nms_iou,
            "test_flip": test_flip,
            "size": size,
            "proposals": proposals,
        }
        if not is_onnx(file):
            from frcnn.inference.pipeline import with_settings
            from frcnn.runs.checkpoint import read_checkpoint

            checkpoint = with_settings(read_checkpoint(file), settings)
            return cls.from_checkpoint(checkpoint, device=device, agnostic_nms=agnostic_nms, backbone=backbone)
        if given := [name for name, value in settings.items() if value is not None]:
            key = given[0] if given[0] in ("size", "proposals") else f"model.{given[0]}"
            raise UserError(f"{given[0]} is fixed inside {file}.\nExport the checkpoint again with {key}.")
        model = OnnxModel.load(file, device=str(device))
        if device == "auto":
            _say_choice(f"{model.device}, with ONNX Runtime")
        return cls(model, model.card, agnostic_nms=agnostic_nms)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: "Checkpoint",
        *,
        device: str | torch.device = "auto",
        agnostic_nms: bool = False,
        backbone: nn.Module | None = None,
    ) -> "Detector":
        from frcnn.inference.pipeline import Pipeline

        pipeline = Pipeline.from_checkpoint(checkpoint, backbone).to(_available(device))
        return cls(pipeline, ModelCard.from_checkpoint(checkpoint), agnostic_nms=agnostic_nms)

    @property
    def device(self) -> torch.device:
        """Where the model runs. Images may be anywhere, and predictions are on the CPU."""
        return next(self._model.parameters()).device if isinstance(self._model, nn.Module) else self._model.device

    @property
    def classes(self) -> tuple[str, ...]:
        return self.card.classes

    @property
    def threshold(self) -> Threshold:
        """The score threshold that had the best F1 in validation, unless the model was exported with another."""
        return self.card.threshold

    @property
    def class_thresholds(self) -> dict[str, float] | None:
        """What threshold="per_class" stands for; None if the model was not validated."""
        return self.card.class_thresholds

    @overload
    def __call__(  # type: ignore[overload-overlap]  # a str is a sequence too
        self,
        images: ImageLike,
        *,
        threshold: AskedThreshold = ...,
        classes: Classes = ...,
        features: bool = ...,
        tile: int | None = ...,
        tile_overlap: float | None = ...,
        agnostic_nms: bool | None = ...,
    ) -> Prediction: ...

    @overload
    def __call__(
        self,
        images: Sequence[ImageLike],
        *,
        threshold: AskedThreshold = ...,
        classes: Classes = ...,
        features: bool = ...,
        tile: int | None = ...,
        tile_overlap: float | None = ...,
        agnostic_nms: bool | None = ...,
    ) -> list[Prediction]: ...

    def __call__(
        self,
        images: Any,
        *,
        threshold: AskedThreshold = None,
        classes: Classes = None,
        features: bool = False,
        tile: int | None = None,
        tile_overlap: float | None = None,
        agnostic_nms: bool | None = None,
    ) -> Prediction | list[Prediction]:
        """Detect in one image, or in each of a list.

        An image is a path, a file's bytes, a PIL image, or an RGB array or tensor: uint8, or float from 0 to 1.
        `threshold` defaults to the model's own; 0 gives all that `frcnn eval` scores. It may also be a mapping by class
        name, or "per_class" for each class's best in validation. `classes` keeps only those named. `tile` searches a
        large image in squares of that many pixels. It defaults to the tiles that the model was trained on, if any; 0
        looks at the image whole. `agnostic_nms` keeps only the best of overlapping boxes, whatever their classes.
        """
        options = self.check_options(
            threshold=threshold,
            classes=classes,
            features=features,
            tile=tile,
            tile_overlap=tile_overlap,
            agnostic_nms=agnostic_nms,
        )
        listed = images if isinstance(images, list | tuple) else [images]
        predictions: list[Prediction] = []
        for start in range(0, len(listed), self.batch_size):
            predictions += self.predict_batch(listed[start : start + self.batch_size], options)
        capped = [found.source or "an image" for found in predictions if found.capped]
        if capped and not self._has_warned:
            terminal.warn(f"{self.card.cap_warning(capped[0])} Prediction.capped marks each such image.")
            self._has_warned = True
        return predictions if listed is images else predictions[0]

    def stream(
        self,
        source: Place | Sequence[Place],
        *,
        track: bool = False,
        every_n_frames: int = 1,
        retries: int = RETRIES,
        **options: Any,
    ) -> Generator[Prediction, None, None]:
        """A prediction for each image or frame of whatever `frcnn predict` takes. `options` are those of a call.

        >>> for found in detector.stream("clip.mp4", track=True, classes=["bus"]):
        ...     print(found.time, found.ids)

        What cannot be read is named and skipped, and a UserError follows the last prediction.
        """
        places = source if isinstance(source, list | tuple) else [source]
        if odd := [place for place in places if not isinstance(place, str | os.PathLike | int)]:
            kind = type(odd[0]).__name__
            raise TypeError(f"a source is a path, an address or a camera's index; call the detector on a {kind}")
        sources = find_sources([os.path.expanduser(str(place)) for place in places])  # noqa: PTH111 (Path breaks a //)
        checked = self.check_options(**options)
        stream = self.open_stream(sources, checked, track=track, every_n_frames=every_n_frames, retries=retries)
        return stream.predictions()

    def open_stream(self, sources: Sequence[Source], options: DetectOptions, **reading: Any) -> Stream:
        return Stream(sources, self.predict_batch, options, self.card, batch_size=self.batch_size, **reading)

    def check_options(
        self,
        *,
        threshold: AskedThreshold = None,
        classes: Classes = None,
        features: bool = False,
        tile: int | None = None,
        tile_overlap: float | None = None,
        agnostic_nms: bool | None = None,
    ) -> DetectOptions:
        """Check the options of a call, and fill in the model's own."""
        thresholds = torch.from_numpy(by_label(self.card.chosen_threshold(threshold), self.classes)).double()
        if classes is not None:
            wanted = known_classes(classes, self.classes)
            thresholds[[name not in wanted for name in self.classes]] = torch.inf
        if features and isinstance(self._model, OnnxModel):
            raise UserError("an .onnx file gives no feature vectors.\nLoad the checkpoint that it was exported from.")
        if tile_overlap is None:
            tile_overlap = OVERLAP if tile is None else _OVERLAP_OF_OTHER_TILES
        tile = self.card.tile if tile is None else tile
        if tile and (tile < SMALLEST_TILE or not 0 <= tile_overlap < 1):
            raise UserError(f"tile must be {SMALLEST_TILE} pixels or more, and tile_overlap from 0 to below 1.")
        agnostic_nms = self.agnostic_nms if agnostic_nms is None else agnostic_nms
        return DetectOptions(thresholds, tile, tile_overlap, features, agnostic_nms)

    def predict_batch(self, images: Sequence[ImageLike], options: DetectOptions) -> list[Prediction]:
        batch = [to_pixels(image, self.card.pixel_range) for image in images]
        least_scores = options.thresholds if options.weak_thresholds is None else options.weak_thresholds
        predictions = []
        for image, pixels, (found, cut_at) in zip(images, batch, self._search(batch, options), strict=True):
            kept = found.scores.double() >= least_scores[found.labels]
            passed = Detections(*(field[kept] for field in found))  # a box that is not shown suppresses no other
            boxes, scores, labels, vectors = self._across_classes(passed, pixels, options)
            prediction = Prediction(
                boxes=boxes,
                scores=scores,
                labels=labels,
                names=[self.classes[label] for label in labels.tolist()],
                features=vectors if options.features else None,
                source=os.fspath(image) if isinstance(image, str | os.PathLike) else None,
                classes=self.classes,
                capped=bool(cut_at >= options.thresholds.min()),
                _image=KeptImage(pixels),
            )
            predictions.append(prediction)
        return predictions

    def detections(self, pixels: Tensor, *, tile: int | None = None, tile_overlap: float | None = None) -> Detections:
        """Everything down to the score floor, for (3, H, W) uint8 pixels."""
        return self.batch_detections([pixels], self.check_options(tile=tile, tile_overlap=tile_overlap))[0]

    def batch_detections(self, batch: list[Tensor], options: DetectOptions) -> list[Detections]:
        searched = zip(batch, self._search(batch, options), strict=True)
        return [self._across_classes(found, pixels, options) for pixels, (found, _) in searched]

    def _across_classes(self, found: Detections, pixels: Tensor, options: DetectOptions) -> Detections:
        """What `agnostic_nms` leaves. It follows the model, so an .onnx file has it too."""
        if not options.agnostic_nms:
            return found
        from frcnn.inference.tiling import grid_nms

        return grid_nms(found, self.card.nms_iou, cell=options.tile or max(pixels.shape), agnostic=True)

    @torch.no_grad()
    def _search(self, batch: list[Tensor], options: DetectOptions) -> list[tuple[Detections, float]]:
        """Each image's detections, and the score at which the cap cut them off."""
        if options.tile:
            return [self._search_tiles(pixels, options.tile, options.overlap) for pixels in batch]
        return [(found, self._cut_at(found)) for found in self._in_passes(batch)]

    def _in_passes(self, images: list[Tensor]) -> Iterator[Detections]:
        for start in range(0, len(images), self.batch_size):
            yield from self._model.batch(images[start : start + self.batch_size])

    def _search_tiles(self, pixels: Tensor, tile: int, overlap: float) -> tuple[Detections, float]:
        from frcnn.inference.tiling import detect_in_tiles

        cuts = [-math.inf]

        def detect(parts: list[Tensor]) -> Iterator[Detections]:
            for part, found in zip(parts, self._in_passes(parts), strict=True):
                if max(part.shape[1:]) <= tile:  # of the whole image, only the few largest boxes are used
                    cuts.append(self._cut_at(found))
                yield found

        return detect_in_tiles(detect, pixels, tile=tile, overlap=overlap, nms_iou=self.card.nms_iou), max(cuts)

    def _cut_at(self, found: Detections) -> float:
        return found.scores.min().item() if len(found.scores) >= self.card.max_detections else -math.inf


def _say_choice(choice: str) -> None:
    """Not on standard output, which may carry the results of the user's program."""
    print(f"The detector runs on {choice}.", file=sys.stderr)


def _available(device: str | torch.device) -> torch.device:
    if device == "auto":
        from frcnn.hardware.devices import choose_accelerator

        accelerator, choice = choose_accelerator("auto", 1)
        _say_choice(choice or accelerator)
        return torch.device(accelerator)
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError) as error:  # a CPU-only PyTorch asserts
        reason = str(error).splitlines()[0]
        raise UserError(
            f"device '{device}' cannot be used: {reason}\nUse device='cpu', or see `frcnn doctor`."
        ) from None
