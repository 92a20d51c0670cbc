"""Training, scoring and comparing as rounds of labelling are added."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import frcnn
from frcnn.runs.checkpoint import model_weights, read_checkpoint
from tests.datasets import exports as x

QUICK = ("experiment=smoke", "trainer.accelerator=cpu", "trainer.max_steps=1", "data.num_workers=0", "logger=[]")
CLASSES = ("bird", "traffic light", "dog", "cat")


@pytest.mark.slow
def test_a_second_round_is_trained_compared_moved_and_resumed(frcnn_cli, no_charts, tmp_path):
    def succeeds(*arguments):
        status, output = frcnn_cli(*arguments)
        assert status == 0, output
        return output

    first, second = x.scenes("p", 10), [*x.scenes("q", 10), x.TEST[0]._replace(objects=(("bird", 5, 6, 40, 41),))]
    x.put_voc(Path("round1"), Path("round1"), first)
    x.put_coco(Path("round2/labels.json"), Path("round2"), second + first[:2], classes=CLASSES)
    succeeds("train", *QUICK, "data.root=round1", "run_dir=runs/a")
    frozen = ("optim.lr=1e-12", "ema.decay=null")
    output = succeeds("train", *QUICK, *frozen, "data.root=[round1,round2]", "weights=best", "run_dir=runs/b")
    assert "Images labelled twice: 2. The later round wins" in output

    def rows(run):
        checkpoint = read_checkpoint(Path(f"runs/{run}/checkpoints/best.ckpt"))
        weights = model_weights(checkpoint)["roi_heads.box_predictor.cls_score.weight"]
        return dict(zip(checkpoint["frcnn"]["classes"], weights[1:], strict=True))

    assert tuple(rows("b")) == CLASSES
    torch.testing.assert_close({name: rows("b")[name] for name in x.CLASSES}, rows("a"))

    held_out = len(frcnn.DetectionDataModule([Path("round1"), "round2"]).dataset.splits["val"])
    for order in ("[runs/a,runs/b]", "[runs/b,runs/a]"):
        assert "too good" not in succeeds("compare", f"ckpt_path={order}", "out=compared")
        assert json.loads(Path("compared/compare.json").read_text())["images"] == held_out
    assert [row["data"] for row in frcnn.list_runs()] == ["round1", "round1+round2"]
    assert frcnn.check({"data.root": ["round1", "round2"]})["root"] == [str(tmp_path / f"round{n}") for n in (1, 2)]

    Path("round2").rename("moved")
    resume = ("train", "ckpt_path=last", "run_dir=runs/b", "trainer.max_steps=2")
    assert "data.root=[round1,FOLDER]" in frcnn_cli(*resume).output
    assert "have changed" not in succeeds(*resume, "data.root=[round1,moved]")


@pytest.mark.parametrize("root", ["data", "data/test"])
def test_eval_scores_all_of_a_folder_that_has_only_a_test_split(frcnn_cli, trained_run, shapes, no_charts, root):
    shutil.copytree(shapes / "val", "data/test")
    status, output = frcnn_cli("eval", "ckpt_path=best", f"run_dir={trained_run}", f"data.root={root}", "out=scores")
    assert status == 0, output
    assert json.loads(Path("scores/metrics.json").read_text())["images"] == 4


def test_agnostic_nms_is_on_for_drafts_and_off_for_scores(frcnn_cli, trained_run, shapes, no_charts):
    model, source = f"ckpt_path={trained_run / 'checkpoints/best.ckpt'}", f"source={shapes / 'val'}"

    def predicted(out, *keys):
        frcnn_cli("predict", model, source, "threshold=0", "draw=false", f"out={out}", *keys)
        lines = Path(out, "predictions.jsonl").read_text().splitlines()
        return sum(len(json.loads(line)["detections"]) for line in lines)

    def scored(*keys):
        frcnn_cli("eval", model, "out=scores", *keys)
        return json.loads(Path("scores/metrics.json").read_text())["detections"]

    every, drafted = predicted("a", "labels=coco", "agnostic_nms=false"), predicted("b", "labels=coco")
    assert drafted < every
    assert (predicted("c"), scored(), scored("agnostic_nms=true")) == (every, every, drafted)
