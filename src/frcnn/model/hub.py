"""Files of pretrained weights: fetching them from huggingface.co, and reading them."""

import threading
from pathlib import Path

import huggingface_hub
import timm
from torch import Tensor

from frcnn.errors import UserError
from frcnn.runs.checkpoint import read_tensor_file
from frcnn.terminal import say

_HUB_SECONDS = 6
_HUB_FILE = "model.safetensors"


def read_weights(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        weights = read_tensor_file(path)
        return weights.get("state_dict", weights) if isinstance(weights, dict) else {}
    try:
        return timm.models.load_state_dict(str(path))
    except Exception as error:  # safetensors raises a bare Exception subclass of its own
        raise UserError(f"{path} is not a readable safetensors file: {error}\nDownload it again.") from error


def timm_repository(name: str) -> str | None:
    settings = timm.models.get_pretrained_cfg(name)
    return settings.hf_hub_id if settings else None


def download(repository: str, *, what: str, remedy: str) -> Path:
    """The repository's weights, from the cache if they are there. `remedy` begins with the key that takes a file."""
    cached = huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        _reach_hub()
        say(f"Downloading {what} {repository} from huggingface.co")
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # the hub's client raises the errors of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"cannot download the {what} {repository} from huggingface.co: {cause}\n"
            f"Fetch https://huggingface.co/{repository}/resolve/main/{_HUB_FILE} on another machine "
            f"and give it as {remedy}"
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
