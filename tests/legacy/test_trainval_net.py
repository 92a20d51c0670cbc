import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torchvision import models

from frcnn.config.dotted import lookup
from frcnn.runs.checkpoint import model_weights, read_checkpoint

RESUME = (
    "--dataset coco --net res101 --bs 1 --nw 1 --lr .001 --lr_decay_step 10 "
    "--r true --checksession 1 --checkepoch 2 --checkpoint 234531 --use_tfb"
)
SMALL = "model.min_size=64 model.roi.samples=4 model.rpn.test_proposals=5 trainer.max_steps=1"


@pytest.fixture
def printed_config(frcnn_cli):
    """The config that train.py composes from the printed command."""

    def config(flags):
        status, output = frcnn_cli("trainval_net", *flags.split(), "--dry-run")
        assert status == 0, output
        assert not Path("runs").exists(), output
        _, script, *overrides = shlex.split(output, comments=True)
        assert Path(script).name == "train.py"
        assert Path(script).is_file()
        return yaml.safe_load(frcnn_cli("train", *overrides, "--cfg", "job").output)

    return config


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "",
            {"model.name": "vgg16", "optim.lr": 0.001, "optim.bias_lr_factor": 2, "optim.weight_decay": 5e-4}
            | {"optim.milestones": [10, 22, 34], "trainer.max_epochs": 40, "trainer.accelerator": "cpu"}
            | {"data.root": "data/VOCdevkit2007/VOC2007", "data.batch_size": 1, "data.augment.zoom": 1}
            | {"data.val": "test", "trainer.check_val_every_n_epoch": 40},
        ),
        (
            "--dataset coco --net res101 --ls --cag --cuda --mGPUs --bs 16 --lr 1e-2 --lr_decay_step 4 --epochs 6",
            {"model.min_size": 800, "model.rpn.test_proposals": 1000, "model.roi.class_agnostic": True}
            | {"model.anchor_sizes": [[64, 128, 256, 512]], "optim.milestones": [8], "trainer.max_epochs": 12}
            | {"trainer.devices": "auto", "data.batch_size": 16, "optim.lr": 0.01, "optim.weight_decay": 1e-4},
        ),
        (
            "--start_epoch 6 --epochs 12 --o adam --s 3 --save_dir out --lr_decay_gamma .5 --checkpoint_interval 7",
            {"optim.name": "adamw", "optim.lr": 5e-4, "optim.milestones": [12], "trainer.max_epochs": 14}
            | {"runs_dir": "out/session_3", "checkpoint.every_n_steps": 7, "optim.schedule": "step"},
        ),
        (
            f"{RESUME} --cuda",
            {"ckpt_path": "models/res101/coco/faster_rcnn_1_2_234531.pth", "trainer.accelerator": "gpu"}
            | {"optim.milestones": [20], "trainer.max_epochs": 40, "data.num_workers": 1},
        ),
        ("--bs 4 data.root=mine data.batch_size=2", {"data.root": "mine", "data.train": None, "data.batch_size": 2}),
    ],
)
def test_flags_become_keys(printed_config, flags, expected):
    config = printed_config(flags)
    assert {key: lookup(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        *((flags, flags) for flags in ("--dataset vg", "--dataset imagenet", "--net res50", "--o rmsprop", "--ls")),
        *((flags, flags.split()[0]) for flags in ("--load_dir x", "--mGPUs", "--bs 0", "--lr nan", "--start_epoch 21")),
        ("--r 1 --checkepoch 20", "--checkepoch 20"),
        ("--cuda true", "'true'"),
        ("--r False", "models/vgg16/pascal_voc/faster_rcnn_1_1_0.pth does not exist"),
        ("--dataset coco", "data/coco is not a folder"),
    ],
)
def test_refusals_name_their_cause(frcnn_cli, flags, named):
    status, output = frcnn_cli("trainval_net", *flags.split())
    assert status == 2
    assert named in output.partition("error:")[2]


@pytest.mark.slow
def test_the_old_line_resumes_on_the_old_folders(frcnn_cli, reference, real_data):
    sample, annotations = real_data / "coco-100", Path("data/coco/annotations")
    annotations.mkdir(parents=True)
    for split in ("train", "val"):
        shutil.copytree(sample / f"{split}2017", f"data/coco/images/{split}2014")
    shutil.copy(sample / "annotations/instances_train2017.json", annotations / "instances_train2014.json")
    val = json.loads((sample / "annotations/instances_val2017.json").read_text())
    for name, images in (("minival", val["images"][:2]), ("valminusminival", val["images"][2:])):
        boxes = [box for box in val["annotations"] if box["image_id"] in {image["id"] for image in images}]
        (annotations / f"instances_{name}2014.json").write_text(
            json.dumps(val | {"images": images, "annotations": boxes})
        )
    Path("models/res101/coco").mkdir(parents=True)
    torch.save(reference("res101_coco_cag")[1] | {"epoch": 3}, "models/res101/coco/faster_rcnn_1_2_234531.pth")

    status, output = frcnn_cli("trainval_net", *RESUME.split(), *SMALL.split())
    assert status == 0, output
    (last,) = Path("runs").glob("*/checkpoints/last.ckpt")
    assert read_checkpoint(last)["frcnn"]["cursor"]["epoch"] == 4


@pytest.mark.slow
def test_a_caffe_backbone_loads_with_its_channels_turned(frcnn_cli, real_data):
    for year in (2007, 2012):
        shutil.copytree(real_data / "voc2007-10/VOCdevkit/VOC2007", f"data/VOCdevkit{year}/VOC{year}")
    caffe = {name: tensor for name, tensor in models.resnet101().state_dict().items() if "num_batches" not in name}
    for name in (name for name in caffe if name.endswith("bn3.weight")):
        caffe[name] *= 0.01
    Path("data/pretrained_model").mkdir()
    torch.save(caffe, "data/pretrained_model/resnet101_caffe.pth", _use_new_zipfile_serialization=False)

    flags = ("--dataset", "pascal_voc_0712", "--net", "res101", *SMALL.split(), "trainer.limit_val_batches=1")
    status, output = frcnn_cli("trainval_net", *flags)
    assert status == 0, output
    (last,) = Path("runs").glob("*/checkpoints/last.ckpt")
    assert torch.equal(
        model_weights(read_checkpoint(last))["backbone.body.conv1.weight"], caffe["conv1.weight"].flip(1)
    )
