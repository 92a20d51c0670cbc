"""From a run's model settings to the model and the resizing that belongs to it."""

from collections.abc import Sequence

from frcnn.data.transforms import Resize
from frcnn.legacy.model import assemble_legacy, is_legacy, legacy_resize
from frcnn.model.assembly import Settings, assemble
from frcnn.model.detector import FasterRCNN
from frcnn.model.weights import load_detector_weights


def build_model(settings: Settings, num_classes: int, *, load_pretrained: bool) -> FasterRCNN:
    """Without `load_pretrained` nothing is read or downloaded: the weights are to come from a checkpoint."""
    build = assemble_legacy if is_legacy(settings) else assemble
    return build(settings, num_classes, load_pretrained=load_pretrained)


def build_resize(settings: Settings) -> Resize:
    return legacy_resize(settings) if is_legacy(settings) else Resize(settings["min_size"], settings["max_size"])


def start_from_weights(model: FasterRCNN, weights: str, settings: Settings, classes: Sequence[str]) -> None:
    load_detector_weights(model, weights, preset=settings["name"], classes=classes)
