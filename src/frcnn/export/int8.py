"""`frcnn export precision=int8`: calibrate, quantise with ONNX Runtime's tools, and say what was gained and lost."""

import functools
import logging
import re
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from frcnn import terminal
from frcnn.config.dotted import within
from frcnn.config.job import Job
from frcnn.config.settings import ExportSettings
from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_image
from frcnn.errors import UserError, import_extra
from frcnn.evaluation.metrics import score
from frcnn.evaluation.results import Results, class_places, relabelled
from frcnn.export.agreement import check_nothing_found
from frcnn.export.onnx_graph import add_metadata, checked_onnx, shifted_onnx
from frcnn.files import write_file
from frcnn.inference.detector import Detector
from frcnn.inference.eval_data import data_settings, open_data
from frcnn.inference.loading import tune_process
from frcnn.inference.model_card import ModelCard
from frcnn.inference.onnx_model import INPUT, OnnxModel
from frcnn.model.structures import Detections
from frcnn.runs.checkpoint import Checkpoint, RunState, peek_state
from frcnn.runs.outputs import Guard

# Each part's nodes, by the names that tracing gives them. All else stays in float: the layers that give scores and box
# offsets, attention, a transformer's patch embedding and residual stream, and all box arithmetic.
PARTS = {
    "vit": r"/backbone/vit/.*/Gemm",
    "backbone": r"/backbone/(?!vit/)",
    "rpn": r"/head/conv/",
    "roi": r"/pooler/mix|/box_head/(?!fc7)",
    "edges": r"/edge_head/convs/",
}
_PRODUCTS = ("Gemm", "MatMul")
_BETWEEN_CONVOLUTIONS = ("Relu", "MaxPool", "Add")
_AFTER_POOLING = ("Reshape", "Transpose", "Flatten", "Unsqueeze")
_WHOLE_EVERY = 8  # of a tiled model's images; it looks at each one whole as well
_FLOAT, _INT8 = "PyTorch, fp32", "ONNX Runtime, int8"
_WARNED_LOSS = 0.02  # of AP


class Measurement(NamedTuple):
    ap: float
    ap50: float
    milliseconds: float  # the median image's, from decoded pixels to detections


class Int8Data(NamedTuple):
    calibration: Catalog
    validation: Catalog


def check_settings(job: Job[ExportSettings]) -> None:
    if job.settings.precision == "int8":
        if job.settings.format != "onnx":
            raise UserError(f"format={job.settings.format} has no precision=int8.\nUse format=onnx.")
    elif unused := [key for key in job.given if within(key, "data", "calibration_images", "val_images", "keep_float")]:
        raise UserError(f"{unused[0]} is for quantising.\nAdd precision=int8, or leave it out.")


def open_int8_data(job: Job[ExportSettings], source: Path, card: ModelCard, guard: Guard) -> Int8Data:
    """From the checkpoint's own data, unless the job names other data."""
    settings, state = job.settings, peek_state(source)
    data = data_settings(job, state, card)
    only_val = data["root"] is None and data["train"] is None and data["val"] is not None
    dataset = open_data(data, state, ("val",) if only_val else ("train", "val"))
    guard.add_inputs(dataset.inputs())
    if only_val:
        terminal.warn("calibrating on the validation images, which flatters the score. data.train=FILE names others.")
    calibration = evenly_spaced(dataset.splits["val" if only_val else "train"], settings.calibration_images)
    return Int8Data(calibration, evenly_spaced(dataset.splits["val"], settings.val_images))


def export_int8(
    checkpoint: Checkpoint, file: Path, backbone: nn.Module | None, data: Int8Data, keep_float: list[str]
) -> None:
    tune_process()
    content = int8_content(checkpoint, backbone, data.calibration, keep_float)
    model = OnnxModel(content, name=str(file), device="cpu")
    original = Detector.from_checkpoint(checkpoint, device="cpu", backbone=backbone)
    measurements = measure({_FLOAT: original, _INT8: Detector(model, model.card)}, data.validation)
    write_file(file, content)
    threads = terminal.plural(torch.get_num_threads(), "thread")
    report = f"On {terminal.plural(len(data.validation), 'validation image')}, with {threads} of this CPU:"
    terminal.say(f"{report}\n{measurement_table(measurements)}")
    if warning := loss_warning(measurements[_FLOAT], measurements[_INT8], checkpoint, keep_float):
        terminal.warn(warning)


def int8_content(checkpoint: Checkpoint, backbone: nn.Module | None, catalog: Catalog, keep_float: list[str]) -> bytes:
    model, checked = checked_onnx(checkpoint, backbone, for_int8="roi" not in keep_float)
    terminal.say(f"{checked}\nQuantising, with {terminal.plural(len(catalog), 'calibration image')} ...")
    images = calibration_images(catalog, tile=ModelCard.from_checkpoint(checkpoint).tile)
    model = quantised(model, images, keep_float=keep_float)
    add_metadata(model, checkpoint, precision="int8")
    content: bytes = model.SerializeToString()
    check_nothing_found(functools.partial(shifted_onnx, content))
    return content


def loss_warning(original: Measurement, int8: Measurement, checkpoint: Checkpoint, keep_float: list[str]) -> str | None:
    if original.ap - int8.ap <= _WARNED_LOSS:
        return None
    settings = RunState.of(checkpoint).config["model"]
    parts = [part for part in PARTS if part not in keep_float and settings.get(part, True)]
    more = f"'keep_float=[{','.join([*keep_float, *parts[:1]])}]'"
    return (
        f"int8 loses {original.ap - int8.ap:.3f} AP, which is more than {_WARNED_LOSS}.\n"
        f"Keep a part in float, as in {more} (the parts are {', '.join(parts)}), calibrate on other images with "
        "calibration_images or data.train, or use precision=fp32."
    )


