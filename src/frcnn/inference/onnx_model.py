"""An exported .onnx file, run by ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from frcnn.errors import UserError, import_extra
from frcnn.inference.model_card import ModelCard
from frcnn.model.structures import Detections

INPUT = "image"
OUTPUTS = ("boxes", "scores", "labels")
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4  # errors reach us as exceptions anyway


def is_onnx(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


class OnnxModel:
    def __init__(self, content: bytes, *, name: str, device: str) -> None:
        """`name` is what errors call the file."""
        runtime = import_extra("onnxruntime", extra="onnx")
        kind, _, index = device.partition(":")
        on_gpu = kind in ("auto", "cuda") and _CUDA in runtime.get_available_providers()
        options = runtime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        providers = [(_CUDA, {"device_id": int(index or 0)})] * on_gpu + [_CPU]
        try:
            self._session = runtime.InferenceSession(content, options, providers=providers)
        except Exception as error:  # the runtime's errors share no base class
            raise UserError(f"{name} is damaged or is not an ONNX model ({error}).\nExport it again.") from None
        self.device = torch.device(f"cuda:{index or 0}" if _CUDA in self._session.get_providers() else "cpu")
        if kind not in ("auto", "cpu") and self.device.type == "cpu":
            raise UserError(
                f"this ONNX Runtime cannot run {name} on {device}.\n"
                "Use the CPU (trainer.accelerator=cpu) or the checkpoint, or install onnxruntime-gpu."
            )
        try:
            self.card = ModelCard.from_metadata(self._session.get_modelmeta().custom_metadata_map)
        except (KeyError, ValueError, TypeError):
            raise UserError(f"{name} has no class names of ours.\nUse a file that `frcnn export` wrote.") from None

    @classmethod
    def load(cls, file: Path, *, device: str) -> "OnnxModel":
        try:
            content = file.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}.\nGive a file that `frcnn export` wrote.") from None
        return cls(content, name=str(file), device=device)

    def __call__(self, image: Tensor) -> Detections:
        outputs = self._session.run(OUTPUTS, {INPUT: image.permute(1, 2, 0).contiguous().numpy()})
        boxes, scores, labels = map(torch.from_numpy, outputs)
        return Detections(boxes, scores, labels, torch.zeros(len(boxes), 0))

    def batch(self, images: Sequence[Tensor]) -> list[Detections]:
        """The graph takes one image at a time."""
        return [self(image) for image in images]
