"""The export formats. Each checks what it has made before the file appears, and returns what there is to say."""

import functools
import hashlib
import io
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from frcnn.errors import UserError, import_extra
from frcnn.export.agreement import CLASS_BIAS, check_export, probe_picture
from frcnn.export.lowering import lowered
from frcnn.export.onnx_export import describe, to_onnx
from frcnn.export.torchvision_export import StockModel, state_dict_of
from frcnn.files import write_file
from frcnn.inference.card import Card
from frcnn.inference.onnx_model import OnnxModel, is_onnx
from frcnn.inference.pipeline import Pipeline, with_settings
from frcnn.model.tensor_file import peek
from frcnn.runs.checkpoint import Checkpoint, RunState, model_weights

_ONNX_SIZES = ((480, 640), (501, 333), (97, 61), (300, 1400))  # height, width
_METADATA_BYTES = 1 << 20  # it comes last in an ONNX file
_KEPT_IN_WEIGHTS = ("state_dict", "frcnn", "epoch", "global_step", "pytorch-lightning_version")


def is_export(file: Path, checkpoint: Checkpoint, backbone: nn.Module | None) -> bool:
    """Whether `frcnn export` wrote a file. `checkpoint` is about to be exported."""
    if is_onnx(file):
        with file.open("rb") as stream:
            stream.seek(max(0, file.stat().st_size - _METADATA_BYTES))
            end = stream.read()
        return all(field.encode() in end for field in ("class_ids", "score_floor", "nms_iou"))
    content = peek(file)
    if "frcnn" in content:
        return content.keys() <= set(_KEPT_IN_WEIGHTS)
    if not content or not all(isinstance(weight, torch.Tensor) for weight in content.values()):
        return False
    if _mark(content) in getattr(content, "_metadata", {}):
        return True
    own = state_dict_of(_stock_pipeline(checkpoint, backbone).model)  # version 0.1.0 left no mark
    return own.keys() == content.keys() and all(torch.equal(own[name], content[name]) for name in own)


def export_onnx(checkpoint: Checkpoint, file: Path, backbone: nn.Module | None) -> str:
    model, checked = checked_onnx(checkpoint, backbone, for_int8=False)
    write_file(file, model.SerializeToString())
    return checked


def checked_onnx(checkpoint: Checkpoint, backbone: nn.Module | None, *, for_int8: bool) -> tuple[Any, str]:
    """The float graph, and what there is to say of its check."""
    import_extra("onnx", extra="onnx")
    import_extra("onnxruntime", extra="onnx")
    pipeline = _stock_pipeline(checkpoint, backbone)
    try:
        # Traced at a size that the check does not use, so that a size frozen into the graph shows.
        model = to_onnx(lowered(pipeline, for_int8=for_int8), probe_picture(200, 310))
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"this model uses an operator that ONNX lacks: {str(error).splitlines()[0]}\n"
            "Use format=weights, or train with another model.backbone."
        ) from None
    describe(model, checkpoint, precision="fp32")
    content = model.SerializeToString()

    agreement = check_export(pipeline, functools.partial(shifted_onnx, content), _ONNX_SIZES)
    return model, (
        f"Checked in ONNX Runtime against PyTorch on {len(_ONNX_SIZES)} image sizes "
        f"and on an image with no detections: {agreement}."
    )


def shifted_onnx(content: bytes, row: int, shift: float) -> OnnxModel:
    """The model, with `shift` added to one class's logit."""
    if shift:
        onnx = import_extra("onnx", extra="onnx")
        changed = onnx.load_from_string(content)
        (bias,) = (tensor for tensor in changed.graph.initializer if tensor.name.endswith(CLASS_BIAS))
        values = onnx.numpy_helper.to_array(bias).copy()
        values[row] += shift
        bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
        content = changed.SerializeToString()
    return OnnxModel(content, name="the export", device="cpu")


def export_torchvision(checkpoint: Checkpoint, file: Path, backbone: nn.Module | None) -> str:
    if backbone is not None:
        raise UserError("torchvision has no model with your own backbone.\nUse format=onnx or format=weights.")
    pipeline, state = _stock_pipeline(checkpoint, backbone), RunState.of(checkpoint)
    settings = state.config["model"]
    marked: Any = OrderedDict(state_dict_of(pipeline.model))
    marked._metadata = {_mark(marked): {}}  # the one place in a state dict that strict loading passes over
    content, weights = _saved_and_loaded(marked)
    stock = StockModel(pipeline.model, settings, weights)
    # torchvision resizes without antialiasing, so the two are compared at sizes that neither changes.
    short = min(settings["min_size"], settings["max_size"])
    long = min(settings["max_size"], short * 4 // 3)
    agreement = check_export(pipeline, stock.shifted, [(short, long), (long, short)])
    write_file(file, content)
    recipe = [
        "import torch",
        "from torchvision.models import detection",
        *stock.recipe,
        f"model.load_state_dict(torch.load({str(file)!r}), strict=True)",
        f"names = {['background', *state.classes]!r}",
    ]
    card = Card.from_checkpoint(checkpoint)
    recipe.append(f"threshold = {card.threshold!r}  # the lowest score to keep")
    if pixel_range := card.pixel_range:
        recipe.append(f"black, white = {pixel_range}  # of pictures with more than 8 bits: scale these to 0 and 1")
    return f"Checked in stock torchvision: {agreement}. To load it:\n" + "\n".join(f"  {line}" for line in recipe)


def export_weights(checkpoint: Checkpoint, file: Path, backbone: nn.Module | None) -> str:
    content, small = _saved_and_loaded({key: checkpoint[key] for key in _KEPT_IN_WEIGHTS if key in checkpoint})
    Pipeline.from_checkpoint(small, backbone)
    write_file(file, content)
    count = sum(tensor.numel() for tensor in model_weights(small).values())
    return (
        f"Checked that its {count / 1e6:.1f} million weights load. It serves predict, eval, export and weights=, "
        "but a run cannot resume from it."
    )


def _mark(weights: Mapping[str, torch.Tensor]) -> str:
    """It depends on the weights, so that a copy which the user has trained further is theirs."""
    checksum = hashlib.sha256()
    for weight in weights.values():
        checksum.update(weight.detach().double().numpy().tobytes())
    return f"frcnn-{checksum.hexdigest()[:16]}"


def _stock_pipeline(checkpoint: Checkpoint, backbone: nn.Module | None) -> Pipeline:
    return Pipeline.from_checkpoint(with_settings(checkpoint, {"tuned": False}), backbone)


def _saved_and_loaded(content: Any) -> tuple[bytes, Any]:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    buffer.seek(0)
    return buffer.getvalue(), torch.load(buffer, weights_only=True)
