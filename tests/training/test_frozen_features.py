"""The default's design keeps the promises, whatever the feature store holds."""

import json
import re
import shutil

import pytest
import torch

from frcnn import Detector
from tests.conftest import run_frcnn
from tests.training.harness import Run, differences, process, stop_after

AUGMENTED = ("data.augment.mosaic=0.5", "data.augment.rotation=20", "ema.decay=0.9", "data.batch_size=4")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, seven_images, tiny_vit):
    folder = tmp_path_factory.mktemp("frozen")
    run = Run(folder / "run", seven_images, *tiny_vit, *AUGMENTED)
    run.store = folder / "store"
    run.output = run.start(f"cache.dir={run.store}")
    return run


def test_the_store_holds_each_picture_once_and_shows_its_progress(finished):
    assert len(list(finished.store.iterdir())) == 7 + 5
    assert re.search(r"features stored \d+/12", finished.output)


def test_results_are_the_same_with_the_store_full_or_off_and_across_a_resume(finished, new_run, tiny_vit):
    run = new_run(*tiny_vit, *AUGMENTED)
    output = run.start(f"cache.dir={finished.store}", **stop_after(3))
    output += run.resume("cache.max_gb=0")
    assert "features stored" not in output
    assert differences(run.outcome(), finished.outcome()) == []


def test_eval_equals_validation(finished, tmp_path):
    assert run_frcnn("eval", f"ckpt_path={finished.file('best')}", f"out={tmp_path}").status == 0
    scored, validated = (json.loads((folder / "metrics.json").read_text()) for folder in (tmp_path, finished.folder))
    assert scored["detections"] == validated["detections"] > 0
    assert scored["AP50"] == validated["AP50"]


def test_a_checkpoint_holds_the_transformer_once(finished):
    checkpoint, name = finished.checkpoint(), "model.backbone.vit.network.pos_embed"
    assert checkpoint["state_dict"][name].data_ptr() == checkpoint["current_model_state"][name].data_ptr()
    assert checkpoint["state_dict"][name].dtype == torch.float16


def test_a_checkpoint_and_its_onnx_file_predict_alone(finished, tmp_path, tiny_vit):
    file = shutil.copy(finished.file("best"), tmp_path)
    status, output = run_frcnn("export", f"ckpt_path={file}", f"out={tmp_path / 'model.onnx'}")
    assert status == 0, output
    assert int(re.search(r"(\d+) of \d+ detections are the same", output)[1]) >= 10, output
    assert Detector.load(tmp_path / "model.onnx").classes == Detector.load(file).classes


def test_weights_bring_their_transformer_along(finished, new_run, tiny_vit):
    run = new_run(*tiny_vit[:3], *tiny_vit[4:], f"weights={finished.file('best')}", "trainer.max_steps=1")
    run.start()
    name = "model.backbone.vit.network.pos_embed"
    assert torch.equal(run.checkpoint()["state_dict"][name], finished.checkpoint()["state_dict"][name])


def test_without_the_network_the_error_says_how_to_go_on(new_run, monkeypatch):
    def unreachable():
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("frcnn.model.pretrained._reach_hub", unreachable)
    output = " ".join(new_run("model=dinov2_lite").start(status=2).split())
    assert "facebook/dinov2-small" in output
    assert "model.vit.file=FILE" in output
    assert "model.pretrained=false" in output


def test_a_transformers_last_blocks_learn_and_resume_exactly(finished, new_run, tiny_vit, tmp_path):
    learning = (*tiny_vit, *AUGMENTED, "model.vit.trainable_blocks=2", f"cache.dir={tmp_path / 'store'}")
    unbroken, resumed = new_run(*learning), new_run(*learning)
    assert "computed once" not in unbroken.start()
    resumed.start(**stop_after(3))
    resumed.resume()
    assert differences(resumed.outcome(), unbroken.outcome()) == []
    assert not (tmp_path / "store").exists()

    first, checkpoint = finished.checkpoint()["state_dict"], unbroken.checkpoint()
    averaged, trained = checkpoint["state_dict"], checkpoint["current_model_state"]
    names = [f"model.backbone.vit.network.blocks.{block}.mlp.fc1.weight" for block in range(6)]
    assert [torch.equal(averaged[name].float(), first[name].float()) for name in names] == 4 * [True] + 2 * [False]
    assert [torch.equal(averaged[name], trained[name]) for name in names] == 4 * [True] + 2 * [False]
    status, output = run_frcnn("export", f"ckpt_path={unbroken.file()}", f"out={tmp_path / 'model.onnx'}")
    assert status == 0, output


@pytest.mark.slow
def test_a_transformer_learns_on_two_ranks(new_run, tiny_vit, tmp_path):
    run = new_run(*tiny_vit, *AUGMENTED, "model.vit.trainable_blocks=6")
    with process(tmp_path, *run.start_arguments, "trainer.devices=2") as training:
        training.finish()
    assert run.checkpoint()["frcnn"]["finished"]


@pytest.mark.parametrize("static", [False, True])
def test_a_cpu_trains_on_them_in_bfloat16(new_run, tiny_vit, static):
    run = new_run(*tiny_vit, "trainer.precision=bf16-mixed", f"trainer.static_shapes={static}", "trainer.max_steps=1")
    run.start()
    assert run.checkpoint()["frcnn"]["finished"]


@pytest.mark.slow
def test_mixed_precision_on_two_ranks_shares_one_store(new_run, tiny_vit, tmp_path):
    run = new_run(*tiny_vit, *AUGMENTED, f"cache.dir={tmp_path / 'store'}", "trainer.precision=bf16-mixed")
    with process(tmp_path, *run.start_arguments, "trainer.devices=2") as training:
        training.finish()
    assert run.checkpoint()["frcnn"]["finished"]
    assert len(list((tmp_path / "store").iterdir())) == 7 + 5
