import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from frcnn import Detector, UserError
from frcnn.data.transforms import Resize
from frcnn.export import onnx_export
from frcnn.export.agreement import compare, probe_picture
from tests.conftest import run_frcnn
from tests.inference.checkpoints import untrained

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(trained_run):
    return trained_run / "checkpoints" / "best.ckpt"


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    file = tmp_path_factory.mktemp("export") / "model.onnx"
    status, output = run_frcnn("export", f"ckpt_path={checkpoint}", f"out={file}")
    assert status == 0, output
    assert "no detections" in output, output
    return file


def test_plain_onnx_runtime_gives_the_checkpoints_detections(exported, checkpoint):
    session, detector = pytest.importorskip("onnxruntime").InferenceSession(exported), Detector.load(checkpoint)
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("image", "tensor(uint8)", ["height", "width", 3])
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(detector.classes)
    for size in [(1, 1), (77, 130), (640, 480)]:
        picture = probe_picture(*size)
        boxes, scores, labels = session.run(["boxes", "scores", "labels"], {"image": picture.permute(1, 2, 0).numpy()})
        expected = detector(picture, threshold=0)
        assert len(boxes) == len(expected) > 0
        np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
        assert labels[0] == expected.labels[0]
        assert boxes[0] == pytest.approx(expected.boxes[0].tolist(), abs=0.05)


def test_predict_eval_and_the_api_take_the_onnx_file(frcnn_cli, exported, checkpoint, shapes, trained_run, tmp_path):
    assert frcnn_cli("predict", f"ckpt_path={exported}", f"source={shapes}", "tile=64").status == 0
    assert frcnn_cli("eval", f"ckpt_path={exported}", f"data.root={shapes}", "out=.").status == 0
    ours, trained = (json.loads((folder / "metrics.json").read_text()) for folder in (tmp_path, trained_run))
    assert ours["AP50"] == pytest.approx(trained["AP50"], abs=1e-3)
    detector = Detector.load(exported)
    assert detector.card == Detector.load(checkpoint).card
    with pytest.raises(UserError, match="no feature vectors"):
        detector(probe_picture(9, 9), features=True)
    with pytest.raises(UserError, match="nms_iou is fixed"):
        Detector.load(exported, nms_iou=0.3)


