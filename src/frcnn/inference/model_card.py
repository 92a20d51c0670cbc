"""What a user of a trained model needs to know of it. An ONNX file carries this as its metadata."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from frcnn.datasets.depth import PixelRange
from frcnn.evaluation.analysis import DEFAULT_THRESHOLD
from frcnn.evaluation.thresholds import AskedThreshold, Threshold, chosen_threshold

if TYPE_CHECKING:  # an .onnx file starts without what checkpoints need
    from frcnn.runs.checkpoint import Checkpoint, RunState


class ModelCard(NamedTuple):
    classes: tuple[str, ...]
    class_ids: tuple[int | str, ...]  # in the dataset that it was trained on
    threshold: Threshold  # used where none is asked for
    max_detections: int
    score_floor: float
    nms_iou: float
    pixel_range: PixelRange | None = None  # black and white in images of more than 8 bits; None is their full range
    tile: int | None = None  # the side of the tiles that it was trained on
    class_thresholds: dict[str, float] | None = None  # from validation
    validation: dict[str, float | None] | None = None  # the AP and AR figures of these weights

    @classmethod
    def from_checkpoint(cls, checkpoint: "Checkpoint") -> "ModelCard":
        from frcnn.runs.checkpoint import RunState

        return cls.from_state(RunState.of(checkpoint))

    @classmethod
    def from_state(cls, state: "RunState") -> "ModelCard":
        model, threshold = state.config["model"], state.threshold
        entry = state.history[-1] if state.has_validated(state.step) else {}
        return cls(
            classes=tuple(state.classes),
            class_ids=tuple(state.class_ids),
            threshold=DEFAULT_THRESHOLD if threshold is None else threshold,
            max_detections=model["max_detections"],
            score_floor=model["score_floor"],
            nms_iou=model["nms_iou"],
            pixel_range=_as_range(state.config.get("data", {}).get("pixel_range")),
            tile=state.config.get("data", {}).get("tile"),
            class_thresholds=state.class_thresholds,
            validation={name: value for name, value in entry.items() if name.startswith(("AP", "AR"))} or None,
        )

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "ModelCard":
        metadata = {**dict.fromkeys(cls._field_defaults, "null"), **metadata}  # an older export lacks those
        classes, class_ids, *settings = (json.loads(metadata[field]) for field in cls._fields)
        card = cls(tuple(classes), tuple(class_ids), *settings)
        return card._replace(pixel_range=_as_range(card.pixel_range))

    def chosen_threshold(self, asked: AskedThreshold) -> Threshold:
        """A number, or a mapping that has every class."""
        return chosen_threshold(asked, self.classes, default=self.threshold, per_class=self.class_thresholds)

    def cap_warning(self, image: str) -> str:
        return (
            f"{image} reaches the model's cap of {self.max_detections:,} detections, so objects may be missing. "
            f"Raise it with model.max_detections={3 * self.max_detections} (in Detector.load, max_detections=)."
        )

    def metadata(self) -> dict[str, str]:
        """Each field as JSON text."""
        return {field: json.dumps(value) for field, value in self._asdict().items()}


def _as_range(setting: object) -> PixelRange | None:
    return (setting[0], setting[1]) if isinstance(setting, list) else None
