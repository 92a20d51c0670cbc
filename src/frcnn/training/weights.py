"""A run's first weights: new ones, or those of a checkpoint, a torchvision state dict, or torchvision's COCO models."""

import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import detection

from frcnn.config.settings import TrainSettings
from frcnn.data.samples import EvalSamples
from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError
from frcnn.inference.pipeline import build_model, build_resize
from frcnn.model.detector import FasterRCNN
from frcnn.model.pretrained_heads import load_heads
from frcnn.model.tensor_file import read_tensor_file
from frcnn.runs.checkpoint import model_weights, read_checkpoint
from frcnn.shell import short_path
from frcnn.terminal import say
from frcnn.training.prototypes import start_from_prototypes

COCO_WEIGHTS = {
    "resnet50_fpn": detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1,
    "resnet50_fpn_v2": detection.FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1,
    "mobilenet_v3_fpn": detection.FasterRCNN_MobileNet_V3_Large_FPN_Weights.COCO_V1,
}
_COCO_CLASSES = COCO_WEIGHTS["resnet50_fpn"].meta["categories"][1:]
_TRAINED_WITHOUT_EPSILON = COCO_WEIGHTS["resnet50_fpn"].url.rpartition("/")[2]
_PREDICTOR = "roi_heads.box_predictor."
_DOWNLOAD_SECONDS = 10

Weights = dict[str, Tensor]


def new_model(settings: TrainSettings, train: Catalog, backbone: nn.Module | None) -> FasterRCNN:
    classes, weights = train.classes, settings.weights
    model = build_model(
        settings.model, len(classes), load_pretrained=not weights, backbone=backbone, seed=settings.seed
    )
    if weights:
        load_detector_weights(model, weights, preset=settings.model.name, classes=classes)
    elif settings.model.vit and settings.model.vit.pretrained_heads:
        new_labels = load_heads(model, settings.model.plain, classes)
        samples = EvalSamples(train, build_resize(settings.model), settings.data.tile, with_loss=True)
        start_from_prototypes(model, samples, new_labels)
    return model


def blank_model(settings: TrainSettings, classes: Sequence[str], backbone: nn.Module | None) -> FasterRCNN:
    """Nothing is read or downloaded: the weights are to come from a checkpoint."""
    return build_model(settings.model, len(classes), load_pretrained=False, backbone=backbone, seed=settings.seed)


def load_detector_weights(model: FasterRCNN, source: str, *, preset: str, classes: Sequence[str]) -> None:
    """Load all of `source`, a file or "coco". Of its predictor, the rows of classes with the same name are kept."""
    path = _coco_file(preset) if source == "coco" else Path(source)
    weights, known = _read(path)
    own = model.state_dict()
    _check_fit(weights, own, path, preset)
    rows = len(weights[_PREDICTOR + "cls_score.bias"]) - 1
    if known is None and rows == len(classes) and source != "coco":
        say(f"{path} names no classes; it has as many as the data, so they are taken to be in the same order.")
        known = classes
    elif known is None:
        known = _COCO_CLASSES if rows == len(_COCO_CLASSES) else []

    # Row 0 is the background.
    kept = {0: 0} | {row + 1: list(known).index(name) + 1 for row, name in enumerate(classes) if name in known}
    for key in (key for key in own if key.startswith(_PREDICTOR)):
        per_class = 4 if "bbox_pred" in key else 1
        if len(own[key]) > per_class:  # else one regressor serves all classes
            merged = own[key].clone().unflatten(0, (-1, per_class))
            merged[list(kept)] = weights[key].unflatten(0, (-1, per_class))[list(kept.values())].to(merged.dtype)
            weights[key] = merged.flatten(0, 1)
    model.load_state_dict(own | weights)

    new = [name for name in classes if name not in known]
    replaced = f"; replaced the predictor's rows for {', '.join(new)}" if new else ""
    say(
        f"Starting from {short_path(path)}: kept {len(classes) - len(new)} of {len(classes)} classes by name{replaced}."
    )


def _read(path: Path) -> tuple[Weights, Sequence[str] | None]:
    content = read_tensor_file(path)
    if isinstance(content, Mapping) and "frcnn" in content:
        checkpoint = read_checkpoint(path)
        weights, classes = model_weights(checkpoint), checkpoint["frcnn"]["classes"]
    else:  # training scripts tend to wrap the state dict
        wrappers = ("model", "state_dict", "model_state_dict")
        weights = (
            next((content[key] for key in wrappers if key in content), content) if isinstance(content, dict) else {}
        )
        classes = None
    weights = {
        _current_name(key): tensor
        for key, tensor in (weights.items() if isinstance(weights, Mapping) else ())
        if isinstance(key, str) and isinstance(tensor, Tensor) and not key.endswith("num_batches_tracked")
    }
    if path.name == _TRAINED_WITHOUT_EPSILON:
        _allow_for_epsilon(weights)
    return weights, classes


def _current_name(key: str) -> str:
    """torchvision's published files use the names that it had before version 0.13."""
    key = re.sub(r"^rpn\.head\.conv\.(?=weight|bias)", "rpn.head.conv.0.0.", key.removeprefix("module."))
    return re.sub(r"(_blocks\.\d+\.)(?=weight|bias)", r"\g<1>0.", key)


def _allow_for_epsilon(weights: Weights) -> None:
    """torchvision runs this one file with BatchNorm's epsilon at 0; rescaled, it gives the same with the usual one."""
    for key, variance in list(weights.items()):
        if key.endswith("running_var"):
            scale = key.replace("running_var", "weight")
            weights[scale] = weights[scale] * ((variance + 1e-5) / variance).sqrt()


def _check_fit(weights: Weights, own: Weights, path: Path, preset: str) -> None:
    def outline(key: str, tensor: Tensor) -> tuple[object, ...]:
        if key.startswith(_PREDICTOR):
            return ("bbox_pred" in key and len(tensor) == 4, *tensor.shape[1:])
        return tuple(tensor.shape)

    faults = [f"{key} is not in this model" for key in weights if key not in own]
    for key, tensor in own.items():
        if key not in weights and not key.endswith("num_batches_tracked"):
            faults.append(f"{key} is missing")
        elif key in weights and outline(key, weights[key]) != outline(key, tensor):
            faults.append(f"{key} has shape {list(weights[key].shape)}, not {list(tensor.shape)}")
    if faults:
        more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
        raise UserError(
            f"weights={path} does not fit model={preset}: {'; '.join(faults[:3])}{more}.\n"
            "Choose the model and settings that it was trained with. ImageNet weights go in model.pretrained."
        )


def _coco_file(preset: str) -> Path:
    if preset not in COCO_WEIGHTS:
        raise UserError(
            f"weights=coco: torchvision publishes no COCO weights for model={preset}.\n"
            f"Use one of {', '.join(f'model={name}' for name in COCO_WEIGHTS)}."
        )
    url = COCO_WEIGHTS[preset].url
    path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if path.exists():
        return path
    say(f"Downloading {url}")
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_SECONDS)  # torch.hub takes no timeout of its own
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"weights=coco: cannot download {url}: {error}\nFetch it on another machine and give it as weights=FILE."
        ) from error
    finally:
        socket.setdefaulttimeout(usual_timeout)
    return path
