"""Writes drafts as `predict` does, from a model that finds exactly the objects of a scene."""

import torch

from frcnn.datasets.images import read_pil_image
from frcnn.inference.labelling import LabelWriter
from frcnn.inference.model_card import ModelCard
from frcnn.inference.outputs import PREDICTIONS
from frcnn.inference.prediction import Prediction
from frcnn.inference.sources import find_sources
from frcnn.runs.outputs import OutputFolder
from tests.datasets import exports as x


def write_drafts(source, out, kind, scenes, classes=x.CLASSES):
    """With `scenes` None there is no model. Returns the folder of labels."""
    sources, out = find_sources([str(source)]), OutputFolder(out)
    card = ModelCard(classes, tuple(range(len(classes))), 0.5, 100, 0.05, 0.5) if scenes else None
    writer = LabelWriter(out, sources, kind, card)
    found = {scene.name: _prediction(scene, classes) for scene in scenes or ()}
    for each in sources:
        writer.add(each, None, read_pil_image(each.place), found.get(each.name.name))
    writer.write()
    out.write(out.path / PREDICTIONS, b"")
    return writer.path


def _prediction(scene, classes):
    names = [name for name, *_ in scene.objects]
    return Prediction(
        boxes=torch.tensor([box for _, *box in scene.objects], dtype=torch.float32).reshape(-1, 4),
        scores=torch.full((len(names),), 0.75),
        labels=torch.tensor([classes.index(name) for name in names], dtype=torch.int64),
        names=names,
        features=None,
    )
