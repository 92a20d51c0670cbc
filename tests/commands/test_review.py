import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import frcnn
from frcnn.datasets.dataset import open_dataset
from frcnn.datasets.holdout import deal_folds
from frcnn.datasets.inspection import unpack_keys
from frcnn.errors import Interrupted
from frcnn.runs.checkpoint import read_checkpoint
from frcnn.training import folds

TINY = ("experiment=smoke", "trainer.max_steps=1", "trainer.accelerator=cpu", "data.num_workers=0")


def lines(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def objects(root, split):
    catalog = open_dataset({"root": str(root)}, splits=(split,)).splits[split]
    rows = zip(catalog.box_images(), catalog.labels, catalog.boxes.round().tolist(), strict=True)
    return sorted((catalog.path(image).name, catalog.classes[label], box) for image, label, box in rows)


@pytest.fixture
def spoiled(shapes, frcnn_cli):
    """data/ has a validation label too few and one of the wrong class; truth.json has a good model's detections."""
    file = next(Path(shutil.copytree(shapes, "data")).glob("val*/*.json"))
    labels = json.loads(file.read_bytes())
    Path("truth.json").write_text(json.dumps([box | {"score": 0.9} for box in labels["annotations"]]))
    del labels["annotations"][0]
    box = labels["annotations"][-1]
    box["category_id"] = next(each["id"] for each in labels["categories"] if each["id"] != box["category_id"])
    file.write_text(json.dumps(labels))
    return "detections=truth.json", "data.root=data", "out=out"


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_errors_are_listed_shown_and_mended_in_a_copy(frcnn_cli, spoiled, shapes, kind):
    before = {file: file.read_bytes() for file in Path("data").rglob("*.*")}
    status, output = frcnn_cli("review", *spoiled, f"labels={kind}", "top=2")
    assert status == 0, output
    suspects = lines("out/suspects.jsonl")
    assert sorted(each["kind"] for each in suspects) == ["missing", "wrong_class"]
    assert suspects[0].keys() >= {"source", "kind", "score", "box", "label", "suggestion"}
    assert Path("out/report.html").read_text(encoding="utf-8").count('alt="suspect"') == 2
    assert [Path(each["copy"]).read_bytes() for each in lines("out/applied.jsonl")] == [
        Path(each["source"]).read_bytes() for each in suspects
    ]
    assert all(objects(f"out/{kind}", split) == objects(shapes, split) for split in ("train", "val"))
    assert before == {file: file.read_bytes() for file in Path("data").rglob("*.*")}


def test_only_the_first_suggestions_are_applied(frcnn_cli, spoiled, shapes):
    assert frcnn_cli("review", *spoiled, "labels=coco", "top=1").status == 0
    assert len(lines("out/applied.jsonl")) == 1
    assert objects("out/coco", "val") not in (objects(shapes, "val"), objects("data", "val"))


def test_a_model_does_not_review_its_own_training_labels_without_a_warning(trained_run, frcnn_cli, capsys):
    review = frcnn.review({"ckpt_path": trained_run / "checkpoints/best.ckpt", "split": "train", "model.nms_iou": 0.4})
    assert "Use folds=3" in capsys.readouterr().out
    assert review.metrics["images"] == 8
    assert review.suspects == lines(review.folder / "suspects.jsonl")
    assert "model.nms_iou=0.4" in (review.folder / "report.html").read_text(encoding="utf-8")


def test_folds_are_even_and_keep_copies_together(shapes, tmp_path):
    root = Path(shutil.copytree(shapes, tmp_path / "data"))
    catalog = open_dataset({"root": str(root)}).splits["train"]
    assert sorted(np.bincount(deal_folds(catalog, 3))) == [2, 3, 3]
    for index in (3, 5, 6):
        shutil.copy(catalog.path(0), catalog.path(index))
    assert len(set(deal_folds(catalog, 3)[[0, 3, 5, 6]])) == 1


@pytest.mark.slow
def test_folds_judge_each_picture_unseen_resume_and_share_features(frcnn_cli, shapes, tiny_vit, monkeypatch):
    command = ("review", f"data.root={shapes}", "folds=3", *TINY, *tiny_vit, "trainer.max_steps=3", "cache.dir=store")
    detect, judged = folds._detect, []

    def recording(job, checkpoint, backbone, catalog):
        judged.append((checkpoint, catalog))
        if len(judged) == 2:
            raise Interrupted(signal.SIGINT)
        return detect(job, checkpoint, backbone, catalog)

    monkeypatch.setattr(folds, "_detect", recording)
    status, output = frcnn_cli(*command)
    assert status == 130, output
    assert "repeat its command" in output, output
    status, output = frcnn_cli(*command)
    assert status == 0, output
    assert "Cross-validated: AP" in output, output
    assert output.count("finished earlier") == output.count("has already finished") == 1

    dataset = open_dataset({"root": str(shapes)})
    numbers = dict(zip(dataset.splits["train"].paths.tolist(), dataset.image_keys["train"].tolist(), strict=True))
    del judged[1]
    assert sorted(path for _, catalog in judged for path in catalog.paths.tolist()) == sorted(numbers)
    for checkpoint, catalog in judged:
        unseen = {numbers[path] for path in catalog.paths.tolist()}
        assert set(unpack_keys(read_checkpoint(checkpoint)["frcnn"]["trained_on"])) == {*numbers.values()} - unseen
    assert len(list(Path("store").iterdir())) == len(numbers)
    assert json.loads(Path("runs/review/metrics.json").read_bytes())["images"] == len(numbers)
    assert "finds no saved run" in frcnn_cli("eval", "ckpt_path=last").output

    assert frcnn_cli(*command, "labels=yolo").output.count("finished earlier") == 3
    assert "finished earlier" not in frcnn_cli(*command, "folds=2").output


@pytest.mark.slow
def test_folds_include_what_training_would_hold_out(frcnn_cli, shapes):
    status, output = frcnn_cli("review", f"data.root={shapes / 'train'}", "folds=2", *TINY, "labels=coco", "out=out")
    assert status == 0, output
    assert json.loads(Path("out/metrics.json").read_bytes())["images"] == 8


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "one of ckpt_path, detections and folds, and got none"),
        (["ckpt_path=best", "folds=3"], "got ckpt_path and folds"),
        (["ckpt_path=best", "top=3"], "Add labels=coco"),
        (["ckpt_path=best", "trainer.max_epochs=3"], "trainer.max_epochs is for training"),
        (["folds=2", "backbone={_target_:a.B}"], "use model.backbone"),
        (["folds=1"], "from 2"),
        (["folds=9", *TINY], "there are 8"),
        (["folds=2", "early_stopping.patience=2"], "does not go with folds"),
    ],
)
def test_requests_that_cannot_be_met_say_why(frcnn_cli, shapes, arguments, expected):
    status, output = frcnn_cli("review", f"data.root={shapes}", *arguments)
    assert status == 2
    assert expected in output
    assert not Path("runs").exists()
