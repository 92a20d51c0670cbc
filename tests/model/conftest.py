from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from frcnn.model.assembly import assemble
from frcnn.model.structures import Target


@pytest.fixture
def settings():
    def compose_settings(*overrides):
        with initialize_config_dir(str(Path(__file__).parents[2] / "conf"), version_base=None):
            return OmegaConf.to_container(compose("train", ["model.max_detections=100", *overrides]).model)

    return compose_settings


@pytest.fixture
def build(settings):
    """A model whose norm layers hold statistics that differ from the identity, as trained ones do."""

    def build_model(*overrides, classes=3):
        torch.manual_seed(0)
        model = assemble(settings(*overrides), classes, load_pretrained=False)
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(1.5, 3)
            elif name.endswith("running_mean"):
                tensor.normal_(std=0.1)
            elif name.startswith("backbone") and name.endswith("bias") and not tensor.any():
                tensor.normal_(std=0.01)  # or the padding stays exactly 0, where ReLU's slope is up to rounding
        return model

    return build_model


@pytest.fixture
def batch():
    torch.manual_seed(1)
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in [(96, 131), (120, 96)]]
    boxes = [torch.tensor([[10.0, 8, 50, 61], [60, 30, 128, 90]]), torch.tensor([[5.0, 40, 90, 118]])]
    labels = [torch.tensor([0, 2]), torch.tensor([1])]
    return images, [Target(*target, torch.zeros(0, 4)) for target in zip(boxes, labels, strict=True)]
