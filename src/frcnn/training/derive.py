"""Input size, tiles, pyramid, anchors and run length from the training labels. The hardware has no say."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from frcnn import shell, terminal
from frcnn.config.dotted import lookup
from frcnn.config.settings import TrainSettings
from frcnn.data.object_sizes import (
    USUAL_DETECTIONS,
    Scaling,
    by_class,
    cap_misfits,
    input_sides,
    needed_detections,
    object_sides,
    size_misfits,
)
from frcnn.data.tiles import check_tile_count, epoch_images, tile_count
from frcnn.datasets.catalog import Catalog
from frcnn.model.bodies import OwnBody
from frcnn.model.pretrained_heads import known_share
from frcnn.model.tensor_file import read_tensor_file
from frcnn.runs.checkpoint import as_checkpoint, is_checkpoint

_SMALL_OBJECT = 26  # pixels that the smallest objects should measure in the input
_USUAL_SHORT_SIDE, _UNTILED_SHORT_SIDE = 224, 448
_TINY_OBJECT, _TILED_OBJECT = 10, 20  # input pixels: a class under the first calls for tiles, which aim at the second
_TILE_GAIN = 1.5  # tiles are for pictures that the input shrinks at least so many times
_MOST_ENLARGEMENT = 4
_TILE_INPUTS, _LARGEST_TILE_INPUT = range(448, 577, 32), 1024
_CELL = 16  # the picture's pixels to a token, at least
_USUAL_RATIOS, _SERVED_RATIOS, _MOST_RATIOS = [0.5, 1.0, 2.0], (0.4, 2.5), 7
_LARGE_OBJECT = 176  # pixels past which an object outgrows what a ResNet sees at stride 16
_STAGES_TO_STRIDE_8 = 3
_IMAGES_SEEN, _MOST_EPOCHS = 1300, 40
_SPARED_BY_KNOWING = 0.85
_TRAINED_PER_VALIDATED = 2  # images, which keeps validation to about a fifth of a run
_PARTS_OF_THE_NETWORK = ("model.strides", "model.frozen_stages", "model.anchor_sizes", "model.anchor_ratios")
_INPUT_KEYS = ("model.min_size", "model.max_size", "data.tile")
SCALE_KEYS = (*_INPUT_KEYS, "model.vit.cell")
_UNREMARKABLE = (
    ("data.tile", None),
    ("model.vit.cell", _CELL),
    ("model.anchor_ratios", _USUAL_RATIOS),
    ("model.max_detections", USUAL_DETECTIONS),
)


def with_derived(
    settings: TrainSettings, train: Catalog, backbone: nn.Module | None, *, speaks: bool = True
) -> TrainSettings:
    """Says what it has derived, and what the model will then miss."""
    derived = derive_settings(settings, train, backbone)
    settings = settings.updated(derived)
    if not speaks:
        return settings
    if shown := [shell.override(*setting) for setting in derived.items() if setting not in _UNREMARKABLE]:
        terminal.say("Derived from the labels: " + " ".join(shown))
    if settings.data.tile is not None:
        terminal.say(describe_tiles(settings, train))
    model = settings.model
    for misfit in size_misfits(train, model.plain, settings.data.tile) + cap_misfits(train, model.max_detections):
        terminal.warn(str(misfit))
    return settings


def with_validation_interval(settings: TrainSettings, train: Catalog, val: Catalog) -> TrainSettings:
    """Few training images make short epochs, and validating after each would take most of the run."""
    if settings.trainer.check_val_every_n_epoch != "auto":
        return settings
    is_within_epochs = settings.trainer.val_check_interval is not None
    tile = settings.data.tile
    views = len(val) * (1 if tile is None else tile_count(*typical_size(val), tile) + 1)
    epochs = 1 if is_within_epochs else max(1, round(_TRAINED_PER_VALIDATED * views / epoch_images(train, tile)))
    if epochs > 1:
        terminal.say(f"Epochs are short beside a validation, so trainer.check_val_every_n_epoch={epochs}.")
    return settings.updated({"trainer.check_val_every_n_epoch": epochs})


def describe_tiles(settings: TrainSettings, train: Catalog) -> str:
    tile, size = settings.data.tile, settings.model.min_size
    assert tile is not None
    height, width = typical_size(train)
    tiles, crops = tile_count(height, width, tile), epoch_images(train, tile)
    small = by_class(train, input_sides(train, Scaling(size, settings.model.max_size, tile)), 0.5).min()
    return (
        f"Training on tiles of {tile} px, resized to {size}, where the smallest class measures about {small:.0f} px. "
        f"An epoch has {crops:,} crops, {crops / len(train):.1f} for each picture. Validation and prediction search a "
        f"picture of {width}×{height} in {terminal.plural(tiles, 'tile')} and once whole, so they take about "
        f"{tiles + 1} times as long as without. data.tile=null trains on whole pictures."
    )


def derive_settings(settings: TrainSettings, train: Catalog, backbone: nn.Module | None = None) -> dict[str, Any]:
    """A value for each key that is `auto`, by dotted name."""
    derived = _from_weights(settings)
    if backbone is not None and settings.model.strides == "auto":  # the user has chosen by what it returns
        derived.setdefault("model.strides", OwnBody(backbone).strides)
    given = settings.updated(derived)
    model = given.model

    def settle(key: str, rule: Callable[[], Any]) -> Any:
        if (own := lookup(given.plain, key)) != "auto":
            return own
        return derived.setdefault(key, rule())

    limit = settings.derive.size_limit
    leaves_size_open = model.plain["min_size"] == model.plain["max_size"] == "auto"
    tile = settle("data.tile", lambda: _needed_tile(train) if leaves_size_open else None)
    if tile is not None:
        height, width = train.sizes[train.sizes.prod(1).argmax()].tolist()
        check_tile_count(height, width, tile)
    min_size = settle("model.min_size", lambda: _short_side(train, limit) if tile is None else _tile_input(train, tile))
    max_size = settle("model.max_size", lambda: _long_side(train, min_size) if tile is None else min_size)
    # Enlarging a tile shows the transformer nothing new, and would cost it most.
    settle("model.vit.cell", lambda: min(64, round(_CELL * max(1, min_size / (tile or min_size)))))

    sides = input_sides(train, Scaling(min_size, max_size, tile))
    small, large = np.quantile(sides, [0.02, 0.98]) if len(sides) else (32, 256)
    small = min(small, by_class(train, sides, 0.5).min()) if len(sides) else small
    is_deep = large > _LARGE_OBJECT if model.anchor_sizes == "auto" else len(model.anchor_sizes) > 3
    strides = settle("model.strides", lambda: [8, 16, 32] if is_deep else [8, 16])
    # The last two stages train, unless the body only adds detail to a transformer's features.
    settle("model.frozen_stages", lambda: _STAGES_TO_STRIDE_8 if model.vit else max(0, strides[-1].bit_length() - 3))
    settle("model.anchor_sizes", lambda: _anchor_sizes(small, large, len(strides) + bool(model.fpn)))
    # A state dict does not say which ratios it has.
    settle("model.anchor_ratios", lambda: _USUAL_RATIOS if settings.weights else _anchor_ratios(train))
    settle("model.max_detections", lambda: needed_detections(train))

    if train.pixel_range and settings.data.pixel_range == "auto":
        derived["data.pixel_range"] = list(train.pixel_range)
    settle("trainer.max_epochs", lambda: math.ceil(settings.derive.epochs_factor * _epochs(settings, train, tile)))
    return derived


def _short_side(train: Catalog, limit: int) -> int:
    shares = object_sides(train) / train.sizes.min(1)[train.box_images()[~train.ignored]]
    wanted = _SMALL_OBJECT / np.quantile(shares, 0.05) if len(shares) else 0
    least = min(_USUAL_SHORT_SIDE, np.median(train.sizes.min(1)))  # only small objects justify enlarging an image
    return _multiple_of_32(np.clip(wanted, least, limit))


def _long_side(train: Catalog, short_side: int) -> int:
    elongation = np.quantile(train.sizes.max(1) / train.sizes.min(1), 0.9)
    return _multiple_of_32(short_side * max(elongation, 4 / 3))


def _needed_tile(train: Catalog) -> int | None:
    """None unless shrinking whole pictures would leave a class tiny. Of the sides that suit, the one of least work."""
    if not train.class_counts().any():
        return None
    whole = Scaling(_UNTILED_SHORT_SIDE, _long_side(train, _UNTILED_SHORT_SIDE), None)
    shrunk, own = (by_class(train, sides, 0.25) for sides in (input_sides(train, whole), object_sides(train)))
    if not ((shrunk < _TINY_OBJECT) & (own >= _TILE_GAIN * shrunk)).any():
        return None
    size, scale = typical_size(train), _tile_scale(train)
    tiles = [16 * round(side / scale / 16) for side in _TILE_INPUTS]
    return min(tiles, key=lambda tile: tile_count(*size, tile) * tile**2)


def _tile_scale(train: Catalog) -> float:
    """Shrink a tile while that leaves the smallest class ample, and enlarge it only while that class is tiny."""
    small = by_class(train, object_sides(train), 0.25).min() if train.class_counts().any() else _TILED_OBJECT
    return max(min(_TILED_OBJECT / small, 1), min(_TINY_OBJECT / small, _MOST_ENLARGEMENT))


def _tile_input(train: Catalog, tile: int) -> int:
    wanted = np.clip(tile * _tile_scale(train), min(tile, _USUAL_SHORT_SIDE), _LARGEST_TILE_INPUT)
    return 32 * round(float(wanted) / 32)


def typical_size(train: Catalog) -> tuple[int, int]:
    height, width = train.sizes[np.argsort(train.sizes.prod(1), kind="stable")[len(train) // 2]].tolist()
    return height, width


def share_to_learn(settings: TrainSettings, train: Catalog) -> float:
    """Of the steps that few images need. Heads that know the classes soon do no more than learn the images by heart."""
    return 1 - _SPARED_BY_KNOWING * (known_share(settings.model.plain, train.classes) or 0)


def _epochs(settings: TrainSettings, train: Catalog, tile: int | None) -> int:
    """More new classes take more passes to tell apart, and few images take more to make up enough steps."""
    new_classes = (1 - (known_share(settings.model.plain, train.classes) or 0)) * len(train.classes)
    for_classes = 5 + min(new_classes, 15) / 3
    for_steps = share_to_learn(settings, train) * _IMAGES_SEEN / epoch_images(train, tile)
    return min(round(max(for_classes, for_steps)), _MOST_EPOCHS)


def _from_weights(settings: TrainSettings) -> dict[str, Any]:
    """Weights only fit the pyramid and the anchors that they were trained with, and those suit one scale."""
    open_keys = [key for key in (*_PARTS_OF_THE_NETWORK, *SCALE_KEYS) if lookup(settings.plain, key) == "auto"]
    if not open_keys or settings.weights is None or settings.weights == "coco":
        return {}
    file = Path(settings.weights)
    content = read_tensor_file(file)
    trained = as_checkpoint(content, file)["frcnn"]["config"] if is_checkpoint(content) else None
    if not trained or trained["model"]["name"] != settings.model.name:
        return {}
    is_rescaled = any(lookup(settings.plain, key) not in ("auto", lookup(trained, key)) for key in _INPUT_KEYS)
    return {key: lookup(trained, key) for key in open_keys if not (is_rescaled and key in SCALE_KEYS)}


def _anchor_sizes(small: float, large: float, levels: int) -> list[list[int]]:
    """Two sizes a level, in equal steps of scale over the objects' range, and wide enough for objects yet unseen."""
    sizes = np.geomspace(np.clip(small, 8, 24), max(large, 16 * 2**levels), 2 * levels)
    return [[round(size) for size in level] for level in sizes.reshape(levels, 2).tolist()]


def _anchor_ratios(train: Catalog) -> list[float]:
    """The usual three, unless a quarter of some class is beyond them. Then steps of at most 2 over all classes."""
    widths, heights = (train.boxes[:, 2:] - train.boxes[:, :2])[~train.ignored].T
    if not len(widths):
        return _USUAL_RATIOS
    low, high = by_class(train, heights / widths, 0.25).min(), by_class(train, heights / widths, 0.75).max()
    if _SERVED_RATIOS[0] <= low and high <= _SERVED_RATIOS[1]:
        return _USUAL_RATIOS
    middle, span = math.sqrt(low * high), max(high / low, 2)
    count = int(np.clip(math.ceil(math.log2(span)) + 1, 3, _MOST_RATIOS))
    return [float(f"{ratio:.2g}") for ratio in np.geomspace(middle / span**0.5, middle * span**0.5, count)]


def _multiple_of_32(pixels: float) -> int:
    return 32 * math.ceil(pixels / 32)
