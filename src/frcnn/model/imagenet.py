"""ImageNet weights, by timm's name from huggingface.co or from a local file."""

import threading
from pathlib import Path

import huggingface_hub
import timm
from torch import Tensor, nn

from frcnn.checkpoint import read_tensor_file
from frcnn.console import say
from frcnn.errors import UserError
from frcnn.model.bodies import TORCHVISION_NETWORKS, architecture

_HUB_SECONDS = 6
_HUB_FILE = "model.safetensors"
_CLASSIFIERS = ("fc.", "head.", "classifier.")


def load_imagenet(network: nn.Module, name: str, file: str | None) -> None:
    """Fill a freshly built network, from `file` or else from the hub."""
    path = Path(file).expanduser() if file else _download(name)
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


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(
            f"model.pretrained={path}: there is no such file.\nGive true, false or a file of ImageNet weights."
        )
    if path.suffix != ".safetensors":
        weights = read_tensor_file(path)
        return weights.get("state_dict", weights) if isinstance(weights, dict) else {}
    try:
        return timm.models.load_state_dict(str(path))
    except Exception as error:  # safetensors raises a bare Exception subclass of its own
        raise UserError(f"{path} is not a readable safetensors file: {error}\nDownload it again.") from error


def _download(name: str) -> Path:
    settings = timm.models.get_pretrained_cfg(name)
    repository = settings.hf_hub_id if settings else None
    ways_on = "or train from scratch with model.pretrained=false."
    if not repository:
        raise UserError(
            f"timm has no weights for model.backbone={name}.\nGive a file as model.pretrained=FILE, {ways_on}"
        )
    cached = huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        _reach_hub()
        say(f"Downloading ImageNet weights {repository} from huggingface.co")
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"cannot download the ImageNet weights {repository} from huggingface.co: {cause}\n"
            f"Fetch https://huggingface.co/{repository}/resolve/main/{_HUB_FILE} on another machine "
            f"and give it as model.pretrained=FILE, {ways_on}"
        ) from error


def _reach_hub() -> None:
    """Fail within seconds. The client retries for minutes, and a name lookup obeys no timeout: hence a thread."""
    outcome: list[Exception | None] = []

    def knock() -> None:
        try:
            huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=_HUB_SECONDS)
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=knock, daemon=True)
    thread.start()
    thread.join(_HUB_SECONDS)
    error = outcome[0] if outcome else TimeoutError(f"no answer in {_HUB_SECONDS} seconds")
    if error is not None:
        raise error
