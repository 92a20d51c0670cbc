"""AP and milliseconds of a checkpoint by runtime and precision, side by side, from decoded pixels to detections."""

import argparse
import time
from pathlib import Path

import torch

from frcnn import Detector
from frcnn.datasets.dataset import open_dataset
from frcnn.export.int8 import evenly_spaced, int8_content, measure, measurement_table
from frcnn.export.onnx_graph import checked_onnx
from frcnn.inference.onnx_model import OnnxModel
from frcnn.inference.pipeline import with_settings
from frcnn.model.structures import Detections
from frcnn.ops.machine import keep_freed_memory
from frcnn.runs.checkpoint import read_checkpoint

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class OpenVinoModel(OnnxModel):
    """The same graph. `precision` is that of the layers that are not quantised."""

    def __init__(self, content: bytes, precision: str) -> None:
        import openvino

        core = openvino.Core()
        options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
        self._compiled = core.compile_model(core.read_model(content), "CPU", options)

    def __call__(self, image: torch.Tensor) -> Detections:
        outputs = self._compiled(image.permute(1, 2, 0).contiguous().numpy()).to_tuple()
        boxes, scores, labels = map(torch.from_numpy, outputs)
        return Detections(boxes, scores, labels, torch.zeros(len(boxes), 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", help="a dataset with train and val splits")
    parser.add_argument("--images", type=int, default=500, help="of the validation split")
    parser.add_argument("--calibration-images", type=int, default=16)
    parser.add_argument("--precisions", nargs="*", choices=["fp32", "int8"], default=["fp32", "int8"])
    parser.add_argument("--keep-float", nargs="*", default=[])
    parser.add_argument("--size", type=int, help="for the exports; PyTorch keeps the model's own")
    parser.add_argument("--proposals", type=int, help="likewise")
    parser.add_argument("--openvino", nargs="*", choices=["f32", "bf16"], default=[], help="needs that package")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the exports of one checkpoint and setting")
    options = parser.parse_args()

    keep_freed_memory()
    splits = open_dataset({"root": options.data}).splits
    checkpoint = read_checkpoint(options.checkpoint)
    detectors = {"PyTorch, fp32": Detector.from_checkpoint(checkpoint, device="cpu")}
    changed = with_settings(checkpoint, {"size": options.size, "proposals": options.proposals})

    def exported(precision: str) -> bytes:
        if precision == "fp32":
            return checked_onnx(changed, None, for_int8=False)[0].SerializeToString()
        calibration = evenly_spaced(splits["train"], options.calibration_images)
        return int8_content(changed, None, calibration, options.keep_float)

    for precision in options.precisions:
        file = options.cache and options.cache / f"{precision}.onnx"
        content = file.read_bytes() if file and file.exists() else exported(precision)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        model = OnnxModel(content, name=precision, device="cpu")
        detectors[f"ONNX Runtime, {precision}"] = Detector(model, model.card)
        for rest in options.openvino:
            detectors[f"OpenVINO, {precision} graph in {rest}"] = Detector(OpenVinoModel(content, rest), model.card)

    catalog = evenly_spaced(splits["val"], options.images)
    measurements = measure(detectors, catalog, clock=CLOCKS[options.clock])
    cpu = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"{len(catalog)} of {len(splits['val'])} validation images; {cpu}; {options.clock} time")
    print(measurement_table(measurements))


if __name__ == "__main__":
    main()
