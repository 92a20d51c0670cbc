"""Published weights for the ImageNet body and the transformer, from huggingface.co or from a local file."""

import re
import threading
from pathlib import Path

import huggingface_hub
import timm
import torch
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from frcnn.errors import UserError
from frcnn.model.bodies import TORCHVISION_NETWORKS, architecture
from frcnn.model.tensor_file import read_tensor_file
from frcnn.model.vit import TRANSFORMERS_NETWORKS, ViT
from frcnn.terminal import say

# The commits that our figures and pre-trained heads come from. A later upload changes nobody's training.
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_HUB_FILE = "model.safetensors"
_VIT_REMEDY = "model.vit.file=FILE, or train from scratch with model=resnet18_lite model.pretrained=false."
_CLASSIFIERS = ("fc.", "head.", "classifier.")
_RENAMED = {  # from the transformers library's names to the authors', in this order
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.": "",
    r"^position_embeddings": "pos_embed",
    r"^patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def load_imagenet(network: nn.Module, name: str, file: str | None) -> None:
    """Fill a freshly built network, from `file` or else from the hub."""
    path = Path(file).expanduser() if file else _download_imagenet(name)
    if not path.is_file():
        raise UserError(
            f"model.pretrained={path}: there is no such file.\nGive true, false or a file of ImageNet weights."
        )
    weights = _read(path)
    own = _without_last_layer(network.state_dict(), name)
    try:
        if not own.keys() <= weights.keys():
            weights = _through_timm(weights, own, name)
        network.load_state_dict({key: weights[key] for key in own}, strict=False)
    except (RuntimeError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} does not hold the weights of {name}: {str(error)[:300]}\n"
            f"Give a state dict of that network from timm or torchvision, or name its network with model.backbone."
        ) from error


def _without_last_layer(weights: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    dropped = ("classifier.6.",) if architecture(name) == "vgg16" else _CLASSIFIERS  # VGG's others are the box head
    return {k: v for k, v in weights.items() if not k.startswith(dropped) and not k.endswith("num_batches_tracked")}


def _through_timm(weights: dict[str, Tensor], own: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """Let timm read its own file. torchvision's twin of a network has the same tensors in order, by other names."""
    is_twin = architecture(name) in TORCHVISION_NETWORKS
    overlay = {"state_dict": weights}
    loaded = timm.create_model(name, True, pretrained_cfg_overlay=overlay, features_only=not is_twin).state_dict()
    if not is_twin:
        return loaded
    tensors = (tensor for key, tensor in loaded.items() if not key.endswith("num_batches_tracked"))
    return {key: tensor.reshape(own[key].shape) for key, tensor in zip(own, tensors, strict=False)}


def load_vit(vit: ViT, file: str | None) -> None:
    """Fill a freshly built network, from `file` or else from the hub."""
    path = Path(file).expanduser() if file else download_vit(vit.name)
    if not path.is_file():
        raise UserError(f"model.vit.file={path}: there is no such file.\nGive the weights of {vit.name}, or null.")
    weights = _read(path)
    try:
        if any(".attention.attention." in key for key in weights):
            weights = _from_transformers(weights)
        weights = checkpoint_filter_fn(weights, vit.network)
        own = vit.network.state_dict()
        # A file with registers, layer scales or more blocks is of another network, however well the rest fits.
        if extra := [key for key in weights if key not in own and key.startswith(("blocks.", "reg_token"))]:
            raise ValueError(f"it also has {extra[0]}")
        if missing := [key for key in own if key not in weights]:
            raise ValueError(f"it lacks {missing[0]}")
        # Rounded, so that a checkpoint can hold them in half the bytes.
        vit.network.load_state_dict({key: weights[key].half() for key in own})
    except (RuntimeError, KeyError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} does not hold the weights of {vit.name}: {' '.join(str(error).split())[:300]}\n"
            "Name the file's network with model.vit.name."
        ) from error


def _from_transformers(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in weights.items():
        for pattern, replacement in _RENAMED.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    for key in [key for key in renamed if ".query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    return renamed


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        weights = read_tensor_file(path)
        return weights.get("state_dict", weights) if isinstance(weights, dict) else {}
    try:
        return timm.models.load_state_dict(str(path))
    except Exception as error:  # safetensors raises a bare Exception subclass of its own
        raise UserError(f"{path} is not a readable safetensors file: {error}\nDownload it again.") from error


def _download_imagenet(name: str) -> Path:
    remedy = "model.pretrained=FILE, or train from scratch with model.pretrained=false."
    return _download(_timm_repository(name, "model.backbone", remedy), what="ImageNet weights", remedy=remedy)


def download_vit(name: str, *, remedy: str = _VIT_REMEDY) -> Path:
    repository = name if name in TRANSFORMERS_NETWORKS else _timm_repository(name, "model.vit.name", remedy)
    return _download(repository, what="transformer weights", remedy=remedy)


def _timm_repository(name: str, key: str, remedy: str) -> str:
    settings = timm.models.get_pretrained_cfg(name)
    if not settings or not settings.hf_hub_id:
        raise UserError(f"timm has no weights for {key}={name}.\nGive them as {remedy}")
    return settings.hf_hub_id


def _download(repository: str, *, what: str, remedy: str) -> Path:
    """The repository's weights, from the cache if they are there. `remedy` begins with the key that takes a file."""
    revision = REVISIONS.get(repository, "main")
    cached = huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    try:
        _reach_hub()
        say(f"Downloading {what} {repository} from huggingface.co")
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE, revision=revision))
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"cannot download the {what} {repository} from huggingface.co: {cause}\n"
            "On a slow connection, raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT (seconds). "
            f"Or fetch https://huggingface.co/{repository}/resolve/{revision}/{_HUB_FILE} on another machine "
            f"and give it as {remedy}"
        ) from error


def _reach_hub() -> None:
    """Fail after one timeout. The client retries for minutes, and a name lookup obeys no timeout: hence a thread."""
    seconds = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)  # Windows cannot wait for months
    outcome: list[Exception | None] = []

    def knock() -> None:
        try:
            huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=seconds)
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=knock, daemon=True)
    thread.start()
    thread.join(seconds)
    error = outcome[0] if outcome else TimeoutError(f"no answer in {seconds} seconds")
    if error is not None:
        raise error