def test_an_onnx_file_runs_without_the_libraries_of_training(exported):
    script = (
        f"import sys, numpy, frcnn; frcnn.Detector.load({str(exported)!r})(numpy.zeros((9, 9), 'uint8'));"
        "print({'lightning', 'hydra', 'omegaconf', 'timm', 'torchvision', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("size", [(480, 640), (333, 200), (30, 41), (2, 900), (160, 200)])
def test_the_graphs_resize_gives_the_same_pixels(size):
    resize, image = Resize(160, 250), torch.randint(256, (3, *size), dtype=torch.uint8)
    assert torch.equal(onnx_export.TraceableResize(resize)(image), resize(image))


@pytest.mark.parametrize(
    "model",
    [
        ["resnet50_c4", "model.backbone=resnet18"],
        pytest.param(
            [
                "resnet18_lite",
                "model.strides=[8,16]",
                "model.anchor_sizes=[[8],[16],[32]]",
                "model.anchor_ratios=[0.5,1,2]",
                "model.test_flip=false",
            ],
            marks=slow,
        ),
        pytest.param(["resnet18_fpn", "model.score_floor=0.9"], marks=slow),  # sees nothing until the logit is shifted
        pytest.param(["resnet50_fpn_v2"], marks=slow),
        pytest.param(["mobilenet_v3_fpn"], marks=slow),
        pytest.param(["resnet50_c4", "model.roi.pooling=pool", "model.roi.class_agnostic=true"], marks=slow),
        pytest.param(["resnet18_fpn", "model.backbone=efficientnet_b0"], marks=slow),
    ],
    ids=" ".join,
)
def test_each_kind_of_model_exports_to_onnx(frcnn_cli, tmp_path, model):
    status, output = frcnn_cli("export", f"ckpt_path={untrained(tmp_path, *model)}")
    assert status == 0, output
    assert int(re.search(r"(\d+) of \d+ detections are the same", output)[1]) >= 10, output
    assert Detector.load(tmp_path / "untrained.onnx").classes == ("猫", "dog")


def test_a_graph_that_differs_is_not_written(frcnn_cli, checkpoint, tmp_path, monkeypatch):
    traceable = onnx_export.TraceableResize
    monkeypatch.setattr(onnx_export, "TraceableResize", lambda resize: traceable(Resize(70, 96)))
    status, output = frcnn_cli("export", f"ckpt_path={checkpoint}", "out=model.onnx")
    assert status == 1
    assert "fails its check" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "preset",
    [
        "resnet18_fpn",
        *(pytest.param(name, marks=slow) for name in ("resnet50_fpn", "resnet50_fpn_v2", "mobilenet_v3_fpn")),
    ],
)
def test_the_printed_lines_load_the_export_into_stock_torchvision(frcnn_cli, tmp_path, preset):
    checkpoint = untrained(tmp_path, preset)
    status, output = frcnn_cli("export", f"ckpt_path={checkpoint}", "format=torchvision", "out=stock.pth")
    assert status == 0, output
    script, recipe = {}, output[output.index("  import torch") :]
    exec("\n".join(line.strip() for line in recipe.splitlines() if line.startswith("  ")), script)
    picture = probe_picture(64, 90)
    with torch.no_grad():
        (found,) = script["model"].eval()([picture / 255])
    expected = Detector.load(checkpoint).detections(picture, tile=None, tile_overlap=0)
    agreement = compare(expected, expected._replace(**found | {"labels": found["labels"] - 1}))
    assert agreement.equal == agreement.detections > 0
    assert script["names"] == ["background", "猫", "dog"]


def test_weights_are_smaller_and_detect_the_same(frcnn_cli, checkpoint, tmp_path):
    assert frcnn_cli("export", f"ckpt_path={checkpoint}", "format=weights", "out=small.ckpt").status == 0
    assert "optimizer_states" not in torch.load("small.ckpt", weights_only=True)
    assert (tmp_path / "small.ckpt").stat().st_size < checkpoint.stat().st_size / 2
    small, full = (Detector.load(file)(probe_picture(60, 80), threshold=0) for file in ("small.ckpt", checkpoint))
    assert torch.equal(small.boxes, full.boxes)
    status, output = frcnn_cli("train", "ckpt_path=small.ckpt")
    assert status == 2
    assert "weights=" in output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["format=torchvision", "out=a.pth"], "torchvision has no model like resnet18_lite"),
        (["format=weights", "out={checkpoint}"], "would overwrite a checkpoint"),
        (["format=weights", "out={checkpoint.parent}/last.ckpt"], "would overwrite a checkpoint"),
        (["format=weights", "out=a.onnx"], "does not go with format=weights"),
    ],
)
def test_refusals(frcnn_cli, checkpoint, arguments, expected):
    status, output = frcnn_cli(
        "export", f"ckpt_path={checkpoint}", *(a.format(checkpoint=checkpoint) for a in arguments)
    )
    assert status == 2
    assert expected in output


def test_a_missing_extra_gives_the_install_command(frcnn_cli, checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, output = frcnn_cli("export", f"ckpt_path={checkpoint}", "out=a.onnx")
    assert status == 2
    assert re.search(r"-m pip install 'onnx>=\S+' 'onnxruntime>=\S+'", output)


def test_a_damaged_onnx_file_is_named(tmp_path):
    (tmp_path / "a.onnx").write_text("not a model")
    with pytest.raises(UserError, match=r"a\.onnx is damaged"):
        Detector.load(tmp_path / "a.onnx")
