import json
import pickletools
from pathlib import Path

import pytest
import torch
from PIL import Image

from frcnn.datasets.dataset import open_dataset
from frcnn.errors import UserError
from frcnn.legacy.source import parse_source
from frcnn.runs.checkpoint import model_weights, read_checkpoint

SMALL = ("model.min_size=64", "model.rpn.test_proposals=5")
ON_CPU = ("trainer.accelerator=cpu", "data.num_workers=0")
NAMES = "classes=[cat,dog,7]"


@pytest.fixture
def run_import(frcnn_cli, monkeypatch):
    """Imports from memory: each file would be 130 MB."""

    def run(content, *arguments):
        written = {}
        with monkeypatch.context() as patch:
            patch.setattr("frcnn.model.tensor_file.read_tensor_file", lambda file: content)
            patch.setattr("frcnn.runs.checkpoint.write_checkpoint", lambda checkpoint, file: written.update(checkpoint))
            return *frcnn_cli("import", "source=old.pth", *arguments), written

    return run


def momenta(checkpoint):
    (saved,) = checkpoint["optimizer_states"]
    pairs = (
        pair for group in saved["param_groups"] for pair in zip(group["param_names"], group["params"], strict=True)
    )
    return {name: saved["state"][index] for name, index in pairs}


def test_old_file_format_from_a_gpu_predicts(frcnn_cli, old_checkpoint, monkeypatch):
    content = old_checkpoint(classes=20)
    content["model"] = {name: tensor for name, tensor in content["model"].items() if "num_batches" not in name}
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(content | {"optimizer": None}, "old.pth", _use_new_zipfile_serialization=False)
    with Path("old.pth").open("rb") as file:  # the fourth pickle holds the content
        assert "cuda:0" in [[value for _, value, _ in pickletools.genops(file)] for _ in range(4)][3]
    Image.effect_noise((90, 70), 60).save("photo.png")

    status, output = frcnn_cli("predict", "ckpt_path=old.pth", "source=photo.png")
    assert status == 2
    assert "import source=old.pth out=old.ckpt" in output
    status, output = frcnn_cli("import", "source=old.pth", *SMALL)
    assert status == 0
    assert "model.branch=pytorch-1.0" in output
    assert "without momentum" in output
    status, output = frcnn_cli("predict", "ckpt_path=old.ckpt", "source=photo.png", "threshold=0", "out=found")
    assert status == 0, output
    assert "aeroplane" in {
        each["label"] for each in json.loads(Path("found/predictions.jsonl").read_text())["detections"]
    }
    status, output = frcnn_cli("eval", "ckpt_path=old.ckpt")
    assert status == 2
    assert "data.root=" in output


def test_model_and_schedule_are_read_from_the_file(run_import, old_checkpoint):
    content = old_checkpoint(classes=80, anchors=12, agnostic=True, pooling_mode="pool", epoch=8, rate=1e-4)
    status, output, checkpoint = run_import(content)
    facts = checkpoint["frcnn"]
    model, optim = facts["config"]["model"], facts["config"]["optim"]
    assert status == 0
    assert "model.min_size=600" in output
    assert (model["backbone"], model["anchor_sizes"]) == ("resnet50.tv_in1k", [[64, 128, 256, 512]])
    assert (model["roi"]["pooling"], model["roi"]["class_agnostic"]) == ("pool", True)
    assert (facts["classes"][11], facts["class_ids"][11], facts["class_ids"][-1]) == ("stop sign", 13, 90)
    assert (facts["cursor"]["epoch"], optim["lr"], optim["milestones"]) == (14, 1e-4, [22, 34])


@pytest.mark.parametrize("classes", [NAMES, "classes=[__background__,cat,dog,7]", "classes=names.txt", f"data.{NAMES}"])
def test_class_names_from_a_list(run_import, old_checkpoint, classes):
    Path("names.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog \r\n7\r\n\r\n")
    assert run_import(old_checkpoint(), classes)[2]["frcnn"]["classes"] == ["cat", "dog", "7"]


@pytest.mark.parametrize(
    ("differences", "arguments", "told"),
    [
        ({}, [], "3 classes and does not name them"),
        ({}, ["classes=[cat,cat,dog]"], "2 different names"),
        ({"anchors": 15}, [NAMES], "15 anchors a cell"),
        ({"pooling_mode": "crop"}, [NAMES], "pooling_mode=crop"),
        ({}, [NAMES, "model.branch=main"], "pytorch-1.0, master"),
    ],
)
def test_what_cannot_be_known_or_done_is_refused(run_import, old_checkpoint, differences, arguments, told):
    status, output, written = run_import(old_checkpoint(**differences), *arguments)
    assert status == 2
    assert told in output
    assert not written


def test_a_fork_with_other_layers_is_refused(run_import, old_checkpoint):
    content = old_checkpoint()
    content["model"]["RCNN_toplayer.weight"] = torch.zeros(1)
    status, output, _ = run_import(content, NAMES)
    assert status == 2
    assert "RCNN_toplayer.weight" in output


@pytest.mark.parametrize("content", [None, [], {"model": 3}, {"conv1.weight": torch.zeros(1)}, {"frcnn": {}}])
def test_other_files_are_refused(content):
    with pytest.raises(UserError, match=r"other\.pth"):
        parse_source(content, Path("other.pth"))


def test_momentum_in_python_2_order_is_dropped_with_a_warning(run_import, old_checkpoint):
    content = old_checkpoint(rate=0.004)
    content["optimizer"]["param_groups"].reverse()
    _, output, checkpoint = run_import(content, NAMES)
    assert "Python 2" in output
    assert not momenta(checkpoint)
    assert checkpoint["frcnn"]["config"]["optim"]["lr"] == 0.004


