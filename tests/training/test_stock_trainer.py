"""The module and the DataModule under Lightning's own Trainer."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import frcnn
from frcnn.runs.checkpoint import read_checkpoint
from tests.training import own_parts
from tests.training.harness import as_keys, differences, weights_of


def new_module(**keys):
    return frcnn.DetectorModule({"experiment": "smoke", "ema.decay": 0.9}, **keys)


def new_trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return Trainer(**{"accelerator": "cpu", "max_epochs": 2, "callbacks": list(callbacks)} | quiet | options)


@pytest.fixture
def new_data(tiny):
    return lambda **keys: frcnn.DetectionDataModule(tiny["data.root"], num_workers=0, **keys)


def test_it_learns_what_it_does_under_ours_and_stock_callbacks_work(tiny, new_data):
    ours = frcnn.train(tiny | {"ema.decay": 0.9, "model.anchor_sizes": "auto"})
    module, data = new_module(**{"model.anchor_sizes": "auto"}), new_data(test="val")
    saving = ModelCheckpoint("mine", monitor="val/AP", mode="max")
    watching = [EarlyStopping("val/AP50", mode="max", patience=5), LearningRateMonitor("step")]
    trainer = new_trainer(saving, *watching, logger=CSVLogger("logs"), log_every_n_steps=1)
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint("end.ckpt")
    assert differences(weights_of("end.ckpt"), weights_of(ours.last)) == []
    history = read_checkpoint(ours.last)["frcnn"]["history"]
    assert saving.best_model_score == pytest.approx(max(entry["AP"] for entry in history))

    with Path("logs/lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {"train/loss", "train/loss_classifier", "val/AP", "val/AP50"} <= rows[0].keys()
    monitored = [max(float(row[name]) for name in row if name.startswith("lr-")) for row in rows if row["lr-AdamW/pg1"]]
    assert monitored == pytest.approx([float(row["train/lr"]) for row in rows if row["train/lr"]])

    assert trainer.test(module, datamodule=data, verbose=False)[0]["test/AP"] == pytest.approx(history[-1]["AP"])
    found = [each for batch in trainer.predict(module, datamodule=data) for each in batch]
    picture = data.test.path(0)
    loaded = frcnn.DetectorModule.load_from_checkpoint("end.ckpt")
    assert frcnn.DetectionDataModule.load_from_checkpoint("end.ckpt").test.fingerprint() == data.test.fingerprint()
    for detector in (frcnn.Detector.load("end.ckpt"), loaded.eval().detector()):
        assert len(found) == 5
        assert torch.equal(detector(picture).boxes, found[0].boxes)


@pytest.mark.parametrize(
    "options",
    [
        {"limit_val_batches": 0, "limit_train_batches": 2, "max_steps": 3},
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ({}, {"accumulate_grad_batches": 3}, {"val_check_interval": 3}, {"max_steps": 6})
        ),
    ],
)
def test_it_resumes_exactly_from_each_step_and_each_epoch(new_data, options):
    steps = ModelCheckpoint("saves", "{step}", every_n_train_steps=1, save_top_k=-1)
    epochs = ModelCheckpoint("saves", "{epoch}", save_top_k=-1)
    unbroken = new_module()
    new_trainer(steps, epochs, **options).fit(unbroken, datamodule=new_data())
    files = sorted(Path("saves").iterdir())
    assert len(files) > 3
    for file in files:
        module = new_module()
        new_trainer(enable_checkpointing=False, **options).fit(module, datamodule=new_data(), ckpt_path=file)
        assert differences(dict(module.model.state_dict()), dict(unbroken.model.state_dict())) == [], file
        assert differences(dict(module.average.state_dict()), dict(unbroken.average.state_dict())) == [], file


@pytest.mark.slow
def test_the_default_design_stores_its_features_and_learns_the_same(tiny, new_data, tiny_vit):
    keys = as_keys(tiny_vit) | {"ema.decay": 0.9}
    ours, module = frcnn.train(tiny | keys | {"cache.max_gb": 0}), new_module(**keys, cache={"dir": "store"})
    trainer = new_trainer()
    trainer.fit(module, datamodule=new_data())
    assert module.store.computed >= 12
    assert differences(weights_of(trainer.checkpoint_callback.best_model_path), weights_of(ours.last)) == []
    loaded = frcnn.DetectorModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    [scores] = new_trainer().validate(loaded, datamodule=new_data(), verbose=False)
    assert scores["val/AP"] == pytest.approx(read_checkpoint(ours.last)["frcnn"]["history"][-1]["AP"])


@pytest.mark.slow
def test_checkpoints_pass_between_the_two_trainers(tiny, new_data):
    unbroken = frcnn.train(tiny | {"ema.decay": 0.9})
    saving = ModelCheckpoint("saves", "{epoch}", save_top_k=-1)
    new_trainer(saving).fit(new_module(), datamodule=new_data())
    assert (
        differences(weights_of(frcnn.train({"ckpt_path": "saves/epoch=0.ckpt"}).last), weights_of(unbroken.last)) == []
    )
    last = read_checkpoint(unbroken.last)["frcnn"]["history"][-1]
    assert frcnn.evaluate({"ckpt_path": "saves/epoch=1.ckpt"})["AP"] == pytest.approx(last["AP"])

    trainer = new_trainer(enable_checkpointing=False)
    trainer.fit(new_module(), datamodule=new_data(), ckpt_path=unbroken.last.with_name("previous.ckpt"))
    trainer.save_checkpoint("end.ckpt")
    assert differences(weights_of("end.ckpt"), weights_of(unbroken.last)) == []


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ckpt_path", "load_from_checkpoint", "weights"])
def test_a_saved_model_is_scored_without_a_fit(new_data, trained_run, shapes, way):
    file, data = trained_run / "checkpoints/best.ckpt", frcnn.DetectionDataModule(shapes, num_workers=0)
    module = {
        "ckpt_path": frcnn.DetectorModule,
        "load_from_checkpoint": lambda: frcnn.DetectorModule.load_from_checkpoint(file),
        "weights": lambda: new_module(weights=file),
    }[way]()
    [scores] = new_trainer().validate(module, datamodule=data, ckpt_path=file if way == "ckpt_path" else None)
    assert scores["val/AP"] == pytest.approx(json.loads((trained_run / "metrics.json").read_text())["AP"])


@pytest.mark.slow
def test_a_fit_goes_on_after_a_test_and_a_loaded_module_trains_further(new_data):
    module, data = own_parts.Weighted(experiment="smoke", backbone=own_parts.Small()), new_data(test="val")
    trainer = new_trainer(max_epochs=1)
    trainer.fit(module, datamodule=data)
    trainer.test(module, datamodule=data, ckpt_path="best")
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, datamodule=data)
    assert [entry["step"] for entry in module.state.history] == [4, 8]

    file = trainer.checkpoint_callback.best_model_path
    loaded = own_parts.Weighted.load_from_checkpoint(file, backbone=own_parts.Small(), optim={"lr": 0.01})
    assert loaded.scale == module.scale
    new_trainer(max_epochs=1, enable_checkpointing=False).fit(loaded, datamodule=data)
    assert loaded.scale < module.scale - 0.01


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"fast_dev_run": True}, {"precision": "bf16-mixed", "max_steps": 2}])
def test_lightnings_defaults_raise_no_warning_of_a_fault(new_data, options, recwarn):
    Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, **options).fit(new_module(), datamodule=new_data())
    messages = [str(warning.message) for warning in recwarn]
    assert [message for message in messages if "batch_size" in message or "eval mode" in message] == []


@pytest.mark.parametrize(
    ("use", "explanation"),
    [
        (lambda data: frcnn.DetectorModule(trainer={"max_epochs": 3}), "the rest to the Trainer"),
        (lambda data: frcnn.DetectorModule(model="resnet18lite"), "resnet18_lite"),
        (lambda data: frcnn.DetectionDataModule(batchsize=2), "data.batch_size"),
        (lambda data: new_trainer().fit(new_module(), [1, 2]), "DetectionDataModule"),
        (lambda data: new_trainer().test(new_module(), datamodule=data), "no weights yet"),
        (lambda data: new_trainer(overfit_batches=1).fit(new_module(), datamodule=data), "overfit_batches"),
    ],
)
def test_a_use_that_would_go_wrong_is_refused(new_data, use, explanation):
    with pytest.raises(frcnn.UserError, match=explanation):
        use(new_data(test="val"))


SCRIPT = """
import sys, torch, frcnn, lightning

if __name__ == "__main__":
    module = frcnn.DetectorModule(experiment="smoke", ema={"decay": 0.9})
    data = frcnn.DetectionDataModule(sys.argv[1], test="val", num_workers=0)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[2], max_epochs=2, default_root_dir=".")
    trainer.fit(module, datamodule=data)
    [scores] = trainer.test(module, datamodule=data)
    if trainer.is_global_zero:
        torch.save({"AP": scores["test/AP"], "weights": dict(module.average.state_dict(prefix="model."))}, "result.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_learn_what_ours_do(tiny, one_thread, strategy):
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py", tiny["data.root"], strategy], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    ours = read_checkpoint(frcnn.train(tiny | {"ema.decay": 0.9, "trainer.devices": 2}).last)
    result = torch.load("result.pt", weights_only=True)
    assert differences(result["weights"], dict(ours["state_dict"])) == []
    assert result["AP"] == pytest.approx(ours["frcnn"]["history"][-1]["AP"])
