"""A Faster R-CNN trainer that runs anywhere and never loses work."""

from typing import TYPE_CHECKING, Any

from frcnn.errors import UserError

if TYPE_CHECKING:
    from frcnn.inference.detector import Detector, Prediction

__all__ = ["Detector", "Prediction", "UserError"]


def __getattr__(name: str) -> Any:
    """Import torch only when the API is used, so that the command line starts at once."""
    if name in __all__:
        from frcnn.inference import detector

        return getattr(detector, name)
    raise AttributeError(f"module 'frcnn' has no attribute '{name}'")
