import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision.ops import nms

import frcnn
from frcnn import Detector, UserError
from frcnn.config.dotted import updated
from frcnn.data.transforms import Resize
from frcnn.export import onnx_graph
from frcnn.export.agreement import compare, probe_image
from frcnn.export.formats import shareable
from frcnn.runs.checkpoint import NOT_EXPORTED, read_checkpoint
from tests.conftest import REPOSITORY, run_frcnn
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
        picture = probe_image(*size)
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
        detector(probe_image(9, 9), features=True)
    with pytest.raises(UserError, match="nms_iou is fixed"):
        Detector.load(exported, nms_iou=0.3)


@pytest.mark.parametrize("tile", [0, 48])
def test_an_onnx_file_takes_agnostic_nms(exported, tile):
    detector, picture = Detector.load(exported, agnostic_nms=True), probe_image(60, 80)
    every = detector(picture, threshold=0, tile=tile, agnostic_nms=False)
    kept = nms(every.boxes, every.scores, detector.card.nms_iou)
    assert len(kept) < len(every)
    assert torch.equal(detector(picture, threshold=0, tile=tile).scores, every.scores[kept])


def test_an_onnx_file_runs_without_the_libraries_of_training(exported):
    script = (
        f"import sys, numpy, frcnn; frcnn.Detector.load({str(exported)!r})(numpy.zeros((9, 9), 'uint8'));"
        "print({'lightning', 'hydra', 'omegaconf', 'timm', 'torchvision', 'matplotlib'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("size", [(480, 640), (333, 200), (30, 41), (2, 900), (160, 200)])
def test_the_graphs_resize_gives_the_same_pixels(size):
    resize, image = Resize(160, 250), torch.randint(256, (3, *size), dtype=torch.uint8)
    assert torch.equal(onnx_graph.TraceableResize(resize)(image), resize(image))


@slow
@pytest.mark.parametrize(
    "model",
    [
        ["resnet50_c4", "model.backbone=resnet18"],
        [
            "resnet18_lite",
            "model.strides=[8,16]",
            "model.anchor_sizes=[[8],[16],[32]]",
            "model.anchor_ratios=[0.5,1,2]",
            "model.test_flip=false",
        ],
        ["resnet18_fpn", "model.score_floor=0.9"],  # sees nothing until the logit is shifted
        ["resnet50_fpn_v2"],
        ["mobilenet_v3_fpn"],
        ["resnet50_c4", "model.roi.pooling=pool", "model.roi.class_agnostic=true"],
        ["resnet18_fpn", "model.backbone=efficientnet_b0"],
    ],
    ids=" ".join,
)
def test_each_kind_of_model_exports_to_onnx(frcnn_cli, tmp_path, model):
    status, output = frcnn_cli("export", f"ckpt_path={untrained(tmp_path, *model)}")
    assert status == 0, output
    assert int(re.search(r"(\d+) of \d+ detections are the same", output)[1]) >= 10, output
    assert Detector.load(tmp_path / "untrained.onnx").classes == ("猫", "dog")


def test_a_graph_that_differs_is_not_written(frcnn_cli, checkpoint, tmp_path, monkeypatch):
    traceable = onnx_graph.TraceableResize
    monkeypatch.setattr(onnx_graph, "TraceableResize", lambda resize: traceable(Resize(70, 96)))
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
    generator = torch.get_rng_state()
    status, output = frcnn_cli("export", f"ckpt_path={checkpoint}", "format=torchvision", "out=stock.pth")
    assert status == 0, output
    assert torch.equal(torch.get_rng_state(), generator)
    script, recipe = {}, output[output.index("  import torch") :]
    exec("\n".join(line.strip() for line in recipe.splitlines() if line.startswith("  ")), script)
    picture = probe_image(64, 90)
    with torch.no_grad():
        (found,) = script["model"].eval()([picture / 255])
    expected = Detector.load(checkpoint).detections(picture, tile=None, tile_overlap=0)
    agreement = compare(expected, expected._replace(**found | {"labels": found["labels"] - 1}))
    assert agreement.equal == agreement.detections > 0
    assert script["names"] == ["background", "猫", "dog"]


@pytest.fixture
def private_checkpoint(checkpoint, tmp_path):
    """As earlier releases stored a run: with secrets resolved, and paths."""
    content = torch.load(checkpoint)
    private = {
        "logger.mlflow": {"tracking_uri": "https://me:hush@tracker", "tags": {"token": "hush"}},
        "callbacks.notify": {"_target_": "mine.Notify", "key": "hush"},
        "data.transforms": [{"_target_": "mine.Paste", "folder": "/hush"}],
        "data.download": "https://host/hush.zip",
        "data.val": ["/hush/a.json", "hush/b.json"],
        "added.by_the_user": "hush",
        **dict.fromkeys(("data.root", "data.classes", "model.pretrained", "weights", "cache.dir", "run_dir"), "/hush"),
    }
    changes = {f"{part}.{key}": value for part in ("config", "requested") for key, value in private.items()}
    content["frcnn"] = updated(content["frcnn"], changes | {"requested.started_in": "/hush", "logger_runs.x": "hush"})
    torch.save(content, tmp_path / "hush.ckpt")
    return tmp_path / "hush.ckpt"


@pytest.mark.parametrize("kind", ["weights", "onnx", pytest.param("int8", marks=slow)])
def test_an_export_holds_no_secret_and_no_path(private_checkpoint, shapes, tmp_path, kind):
    int8 = {"precision": "int8", "data.root": shapes, "calibration_images": 1, "val_images": 1}
    how = int8 | {"data.classes": None, "data.download": None} if kind == "int8" else {"format": kind}
    content = frcnn.export({"ckpt_path": private_checkpoint, "out": f"{tmp_path}/out/", **how}).read_bytes()
    for text in ("hush", "mlflow", tmp_path.parent, REPOSITORY, sys.prefix):
        assert str(text).encode() not in content


def test_an_export_keeps_only_the_name_and_numbers_of_an_own_backbone(checkpoint):
    backbone = {"_target_": "mine.Net", "width": 8, "file": "/hush", "options": {"token": "hush"}}
    content = read_checkpoint(checkpoint)
    content["frcnn"]["config"]["model"]["backbone"] = backbone
    kept = shareable(content)["frcnn"]["config"]["model"]["backbone"]
    assert kept == backbone | {"file": NOT_EXPORTED, "options": NOT_EXPORTED}


def test_exported_weights_ask_for_their_data_and_score_it_as_the_run_did(checkpoint, trained_run, shapes, tmp_path):
    file = frcnn.export({"ckpt_path": checkpoint, "format": "weights", "out": tmp_path})
    with pytest.raises(UserError, match=r"Add data\.root"):
        frcnn.evaluate({"ckpt_path": file, "out": tmp_path / "scores"})
    metrics = frcnn.evaluate({"ckpt_path": file, "data.root": shapes, "out": tmp_path / "scores"})
    assert metrics["AP"] == pytest.approx(json.loads((trained_run / "metrics.json").read_text())["AP"], abs=1e-3)


def test_exports_in_threads_succeed_and_leave_the_global_generators_alone(checkpoint, tmp_path):
    def states():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
        )

    def export_and_detect(name):
        file = frcnn.export({"ckpt_path": checkpoint, "out": tmp_path / name})
        return Detector.load(file)(probe_image(60, 80), threshold=0).boxes

    before = states()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(export_and_detect, ["a.onnx", "b.onnx"])
    Detector.load(checkpoint)(probe_image(60, 80), tile=48)
    assert torch.equal(first, second)
    assert states() == before


def test_weights_are_smaller_and_detect_the_same(frcnn_cli, checkpoint, tmp_path):
    assert frcnn_cli("export", f"ckpt_path={checkpoint}", "format=weights", "out=small.ckpt").status == 0
    assert "optimizer_states" not in torch.load("small.ckpt", weights_only=True)
    assert (tmp_path / "small.ckpt").stat().st_size < checkpoint.stat().st_size / 2
    small, full = (Detector.load(file)(probe_image(60, 80), threshold=0) for file in ("small.ckpt", checkpoint))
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
