import json
import shutil

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn import Detector
from frcnn.datasets.demo import write_shapes
from frcnn.runs.checkpoint import read_checkpoint, write_checkpoint
from tests.datasets.test_holdout import put_frames

pytestmark = pytest.mark.usefixtures("no_charts")


def read(file):
    return json.loads(file.read_text(encoding="utf-8"))


def labels_file(root):
    return next(root.glob("val*/*.json"))


@pytest.fixture
def best(trained_run):
    return f"ckpt_path={trained_run / 'checkpoints' / 'best.ckpt'}"


@pytest.fixture
def other_data(shapes, tmp_path):
    """A copy of the data, with `change` applied to each category of its validation labels."""

    def copy(change):
        root = shutil.copytree(shapes, tmp_path / "other data")
        labels = read(labels_file(root))
        new = {category["id"]: change(category) for category in labels["categories"]}
        labels["categories"] = list(new.values())[::-1]
        for box in labels["annotations"]:
            box["category_id"] = new[box["category_id"]]["id"]
        labels_file(root).write_text(json.dumps(labels))
        return root

    return copy


def test_eval_agrees_with_training_the_api_pycocotools_and_its_own_results_file(
    frcnn_cli, trained_run, shapes, tmp_path
):
    status, output = frcnn_cli("eval", "ckpt_path=best", f"run_dir={trained_run}")
    assert status == 0, output
    out = tmp_path / "runs" / "eval"
    metrics, results = read(out / "metrics.json"), read(out / "detections.json")
    assert metrics == read(trained_run / "metrics.json")
    assert "Confusion matrix" in (out / "report.html").read_text(encoding="utf-8")

    truth = COCO(labels_file(shapes))
    evaluation = COCOeval(truth, truth.loadRes(str(out / "detections.json")), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert [metrics["AP"], metrics["AR100"]] == pytest.approx(evaluation.stats[[0, 8]])

    image = truth.dataset["images"][0]
    detector = Detector.load(trained_run / "checkpoints" / "best.ckpt")
    found = detector(labels_file(shapes).parent / image["file_name"], threshold=0)
    expected = [result for result in results if result["image_id"] == image["id"]]
    assert expected
    assert found.scores.tolist() == [result["score"] for result in expected]
    assert found.boxes[:, :2].tolist() == [result["bbox"][:2] for result in expected]
    assert found.names == [truth.cats[result["category_id"]]["name"] for result in expected]

    assert frcnn_cli("eval", f"detections={out / 'detections.json'}", f"data.val={labels_file(shapes)}").status == 0
    assert read(tmp_path / "runs" / "eval-2" / "metrics.json") == metrics


def test_classes_of_other_data_are_matched_by_name_and_outputs_carry_its_ids(frcnn_cli, best, other_data, tmp_path):
    root = other_data(lambda category: category | {"id": 100 - category["id"]})
    assert frcnn_cli("eval", best, "out=own").status == 0
    assert frcnn_cli("eval", best, f"data.test={labels_file(root)}", "out=other").status == 0
    own, other = (read(tmp_path / name / "detections.json") for name in ("own", "other"))
    assert other == [result | {"category_id": 100 - result["category_id"]} for result in own]


def test_other_data_is_not_read_with_the_box_format_of_the_training_data(frcnn_cli, trained_run, other_data, tmp_path):
    checkpoint = read_checkpoint(trained_run / "checkpoints" / "best.ckpt")
    checkpoint["frcnn"]["config"]["data"]["box_format"] = "cxcywh"
    write_checkpoint(checkpoint, tmp_path / "a.ckpt")
    assert frcnn_cli("eval", "ckpt_path=a.ckpt", f"data.root={other_data(dict)}", "out=.").status == 0
    assert read(tmp_path / "metrics.json") == read(trained_run / "metrics.json")


def test_classes_without_a_partner_are_named(frcnn_cli, best, other_data, tmp_path):
    root = other_data(lambda category: category | ({"name": "[red]yeti"} if category["id"] == 1 else {}))
    status, output = frcnn_cli("eval", best, f"data.root={root}", "out=scores")
    assert status == 0
    assert "does not know '[red]yeti'" in output
    assert "left out" in output
    assert 1 not in {result["category_id"] for result in read(tmp_path / "scores" / "detections.json")}


def test_data_with_none_of_the_classes_is_refused(frcnn_cli, best, other_data):
    root = other_data(lambda category: category | {"name": category["name"].upper()})
    status, output = frcnn_cli("eval", best, f"data.root={root}")
    assert status == 2
    assert "none of the model's classes" in output
    assert "data.classes=" in output


def test_a_run_keeps_its_own_metrics_and_report(frcnn_cli, best, trained_run, shapes):
    for arguments in (["eval", best], ["check", f"data.root={shapes}"]):
        status, output = frcnn_cli(*arguments, f"out={trained_run}")
        assert status == 2
        assert "run's folder" in output


def test_data_with_only_val_is_scored_on_what_training_held_out_wherever_it_lies(frcnn_cli, tmp_path):
    def scored(root):
        assert frcnn_cli("eval", "ckpt_path=last", f"data.root={root}", "out=scores").status == 0
        return read(tmp_path / "scores/metrics.json")["images"]

    write_shapes(tmp_path / "old", counts={"val": 8})
    write_shapes(tmp_path / "other", counts={"val": 8}, seed=1)
    assert frcnn_cli("train", "experiment=smoke", "data.root=old", "trainer.max_steps=1", "run_dir=runs/a").status == 0
    held_out = read(tmp_path / "runs/a/metrics.json")["images"]
    assert scored("old") == held_out < 8
    (tmp_path / "old").rename(tmp_path / "new")
    assert (scored("new"), scored("other")) == (held_out, 8)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "either a checkpoint or a results file"),
        (["detections=r.json"], "data.val=FILE"),
        (["detections=r.json", "tile=64"], "tile is for running a model"),
        (["detections=r.json", "split=tset"], "split=test"),
    ],
)
def test_incomplete_requests_say_what_is_wanted(frcnn_cli, arguments, expected):
    status, output = frcnn_cli("eval", *arguments)
    assert status == 2
    assert expected in output


