"""Tracing a pipeline into one ONNX graph that takes an image of any size."""

import functools
import importlib.metadata
import io
import json
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from frcnn.config.keys import flatten
from frcnn.data.transforms import Resize
from frcnn.errors import UserError, import_extra
from frcnn.export.agreement import CLASS_BIAS, check_export, probe_image, stock_pipeline
from frcnn.export.lowering import lowered
from frcnn.inference.model_card import ModelCard
from frcnn.inference.onnx_model import INPUT, OUTPUTS, OnnxModel
from frcnn.inference.pipeline import Pipeline
from frcnn.runs.checkpoint import Checkpoint, RunState

_OPSET = 17
_CHECKED_SIZES = ((480, 640), (501, 333), (97, 61), (300, 1400))  # height, width
_OF_THIS_MACHINE = ("pretrained", "vit.file", "tuned")


class _Graph(nn.Module):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        resize = pipeline.resize
        self.pipeline = Pipeline(pipeline.model, TraceableResize(resize) if type(resize) is Resize else resize)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self.pipeline(image.permute(2, 0, 1))
        return found.boxes, found.scores, found.labels


def checked_onnx(checkpoint: Checkpoint, backbone: nn.Module | None, *, for_int8: bool) -> tuple[Any, str]:
    """The float graph, and what there is to say of its check."""
    import_extra("onnx", extra="onnx")
    import_extra("onnxruntime", extra="onnx")
    pipeline = stock_pipeline(checkpoint, backbone)
    try:
        # Traced at a size that the check does not use, so that a size frozen into the graph shows.
        model = to_onnx(lowered(pipeline, for_int8=for_int8), probe_image(200, 310))
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"this model uses an operator that ONNX lacks: {str(error).splitlines()[0]}\n"
            "Use format=weights, or train with another model.backbone."
        ) from None
    add_metadata(model, checkpoint, precision="fp32")
    content = model.SerializeToString()

    agreement = check_export(pipeline, functools.partial(shifted_onnx, content), _CHECKED_SIZES)
    return model, (
        f"Checked in ONNX Runtime against PyTorch on {len(_CHECKED_SIZES)} image sizes "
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


def to_onnx(pipeline: Pipeline, example: Tensor) -> Any:
    """The ONNX model of a pipeline that was built with stock operators. `example` is (3, H, W) uint8."""
    onnx = import_extra("onnx", extra="onnx")
    buffer = io.BytesIO()
    # The tracer warns of what it might freeze; the check finds what it did.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Graph(pipeline).eval(),
            (example.permute(1, 2, 0),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,  # torchvision's NMS and RoI operators are written for the tracing exporter
            opset_version=_OPSET,
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_axes={INPUT: {0: "height", 1: "width"}} | {name: {0: "detections"} for name in OUTPUTS},
        )
    model = onnx.load_from_string(buffer.getvalue())
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4
    _clear_doc_strings(model.graph)
    return model


def _clear_doc_strings(graph: Any) -> None:
    """The tracer may note there which line of which file made a node."""
    for node in graph.node:
        node.ClearField("doc_string")
        for attribute in node.attribute:
            if attribute.HasField("g"):  # the branches of an If
                _clear_doc_strings(attribute.g)


def add_metadata(model: Any, checkpoint: Checkpoint, *, precision: str) -> None:
    """Gives an ONNX model its documentation and its metadata, each value of which is JSON text."""
    model.doc_string = (
        "Faster R-CNN. image: H x W x 3 uint8 RGB. boxes: x1, y1, x2, y2 in its pixels, best score first. "
        "labels: from 0, into the JSON list under the metadata key 'classes'. "
        "Scale an image of more than 8 bits so that the two values under 'pixel_range', unless null, become 0 and 255."
        " Unless 'tile' is null, the graph is for one square of that many pixels: cut the image into such squares, "
        "overlapping by an eighth, add each one's corner to its boxes, and merge them by NMS at 'nms_iou'."
    )
    settings = flatten(RunState.of(checkpoint).config["model"])
    details = {
        "input_size": {key: settings[key] for key in ("min_size", "max_size")},
        "precision": precision,
        "settings": {key: value for key, value in settings.items() if key not in _OF_THIS_MACHINE},
        "frcnn_version": importlib.metadata.version("frcnn"),
    }
    metadata = ModelCard.from_checkpoint(checkpoint).metadata()
    metadata |= {key: json.dumps(value) for key, value in details.items()}
    import_extra("onnx", extra="onnx").helper.set_model_props(model, metadata)


class TraceableResize:
    """`Resize` in operators that ONNX has.

    ONNX's own antialiased Resize rounds differently, and one grey level is enough to change which of two nearly
    tied boxes survives NMS. This follows PyTorch's fixed-point arithmetic, so the model sees the same pixels.
    """

    def __init__(self, resize: Resize) -> None:
        self.limits = torch.tensor([resize.min_size, resize.max_size], dtype=torch.float64)

    def __call__(self, image: Tensor) -> Tensor:
        sides = torch.stack([torch.as_tensor(side) for side in image.shape[1:]]).double()
        scale = (self.limits / torch.stack([sides.min(), sides.max()])).min()
        new_sides = (sides * scale).floor().clamp(min=1)
        # Slices, because the exporter does arithmetic on scalars in float32.
        columns = _resample(image.permute(2, 1, 0), sides[1:], new_sides[1:])
        return _resample(columns.permute(1, 0, 2), sides[:1], new_sides[:1]).permute(2, 0, 1)


def _resample(lines: Tensor, count: Tensor, new_count: Tensor) -> Tensor:
    """(count, N, 3) uint8 -> (new_count, N, 3): each new line is a mean of the old ones under a triangle."""
    step = count / new_count
    reach = step.clamp(min=1)
    centres = (_count_to(new_count)[:, None] + 0.5) * step
    taps = (centres - reach + 0.5).floor() + _count_to((2 * reach).ceil())
    weights = (1 - (taps + 0.5 - centres).abs() / reach).clamp(min=0) * ((taps >= 0) & (taps < count))
    weights = weights / weights.sum(dim=1, keepdim=True)
    # As many binary digits as let the largest weight fit in 16 bits.
    units = 2.0 ** torch.arange(23, dtype=torch.float64)
    unit = (units * (weights.max() * units + 0.5 < 2**15)).max()
    weights = ((weights * unit + 0.5).floor() / unit).float()
    taken = lines.flatten(1)[torch.minimum(taps.clamp(min=0), count - 1).long()]
    mixed = (weights[:, None] @ taken.float() + 0.5).floor().clamp(max=255)
    return mixed.to(torch.uint8).reshape(-1, lines.shape[1], 3)


def _count_to(end: Tensor) -> Tensor:
    return torch.arange(end.long()[0]).double()  # type: ignore[call-overload]  # a Python number would be frozen