def quantised(model: Any, images: Iterator[np.ndarray], *, keep_float: Collection[str]) -> Any:
    """Takes and gives an ONNX model. Each image is (H, W, 3) uint8."""
    onnx, tools = (import_extra(name, extra="onnx") for name in ("onnx", "onnxruntime.quantization"))

    class Reader(tools.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({INPUT: image} for image in images), None)

    # It warns and logs of the ranges of tensors that stay in float anyway, such as logits of -inf.
    with tempfile.TemporaryDirectory(prefix="frcnn-") as folder, warnings.catch_warnings(action="ignore"):
        folded, result = Path(folder, "folded.onnx"), Path(folder, "int8.onnx")
        outer_level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            tools.quant_pre_process(model, folded, skip_symbolic_shape=True)  # folds the norms into convolutions
            tools.quantize_static(
                folded,
                result,
                Reader(),
                nodes_to_quantize=_chosen_nodes(onnx.load(folded).graph, keep_float),
                op_types_to_quantize=["Conv", "Gather", *_PRODUCTS, *_BETWEEN_CONVOLUTIONS, *_AFTER_POOLING],
                activation_type=tools.QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # weights of 7 bits, since a CPU without VNNI silently saturates with 8
                extra_options={"OpTypesToExcludeOutputQuantization": _PRODUCTS, "ForceQuantizeNoInputCheck": True},
            )
        finally:
            logging.disable(outer_level)
        model = onnx.load(result)
    # Given the inferred shapes, ONNX Runtime rewrites a Reshape into one that fails where nothing is detected.
    del model.graph.value_info[:]
    return model


def _chosen_nodes(graph: Any, keep_float: Collection[str]) -> list[str]:
    """The layers of the other parts, and what lies between them, so that values need not change their type."""
    patterns = [pattern for part, pattern in PARTS.items() if part not in keep_float]
    maps: set[str] = set()
    pooled: set[str] = set()
    chosen = ["nothing"]  # an empty list would choose every node
    for node in graph.node:
        kind, is_named = node.op_type, any(re.search(pattern, node.name) for pattern in patterns)
        is_grouped = any(each.name == "group" and each.i > 1 for each in node.attribute)  # too few weights to average
        if (kind == "Conv" and is_named and not is_grouped) or (
            kind in _BETWEEN_CONVOLUTIONS and {*node.input} <= maps
        ):
            maps.add(node.output[0])
        elif (is_named and "/pooler/mix" in node.name) or (kind in _AFTER_POOLING and node.input[0] in pooled):
            pooled.add(node.output[0])
        elif not (kind in _PRODUCTS and is_named):
            continue
        chosen.append(node.name)
    return chosen


def calibration_images(catalog: Catalog, *, tile: int | None) -> Iterator[np.ndarray]:
    """What the graph will be given: each image or, for a model that searches in tiles, one around an object of it."""
    rng = np.random.default_rng(0)
    with terminal.Bar("Calibrating", total=len(catalog)) as bar:
        for index in range(len(catalog)):
            pixels = read_image(catalog.path(index), pixel_range=catalog.pixel_range).permute(1, 2, 0).numpy()
            if tile and (index + 1) % _WHOLE_EVERY:
                boxes, size = catalog.boxes[catalog.rows(index)], np.array(pixels.shape[1::-1])
                centre = rng.choice(boxes).reshape(2, 2).mean(0) if len(boxes) else size / 2
                left, top = (centre - tile / 2).clip(0, np.maximum(size - tile, 0)).astype(int)
                pixels = pixels[top : top + tile, left : left + tile]
            yield np.ascontiguousarray(pixels)
            bar.advance()


def evenly_spaced(catalog: Catalog, count: int) -> Catalog:
    """At most `count` images, from all over it."""
    return catalog.select(np.linspace(0, len(catalog), min(count, len(catalog)), endpoint=False).astype(int))


def measure(
    detectors: Mapping[str, Detector], catalog: Catalog, *, clock: Callable[[], float] = time.perf_counter
) -> dict[str, Measurement]:
    """They take turns image by image, so that a slow moment of the machine falls on all alike."""
    first = next(iter(detectors.values()))
    places = class_places(first.classes, catalog.classes)
    found: defaultdict[str, dict[int, Detections]] = defaultdict(dict)
    seconds = defaultdict(list)
    with terminal.Bar("Scoring", total=len(catalog)) as bar:
        for index in range(len(catalog)):
            pixels = read_image(catalog.path(index), pixel_range=catalog.pixel_range)
            for name, detector in detectors.items():
                start = clock()
                detections = detector.detections(pixels)
                seconds[name].append(clock() - start)
                found[name][index] = detections._replace(features=detections.features[:, :0].clone())
            bar.advance()

    def measurement(name: str) -> Measurement:
        results = relabelled(Results.from_detections(found[name]), places)
        metrics = score(catalog, results, max_detections=first.card.max_detections)
        return Measurement(metrics["AP"] or 0.0, metrics["AP50"] or 0.0, 1000 * statistics.median(seconds[name]))

    return {name: measurement(name) for name in detectors}


def measurement_table(measurements: Mapping[str, Measurement]) -> str:
    """Speed is against the first."""
    usual = next(iter(measurements.values())).milliseconds
    rows = [
        [name, f"{ap:.3f}", f"{ap50:.3f}", f"{ms:.0f}", f"{usual / ms:.2f}"]
        for name, (ap, ap50, ms) in measurements.items()
    ]
    return terminal.table(["", "AP", "AP50", "ms an image", "x as fast"], rows)
