"""`frcnn export precision=int8`: calibrate, quantise, and say what was gained and lost."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from frcnn import terminal
from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.dataset import open_dataset
from frcnn.export.agreement import check_nothing_found
from frcnn.export.formats import checked_onnx, shifted_onnx
from frcnn.export.onnx_export import describe
from frcnn.export.quantising import PARTS, calibration_pictures, quantised
from frcnn.export.trial import Outcome, outcome_table, side_by_side, spread
from frcnn.files import write_file
from frcnn.inference.candidate import model_data, where_it_was
from frcnn.inference.card import Card
from frcnn.inference.detector import Detector
from frcnn.inference.loading import tune_process
from frcnn.inference.onnx_model import OnnxModel
from frcnn.runs.checkpoint import Checkpoint, RunState, peek_state
from frcnn.runs.outputs import Guard

_FLOAT, _INT8 = "PyTorch, fp32", "ONNX Runtime, int8"
_WARNED_LOSS = 0.02  # of AP


class Pictures(NamedTuple):
    calibration: Catalog
    validation: Catalog


def open_pictures(job: Job[ExportSettings], source: Path, card: Card, guard: Guard) -> Pictures:
    """From the checkpoint's own data, unless the job names other data."""
    data, is_own = model_data(job, peek_state(source), card)
    only_val = data["root"] is None and data["train"] is None and data["val"] is not None
    with where_it_was(data, is_own):
        dataset = open_dataset(data, splits=("val",) if only_val else ("train", "val"))
    terminal.say(dataset.describe())
    guard.add_inputs(dataset.inputs())
    if only_val:
        terminal.warn("calibrating on the validation pictures, which flatters the score. data.train=FILE names others.")
    calibration, validation = dataset.splits["val" if only_val else "train"], dataset.splits["val"]
    return Pictures(spread(calibration, job.settings.calibration_images), spread(validation, job.settings.val_images))


def export_int8(
    checkpoint: Checkpoint, file: Path, backbone: nn.Module | None, pictures: Pictures, keep_float: list[str]
) -> None:
    tune_process()
    content = int8_content(checkpoint, backbone, pictures.calibration, keep_float)
    model = OnnxModel(content, name=str(file), device="cpu")
    original = Detector.from_checkpoint(checkpoint, device="cpu", backbone=backbone)
    outcomes = side_by_side({_FLOAT: original, _INT8: Detector(model, model.card)}, pictures.validation)
    write_file(file, content)
    threads = terminal.plural(torch.get_num_threads(), "thread")
    report = f"On {terminal.plural(len(pictures.validation), 'validation image')}, with {threads} of this CPU:"
    terminal.say(f"{report}\n{outcome_table(outcomes)}")
    if warning := loss_warning(outcomes[_FLOAT], outcomes[_INT8], checkpoint, keep_float):
        terminal.warn(warning)


def int8_content(checkpoint: Checkpoint, backbone: nn.Module | None, catalog: Catalog, keep_float: list[str]) -> bytes:
    model, checked = checked_onnx(checkpoint, backbone, for_int8="roi" not in keep_float)
    terminal.say(f"{checked}\nQuantising, with {terminal.plural(len(catalog), 'calibration image')} ...")
    model = quantised(
        model, calibration_pictures(catalog, tile=Card.from_checkpoint(checkpoint).tile), keep_float=keep_float
    )
    describe(model, checkpoint, precision="int8")
    content: bytes = model.SerializeToString()
    check_nothing_found(functools.partial(shifted_onnx, content))
    return content


def loss_warning(original: Outcome, int8: Outcome, checkpoint: Checkpoint, keep_float: list[str]) -> str | None:
    if original.ap - int8.ap <= _WARNED_LOSS:
        return None
    settings = RunState.of(checkpoint).config["model"]
    parts = [part for part in PARTS if part not in keep_float and settings.get(part, True)]
    more = f"'keep_float=[{','.join([*keep_float, *parts[:1]])}]'"
    return (
        f"int8 loses {original.ap - int8.ap:.3f} AP, which is more than {_WARNED_LOSS}.\n"
        f"Keep a part in float, as in {more} (the parts are {', '.join(parts)}), calibrate on other pictures with "
        "calibration_images or data.train, or use precision=fp32."
    )
