"""The recipe of a new run: the most accurate one that fits the GPU's memory and trainer.budget.

A recipe is some dotted keys with their values. Without a GPU or a budget it is empty.
"""

import math
import time
from datetime import timedelta

from frcnn import terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, lookup, within
from frcnn.config.keys import flatten
from frcnn.config.rules import budget_seconds
from frcnn.config.settings import TrainSettings
from frcnn.data.tiles import epoch_images
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import Dataset
from frcnn.errors import UserError
from frcnn.hardware.devices import describe, devices_of, total_memory
from frcnn.model.pretrained import download_vit
from frcnn.runs.finding import as_typed
from frcnn.runs.identity import chosen_sections
from frcnn.training.derive import derive_settings, share_to_learn
from frcnn.training.estimates import needed_seconds, step_bytes

_TRANSFORMER = "model.vit.name"
_CHOOSING_A_MODEL = ("model", "weights", "choices.model", "choices.experiment")
_KEEPING_THE_NETWORK = (  # so the estimates hold
    *("model.min_size", "model.max_size", "model.vit.file"),
    *("model.max_detections", "model.score_floor", "model.nms_iou", "model.test_flip"),
)
_LEAST_BUDGET = 300  # seconds; timing and downloading a larger transformer would take much of a shorter one
_TIME_SHARE = 0.75  # of the budget, since the estimate leaves out loading, the optimiser and saving
_MEMORY_SHARE = 0.7  # of a GPU, since the allocator's blocks fragment, and a desktop may run on it
_RESERVED_BYTES = 2**30  # for CUDA's context, cuDNN's workspace and the matching of crowded images
_DEVICE_BATCHES = (16, 8, 4, 2, 1)
_USUAL_BATCH, _LARGEST_BATCH = 4, 32  # over all devices; experiment=accurate's learning rate is for the first
_LARGEST_RATE_FACTOR = 2
_LEAST_EPOCH_STEPS = 24  # a batch grows only while an epoch keeps so many
_LEAST_STEPS, _MOST_EPOCHS = 600, 100  # the steps are those that a CPU takes on 30 images of new classes
_VALIDATION_STEPS = 100  # between two validations, which are slow beside a GPU's steps


def gets_gpu_recipe(settings: TrainSettings) -> bool:
    """For a new run, whose `trainer` is checked."""
    return settings.trainer.accelerator == "cuda" and not _has_chosen_model(settings)


def choose_recipe(settings: TrainSettings, dataset: Dataset, *, started: float) -> Config:
    """For a new run. The user's keys stay, and a user who has chosen a model, an experiment or weights gets none."""
    if _has_chosen_model(settings):
        return {}
    own = chosen_sections(settings) + [_TRANSFORMER] * (lookup(settings.plain, "model.vit.file") is not None)
    recipe, seconds = _best_fitting(settings, dataset, own, started)
    if _TRANSFORMER in recipe and not _is_downloaded(recipe[_TRANSFORMER]):
        recipe, seconds = _best_fitting(settings, dataset, [*own, _TRANSFORMER], started)
    if recipe:
        terminal.say(_describe(settings, recipe, seconds))
    return recipe


def _has_chosen_model(settings: TrainSettings) -> bool:
    keys = (key for key in settings.chosen if key not in _KEEPING_THE_NETWORK)
    return settings.model.vit is None or any(within(key, *_CHOOSING_A_MODEL) for key in keys)


def _best_fitting(
    settings: TrainSettings, dataset: Dataset, own: list[str], started: float
) -> tuple[Config, float | None]:
    """And the seconds that it needs, if it was timed."""
    train, is_on_gpu = dataset.splits["train"], gets_gpu_recipe(settings)
    budget = None if settings.trainer.budget is None else budget_seconds(settings.trainer.budget)
    if not is_on_gpu and budget is None:
        return {}, None
    plain: Config = {}
    larger = _larger_recipes(own) if budget is None or budget >= _LEAST_BUDGET else []
    if is_on_gpu:
        larger = [each for each in larger if _fits_memory(settings.updated(each), train, batch_size=2)]
        plain, *larger = (each | _gpu_keys(settings.updated(each), train, own) for each in (plain, *larger))
    if not larger:
        return plain, None
    if budget is None or (is_on_gpu and len(devices_of(settings.trainer)) > 1):  # each GPU is its own rank's to open
        return larger[-1], None
    best: tuple[Config, float | None] = plain, None
    timings = needed_seconds([settings.updated(each) for each in larger], dataset)
    for recipe, seconds in zip(larger, timings, strict=True):
        if seconds > _TIME_SHARE * (budget - (time.time() - started)):
            break
        best = recipe, seconds
    return best


