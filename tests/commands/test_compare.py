import json
from pathlib import Path

import pytest

import frcnn


@pytest.fixture
def files(shapes, frcnn_cli):
    """The validation labels, and beside them results files that find all of their objects, and none."""
    labels = next(shapes.glob("val*/*.json"))
    Path("all.json").write_text(
        json.dumps([box | {"score": 0.9} for box in json.loads(labels.read_bytes())["annotations"]])
    )
    Path("none.json").write_text("[]")
    return labels


def test_results_files_are_compared_b_less_a(frcnn_cli, files):
    status, output = frcnn_cli("compare", "detections=[none.json,all.json]", f"data.val={files}", "out=out")
    assert status == 0, output
    assert "B has the higher AP, by more than noise" in output, output
    assert "A never detects" in output, output
    compared = json.loads(Path("out/compare.json").read_bytes())
    assert compared["difference"] == dict.fromkeys(("AP", "AP50"), {"value": 1, "low": 1, "high": 1})  # noqa: RUF024
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "seed" in page
    assert all(name in page for name in compared["per_class"])
    assert all(Path(each["source"]).name in page for each in compared["most_changed"])
    assert compared["most_changed"]


def test_a_run_is_scored_as_eval_does_against_a_file_or_another_model(trained_run, files):
    compared = frcnn.compare({"ckpt_path": trained_run, "detections": "all.json"})
    metrics = json.loads((trained_run / "metrics.json").read_bytes())
    assert compared["A"]["AP"] == metrics["interval"]["AP"]
    assert compared["difference"]["AP"]["value"] == pytest.approx(1 - metrics["AP"])
    assert Path("runs/compare/report.html").read_text(encoding="utf-8").count('alt="B"') == 4


def test_a_model_that_was_trained_on_the_pictures_is_warned_of(frcnn_cli, trained_run):
    both = f"ckpt_path=[{trained_run}/checkpoints/best.ckpt,last]"
    status, output = frcnn_cli("compare", both, f"run_dir={trained_run}", "split=train")
    assert status == 0, output
    assert output.count("was trained on 8 of these 8 images") == 2, output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["ckpt_path=best"], "takes two checkpoints or results files, and got 1"),
        (["detections=[a,b,c]"], "and got 3"),
        (["detections=[a,b]"], "data.val=FILE"),
        (["ckpt_path=[a.ckpt,b.ckpt]"], "a.ckpt does not exist"),
    ],
)
def test_incomplete_requests_say_what_is_wanted(frcnn_cli, arguments, expected):
    status, output = frcnn_cli("compare", *arguments)
    assert status == 2
    assert expected in output
