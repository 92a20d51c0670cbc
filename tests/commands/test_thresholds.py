"""A threshold means the same in eval, predict, export and Detector."""

import json
from pathlib import Path

import pytest

import frcnn
from frcnn.evaluation.thresholds import by_label
from frcnn.runs.checkpoint import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def model(trained_run, tmp_path):
    """A checkpoint whose common threshold keeps nothing, and whose class thresholds keep all of its first class."""
    checkpoint = read_checkpoint(trained_run / "checkpoints/best.ckpt")
    facts = checkpoint["frcnn"]
    own = by_label(facts["threshold"], facts["classes"]).tolist()
    assert list(facts["class_thresholds"].values()) == own  # all have few objects
    facts["classes"][0] = "Käfer 1.5"
    facts |= {"threshold": 1.0, "class_thresholds": dict.fromkeys(facts["classes"], 1.0) | {"Käfer 1.5": 0.0}}
    write_checkpoint(checkpoint, tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


@pytest.fixture
def picture(shapes):
    return min(shapes.glob("val*/*.jpg"))


@pytest.mark.parametrize("asked", ["per_class", "{Käfer 1.5:0}"])
def test_predict_export_and_detector_keep_the_same(frcnn_cli, model, picture, asked):
    detector = frcnn.Detector.load(model)
    everything = detector(picture, threshold=0)
    expected = everything.scores[everything.labels == 0].tolist()
    assert 0 < len(expected) < len(everything)
    assert not len(detector(picture))
    assert detector(picture, threshold="per_class").scores.tolist() == expected
    assert detector(picture, threshold={"Käfer 1.5": 0}).scores.tolist() == expected

    status, output = frcnn_cli("predict", f"ckpt_path={model}", f"source={picture}", f"threshold={asked}", "out=found")
    assert status == 0, output
    found = json.loads(Path("found/predictions.jsonl").read_bytes())["detections"]
    assert [each["score"] for each in found] == pytest.approx(expected, abs=1e-3)

    assert frcnn_cli("export", f"ckpt_path={model}", "format=weights", f"threshold={asked}", "out=a.ckpt").status == 0
    assert frcnn.Detector.load("a.ckpt")(picture).scores.tolist() == expected


@pytest.mark.slow
def test_an_onnx_file_carries_its_thresholds(model, picture, tmp_path):
    file = frcnn.export({"ckpt_path": model, "threshold": {"Käfer 1.5": 0}, "out": tmp_path / "model.onnx"})
    detector = frcnn.Detector.load(file)
    assert detector.threshold == detector.class_thresholds == frcnn.Detector.load(model).class_thresholds
    assert set(detector(picture).names) == {"Käfer 1.5"}


def test_eval_counts_what_the_detector_would_keep(trained_run, shapes, tmp_path):
    best = trained_run / "checkpoints/best.ckpt"
    detector = frcnn.Detector.load(best)
    threshold = dict.fromkeys(detector.classes, 1) | {detector.classes[0]: 0}
    metrics = frcnn.evaluate({"ckpt_path": best, "threshold": threshold, "min_recall": 1, "out": tmp_path})
    labels = json.loads(next(shapes.glob("val*/*.json")).read_bytes())
    errors, kept = [], 0
    for image in labels["images"]:
        found = len(detector(next(shapes.glob(f"val*/{image['file_name']}")), threshold=threshold))
        errors.append(abs(found - sum(box["image_id"] == image["id"] for box in labels["annotations"])))
        kept += found
    assert (metrics["kept"], metrics["count_error"]) == (kept, sum(errors) / len(errors))
    assert kept
    assert metrics["wanted"]["recall"]["reached"] is False
    assert f"Of the {kept} detections" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", [("eval",), ("export",), ("predict", "source=.")])
def test_an_unknown_class_is_refused_before_anything_is_written(frcnn_cli, model, picture, command):
    Path("a.jpg").write_bytes(picture.read_bytes())
    status, output = frcnn_cli(*command, f"ckpt_path={model}", "threshold={Kafer:0.5}", "out=out/")
    assert status == 2
    assert "'Käfer 1.5'" in output
    assert not Path("out").exists()