def test_a_results_file_of_crowded_images_is_not_cut_unless_a_cap_is_given(frcnn_cli, tmp_path):
    corners = [(x, y) for x in range(0, 400, 20) for y in range(0, 300, 20)]
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [x, y, 10, 10]} for x, y in corners]
    images = [{"id": 1, "file_name": "absent.jpg", "width": 400, "height": 300}]
    labels = {"images": images, "categories": [{"id": 1, "name": "seed"}], "annotations": boxes}
    (tmp_path / "truth.json").write_text(json.dumps(labels))
    arguments = ["eval", "detections=truth.json", "data.val=truth.json", "out=."]
    assert "1 image reached model.max_detections=100" in frcnn_cli(*arguments, "model.max_detections=100").output
    assert "warning" not in frcnn_cli(*arguments).output
    assert read(tmp_path / "metrics.json")["AP"] == 1


def test_a_models_cap_is_raised_for_crowded_images_unless_it_was_chosen(frcnn_cli, best, other_data, tmp_path):
    root = other_data(dict)
    labels = read(labels_file(root))
    first = labels["annotations"][0]
    labels["annotations"] = [
        first | {"id": number, "bbox": [4 * (number % 12), 4 * (number // 12), 3, 3]} for number in range(120)
    ]
    labels_file(root).write_text(json.dumps(labels))
    arguments = ["eval", best, f"data.val={labels_file(root)}", "out=."]
    assert "model.max_detections=300 is used" in frcnn_cli(*arguments).output
    assert read(tmp_path / "metrics.json")["max_detections"] == 300
    assert "reached model.max_detections=100" in frcnn_cli(*arguments, "model.max_detections=100").output


def test_a_score_on_training_images_says_so_beside_it(frcnn_cli, best, tmp_path):
    assert "trained on 8 of these 8 images" in frcnn_cli("eval", best, "split=train", "out=.").output
    assert "trained on 8 of these 8 images" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_leak_into_the_test_split_stands_beside_its_score(frcnn_cli, tmp_path):
    put_frames(tmp_path / "data/train", [(scene, 0) for scene in range(4)])
    put_frames(tmp_path / "data/val", [(4, 0)])
    put_frames(tmp_path / "data/test", [(0, 1), (5, 0)])
    assert frcnn_cli("train", "experiment=smoke", "data.root=data", "trainer.max_steps=1").status == 0
    line = "50% of the test images (1 of 2) show a scene that is also in train"
    assert line in frcnn_cli("eval", "ckpt_path=last", "split=test", "out=out").output
    assert line in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    shutil.rmtree(tmp_path / "data/train")
    assert frcnn_cli("eval", "ckpt_path=last", "split=test", "out=out").status == 0


@pytest.mark.parametrize(
    ("command", "lowest", "is_bound"),
    [("eval", 0.05, False), ("eval", 0.9, False), ("eval", 0.4, True), ("compare", 0.4, True), ("review", 0.4, True)],
)
def test_the_ap_of_a_file_cut_at_a_threshold_is_called_a_lower_bound(
    frcnn_cli, shapes, tmp_path, command, lowest, is_bound
):
    first, *others = read(labels_file(shapes))["annotations"]
    (tmp_path / "r.json").write_text(json.dumps([first | {"score": lowest}, *(box | {"score": 0.9} for box in others)]))
    files = "[r.json,r.json]" if command == "compare" else "r.json"
    status, output = frcnn_cli(command, f"detections={files}", f"data.root={shapes}")
    assert status == 0, output
    assert (f"r.json has no score under {lowest:.2f}. If a threshold cut it" in output) == is_bound


def test_predictions_written_with_threshold_0_score_as_the_model_does(frcnn_cli, best, trained_run, shapes, tmp_path):
    source = f"source={labels_file(shapes).parent}"
    assert frcnn_cli("predict", best, source, "threshold=0", "draw=false", "out=.").status == 0
    assert frcnn_cli("eval", "detections=predictions.jsonl", f"data.root={shapes}", "out=.").status == 0
    scored, own = (read(folder / "metrics.json") for folder in (tmp_path, trained_run))
    assert scored["detections"] == own["detections"]
    assert scored["AP50"] == pytest.approx(own["AP50"], rel=0.01)


def test_coco_figures_equal_the_published_ones(frcnn_cli, real_data, tmp_path):
    folder = real_data / "metrics" / "coco"
    results, truth = folder / "instances_val2014_fakebbox100_results.json", folder / "instances_val2014_100.json"
    assert frcnn_cli("eval", f"detections={results}", f"data.val={truth}", "out=.").status == 0
    published = {"AP": 0.504581, "AP50": 0.696973, "AP75": 0.572982}
    published |= {"AP_small": 0.585626, "AP_medium": 0.519400, "AP_large": 0.501398}
    published |= {"AR1": 0.386813, "AR10": 0.593680, "AR100": 0.595353}
    metrics = read(tmp_path / "metrics.json")
    assert {name: metrics[name] for name in published} == pytest.approx(published, abs=1e-6)


@pytest.mark.parametrize(("name", "figures"), [("coco-100", ["AP"]), ("voc2007-10", ["AP", "VOC07_mAP", "VOC_mAP"])])
def test_the_truth_given_as_detections_scores_1(frcnn_cli, real_data, tmp_path, name, figures):
    assert frcnn_cli("check", f"data.root={real_data / name}", "out=.").status == 0
    boxes = read(tmp_path / "val.coco.json")["annotations"]
    (tmp_path / "results.json").write_text(json.dumps([box | {"score": 1} for box in boxes]))
    assert frcnn_cli("eval", "detections=results.json", f"data.root={real_data / name}", "out=.").status == 0
    assert {read(tmp_path / "metrics.json")[figure] for figure in figures} == {1}


def test_the_mirrored_pass_can_be_turned_off(frcnn_cli, trained_run, tmp_path):
    found = {}
    for setting in ("null", "true", "false"):
        arguments = (
            f"ckpt_path={trained_run / 'checkpoints/best.ckpt'}",
            f"model.test_flip={setting}",
            f"out={setting}_",
        )
        assert frcnn_cli("eval", *arguments).status == 0
        found[setting] = read(tmp_path / f"{setting}_/detections.json")
    assert found["null"] == found["true"] != found["false"]


def test_how_a_run_read_its_data_holds_for_that_data_alone(frcnn_cli, shapes, tmp_path, no_charts):
    frcnn_cli("check", f"data.root={shapes}", "labels=yolo", "out=converted")
    own = tmp_path / "converted/yolo"
    for file in sorted(own.glob("labels/val/val_*.txt"))[:2]:
        file.unlink()
    moved, other = (shutil.copytree(own, tmp_path / name) for name in ("moved", "other"))
    next(other.glob("labels/val/val_*.txt")).unlink()
    frcnn_cli("train", "experiment=smoke", "trainer.max_steps=1", f"data.root={own}", "data.unlabelled=background")
    for root, images in ((moved, 4), (other, 1)):
        frcnn_cli("eval", "ckpt_path=best", f"data.root={root}", "out=scores")
        assert json.loads((tmp_path / "scores/metrics.json").read_text())["images"] == images
