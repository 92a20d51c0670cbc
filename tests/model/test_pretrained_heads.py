"""The heads in the package, on transformers with random weights."""

import pytest
import torch
from safetensors.torch import load_file

from frcnn.model.assembly import assemble
from frcnn.model.detector import PUBLISHED
from frcnn.model.pretrained_heads import FILE, FIRST_LAYER, heads_card, known_share, load_heads

DERIVED = {
    "model.min_size": 224,
    "model.max_size": 320,
    "model.vit.cell": 16,
    "model.frozen_stages": 3,
    "model.strides": [8, 16],
    "model.anchor_sizes": [[12, 20], [33, 55], [91, 150]],
    "model.anchor_ratios": [0.5, 1, 2],
}
REVIVED = {f"backbone.adapter.mix.{layer}.{kind}" for layer in (0, 1) for kind in ("weight", "bias")}


@pytest.fixture
def started(settings):
    """A model after `load_heads`, and the names of its heads' tensors that are still as they were drawn."""

    def start(changes=None, classes=("cat", "ambulance")):
        own = settings(*(f"{key}={value}" for key, value in (DERIVED | (changes or {})).items()))
        model = assemble(own, len(classes), load_pretrained=False)
        drawn = {key: each.clone() for key, each in model.state_dict().items() if not key.startswith(PUBLISHED)}
        load_heads(model, own, classes)
        return model, {key for key, each in drawn.items() if torch.equal(each, model.state_dict()[key])}

    return start


def as_trained():
    card = heads_card()
    keys = {f"model.{key}": getattr(card, key) for key in ("strides", "anchor_sizes", "anchor_ratios")}
    return keys | {"model.roi.class_agnostic": True}


def test_the_file_is_small():
    assert FILE.stat().st_size < 10_000_000


def test_the_model_that_they_were_trained_in_gets_them_unchanged_but_for_the_revived_branch(started):
    model, _ = started(as_trained(), heads_card().classes)
    stored = {key.removeprefix("facebook/dinov2-small/"): each.float() for key, each in load_file(FILE).items()}
    heads = {key: each for key, each in model.state_dict().items() if not key.startswith(PUBLISHED)}
    assert not heads.pop("backbone.adapter.mix.3.weight").any()
    torch.testing.assert_close(
        {key: heads[key] for key in heads.keys() - REVIVED}, {key: stored[key] for key in heads.keys() - REVIVED}
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.strides": [16, 32], "model.anchor_ratios": [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4], "model.vit.cell": 32},
        {"model.strides": [4, 8, 16], "model.anchor_sizes": [[8], [16], [32], [64]], "model.edges": "null"},
        pytest.param({"model.vit.name": "facebook/dinov2-base"}, marks=pytest.mark.slow),
    ],
)
def test_only_the_revived_branch_is_left_random_whatever_is_derived(started, changes, capsys):
    model, random = started(changes)
    assert random == REVIVED
    assert "which know 1 of the 2 classes by name" in capsys.readouterr().out
    (found,) = model.detections([torch.zeros(3, 64, 96, dtype=torch.uint8)], [(64, 96)])
    assert found.boxes.isfinite().all()


def test_other_anchors_propose_the_same_boxes(started):
    card = heads_card()
    sizes = [[level[1] * 1.125] for level in card.anchor_sizes]
    trained, _ = started(as_trained())
    other, _ = started(as_trained() | {"model.anchor_sizes": sizes, "model.anchor_ratios": [0.55]})
    level = torch.randn(1, 96, 3, 3, generator=torch.Generator().manual_seed(0)) / 10

    def proposed(model, anchor):
        logits, deltas = model.rpn.head(level, tuned=False)
        each = slice(anchor, None, model.rpn.anchors.per_cell)
        return logits[0, each], model.rpn.coder.decode(deltas[0, each], model.rpn.anchors.cell_anchors[2, anchor])

    nearest = card.anchor_ratios.index(0.5) * len(card.anchor_sizes[0]) + 1
    (logits, boxes), (wanted_logits, wanted_boxes) = proposed(other, 0), proposed(trained, nearest)
    torch.testing.assert_close(logits, wanted_logits)
    # Anchors are rounded to whole pixels. Without the correction, the sides would be 7% and 18% off.
    torch.testing.assert_close(
        boxes[:, 2:] - boxes[:, :2], wanted_boxes[:, 2:] - wanted_boxes[:, :2], rtol=0.03, atol=0
    )


def test_a_class_keeps_the_row_of_its_name(started):
    model, _ = started(classes=("Buses", "traffic_light", "carp", "猫"))
    rows, stored = model.roi_heads.box_predictor.cls_score.weight, load_file(FILE)
    stored = stored["roi_heads.box_predictor.cls_score.weight"].float()
    kept = [0, *(heads_card().classes.index(name) + 1 for name in ("bus", "traffic light"))]
    torch.testing.assert_close(rows[:3], stored[kept])
    torch.testing.assert_close(rows[3:], stored[1:].mean(0).expand(2, -1))


def test_a_part_of_another_width_starts_random_and_the_others_do_not(started, capsys):
    _, random = started({"model.roi.width": 64})
    assert {key.split(".")[1] for key in random - REVIVED} == {"box_head", "box_predictor"}
    assert "Left random, since it does not fit: the box head" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("changes", [{"model.vit.name": "test_vit"}, {"model.fpn.channels": 32}])
def test_a_model_that_they_do_not_fit_starts_random_and_says_so(started, changes, capsys):
    _, random = started(changes)
    assert {f"{FIRST_LAYER}weight", "roi_heads.box_head.fc7.weight"} <= random
    assert "The heads start from random weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "share"), [([], 0.5), (["model.fpn.channels=32"], None), (["model.vit.width=64"], None)]
)
def test_random_heads_know_no_class(settings, keys, share):
    assert known_share(settings(*keys), ("cat", "ambulance")) == share
