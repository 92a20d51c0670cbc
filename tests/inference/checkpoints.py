"""Checkpoints of presets that would take too long to train in a test."""

import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from frcnn.config.composing import CONF
from frcnn.config.settings import Model
from frcnn.export.agreement import probe_image
from frcnn.inference.pipeline import build_model
from frcnn.runs.checkpoint import FORMAT_VERSION, write_checkpoint


def untrained(folder, preset, *overrides):
    """A checkpoint of this preset, small in size and proposals, with random weights."""
    small = [
        "data.tile=null",
        "model.pretrained=false",
        "model.min_size=64",
        "model.max_size=96",
        "model.max_detections=100",
        "model.rpn.test_proposals=8",
    ]
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = OmegaConf.to_container(compose("train", [f"model={preset}", *small, *overrides]))
    torch.manual_seed(0)
    model = build_model(Model(config["model"]), 2, load_pretrained=False)
    for module in model.modules():  # so that BatchNorm's statistics are those of pictures
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.features([probe_image(128, 160), probe_image(160, 128)])
    facts = {"format_version": FORMAT_VERSION, "config": config, "classes": ["猫", "dog"], "class_ids": [3, 5]}
    write_checkpoint({"state_dict": model.state_dict(), "frcnn": facts}, folder / "untrained.ckpt")
    return folder / "untrained.ckpt"
