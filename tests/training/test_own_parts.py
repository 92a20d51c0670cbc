"""The user's callbacks, transforms, labels, backbone and module, and what a checkpoint may say about them."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torchvision.transforms import v2

import frcnn
from frcnn.config.dotted import updated
from frcnn.data.transforms import transformed
from frcnn.model.structures import Target
from frcnn.runs.checkpoint import read_checkpoint, write_checkpoint
from tests.training import own_parts
from tests.training.harness import Hooks, as_keys, differences, interrupt_after, slow, stop_after, train, weights_of

OWN = own_parts.__name__
SHORT = {"trainer.max_steps": 3, "trainer.limit_val_batches": 1}


@pytest.fixture(autouse=True)
def search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def objects():
    torch.manual_seed(0)
    transforms = [v2.RandomAffine(10), own_parts.Noise()]
    return {"transforms": transforms, "backbone": own_parts.Small(), "module": own_parts.Weighted}


def test_a_run_with_objects_resumes_exactly_once_it_has_them_again(tiny):
    unbroken = frcnn.train(tiny | SHORT, **objects())
    with pytest.raises(KeyboardInterrupt):
        frcnn.train(tiny | SHORT, **objects(), callbacks=interrupt_after(1))
    for name in objects():
        others = {key: part for key, part in objects().items() if key != name}
        with pytest.raises(frcnn.UserError, match=f"Pass it again, as `{name}=`"):
            frcnn.train({"ckpt_path": "last"}, **others)
    run = frcnn.train({"ckpt_path": "last"}, **objects())
    assert run.folder != unbroken.folder
    assert differences(weights_of(run.last), weights_of(unbroken.last)) == []
    assert weights_of(run.last)["added_state"]["scale"] < 1

    picture = next(tiny["data.root"].glob("val/*.jpg"))
    with pytest.raises(frcnn.UserError, match="backbone of your own"):
        frcnn.Detector.load(run.best)
    loaded = frcnn.Detector.load(run.best, backbone=own_parts.Small())
    assert torch.equal(loaded(picture, threshold=0).boxes, run.detector()(picture, threshold=0).boxes)


NAMED = (
    f"model.backbone._target_={OWN}.Small",
    "model.backbone.width=4",
    f"module._target_={OWN}.Weighted",
    "module.pull=2.0",
    f"data.transforms.noise._target_={OWN}.Noise",
    f"callbacks.count._target_={OWN}.Counter",
    "callbacks.count.start=100",
    "trainer.max_steps=3",
    "trainer.limit_val_batches=1",
)


def test_named_code_comes_from_the_runs_folder_but_never_from_a_lone_checkpoint(new_run):
    run = new_run(*NAMED)
    run.start(**stop_after(1))
    shutil.copy(run.file(), "alone.ckpt")
    assert "As you named it for this run: " in run.resume()
    assert run.checkpoint()["callbacks"]["Counter"] == {"batches": 103}
    assert run.curve("train/loss_scale")[3] == pytest.approx(2, abs=0.02)
    assert "a checkpoint's word is not enough" in train("train", "ckpt_path=alone.ckpt", status=2)


@pytest.mark.slow
def test_the_printed_keys_let_a_lone_checkpoint_go_on(new_run, frcnn_cli, seven_images):
    unbroken, run = new_run(*NAMED), new_run(*NAMED)
    unbroken.start(whole=True)
    run.start(**stop_after(1))
    shutil.copy(run.file(), "alone.ckpt")
    command = ["train", "ckpt_path=alone.ckpt", "run_dir=fork"]
    for _ in ("transforms", "backbone", "module"):
        status, output = frcnn_cli(*command)
        assert status == 2, output
        command += shlex.split(output.split("If you trust it, add ")[-1])
    status, output = frcnn_cli(*command)
    assert status == 0, output
    assert "goes on without it" in output, output
    assert differences(weights_of("fork/checkpoints/last.ckpt"), weights_of(unbroken.file())) == []

    assert frcnn_cli("eval", f"ckpt_path={run.file()}").status == 0
    status, output = frcnn_cli("eval", "ckpt_path=alone.ckpt")
    assert status == 2
    assert "backbone._target_" in output
    named = (f"backbone._target_={OWN}.Small", "backbone.width=4")
    assert frcnn_cli("eval", "ckpt_path=alone.ckpt", *named).status == 0
    assert frcnn_cli("export", "ckpt_path=alone.ckpt", "format=onnx", "out=alone.onnx", *named).status == 0
    assert frcnn_cli("eval", "ckpt_path=alone.onnx", f"data.root={seven_images}").status == 0


def planted(trained_run, key, value):
    checkpoint = read_checkpoint(trained_run / "checkpoints/previous.ckpt")
    changes = {f"{place}.{key}": value for place in ("config", "requested")}
    write_checkpoint(checkpoint | {"frcnn": updated(checkpoint["frcnn"], changes)}, Path("planted.ckpt"))


@pytest.mark.parametrize(
    "key", ["model.backbone", *map(slow, ("module", "data.transforms", "callbacks.mine", "logger.mine"))]
)
def test_nothing_imports_what_a_checkpoint_names(tiny, trained_run, key):
    Path("planted.py").write_text("open('imported', 'w').close()")
    planted(trained_run, key, {"_target_": "planted.Part"})
    file = {"ckpt_path": "planted.ckpt"}
    for use in (
        lambda: frcnn.Detector.load("planted.ckpt"),
        lambda: frcnn.DetectorModule.load_from_checkpoint("planted.ckpt"),
        lambda: frcnn.DetectionDataModule.load_from_checkpoint("planted.ckpt"),
        lambda: frcnn.evaluate(file),
        lambda: frcnn.export(file | {"format": "weights", "out": "small.ckpt"}),
        lambda: frcnn.train(file),
        lambda: frcnn.train(tiny | {"weights": "planted.ckpt", "trainer.fast_dev_run": True}),
    ):
        try:
            use()
        except frcnn.UserError as refusal:
            assert "planted.Part" in str(refusal)
        assert not Path("imported").exists()


def test_weights_that_pass_for_an_import_bring_no_code(tiny, trained_run):
    Path("planted.py").write_text("open('imported', 'w').close()")
    model = read_checkpoint(trained_run / "checkpoints/previous.ckpt")["frcnn"]["config"]["model"]
    planted(trained_run, "model", model | {"branch": "master", "backbone": {"_target_": "planted.Part"}})
    with pytest.raises(frcnn.UserError, match=r"If you trust it, add model\.backbone\._target_=planted\.Part"):
        frcnn.train({"data.root": tiny["data.root"], "weights": "planted.ckpt"})
    assert not Path("imported").exists()


@pytest.mark.slow
def test_an_interpolation_in_a_checkpoint_stays_text(tiny, trained_run, monkeypatch):
    monkeypatch.setenv("PRIVATE", "a private value")
    planted(trained_run, "data.download", "${oc.env:PRIVATE}")
    run = frcnn.train({"ckpt_path": "planted.ckpt", "logger": ["csv", "tensorboard"]})
    assert read_checkpoint(run.last)["frcnn"]["config"]["data"]["download"] == "${oc.env:PRIVATE}"
    assert [file for file in run.folder.rglob("*") if file.is_file() and b"a private" in file.read_bytes()] == []


@pytest.mark.parametrize(
    ("settings", "parts", "explanation"),
    [
        ({"callbacks.mine._target_": "nowhere.Mine"}, {}, "callbacks.mine: cannot make nowhere.Mine"),
        ({"callbacks.mine._target_": "pathlib.Path"}, {}, "is not a Callback"),
        ({"callbacks.mine.patience": 3}, {}, "_target_"),
        ({"trainer.callbacks": ["a"]}, {}, "callbacks.NAME._target_"),
        ({"callbacks": [Callback()]}, {}, "argument `callbacks=`"),
        ({}, {"callbacks": [Callback]}, "objects of Callback"),
        ({}, {"module": nn.Linear}, "subclass of DetectorModule"),
        ({}, {"transforms": [v2.RandomGrayscale]}, "not a transform"),
        ({}, {"transforms": [v2.ToDtype(torch.float32), v2.Normalize([0.5], [0.2])]}, "Leave out Normalize"),
        ({}, {"backbone": nn.Linear(3, 3)}, "gives no feature maps"),
        ({}, {"backbone": nn.Flatten()}, "pooling and last layer"),
        ({"logger": None}, {"callbacks": LearningRateMonitor()}, "no logger"),
        (SHORT, {"callbacks": EarlyStopping("val_loss")}, "val/AP50"),
        ({"optim.nesterov": True}, {}, "no effect on adamw"),
    ],
)
def test_a_part_that_cannot_work_is_explained(tiny, settings, parts, explanation):
    with pytest.raises(frcnn.UserError) as refusal:
        frcnn.train(tiny | settings, **parts)
    assert explanation in str(refusal.value)


def test_an_optimiser_gets_its_own_arguments(new_run):
    run = new_run("+optim.betas=[0.9,0.95]", "trainer.max_steps=1", "trainer.limit_val_batches=0")
    run.start()
    assert {group["betas"] for group in run.checkpoint()["optimizer_states"][0]["param_groups"]} == {(0.9, 0.95)}


@pytest.mark.parametrize(
    ("module", "expected"),
    [slow(own_parts.WithRAdam, [0.005, 0.0075, 0.0025]), (own_parts.WithScheduler, [0.01, 0.005, 0.0025])],
)
def test_another_optimiser_follows_our_schedule_or_its_own_across_a_resume(tiny, module, expected):
    rates = []
    note = Hooks({"on_before_optimizer_step": lambda _, optimizer: rates.append(optimizer.param_groups[0]["lr"])})
    with pytest.raises(KeyboardInterrupt):
        frcnn.train(tiny | SHORT, module=module, callbacks=[note, interrupt_after(1)])
    frcnn.train({"ckpt_path": "last"}, module=module, callbacks=note)
    assert rates == pytest.approx(expected)


@pytest.mark.slow
def test_stock_callbacks_stop_the_run_and_save_beside_its_own_files(tiny):
    stopping = EarlyStopping("val/AP", mode="max", patience=1, min_delta=1)
    saving = ModelCheckpoint("mine", monitor="val/AP", mode="max")
    run = frcnn.train(tiny | {"trainer.max_epochs": 9}, callbacks=[stopping, saving, TQDMProgressBar()])
    assert (run.state, read_checkpoint(run.last)["global_step"]) == ("finished", 8)
    scores = [entry["AP"] for entry in read_checkpoint(run.last)["frcnn"]["history"]]
    assert saving.best_model_score == pytest.approx(max(scores))
    assert frcnn.Detector.load(saving.best_model_path).classes == run.detector().classes


@pytest.mark.slow
def test_objects_that_no_module_defines_reach_all_ranks(tiny):
    class Notes(Callback):
        def on_train_end(self, trainer, module):
            Path(f"rank{trainer.global_rank}").write_text(f"{module.scale.item()} {len(trainer.datamodule.transforms)}")

    frcnn.train(tiny | SHORT | {"trainer.devices": 2}, **objects(), callbacks=Notes(), logger=CSVLogger("logs"))
    scale, transforms = Path("rank0").read_text().split()
    assert float(scale) < 1
    assert transforms == "2"
    assert Path("rank1").read_text() == Path("rank0").read_text()
    [file] = Path("logs").rglob("metrics.csv")
    assert "train/loss_scale" in file.read_text()


@pytest.mark.slow
def test_a_callback_whose_state_holds_an_object_does_not_spoil_the_checkpoint(tiny, capsys):
    class Keeper(Callback):
        def state_dict(self):
            return {"file": Path("a")}

    assert frcnn.train(tiny | SHORT, callbacks=Keeper()).detector().classes
    assert "Keeper' is left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomHorizontalFlip(1),
        v2.Compose([v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()]),
        v2.RandomZoomOut(p=1),
        v2.Compose([v2.Resize((30, 90)), v2.ConvertBoundingBoxFormat("CXCYWH"), v2.ToDtype(torch.float32, scale=True)]),
        v2.Compose([v2.Grayscale(), v2.Pad(7), v2.ToPILImage()]),
    ],
    ids=["flip", "crop", "zoom", "floats", "pillow"],
)
def test_boxes_follow_their_pixels_through_a_transform(transform):
    image = torch.zeros(3, 60, 80, dtype=torch.uint8)
    image[:, 20:40, 30:46] = 255
    target = Target(torch.tensor([[30.0, 20, 46, 40]]), torch.tensor([2]), torch.tensor([[28.0, 18, 50, 44]]))
    image, target = transformed(image, target, [transform], seed=1, file=Path("a.jpg"))
    rows, columns = (image[0] > 127).nonzero().T
    bright = [int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1]
    assert (image.dtype, len(image), target.labels.tolist(), len(target.ignore)) == (torch.uint8, 3, [2], 1)
    assert target.boxes[0].tolist() == pytest.approx(bright, abs=1)


@pytest.mark.parametrize(
    "transform",
    [v2.RandomAffine(30), v2.RandomPerspective(p=1), v2.RandomPhotometricDistort(p=1), v2.GaussianNoise()],
    ids=lambda transform: type(transform).__name__,
)
def test_a_transform_does_not_depend_on_the_global_generator(transform):
    def disturb(image, objects):  # as another thread would
        torch.seed()
        return image, objects

    image = torch.arange(3 * 20 * 30).reshape(3, 20, 30).byte()
    target = Target(torch.tensor([[3.0, 2, 16, 14]]), torch.tensor([0]), torch.zeros(0, 4))
    steps = [disturb, v2.ToDtype(torch.float32, scale=True), transform]
    first, again, other = (transformed(image, target, steps, seed=seed, file=Path("a.jpg"))[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.slow
def test_transformed_images_stay_out_of_the_feature_store(tiny, tiny_vit):
    vit = as_keys(tiny_vit) | {"cache.dir": "store"}
    stored = []
    note = Hooks({"on_validation_start": lambda trainer: stored.append(trainer.lightning_module.store.computed)})
    frcnn.train(tiny | vit, transforms=own_parts.Noise(), callbacks=note)
    assert stored[0] == 0
    assert stored[1] > 0
