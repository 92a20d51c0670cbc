"""A run on tiles, and all that then uses its checkpoint."""

import json

import pytest
import torch
from lightning.pytorch import Trainer

from frcnn import DetectionDataModule, Detector, DetectorModule, UserError
from tests.training.harness import SMALL_BACKBONE, Run, after_each_batch, differences, process, stop_after

TILED = ("data.tile=64", "validation.loss=true", "trainer.limit_train_batches=3", "trainer.limit_val_batches=1")


@pytest.fixture(scope="module")
def tiled_run(seven_images, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("tiled") / "run", seven_images, SMALL_BACKBONE, *TILED)
    assert "Training on tiles of 64 px" in run.start()
    return run


def test_resume_is_exact(new_run, tiled_run):
    run = new_run(*TILED)
    run.start(**stop_after(2))
    run.resume()
    assert differences(run.outcome(), tiled_run.outcome()) == []


def test_the_detector_searches_in_the_checkpoints_tiles_unless_told_otherwise(tiled_run):
    detector, picture = Detector.load(tiled_run.file()), torch.randint(256, (3, 64, 200), dtype=torch.uint8)
    own, told = detector(picture, threshold=0), detector(picture, threshold=0, tile=64, tile_overlap=0.125)
    assert torch.equal(own.boxes, told.boxes)
    assert own.boxes[:, 2].max() > 150
    assert len(detector(picture, threshold=0, tile=0)) < len(own)


@pytest.mark.parametrize("has_vit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_eval_finds_what_validation_found(new_run, frcnn_cli, tiny_vit, tmp_path, has_vit):
    run = new_run("data.tile=96", "trainer.max_steps=2", *tiny_vit * has_vit)
    validated = []
    run.start(on_validation_end=lambda trainer: validated.extend(trainer.lightning_module.scores.results.scores))
    assert frcnn_cli("eval", f"ckpt_path={run.file()}", "out=scores").status == 0
    found = json.loads((tmp_path / "scores" / "detections.json").read_text())
    assert found
    assert sorted(each["score"] for each in found) == pytest.approx(sorted(validated), abs=1e-4)


def test_an_absurd_number_of_tiles_is_refused_before_any_is_searched(tiled_run):
    with pytest.raises(UserError, match="the limit is 20,000"):
        Detector.load(tiled_run.file())(torch.zeros(3, 2000, 2000, dtype=torch.uint8), tile=32, tile_overlap=0.9)


@pytest.mark.slow
def test_the_onnx_file_searches_alike_and_its_export_says_what_another_caller_must_do(tiled_run, frcnn_cli, tmp_path):
    status, output = frcnn_cli("export", f"ckpt_path={tiled_run.file()}", "format=onnx", "out=model.onnx")
    assert status == 0
    assert "squares of 64 px" in output
    picture = torch.randint(256, (3, 64, 200), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    ours, theirs = (Detector.load(file)(picture, threshold=0) for file in (tiled_run.file(), tmp_path / "model.onnx"))
    torch.testing.assert_close(theirs.scores[:10], ours.scores[:10], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_resume_is_exact_on_two_ranks_with_workers_and_stored_features(new_run, tiny_vit, tmp_path):
    settings = (*TILED, *tiny_vit, "trainer.devices=2", "data.num_workers=1")
    unbroken, run = new_run(*settings), new_run(*settings)
    with process(tmp_path, *unbroken.start_arguments) as training:
        training.finish()
    stop = after_each_batch("if step == 2: signal.raise_signal(signal.SIGTERM)")
    with process(tmp_path, *run.start_arguments, prelude=stop) as training:
        training.finish(143)
    with process(tmp_path, *run.resume_arguments) as training:
        training.finish()
    assert differences(run.outcome(), unbroken.outcome()) == []


def test_a_stock_trainer_trains_on_tiles_and_its_checkpoint_remembers_them(seven_images, tmp_path):
    trainer = Trainer(max_steps=2, limit_val_batches=0, accelerator="cpu", logger=False, enable_checkpointing=False)
    data = DetectionDataModule(seven_images, tile=64)
    trainer.fit(DetectorModule(experiment="smoke"), datamodule=data)
    trainer.save_checkpoint(tmp_path / "tiled.ckpt")
    assert data.batches.crops is not None
    assert DetectorModule.load_from_checkpoint(tmp_path / "tiled.ckpt").detector().card.tile == 64
