"""Our weights in stock torchvision's Faster R-CNN, and the lines of Python that build that model."""

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from frcnn.errors import UserError
from frcnn.export.agreement import CLASS_BIAS, Model, check_export, stock_pipeline
from frcnn.inference.model_card import ModelCard
from frcnn.model.assembly import SeededDraws
from frcnn.model.detector import FasterRCNN
from frcnn.model.structures import Detections
from frcnn.runs.checkpoint import Checkpoint, RunState

_BUILDERS = {
    "resnet50_fpn": detection.fasterrcnn_resnet50_fpn,
    "resnet50_fpn_v2": detection.fasterrcnn_resnet50_fpn_v2,
    "mobilenet_v3_fpn": detection.fasterrcnn_mobilenet_v3_large_fpn,
}
_OTHER_RESNETS = {f"resnet{depth}_fpn": f"resnet{depth}" for depth in (18, 34, 101, 152)}
_STOCK_EPSILON = 1e-5


def checked_state_dict(checkpoint: Checkpoint, file: Path, backbone: nn.Module | None) -> tuple[dict[str, Tensor], str]:
    """The weights for `file`, and what there is to say of their check and their use."""
    if backbone is not None:
        raise UserError("torchvision has no model with your own backbone.\nUse format=onnx or format=weights.")
    pipeline, card = stock_pipeline(checkpoint, None), ModelCard.from_checkpoint(checkpoint)
    settings = RunState.of(checkpoint).config["model"]
    weights: Any = OrderedDict(_state_dict(pipeline.model))
    weights._metadata = {_mark(weights): {}}  # the one place in a state dict that strict loading passes over
    with SeededDraws(0):
        stock = StockModel(pipeline.model, settings, weights)
    # torchvision resizes without antialiasing, so the two are compared at sizes that neither changes.
    short = min(settings["min_size"], settings["max_size"])
    long = min(settings["max_size"], short * 4 // 3)
    agreement = check_export(pipeline, stock.shifted, [(short, long), (long, short)])
    recipe = [
        "import torch",
        "from torchvision.models import detection",
        *stock.recipe,
        f"model.load_state_dict(torch.load({str(file)!r}), strict=True)",
        f"names = {['background', *card.classes]!r}",
        f"threshold = {card.threshold!r}  # the lowest score to keep",
    ]
    if card.pixel_range:
        recipe.append(f"black, white = {card.pixel_range}  # of images with more than 8 bits: scale these to 0 and 1")
    return weights, "\n  ".join([f"Checked in stock torchvision: {agreement}. To load it:", *recipe])


def is_marked(content: Mapping[str, Any]) -> bool:
    """Whether this is a state dict as it was exported. A copy that the user has trained further is theirs."""
    is_state_dict = all(isinstance(weight, Tensor) for weight in content.values())
    return is_state_dict and _mark(content) in getattr(content, "_metadata", {})


def _mark(weights: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256()
    for weight in weights.values():
        checksum.update(weight.detach().double().numpy().tobytes())
    return f"frcnn-{checksum.hexdigest()[:16]}"


def _state_dict(model: FasterRCNN) -> dict[str, Tensor]:
    """One that loads whether torchvision was built with BatchNorm or with its frozen form."""
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    for name, norm in model.named_modules():
        if isinstance(norm, nn.BatchNorm2d):  # MobileNet's has another epsilon than torchvision's detector gives it
            weights[f"{name}.running_var"] = weights[f"{name}.running_var"] + (norm.eps - _STOCK_EPSILON)
    return weights


class StockModel:
    """torchvision's detector with our weights and settings; UserError if it cannot be the same as ours."""

    def __init__(self, ours: FasterRCNN, settings: Mapping[str, Any], weights: dict[str, Tensor]) -> None:
        preset = settings["name"]
        if preset not in _BUILDERS and preset not in _OTHER_RESNETS:
            raise UserError(
                f"torchvision has no model like {preset}; format=torchvision is for "
                f"{', '.join(sorted([*_BUILDERS, *_OTHER_RESNETS]))}.\nUse format=onnx or format=weights."
            )
        arguments = _arguments(ours, settings)
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        if preset in _BUILDERS:
            self._model = _BUILDERS[preset](weights=None, weights_backbone=None, **arguments)
            self.recipe = [f"model = detection.{_BUILDERS[preset].__name__}(weights_backbone=None, {listed})"]
        else:
            name = _OTHER_RESNETS[preset]
            self._model = detection.FasterRCNN(resnet_fpn_backbone(backbone_name=name, weights=None), **arguments)
            self.recipe = [
                f"backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name={name!r}, weights=None)",
                f"model = detection.FasterRCNN(backbone, {listed})",
            ]
        if difference := self._difference(ours, settings, weights):
            raise UserError(
                f"this {preset} was trained with settings that torchvision's lacks: {difference}.\n"
                "Use format=onnx or format=weights."
            )
        self._model.load_state_dict(weights, strict=True)
        self._model.eval()

    def shifted(self, row: int, shift: float) -> Model:
        """The model, with `shift` added to one class's logit."""
        model = copy.deepcopy(self._model)
        model.get_parameter(CLASS_BIAS).data[row] += shift

        def detect(image: Tensor) -> Detections:
            (found,) = model([image / 255])
            return Detections(found["boxes"], found["scores"], found["labels"] - 1, torch.zeros(0))

        return detect

    def _difference(self, ours: FasterRCNN, settings: Mapping[str, Any], weights: dict[str, Tensor]) -> str | None:
        def shapes(tensors: Mapping[str, Tensor]) -> set[tuple[str, torch.Size]]:
            return {(name, tensor.shape) for name, tensor in tensors.items() if "num_batches_tracked" not in name}

        if not torch.equal(torch.stack(self._model.rpn.anchor_generator.cell_anchors), ours.rpn.anchors.cell_anchors):
            return "other anchors (model.anchor_sizes, model.anchor_ratios)"
        if [settings["roi"][key] for key in ("pooling", "sampling_ratio", "context")] != ["align", 2, 1]:
            return "other pooling (model.roi.pooling, model.roi.sampling_ratio, model.roi.context)"
        if settings["refine"] or settings["test_flip"]:
            return "extra passes at test time (model.refine, model.test_flip)"
        if odd := shapes(weights) ^ shapes(self._model.state_dict()):
            return f"other layers, such as {min(odd)[0]}"
        return None


def _arguments(ours: FasterRCNN, settings: Mapping[str, Any]) -> dict[str, Any]:
    """torchvision's arguments for our settings, less those that are its defaults."""
    usual = {  # ours, torchvision's
        "min_size": (settings["min_size"], 800),
        "max_size": (settings["max_size"], 1333),
        "rpn_pre_nms_top_n_test": (ours.rpn.test_counts.before_nms, 1000),
        "rpn_post_nms_top_n_test": (ours.rpn.test_counts.after_nms, 1000),
        "rpn_nms_thresh": (ours.rpn.nms_iou, 0.7),
        "rpn_score_thresh": (ours.rpn.score_floor, 0.05 if settings["name"] == "mobilenet_v3_fpn" else 0.0),
        "box_score_thresh": (settings["score_floor"], 0.05),
        "box_nms_thresh": (settings["nms_iou"], 0.5),
        "box_detections_per_img": (settings["max_detections"], 100),
    }
    changed = {name: value for name, (value, default) in usual.items() if value != default}
    return {"num_classes": ours.roi_heads.box_predictor.cls_score.out_features} | changed