def _larger_recipes(own: list[str]) -> list[Config]:
    """Cheapest first: the larger transformer alone, then all of experiment=accurate."""
    (default, _), (accurate, choices) = composed("train"), composed("train", "experiment=accurate")
    whole = {key: value for key, value in flatten(accurate).items() if value != lookup(default, key)}
    whole = {key: value for key, value in whole.items() if not within(key, *own)}
    if any(within(key, "data.augment") for key in whole):
        whole["choices.data/augment"] = choices["data/augment"]
    return [{_TRANSFORMER: whole[_TRANSFORMER]}, whole] if _TRANSFORMER in whole else [whole]


def _gpu_keys(settings: TrainSettings, train: Catalog, own: list[str]) -> Config:
    """A batch for the GPU, and the learning rate and length that go with it."""
    settings = settings.updated(derive_settings(settings, train))
    trainer, images = settings.trainer, epoch_images(train, settings.data.tile)
    batch_size = settings.data.batch_size if "data.batch_size" in own else _batch_size(settings, train, images)
    step_images = batch_size * trainer.accumulate_grad_batches
    keys: Config = {"data.batch_size": batch_size}
    if step_images > _USUAL_BATCH:
        factor = min(math.sqrt(step_images / _USUAL_BATCH), _LARGEST_RATE_FACTOR)
        keys["optim.lr"] = float(f"{settings.optim.lr * factor:.2g}")
    if trainer.max_epochs is not None and not {"trainer.max_epochs", "derive.epochs_factor"}.intersection(own):
        epoch_steps = math.ceil(images / step_images)
        for_steps = math.ceil(share_to_learn(settings, train) * _LEAST_STEPS / epoch_steps)
        keys["trainer.max_epochs"] = max(trainer.max_epochs, min(for_steps, _MOST_EPOCHS))
        counts_validations = settings.early_stopping.patience is not None or trainer.val_check_interval is not None
        if epoch_steps < _VALIDATION_STEPS and not counts_validations:
            keys["trainer.check_val_every_n_epoch"] = math.ceil(_VALIDATION_STEPS / epoch_steps)
    return {key: value for key, value in keys.items() if not within(key, *own)}


def _batch_size(settings: TrainSettings, train: Catalog, images: int) -> int:
    trainer = settings.trainer
    ranks = len(devices_of(trainer)) * trainer.num_nodes
    wanted = min(images // _LEAST_EPOCH_STEPS, _LARGEST_BATCH) // trainer.accumulate_grad_batches
    sizes = [size for size in _DEVICE_BATCHES if size * ranks <= max(wanted, _USUAL_BATCH)]
    return ranks * next((size for size in sizes if _fits_memory(settings, train, batch_size=size)), 1)


def _fits_memory(settings: TrainSettings, train: Catalog, *, batch_size: int) -> bool:
    """By the whole of the smallest GPU and not by what is free now, so that equal commands get equal recipes."""
    memory = min(map(total_memory, devices_of(settings.trainer)))
    needed = step_bytes(settings.updated(derive_settings(settings, train)), train, batch_size)
    return needed <= _MEMORY_SHARE * (memory - _RESERVED_BYTES)


def _is_downloaded(transformer: str) -> bool:
    try:
        download_vit(transformer)
    except UserError:
        terminal.say(f"There is room for {transformer}, but it cannot be downloaded now, so the default one stays.")
        return False
    return True


def _describe(settings: TrainSettings, recipe: Config, seconds: float | None) -> str:
    reasons = [describe(devices_of(settings.trainer)[0])] if gets_gpu_recipe(settings) else []
    reasons += [] if settings.trainer.budget is None else [f"trainer.budget={settings.trainer.budget}"]
    needs = "" if seconds is None else f", which needs about {timedelta(seconds=round(seconds))} here"
    keys = " ".join(as_typed(key, value) for key, value in recipe.items() if not within(key, "data.augment"))
    return f"Recipe for {' and '.join(reasons)}{needs}: {keys}"
