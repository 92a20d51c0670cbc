"""Passes of several images or tiles find what single ones do, and a Detector says where it runs."""

import json

import pytest
import torch

import frcnn
from frcnn.model.detector import FasterRCNN

IMAGES = torch.randint(256, (5, 3, 70, 110), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def checkpoint(trained_run):
    return trained_run / "checkpoints/best.ckpt"


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each. A pass of more than four runs out of memory."""
    counts, detections = [], FasterRCNN.detections

    def counted(self, images, sizes):
        counts.append(len(images))
        if len(images) > 4:
            raise torch.OutOfMemoryError
        return detections(self, images, sizes)

    monkeypatch.setattr(FasterRCNN, "detections", counted)
    return counts


def assert_alike(together, alone):
    """The best few, since rounding may swap the order of weak ones."""
    assert len(alone) > 0
    torch.testing.assert_close(together.boxes[:3], alone.boxes[:3], atol=1e-2, rtol=0)
    torch.testing.assert_close(together.scores[:3], alone.scores[:3], atol=1e-4, rtol=0)


def test_tiles_share_passes(checkpoint, passes):
    detector = frcnn.Detector.load(checkpoint, device="cpu")
    alone = detector(IMAGES[0], tile=48, threshold=0)
    detector.batch_size = 4
    passes.clear()
    assert_alike(detector(IMAGES[0], tile=48, threshold=0), alone)
    assert passes == [1, 4, 2]


def test_a_pass_that_runs_out_of_memory_is_halved(checkpoint, passes):
    detector = frcnn.Detector.load(checkpoint, device="cpu")
    detector.batch_size = 8
    found = detector(list(IMAGES), threshold=0)
    assert passes == [5, 2, 3]
    for together, image in zip(found, IMAGES, strict=True):
        assert_alike(together, detector(image, threshold=0))


@pytest.mark.usefixtures("no_charts")
def test_eval_in_batches_has_the_scores_of_validation(frcnn_cli, checkpoint, trained_run, tmp_path, passes):
    status, output = frcnn_cli("eval", f"ckpt_path={checkpoint}", "batch_size=4", "out=scores")
    assert status == 0, output
    assert max(passes) > 1
    batched, single = (json.loads((each / "metrics.json").read_text()) for each in (tmp_path / "scores", trained_run))
    assert [batched[name] for name in ("AP", "AR100")] == pytest.approx([single[name] for name in ("AP", "AR100")])


def test_load_says_which_device_it_chose_apart_from_the_programs_output(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert frcnn.Detector.load(checkpoint).device == torch.device("cpu")
    said = capsys.readouterr()
    assert said.err.startswith("The detector runs on the CPU, because ")
    assert said.out == ""
