"""What a user of a trained model needs to know of it. An ONNX file carries this as its metadata."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from frcnn.checkpoint import Checkpoint
from frcnn.evaluation.analysis import DEFAULT_THRESHOLD


class Card(NamedTuple):
    classes: tuple[str, ...]
    class_ids: tuple[int | str, ...]  # in the dataset that it was trained on
    threshold: float
    max_detections: int
    score_floor: float
    nms_iou: float

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Card":
        facts = checkpoint["frcnn"]
        model, threshold = facts["config"]["model"], facts.get("threshold")
        return cls(
            classes=tuple(facts["classes"]),
            class_ids=tuple(facts["class_ids"]),
            threshold=DEFAULT_THRESHOLD if threshold is None else threshold,
            max_detections=model["max_detections"],
            score_floor=model["score_floor"],
            nms_iou=model["nms_iou"],
        )

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Card":
        classes, class_ids, *settings = (json.loads(metadata[field]) for field in cls._fields)
        return cls(tuple(classes), tuple(class_ids), *settings)

    def metadata(self) -> dict[str, str]:
        """Each field as JSON text."""
        return {field: json.dumps(value) for field, value in self._asdict().items()}
