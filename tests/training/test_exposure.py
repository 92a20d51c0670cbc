"""Validation pictures that the starting weights were trained on get a warning."""

import shutil

from frcnn.runs.checkpoint import read_checkpoint, write_checkpoint
from tests.datasets import exports as x
from tests.training.harness import Run


def test_pictures_are_remembered_through_a_chain_of_runs_and_a_move(tmp_path):
    def run(name, train, val, weights=None):
        root = tmp_path / name / "data"
        x.put_voc(root / "train", root / "train", train)
        x.put_voc(root / "val", root / "val", val)
        started = Run(tmp_path / name / "run", root, "trainer.max_epochs=1", *[f"weights={weights}"] * bool(weights))
        return started.file(), " ".join(started.start().split())

    first, _ = run("first", x.TRAIN[:3], x.VAL)
    released = read_checkpoint(first)
    del released["frcnn"]["trained_on"]
    write_checkpoint(released, first)
    second, output = run("second", x.TEST, [x.VAL[0], x.TRAIN[1]], first)
    assert "trained on 1 of the 2 validation images, such as a1.jpg" in output

    shutil.rmtree(tmp_path / "first")
    _, output = run("third", x.TRAIN[3:], [x.TRAIN[0].named("renamed.jpg"), x.TEST[0], x.VAL[0]], second)
    assert "trained on 2 of the 3 validation images" in output
