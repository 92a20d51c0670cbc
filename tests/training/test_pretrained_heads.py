"""From the script that makes pre-trained heads to a run that starts from them, with a tiny transformer."""

import shutil

import pytest
import torch
from PIL import Image

import frcnn
from frcnn.model import pretrained_heads
from frcnn.runs.checkpoint import read_checkpoint
from scripts import pretrain_heads
from tests.training.harness import SMALL_BACKBONE, as_keys

LAYER = "roi_heads.box_head.fc7.weight"


@pytest.fixture(scope="module")
def small_model(tiny_vit):
    return as_keys(["experiment=smoke", "trainer.accelerator=cpu", SMALL_BACKBONE, *tiny_vit])


@pytest.fixture(scope="module")
def packed(small_model, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    with pytest.MonkeyPatch.context() as patch:
        stage = small_model | {"trainer.max_steps": 1, "trainer.limit_val_batches": 0, "trainer.precision": "32-true"}
        patch.setattr(pretrain_heads, "STAGES", [stage, stage])
        patch.setattr(pretrain_heads, "OTHER_TRANSFORMERS", ["test_vit.r160_in1k"])
        patch.setattr(pretrain_heads, "load_vit", lambda vit, file: None)
        pretrain_heads.pack(pretrain_heads.train(shapes, folder), folder / "heads.safetensors")
    return folder


@pytest.fixture
def train(packed, small_model, tiny, monkeypatch):
    """One step that changes nothing, with the packed heads in place of the package's."""
    monkeypatch.setattr(pretrained_heads, "FILE", packed / "heads.safetensors")
    monkeypatch.setattr(pretrained_heads, "heads_card", pretrained_heads.heads_card.__wrapped__)
    monkeypatch.setattr("frcnn.training.exposure.heads_card", pretrained_heads.heads_card)
    return lambda keys: frcnn.train(tiny | small_model | {"trainer.max_steps": 1, "optim.lr": 1e-12} | keys)


@pytest.mark.parametrize("wanted", [True, False])
def test_a_new_run_starts_from_them_unless_the_key_is_off(train, packed, wanted):
    run = train({"seed": 1} if wanted else {"seed": 1, "model.vit.pretrained_heads": False})
    made = read_checkpoint(packed / "stage2/checkpoints/last.ckpt")["state_dict"][f"model.{LAYER}"]
    assert torch.allclose(read_checkpoint(run.last)["state_dict"][f"model.{LAYER}"], made, atol=1e-3) == wanted


@pytest.mark.parametrize(
    ("keys", "factor"),
    [({}, 0.3), ({"data.classes": ["circle", {"square": "box"}]}, 0.65), ({"model.vit.pretrained_heads": False}, 1)],
)
def test_their_hidden_layers_learn_slowly_as_far_as_they_know_the_classes(train, keys, factor):
    groups = read_checkpoint(train(keys).last)["optimizer_states"][0]["param_groups"]
    factors = {name: group["lr_factor"] for group in groups for name in group["param_names"]}
    assert (factors[LAYER], factors["roi_heads.box_predictor.cls_score.weight"]) == pytest.approx((factor, 1))


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_scoring_on_their_images_is_warned_of(train, shapes, tmp_path, capsys, is_saved_again):
    data = shutil.copytree(shapes, tmp_path / "data")
    for file in data.rglob("*.jpg") if is_saved_again else ():
        Image.open(file).save(file, quality=50)
    run = train({"data.root": data, "data.train": "val", "data.val": "train"})
    output = " ".join("".join(capsys.readouterr()).split())
    assert "the pre-trained model was trained on 8 of the 8 validation images" in output
    frcnn.evaluate({"ckpt_path": run.last})
    assert "was trained on 8 of these 8 images" in " ".join("".join(capsys.readouterr()).split())
