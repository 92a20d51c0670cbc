"""Writes the fixtures with the code of a release, which PYTHONPATH names.

git archive --prefix=old/ 81edc1a | tar -x -C /tmp
PYTHONPATH=/tmp/old/src python tests/released/make.py 81edc1a tests/released/files

Those of 5123721 are then packed, since every file repeats the transformer: tar -cJf 5123721.tar.xz -C FOLDER .
"""

import importlib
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
# The default's design on a tiny transformer. Its data has no val/, so validation images are held out.
VIT_COMMAND = (*COMMAND, "model=dinov2_lite", "optim=muon", "model.vit.name=test_vit", "model.vit.file=vit.pth")
VIT_COMMAND += ("model.vit.width=8", "model.vit.cell=16", "model.edges.width=8")
PICTURE, FRAME = "data/val/val_0001.jpg", "data/train/clip0_0001.jpg"
STOPS_AFTER = {COMMAND: 4, VIT_COMMAND: 8}
MODELS = ("runs/stopped/checkpoints/last.ckpt", "finished/checkpoints/best.ckpt", "weights.ckpt", "model.onnx")


def run(*arguments, status=0):
    try:
        assert cli.main(arguments) == status
    except SystemExit as stop:
        assert stop.code == status


def stop_in_second_epoch(command, hook):
    module, owner, name = hook.rsplit(".", 2)
    owner = getattr(importlib.import_module(module), owner)
    original, steps = getattr(owner, name), []

    def counted(*arguments):
        original(*arguments)
        steps.append(None)
        if len(steps) == STOPS_AFTER[command]:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(owner, name, counted):
        run(*command, "ckpt_path=auto", status=128 + signal.SIGTERM)


def write_shapes(**counts):
    importlib.import_module("frcnn.data.demo").write_shapes(Path("data"), counts=counts, size=64)


def start_81edc1a():
    write_shapes(train=6, val=2)
    stop_in_second_epoch(COMMAND, "frcnn.training.module.DetectorModule.end_batch")
    return PICTURE


def start_5123721():
    import timm

    write_shapes(train=15)
    labels = Path("data/train/_annotations.coco.json")
    coco = json.loads(labels.read_text())
    for number, image in enumerate(coco["images"]):  # named as the frames of five clips
        name = f"clip{number // 3}_{number % 3 + 1:04}.jpg"
        labels.with_name(image["file_name"]).rename(labels.with_name(name))
        image["file_name"] = name
    labels.write_text(json.dumps(coco))
    torch.manual_seed(0)
    weights = timm.create_model("test_vit").state_dict()
    torch.save({name: (weight * 16).round() / 16 for name, weight in weights.items()}, "vit.pth")  # so that they pack
    stop_in_second_epoch(VIT_COMMAND, "frcnn.training.callbacks.stopping.Stopping.on_train_batch_end")
    return FRAME


def predictions(model, image):
    found = frcnn.Detector.load(model, device="cpu")(image, threshold=0)
    return {"boxes": found.boxes[:10].tolist(), "scores": found.scores[:10].tolist(), "names": found.names[:10]}


def moved_to_project(value):
    """As if the runs had been made in /project."""
    if isinstance(value, dict):
        return {key: moved_to_project(item) for key, item in value.items()}
    return value.replace(str(Path.cwd()), "/project") if isinstance(value, str) else value


def main(release, folder):
    folder.mkdir()
    os.chdir(folder)
    image = {"81edc1a": start_81edc1a, "5123721": start_5123721}[release]()
    (stopped,) = Path("runs").iterdir()
    stopped.rename("runs/stopped")
    shutil.copytree("runs/stopped", "finished")
    run("train", "ckpt_path=last", "run_dir=finished")
    run("export", "ckpt_path=best", "run_dir=finished", "format=weights", "out=weights.ckpt")
    run("export", "ckpt_path=best", "run_dir=finished", "out=model.onnx")
    Path("predictions.json").write_text(json.dumps({model: predictions(model, image) for model in MODELS}) + "\n")

    Path("vit.pth").unlink(missing_ok=True)
    for run_dir in (Path("runs/stopped"), Path("finished")):
        shutil.rmtree(run_dir / "tensorboard")
        for name in (".lock", "train.log", "report.html", "checkpoints/previous.ckpt"):
            (run_dir / name).unlink(missing_ok=True)
        (run_dir / "config.yaml").write_text(moved_to_project((run_dir / "config.yaml").read_text()))
    for file in Path().rglob("*.ckpt"):
        checkpoint = torch.load(file, weights_only=True)
        torch.save(checkpoint | {"frcnn": moved_to_project(checkpoint["frcnn"])}, file)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())
