"""TF32 for the float32 matrix products of a training step on CUDA. Convolutions have it by PyTorch's default."""

from typing import Any

import torch
from lightning.pytorch import Callback


class TF32(Callback):
    """It is a setting of the whole process, so it is on during a step alone. Validation then equals `frcnn eval`."""

    def __init__(self) -> None:
        self._is_on = False

    def on_train_batch_start(self, *_: Any) -> None:
        matmul = torch.backends.cuda.matmul
        if matmul.fp32_precision == "none":  # any other value is the user's
            # The older switch sets the newer one too. PyTorch raises where it finds that they disagree.
            matmul.allow_tf32 = self._is_on = True

    def on_train_batch_end(self, *_: Any) -> None:
        matmul = torch.backends.cuda.matmul
        if self._is_on:
            matmul.allow_tf32 = self._is_on = False
            matmul.fp32_precision = "none"

    def on_exception(self, *_: Any) -> None:
        self.on_train_batch_end()
