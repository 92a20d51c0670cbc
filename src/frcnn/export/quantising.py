"""A float graph in int8, by ONNX Runtime's tools. This chooses what is quantised, and on which pictures."""

import logging
import re
import tempfile
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_image
from frcnn.errors import import_extra
from frcnn.inference.onnx_model import INPUT
from frcnn.terminal import Bar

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
_WHOLE_EVERY = 8  # of a tiled model's pictures; it looks at each one whole as well


def quantised(model: Any, pictures: Iterator[np.ndarray], *, keep_float: Collection[str]) -> Any:
    """Takes and gives an ONNX model. Each picture is (H, W, 3) uint8."""
    onnx, tools = (import_extra(name, extra="onnx") for name in ("onnx", "onnxruntime.quantization"))

    class Reader(tools.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({INPUT: picture} for picture in pictures), None)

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


def calibration_pictures(catalog: Catalog, *, tile: int | None) -> Iterator[np.ndarray]:
    """What the graph will be given: each picture or, for a model that searches in tiles, one around an object of it."""
    rng = np.random.default_rng(0)
    with Bar("Calibrating", total=len(catalog)) as bar:
        for index in range(len(catalog)):
            pixels = read_image(catalog.path(index), pixel_range=catalog.pixel_range).permute(1, 2, 0).numpy()
            if tile and (index + 1) % _WHOLE_EVERY:
                boxes, size = catalog.boxes[catalog.rows(index)], np.array(pixels.shape[1::-1])
                centre = rng.choice(boxes).reshape(2, 2).mean(0) if len(boxes) else size / 2
                left, top = (centre - tile / 2).clip(0, np.maximum(size - tile, 0)).astype(int)
                pixels = pixels[top : top + tile, left : left + tile]
            yield np.ascontiguousarray(pixels)
            bar.advance()
