"""The user's own parts of a run: given to `frcnn.train` as objects, or named in the settings by `_target_`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import nn

from frcnn.config.code import entries, instantiate, named
from frcnn.config.dotted import Config
from frcnn.config.settings import TrainSettings
from frcnn.data.transforms import Transform, listed_transforms, transforms_as_setting, transforms_from_setting
from frcnn.errors import UserError
from frcnn.inference.loading import own_backbone
from frcnn.inference.pipeline import copied
from frcnn.training.module import DetectorModule

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Parts:
    module: Callable[..., DetectorModule] | None = None  # a subclass
    backbone: nn.Module | None = None
    transforms: Sequence[Transform] = ()
    callbacks: Sequence[Callback] = ()
    loggers: Sequence[Logger] = ()
    only_own_loggers: bool = False  # and not those of the `logger` key

    @classmethod
    def checked(cls, *, module: Any, backbone: Any, transforms: Any, callbacks: Any, loggers: Any) -> "Parts":
        kind = getattr(module, "func", module)
        if module is not None and not (isinstance(kind, type) and issubclass(kind, DetectorModule)):
            raise UserError(
                f"module= takes a subclass of DetectorModule, not a {type(module).__name__}.\n"
                "Pass the class, or a functools.partial of it: the run makes the module, with its own settings."
            )
        return cls(
            module=module,
            backbone=copied(backbone),
            transforms=listed_transforms(transforms or ()),
            callbacks=_listed("callbacks", callbacks, Callback),
            loggers=_listed("logger", loggers, Logger),  # type: ignore[type-abstract]
        )

    def as_settings(self) -> Config:
        """Notes on the parts that decide what is learnt, by which a resume knows that it needs them."""
        parts = {"module": self.module, "model.backbone": self.backbone}
        notes = {key: named(part) for key, part in parts.items() if part is not None}
        return notes | transforms_as_setting(self.transforms)

    def completed(self, settings: TrainSettings) -> "Parts":
        """With those that the settings name. Loggers come later, since they need the run's folder."""
        torch.manual_seed(settings.seed)  # for a backbone's random weights
        module: Any = self.module
        if module is None and settings.module is not None:
            module = instantiate("module", settings.module, DetectorModule, partial=True)
        named_callbacks = entries(settings.callbacks).items()
        return replace(
            self,
            module=module,
            backbone=own_backbone(settings.model.backbone) if self.backbone is None else self.backbone,
            transforms=self.transforms or transforms_from_setting(settings.data.transforms),
            callbacks=[
                *self.callbacks,
                *(instantiate(f"callbacks.{name}", each, Callback) for name, each in named_callbacks),
            ],
        )


def _listed(argument: str, given: Any, wanted: type[T]) -> list[T]:
    found = list(given) if isinstance(given, list | tuple) else [given] if given else []
    if wrong := [each for each in found if not isinstance(each, wanted)]:
        raise UserError(
            f"{argument}= takes objects of {wanted.__name__}, and {wrong[0]!r} is none.\n"
            "Import their classes from lightning.pytorch, not from pytorch_lightning."
        )
    return found
