"""The outputs of the original code, for the same weights and pictures."""

import pytest
import torch

from frcnn.datasets.images import read_image
from frcnn.inference.detector import Detector
from frcnn.inference.pipeline import Pipeline, with_settings
from frcnn.runs.checkpoint import read_checkpoint

CASES = ["res101_voc", "res101_coco_cag", "vgg16_voc_pool"]
TO_OUR_CORNERS = torch.tensor([0, 0, 1, 1])


@pytest.fixture
def imported(reference, frcnn_cli):
    def convert(name):
        case, content = reference(name)
        torch.save(content, "old.pth")
        status, output = frcnn_cli("import", "source=old.pth", "out=new.ckpt")
        assert status == 0, output
        assert "warning" not in output, output
        return case

    return convert


def assert_same_detections(found, recorded):
    recorded = torch.tensor(recorded)
    assert len(found.scores) == len(recorded) == 100
    distances = (recorded[:, None, 2:] + TO_OUR_CORNERS - found.boxes).abs().amax(2)
    distances[recorded[:, :1] != found.labels + 1] = torch.inf
    box_errors, partners = distances.min(1)
    score_errors = (found.scores[partners] - recorded[:, 1]).abs()
    print(f"boxes within {box_errors.max():.4f} px, scores within {score_errors.max():.1e}")
    assert len(partners.unique()) == 100
    assert box_errors.max() <= 0.01
    assert score_errors.max() <= 2e-4


def test_detections_match(imported, real_data):
    image = imported("res101_coco_cag")["images"][1]
    found = Detector.load("new.ckpt", device="cpu")(real_data / "jwyang" / image["file"], threshold=0)
    assert_same_detections(found, image["detections"])


@pytest.mark.slow
@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_every_stage_matches(imported, real_data, name, tuned):
    case = imported(name)
    pipeline = Pipeline.from_checkpoint(with_settings(read_checkpoint("new.ckpt"), {"tuned": tuned}))
    model = pipeline.model
    assert (model.rpn.anchors.cell_anchors[0] - TO_OUR_CORNERS).tolist() == case["anchors"]
    for image in case["images"]:
        pixels = read_image(real_data / "jwyang" / image["file"])
        features = model.features([pipeline.resize(pixels)])
        level, recorded = features.levels[0].double(), image["features"]
        assert list(level.shape) == recorded["shape"]
        assert [level.mean(), level.std()] == pytest.approx([recorded["mean"], recorded["std"]], abs=1e-5)

        proposals = model.rpn.proposals(features)
        distances = (torch.tensor(image["proposals"])[:, None] + TO_OUR_CORNERS - proposals.boxes[0]).abs().amax(2)
        assert distances.amin(1).max() <= 0.01
        assert proposals.logits[0, :20].sigmoid().tolist() == pytest.approx(image["proposal_scores"], abs=2e-4)

        (found,) = model.roi_heads.detections(features, proposals, [pixels.shape[1:]])
        assert_same_detections(found, image["detections"])
