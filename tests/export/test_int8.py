import collections
import json
import re

import numpy as np
import onnx
import pytest
import torch

from frcnn import Detector
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.images import read_image
from frcnn.export import int8
from frcnn.export.int8 import Measurement, calibration_images
from frcnn.export.onnx_graph import shifted_onnx
from frcnn.runs.checkpoint import read_checkpoint
from tests.conftest import run_frcnn
from tests.inference.checkpoints import untrained

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def checkpoint(trained_run):
    return trained_run / "checkpoints" / "best.ckpt"


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    status, output = run_frcnn("export", f"ckpt_path={checkpoint}", "precision=int8", "proposals=20", f"out={folder}")
    assert status == 0, output
    return folder / "best.int8.onnx", output


def operators_that_run(file, tmp_path):
    """ONNX Runtime may leave a layer in float although the file marks it for int8."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(file, options)
    nodes = onnx.load(tmp_path / "fused.onnx").graph.node
    return collections.Counter(node.op_type for node in nodes)


def test_the_printed_scores_are_those_of_eval(exported, checkpoint, frcnn_cli, shapes, tmp_path):
    file, output = exported
    for row, model in (("PyTorch, fp32", [checkpoint, "proposals=20"]), ("ONNX Runtime, int8", [file])):
        assert frcnn_cli("eval", f"ckpt_path={model[0]}", *model[1:], f"data.root={shapes}", "out=out").status == 0
        metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
        assert re.search(rf"{row} +{metrics['AP']:.3f} +{metrics['AP50']:.3f} +\d+ ", output), output


def test_it_runs_in_integers_and_stays_near_the_float_model(exported, checkpoint, shapes, tmp_path):
    operators = operators_that_run(exported[0], tmp_path)
    assert operators["QLinearConv"] > 5
    assert operators["QLinearMatMul"]
    assert operators["MatMulIntegerToFloat"]
    assert not operators["RoiAlign"]
    pictures = sorted((shapes / "val").glob("*.jpg"))
    ours = Detector.load(checkpoint, proposals=20)(pictures, threshold=0)
    for original, found in zip(ours, Detector.load(exported[0])(pictures, threshold=0), strict=True):
        torch.testing.assert_close(found.scores[0], original.scores[0], atol=0.05, rtol=0)


def test_it_can_find_nothing(exported):
    only_background = shifted_onnx(exported[0].read_bytes(), 0, 1e4)
    assert only_background(torch.zeros(3, 40, 50, dtype=torch.uint8)).boxes.shape == (0, 4)


def test_the_metadata_says_how_it_was_made(exported, checkpoint):
    texts = onnxruntime.InferenceSession(exported[0]).get_modelmeta().custom_metadata_map
    metadata, model = {key: json.loads(text) for key, text in texts.items()}, read_checkpoint(checkpoint)["frcnn"]
    assert metadata["input_size"] == {key: model["config"]["model"][key] for key in ("min_size", "max_size")}
    assert metadata["settings"]["rpn.test_proposals"] == 20
    assert metadata["precision"] == "int8"
    assert run_frcnn("--version").output == f"frcnn {metadata['frcnn_version']}\n"
    assert Detector.load(exported[0]).card == Detector.load(checkpoint).card


def test_a_large_loss_is_a_warning_with_a_remedy(checkpoint):
    def warning(ap, kept):
        return int8.loss_warning(Measurement(0.5, 1, 1), Measurement(ap, 1, 1), read_checkpoint(checkpoint), kept)

    assert warning(0.485, []) is None
    assert "loses 0.030 AP" in warning(0.47, [])
    assert "'keep_float=[rpn,backbone]'" in warning(0.47, ["rpn"])


def test_a_tiled_model_is_calibrated_on_tiles_around_objects(shapes):
    catalog = open_dataset({"root": str(shapes)}).splits["train"]
    *tiles, whole = calibration_images(catalog, tile=32)
    assert {tile.shape for tile in tiles} == {(32, 32, 3)}
    assert np.array_equal(whole, read_image(catalog.path(7)).permute(1, 2, 0))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["precision=int8", "format=weights"], "Use format=onnx"),
        (["data.root=."], "Add precision=int8"),
        (["precision=int8", "data.root=gone"], "gone"),
    ],
)
def test_refusals(frcnn_cli, checkpoint, tmp_path, arguments, expected):
    status, output = frcnn_cli("export", f"ckpt_path={checkpoint}", "out=./", *arguments)
    assert status == 2
    assert expected in output
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_tiled_transformer_keeps_its_tiles_and_the_parts_that_are_spared(frcnn_cli, tiny_vit, shapes, tmp_path):
    train = ("train", "experiment=smoke", *tiny_vit, f"data.root={shapes}", "data.tile=64", "trainer.max_steps=2")
    assert frcnn_cli(*train, "run_dir=run").status == 0
    export = ("export", "ckpt_path=best", "precision=int8", "calibration_images=2", "val_images=1", "out=a.onnx")
    for kept, is_quantised in (("[]", True), ("[vit,backbone,rpn,roi,edges]", False)):
        status, output = frcnn_cli(*export, "run_dir=run", f"keep_float={kept}")
        assert status == 0, output
        assert Detector.load("a.onnx").card.tile == 64, output
        operators = operators_that_run("a.onnx", tmp_path)
        assert bool(operators["QGemm"]) == bool(operators["QLinearConv"]) == is_quantised


@pytest.mark.slow
@pytest.mark.parametrize("model", [["resnet18_fpn"], ["resnet50_c4", "model.backbone=resnet18"], ["mobilenet_v3_fpn"]])
def test_other_presets_quantise_on_data_that_is_named(frcnn_cli, shapes, tmp_path, model):
    file = untrained(tmp_path, *model)
    content = torch.load(file)
    content["frcnn"]["classes"] = list(open_dataset({"root": str(shapes)}).classes[:2])
    torch.save(content, file)
    status, output = frcnn_cli("export", f"ckpt_path={file}", "precision=int8", f"data.root={shapes}")
    assert status == 0, output
    assert operators_that_run(tmp_path / "untrained.int8.onnx", tmp_path)["QLinearConv"], output
