"""Trains the heads that ship in the package on a dataset folder, and packs them. docs/heads.md says on which.

Started again with the same WORK folder, it goes on where it stopped.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import frcnn
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.images import read_image
from frcnn.datasets.inspection import pack_keys
from frcnn.inference.pipeline import Pipeline
from frcnn.model.detector import PUBLISHED
from frcnn.model.pretrained import load_vit
from frcnn.model.pretrained_heads import FILE, FIRST_LAYER, HeadsCard
from frcnn.model.vit import ViT
from frcnn.runs.checkpoint import RunState, read_checkpoint
from frcnn.training.exposure import name_keys

STRIDES = [8, 16, 32]
RECIPE = {
    "model.vit.pretrained_heads": False,
    "model.strides": STRIDES,
    # The same in cells on each level, and dense, so that any derived anchor has a near one.
    "model.anchor_sizes": [[round(cells * stride) for cells in (3, 4.25, 6)] for stride in (*STRIDES, 64)],
    "model.anchor_ratios": [0.25, 0.5, 1.0, 2.0, 4.0],
    "model.roi.class_agnostic": True,
    "model.max_detections": 100,
    "data.tile": None,
    "data.batch_size": 8,
    "data.augment": {"zoom": 1.5, "shift": 0.1, "colour": 0.3},
    "optim.schedule": "trapezoid",
    "trainer.precision": "bf16-mixed",
}
STAGES = [  # small images first, since they teach more in a minute
    {"model.min_size": 224, "model.max_size": 320, "trainer.max_epochs": 5, "optim.lr": 2e-3},
    {"model.min_size": 384, "model.max_size": 512, "trainer.max_steps": 280, "optim.lr": 1e-3},
]
OTHER_TRANSFORMERS = ["facebook/dinov2-base"]
REGRESSION_IMAGES, RIDGE = 200, 0.01


def train(data: Path, work: Path) -> Path:
    weights = None
    for number, stage in enumerate(STAGES, 1):
        folder = work / f"stage{number}"
        frcnn.train(RECIPE | stage | {"data.root": data, "weights": weights, "run_dir": folder, "ckpt_path": "auto"})
        weights = folder / "checkpoints" / "last.ckpt"
    assert weights is not None
    return weights


@torch.no_grad()
def first_layer_for(name: str, pipeline: Pipeline, files: list[str]) -> dict[str, Tensor]:
    """By ridge regression: a layer that gives for another transformer what the trained one gives for its own."""
    own, layer = pipeline.model.vit, pipeline.model.backbone.adapter.reduce[0]
    other = ViT(name, cell=own.cell, tuned=True)
    load_vit(other, None)
    gram, moments = torch.tensor(0.0), torch.tensor(0.0)
    for file in files:
        image = pipeline.resize(read_image(file))
        tokens = torch.nn.functional.pad(other(image).flatten(0, 1).float(), (0, 1), value=1)
        wanted = own(image).flatten(0, 1).float() @ layer.weight.flatten(1).T + layer.bias
        gram, moments = gram + (tokens.T @ tokens).double(), moments + (tokens.T @ wanted).double()
    solution = torch.linalg.solve(gram + RIDGE * gram.diagonal().median() * torch.eye(len(gram)), moments).T
    return {"weight": solution[:, :-1, None, None], "bias": solution[:, -1]}


def pack(file: Path, out: Path) -> None:
    checkpoint = read_checkpoint(file)
    state, pipeline = RunState.of(checkpoint), Pipeline.from_checkpoint(checkpoint)
    model, catalog = state.config["model"], open_dataset(state.config["data"]).splits["train"]
    weights = {key: tensor for key, tensor in pipeline.model.state_dict().items() if not key.startswith(PUBLISHED)}
    layers = {model["vit"]["name"]: {kind: weights.pop(FIRST_LAYER + kind) for kind in ("weight", "bias")}}
    sample = catalog.files()[:: max(1, len(catalog) // REGRESSION_IMAGES)]
    layers |= {name: first_layer_for(name, pipeline, sample) for name in OTHER_TRANSFORMERS}
    weights |= {f"{name}/{FIRST_LAYER}{kind}": each for name, layer in layers.items() for kind, each in layer.items()}
    card = HeadsCard(
        transformers=list(layers),
        classes=state.classes,
        trained_on=state.trained_on,
        trained_on_names=pack_keys(name_keys(catalog)),
        **{key: model[key] for key in ("backbone", "strides", "anchor_sizes", "anchor_ratios")},
    )
    save_file({key: each.half().contiguous() for key, each in weights.items()}, out, {"card": json.dumps(asdict(card))})
    print(f"Wrote {out}: {out.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="a dataset folder, as for data.root")
    parser.add_argument("work", type=Path, metavar="WORK", help="where the runs go")
    parser.add_argument("--out", type=Path, default=FILE, help="by default, the package's own file is replaced")
    options = parser.parse_args()
    pack(train(options.data, options.work), options.out)


if __name__ == "__main__":
    main()
