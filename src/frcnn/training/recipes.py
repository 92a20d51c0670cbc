"""The recipe for a trainer.budget: the most accurate one whose usual number of epochs fits in the time."""

import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import numpy as np
import torch

from frcnn import shell, terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, within
from frcnn.config.keys import flatten
from frcnn.config.rules import budget_seconds
from frcnn.config.settings import TrainSettings
from frcnn.data.tiles import tile_count, training_crops
from frcnn.datasets.dataset import Dataset
from frcnn.errors import UserError
from frcnn.hardware.devices import devices_of
from frcnn.inference.pipeline import build_model, build_resize
from frcnn.model.pretrained import download_vit
from frcnn.model.structures import Piece, Target
from frcnn.training.derive import derive_settings, typical_size

_LEAST_BUDGET = 300  # seconds; timing and downloading a larger transformer would take much of a shorter one
_USABLE_SHARE = 0.75  # of the budget, since the estimate leaves out loading, the optimiser and saving
_WITH_VALIDATION = 1.25
_CHOOSING_A_MODEL = ("model", "weights", "choices.model", "choices.experiment")


def with_recipe(settings: TrainSettings, dataset: Dataset, *, started: float) -> TrainSettings:
    """For a new run. The user's keys stay, and a user who has said anything about the model keeps all of it."""
    budget = 0 if settings.trainer.budget is None else budget_seconds(settings.trainer.budget)
    if budget < _LEAST_BUDGET or any(within(key, *_CHOOSING_A_MODEL) for key in settings.chosen):
        return settings
    chosen, needed = {}, 0.0
    for recipe in _recipes(settings):
        seconds = needed_seconds(settings.updated(recipe), dataset)
        if seconds > _USABLE_SHARE * (budget - (time.time() - started)):
            break
        chosen, needed = recipe, seconds
    if not chosen:
        return settings
    try:
        download_vit(chosen["model.vit.name"])
    except UserError:
        terminal.say(f"trainer.budget has room for {chosen['model.vit.name']}, which cannot be downloaded now.")
        return settings
    keys = " ".join(shell.override(*setting) for setting in chosen.items())
    terminal.say(f"trainer.budget chose a recipe that needs about {timedelta(seconds=round(needed))} here: {keys}")
    return settings.updated(chosen)


def _recipes(settings: TrainSettings) -> Iterator[Config]:
    """Cheapest first: the larger transformer alone, then all of experiment=accurate."""
    default, accurate = (flatten(composed("train", *groups)[0]) for groups in ((), ("experiment=accurate",)))
    own = [key.removeprefix("choices.").replace("/", ".") for key in settings.chosen if key != "choices.data"]
    yield {"model.vit.name": accurate["model.vit.name"]}
    yield {key: value for key, value in accurate.items() if value != default[key] and not within(key, *own)}


def needed_seconds(settings: TrainSettings, dataset: Dataset) -> float:
    """For the derived number of epochs, from the time that random weights take on one blank image."""
    train, val = dataset.splits["train"], dataset.splits["val"]
    settings = settings.updated({"trainer.max_epochs": "auto"})
    settings = settings.updated(derive_settings(settings, train))
    tile, size, devices = settings.data.tile, typical_size(train), devices_of(settings.trainer)
    device = devices[0] if len(devices) == 1 else torch.device("cpu")  # each GPU is for its own rank to open
    model = build_model(settings.model, len(train.classes), load_pretrained=False).to(device)
    shape = size if tile is None else np.minimum(size, tile).tolist()
    image = build_resize(settings.model)(torch.zeros(3, *shape, dtype=torch.uint8)).to(device)
    box = torch.tensor([[0.0, 0, 32, 32]], device=device)
    target = Target(box, torch.zeros(1, dtype=torch.int64, device=device), box[:0])
    pieces, generator, vit = [[Piece.whole(image)]], torch.Generator(device), model.vit
    assert vit is not None

    tokens = vit(image)  # the first call is slower
    features = _seconds(lambda: vit(image).sum())
    vit.feature_cache = lambda *_: tokens

    def step() -> torch.Tensor:
        loss = torch.stack([*model.losses([image], [target], pieces, generator=generator).values()]).sum()
        loss.backward()
        return loss.detach()

    heads = min(_seconds(step) for _ in range(2))
    images = len(train if tile is None else training_crops(train, tile))
    views = len(val) * (1 if tile is None else tile_count(*size, tile) + 1)
    epochs = settings.trainer.max_epochs or 1
    is_stored = devices[0].type == "cpu" and settings.cache.max_gb > 0 and tile is None
    return epochs * images * heads * _WITH_VALIDATION + (1 if is_stored else epochs) * (images + views) * features


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    work().item()  # which waits for a GPU
    return time.perf_counter() - start
