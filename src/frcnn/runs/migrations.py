"""The step between reading a checkpoint and using it: an earlier version's run gets the settings that it lacks."""

import functools
from pathlib import Path

import yaml

from frcnn.config.dotted import Config, with_defaults
from frcnn.config.keys import flatten, without_credentials

# Each key that was added after the first release, with the value that behaves as runs did before it existed.
# That need not be its default. A key that only a new preset or optimiser has needs no line here.
ADDED_KEYS: Config = {
    "overwrite": False,
    "logger": {"tensorboard": {}},
    "data.pixel_range": "full",
    "checkpoint.prefer_last": False,
    "cache.dir": None,
    "cache.max_gb": 16,
    "data.augment.mosaic": 0.0,
    "data.augment.rotation": 0.0,
    "model.edges": None,
    "model.roi.context": 1.0,
    "model.roi.jittered_objects": 0,
    "model.vit": None,
    "model.vit.trainable_blocks": 0,
    "model.vit.pretrained_heads": False,
    "optim.heads_lr_factor": 1.0,
    "optim.vit_lr": 1e-5,
    "optim.vit_layer_decay": 0.8,
    "trainer.budget": None,
    "trainer.static_shapes": "auto",
    "derive.size_limit": 448,
    "derive.epochs_factor": 1,
    "data.tile": None,
    "data.holdout": "images",
    "data.unlabelled": "beside",
    "data.duplicate_boxes": "keep",
    "data.voc_origin": 1,
    "data.iscrowd": "crowd",
    "data.encoding": "cp1252",
    **dict.fromkeys(("data.yolo_rows", "data.boxes_drawn_on", "data.class_field"), "auto"),
}


def upgraded(stored: Config) -> Config:
    """A checkpoint's "frcnn" entry, as this version would have written it for the same run."""
    stored = stored | {"config": _upgraded_settings(stored["config"])}
    if requested := stored.get("requested"):
        chosen = requested["chosen"] if "chosen" in requested else chosen_keys(requested)
        stored["requested"] = _upgraded_settings(requested) | {"chosen": chosen}
    return stored


def _upgraded_settings(config: Config) -> Config:
    """Earlier versions stored credentials, which no command is to print or pass on."""
    return without_credentials(with_defaults(config, ADDED_KEYS), remember=False)


def chosen_keys(requested: Config) -> list[str]:
    """The first release did not store which keys its command set. They are those that are not at its defaults."""
    defaults = first_defaults(requested.get("choices", {}))
    settings = {key: value for key, value in flatten(requested).items() if key != "started_in"}
    return [key for key, value in settings.items() if key not in defaults or defaults[key] != value]


def first_defaults(choices: Config) -> Config:
    """Each dotted key's value under these options. `choices.GROUP` is a group's option if none was typed."""
    released = _first_release()
    defaults = dict(released["defaults"])
    for group in sorted(choices, key=lambda group: group == "experiment"):  # an experiment lies over the others
        defaults |= released.get(group, {}).get(choices[group], {})
    return defaults


@functools.cache
def _first_release() -> Config:
    return yaml.safe_load(Path(__file__).with_name("first_defaults.yaml").read_bytes())
