"""From a checkpoint of faster-rcnn.pytorch to one of ours, which can predict and go on training."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from frcnn import shell, terminal
from frcnn.config.composing import composed
from frcnn.config.dotted import Config, lookup, updated
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.formats.text import Decoder
from frcnn.errors import UserError
from frcnn.legacy.flags import DEFAULT_DECAY_STEP, DEFAULT_EPOCHS, PASSES, milestones
from frcnn.legacy.model import assemble_legacy
from frcnn.legacy.source import OBJECTNESS, Classes, SavedOptimizer, Source, choose_classes, one_logit
from frcnn.model.detector import FasterRCNN
from frcnn.runs.checkpoint import WEIGHTS_PREFIX, Checkpoint, RunState, peek_state
from frcnn.runs.identity import normalised
from frcnn.runs.outputs import Guard

_NAMES_SHOWN = 20
_NOT_IN_THE_FILE = {
    "model.min_size": "the short side; 800 for a run with --ls",
    "model.max_size": "the long side; test_net.py has no limit, demo.py 1000",
    "model.rpn.test_proposals": "1000 for a run with --ls",
    "model.anchor_sizes": "ANCHOR_SCALES times 16",
    "model.branch": "whose RoIAlign it was trained with: pytorch-1.0 or master",
}


def imported_checkpoint(
    source: Source, keys: Config, *, listed: Sequence[str] | None = None, guard: Guard | None = None
) -> Checkpoint:
    """Its config is the old defaults, then what the file says, then `keys`. `guard` learns of the data read."""
    config = _config(source, keys)
    data = config["data"]
    has_data = data["root"] is not None or data["train"] is not None
    if listed is None and not has_data and isinstance(data["classes"], list):
        listed = [str(name) for name in data["classes"]]
    train = None
    if has_data:
        dataset = open_dataset(data, splits=("train",))
        train = dataset.splits["train"]
        if guard is not None:
            guard.add_inputs(dataset.inputs())
    classes = choose_classes(source, listed=listed, data=train)
    checkpoint = _converted(source, config, classes)
    terminal.say(_summary(source, config, classes))
    return checkpoint


def _config(source: Source, keys: Config) -> Config:
    groups = {"data": "default", "data/augment": "flip", "model": source.preset, "optim": "sgd_classic"}
    config, _ = composed("train", *(f"{group}={option}" for group, option in groups.items()))
    config = config | {
        "choices": groups | {"trainer": "default", "experiment": None},
        "started_in": str(Path.cwd().resolve()),
    }
    last_epoch, saved = max(DEFAULT_EPOCHS, source.next_epoch), SavedOptimizer.of(source)
    defaults = {
        "data.batch_size": 1,
        "data.tile": None,
        "ema.decay": None,
        "trainer.max_epochs": PASSES * last_epoch,
        "optim.milestones": milestones(
            first_epoch=source.next_epoch, last_epoch=last_epoch, decay_step=DEFAULT_DECAY_STEP
        ),
    }
    config = updated(config, defaults | source.model_keys | (saved.keys if saved else {}) | keys)
    if config["optim"]["name"] != "sgd":
        del config["optim"]["momentum"]
    return normalised(config, keys)


def is_untrained_import(file: Path) -> bool:
    state = peek_state(file)
    return state is not None and not state.data_fingerprint


def listed_classes(classes: list[str | float] | str | None) -> list[str] | None:
    if isinstance(classes, str):
        if not Path(classes).is_file():
            raise UserError(f"classes={classes} is not a file.\nGive a file of names, or a list: 'classes=[cat,dog]'.")
        decoder = Decoder()
        names = [line for line in decoder.lines(classes) if line]
        if decoder.guessed_from:
            terminal.warn(f"{classes} was read as {decoder.encoding}: {', '.join(names)}. If wrong, save it as UTF-8.")
        return names
    return None if classes is None else [str(name) for name in classes]


def _converted(source: Source, requested: Config, classes: Classes) -> Checkpoint:
    """`requested` is the whole training config that the checkpoint is to carry."""
    _check_anchors(source, requested["model"])
    requested = updated(requested, {"data.class_order": list(classes.names)})  # the data must follow the weights' rows
    with torch.device("meta"):
        model = assemble_legacy(requested["model"], source.num_classes, load_pretrained=False)
    weights = _weights(source, model)
    state = _optimizer_state(source, model)
    return {
        "pytorch-lightning_version": version("lightning"),
        "epoch": PASSES * (source.next_epoch - 1),
        "global_step": 0,  # the file does not count its steps
        "state_dict": {WEIGHTS_PREFIX + name: weight for name, weight in weights.items()},
        "optimizer_states": [
            {
                "state": dict(enumerate(state.values())),
                "param_groups": [
                    {"params": list(range(len(state))), "param_names": list(state), "lr": requested["optim"]["lr"]}
                ],
            }
        ],
        "frcnn": RunState(
            config={key: value for key, value in requested.items() if key not in ("choices", "started_in")},
            requested=requested,
            classes=list(classes.names),
            class_ids=list(classes.ids),
            cursor={"epoch": PASSES * (source.next_epoch - 1), "images": 0},
        ).state_dict(),
    }


def _check_anchors(source: Source, settings: Config) -> None:
    sizes, ratios = settings["anchor_sizes"], settings["anchor_ratios"]
    if sizes == "auto" or len(sizes[0]) * len(ratios) != source.anchors_per_cell:
        raise UserError(
            f"{source.file} has {source.anchors_per_cell} anchors a cell, which model.anchor_sizes={sizes} and "
            f"model.anchor_ratios={ratios} do not make.\nGive those it was trained with: ANCHOR_SCALES times 16, as "
            "in 'model.anchor_sizes=[[32,64,128,256,512]]', and ANCHOR_RATIOS."
        )


def _weights(source: Source, model: FasterRCNN) -> dict[str, Tensor]:
    own, weights = model.state_dict(), {}
    for name, tensor in source.tensors.items():
        if name.startswith(OBJECTNESS):
            tensor = one_logit(tensor)
        elif name == "RCNN_base.0.weight":  # it read blue first
            tensor = tensor.flip(1)
        expected = own.get(source.our_name(name))
        if expected is None:
            raise _misfit(source, f"its {name} has no place in the model")
        if expected.shape != tensor.shape:
            raise _misfit(source, f"its {name} has shape {list(tensor.shape)}, not {list(expected.shape)}")
        weights[source.our_name(name)] = tensor.float()
    if missing := [name for name in own if name not in weights]:
        raise _misfit(source, f"it has nothing for {missing[0]}")
    return weights


def _misfit(source: Source, fault: str) -> UserError:
    return UserError(
        f"{source.file} cannot be imported as {source.architecture}: {fault}.\n"
        "Leave out settings that contradict the file. Checkpoints of forks with other layers cannot be imported."
    )


def _optimizer_state(source: Source, model: FasterRCNN) -> dict[str, dict[str, Tensor]]:
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    trained = [name for name in source.tensors if source.our_name(name) in trainable]
    saved = SavedOptimizer.of(source)
    state = saved.state_for(source, trained) if saved else None
    if saved is None:
        terminal.warn(f"{source.file} holds no optimiser: further training starts without momentum.")
    elif state is None:
        terminal.warn(
            f"the momentum in {source.file} cannot be matched to its weights, as happens when Python 2 wrote the file "
            "or model.frozen_stages differs. Further training starts without momentum; detections are not affected."
        )
    return state or {}


def _summary(source: Source, config: Config, classes: Classes) -> str:
    regression = "class-agnostic" if config["model"]["roi"]["class_agnostic"] else "per-class"
    names = ", ".join(classes.names[:_NAMES_SHOWN]) + (", ..." if len(classes.names) > _NAMES_SHOWN else "")
    assumed = {
        shell.argument(key, lookup(config, key)): meaning
        for key, meaning in _NOT_IN_THE_FILE.items()
        if key != "model.branch" or source.pooling == "align"
    }
    optim = config["optim"]
    limit = "trainer.max_steps" if config["trainer"]["max_steps"] else "trainer.max_epochs"
    schedule = shell.join(*(shell.override(key, lookup(config, key)) for key in ("optim.milestones", limit)))
    lines = [
        f"{shell.short_path(source.file)}: {source.architecture}, {source.anchors_per_cell} anchors a cell, "
        f"RoI {source.pooling}, {regression} boxes.",
        f"{len(classes.names)} classes ({classes.origin}): {names}",
        "The file does not tell these; give the key if its run had another value:",
        *(f"  {setting:{max(map(len, assumed))}}  {meaning}" for setting, meaning in assumed.items()),
        f"Its next epoch, {source.next_epoch}, is our epoch {PASSES * (source.next_epoch - 1) + 1}: each of its epochs "
        f"is {PASSES} of ours. Training goes on with {optim['name']} at rate {optim['lr']:g}, with {schedule}",
    ]
    if optim["name"] == "adamw":
        lines.append("Adam becomes AdamW, which decays the weights apart from the gradient.")
    return "\n".join(lines)
