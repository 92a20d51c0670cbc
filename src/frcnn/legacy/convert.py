"""From a checkpoint of faster-rcnn.pytorch to one of ours, which can predict and go on training."""

from importlib.metadata import version

import torch
from torch import Tensor

from frcnn import terminal
from frcnn.config.dotted import Config, updated
from frcnn.errors import UserError
from frcnn.legacy.classes import Classes
from frcnn.legacy.model import assemble_legacy
from frcnn.legacy.optimizer import SavedOptimizer, one_logit
from frcnn.legacy.schedule import PASSES
from frcnn.legacy.source import Source
from frcnn.model.detector import FasterRCNN
from frcnn.runs.checkpoint import WEIGHTS_PREFIX, Checkpoint, RunState


def convert(source: Source, requested: Config, classes: Classes) -> Checkpoint:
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
        if name.startswith("RCNN_rpn.RPN_cls_score."):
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
