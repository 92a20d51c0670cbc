"""Writes the fixtures in files/, with the code that PYTHONPATH names. The committed ones are those of version 0.1.0:

git archive --prefix=old/ 81edc1a | tar -x -C /tmp
PYTHONPATH=/tmp/old/src python tests/released/make.py tests/released/files
"""

import functools
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

import frcnn
from frcnn import cli
from frcnn.datasets.demo import write_shapes
from frcnn.training.module import DetectorModule

# Model and optimiser are left to their defaults; the sizes only keep the files small.
COMMAND = (
    "train",
    "experiment=smoke",
    "data.root=data",
    "trainer.accelerator=cpu",
    "model.strides=[4]",
    "model.backbone=mobilenetv3_large_100",
)
COMMAND += ("model.fpn.channels=8", "model.roi.width=8", "model.roi.size=2", "ema.decay=0.5")
PICTURE = "data/val/val_0001.jpg"
MODELS = ("runs/stopped/checkpoints/last.ckpt", "finished/checkpoints/best.ckpt", "weights.ckpt", "model.onnx")


def run(*arguments, status=0):
    try:
        assert cli.main(arguments) == status
    except SystemExit as stop:
        assert stop.code == status


def stop_in_second_epoch(end_batch, module, batch, terms):
    end_batch(module, batch, terms)
    if module.global_step == 4:
        signal.raise_signal(signal.SIGTERM)


def predictions(model):
    found = frcnn.Detector.load(model, device="cpu")(PICTURE, threshold=0)
    return {"boxes": found.boxes[:10].tolist(), "scores": found.scores[:10].tolist(), "names": found.names[:10]}


def moved_to_project(value):
    """As if the runs had been made in /project."""
    if isinstance(value, dict):
        return {key: moved_to_project(item) for key, item in value.items()}
    return value.replace(str(Path.cwd()), "/project") if isinstance(value, str) else value


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    write_shapes(Path("data"), counts={"train": 6, "val": 2}, size=64)
    stopping = functools.partial(stop_in_second_epoch, DetectorModule.end_batch)  # a method of version 0.1.0
    with mock.patch.object(DetectorModule, "end_batch", lambda *arguments: stopping(*arguments)):
        run(*COMMAND, "ckpt_path=auto", status=128 + signal.SIGTERM)
    (stopped,) = Path("runs").iterdir()
    stopped.rename("runs/stopped")
    shutil.copytree("runs/stopped", "finished")
    run("train", "ckpt_path=last", "run_dir=finished")
    run("export", "ckpt_path=best", "run_dir=finished", "format=weights", "out=weights.ckpt")
    run("export", "ckpt_path=best", "run_dir=finished", "out=model.onnx")
    Path("predictions.json").write_text(json.dumps({model: predictions(model) for model in MODELS}) + "\n")

    for run_dir in (Path("runs/stopped"), Path("finished")):
        shutil.rmtree(run_dir / "tensorboard")
        for name in (".lock", "train.log", "report.html", "checkpoints/previous.ckpt"):
            (run_dir / name).unlink(missing_ok=True)
        (run_dir / "config.yaml").write_text(moved_to_project((run_dir / "config.yaml").read_text()))
    for file in Path().rglob("*.ckpt"):
        checkpoint = torch.load(file, weights_only=True)
        torch.save(checkpoint | {"frcnn": moved_to_project(checkpoint["frcnn"])}, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
