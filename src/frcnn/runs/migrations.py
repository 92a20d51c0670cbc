"""The step between reading a checkpoint and using it: an earlier version's run gets the settings that it lacks."""

import functools
from pathlib import Path

import yaml

from frcnn.config.dotted import Config, filled
from frcnn.config.keys import flatten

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
    "optim.vit_lr": 1e-5,
    "optim.vit_layer_decay": 0.8,
    "trainer.budget": None,
    "data.tile": None,
    "data.holdout": "images",
    "data.unlabelled": "beside",
    "data.voc_origin": 1,
    "data.iscrowd": "crowd",
    "data.encoding": "cp1252",
    **dict.fromkeys(("data.yolo_rows", "data.boxes_drawn_on", "data.class_field"), "auto"),
}


def upgraded(facts: Config) -> Config:
    """A checkpoint's "frcnn" entry, as this version would have written it for the same run."""
    facts = facts | {"config": with_added_keys(facts["config"])}
    if requested := facts.get("requested"):
        chosen = requested["chosen"] if "chosen" in requested else chosen_keys(requested)
        facts["requested"] = with_added_keys(requested) | {"chosen": chosen}
    return facts


def with_added_keys(config: Config) -> Config:
    return filled(config, ADDED_KEYS)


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