@pytest.fixture
def trainable(old_checkpoint, shapes, frcnn_cli):
    """Saves old.pth for the classes of `shapes`, and gives the keys that keep a step on it small."""

    def save(content):
        torch.save(content, "old.pth")
        return (*SMALL, "model.roi.samples=4", f"data.root={shapes}", *ON_CPU, "trainer.limit_val_batches=0")

    return save


def test_training_goes_on_with_epoch_rate_and_momentum(frcnn_cli, old_checkpoint, trainable):
    content = old_checkpoint(epoch=6, rate=0.02)
    keys = (*trainable(content), "trainer.max_steps=1", "trainer.gradient_clip_val=1e-9", "run_dir=run")
    status, output = frcnn_cli("train", "ckpt_path=old.pth", *keys)
    assert status == 0, output
    assert "Resuming at epoch 11" in output, output

    # With next to no gradient, the step is the old momentum at the rate that entering epoch 6 has cut to a tenth.
    weights, old = model_weights(read_checkpoint("run/checkpoints/last.ckpt")), content["model"]
    states = list(content["optimizer"]["state"].values())
    for index, name, ours, fold in [
        (0, "RCNN_rpn.RPN_Conv.weight", "rpn.head.conv.0.0.weight", lambda tensor: tensor),
        (2, "RCNN_rpn.RPN_cls_score.weight", "rpn.head.cls_logits.weight", lambda tensor: tensor[9:] - tensor[:9]),
        (-4, "RCNN_cls_score.weight", "roi_heads.box_predictor.cls_score.weight", lambda tensor: tensor),
    ]:
        step = 0.002 * (0.9 * states[index]["momentum_buffer"] + 1e-4 * old[name])
        torch.testing.assert_close(weights[ours], fold(old[name] - step), atol=5e-8, rtol=0)


@pytest.mark.slow
def test_adam_goes_on(frcnn_cli, old_checkpoint, trainable):
    content = old_checkpoint()
    for group in content["optimizer"]["param_groups"]:
        group["betas"], state = (0.9, 0.999), content["optimizer"]["state"][group["params"][0]]
        average = state.pop("momentum_buffer")
        state |= {"step": 500, "exp_avg": average, "exp_avg_sq": average**2}
    status, output = frcnn_cli("train", "ckpt_path=old.pth", *trainable(content), "trainer.max_steps=1", "run_dir=run")
    assert status == 0, output
    assert {int(state["step"]) for state in momenta(read_checkpoint("run/checkpoints/last.ckpt")).values()} == {501}


@pytest.mark.slow
def test_data_follows_the_order_of_the_imported_classes(frcnn_cli, old_checkpoint, trainable, shapes):
    names = ["unseen", *reversed(open_dataset({"root": str(shapes)}).classes)]
    trainable(old_checkpoint(classes=len(names)))
    assert frcnn_cli("import", "source=old.pth", f"classes=[{','.join(names)}]", *SMALL).status == 0
    keys = (f"data.root={shapes}", *ON_CPU, "trainer.max_steps=1", "trainer.limit_val_batches=1", "run_dir=run")
    status, output = frcnn_cli("train", "ckpt_path=old.ckpt", *keys)
    assert status == 0, output
    assert read_checkpoint("run/checkpoints/last.ckpt")["frcnn"]["classes"] == names
    status, output = frcnn_cli("train", "ckpt_path=last", "run_dir=run", "trainer.max_steps=2")
    assert status == 0, output
    status, output = frcnn_cli("eval", "ckpt_path=old.ckpt", f"data.root={shapes}")
    assert status == 0, output


@pytest.mark.slow
@pytest.mark.parametrize("model", [[], ["model=resnet50_c4"]])
def test_imported_weights_bring_their_model(frcnn_cli, old_checkpoint, trainable, model):
    keys = (*trainable(old_checkpoint(classes=20)), *model, "trainer.max_steps=1", "run_dir=run")
    status, output = frcnn_cli("train", "weights=old.pth", *keys)
    assert status == 2
    assert "import source=" in output
    assert frcnn_cli("import", "source=old.pth", "model.branch=master").status == 0
    status, output = frcnn_cli("train", "weights=old.ckpt", "model=resnet50_fpn")
    assert status == 2
    assert "Use model=legacy_resnet101" in output
    status, output = frcnn_cli("train", "weights=old.ckpt", *keys)
    assert status == 0, output
    settings = read_checkpoint("run/checkpoints/last.ckpt")["frcnn"]["config"]["model"]
    assert (settings["branch"], settings["min_size"]) == ("master", 64)


def test_the_old_model_refuses_other_weights(frcnn_cli):
    torch.save({"backbone.body.conv1.weight": torch.zeros(1)}, "other.pth")
    status, output = frcnn_cli("train", "model=legacy_resnet101", "weights=other.pth")
    assert status == 2
    assert "only weights that come from faster-rcnn.pytorch" in output


@pytest.mark.slow
@pytest.mark.parametrize(("pooling", "branch"), [("align", "pytorch-1.0"), ("align", "master"), ("pool", "master")])
def test_onnx_export_passes_its_check(frcnn_cli, old_checkpoint, pooling, branch):
    pytest.importorskip("onnxruntime")
    content = old_checkpoint(pooling_mode=pooling)
    content["model"]["RCNN_cls_score.weight"] *= 10
    torch.save(content, "old.pth")
    assert frcnn_cli("import", "source=old.pth", NAMES, f"model.branch={branch}", *SMALL).status == 0
    status, output = frcnn_cli("export", "ckpt_path=old.ckpt", "out=old.onnx")
    assert status == 0, output
    assert "Checked in ONNX Runtime" in output, output
