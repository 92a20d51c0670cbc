"""Pictures of more than 8 bits get one scaling, from the dataset to the checkpoint and its exports."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from frcnn import Detector
from frcnn.data.samples import EvalSamples, TrainSamples
from frcnn.data.transforms import Resize
from frcnn.datasets.images import read_image, to_rgb_tensor
from tests.datasets import exports as x
from tests.training.harness import Run

LEVELS = np.repeat([[0, 51, 102, 255]], 64, axis=0).repeat(16, axis=1)


def put_pictures(root, black, white, dtype="<u2", suffix="png"):
    """The first picture of train alone is as bright as `white`."""
    for split, count in (("train", 3), ("val", 2)):
        scenes = [x.Scene(f"{split}{index}.{suffix}", 64, 64, (("cat", 16, 8, 48, 56),)) for index in range(count)]
        x.put(root / split / "labels.json", x.coco(scenes))
        for index, scene in enumerate(scenes):
            levels = LEVELS.copy() if scene.stem == "train0" else LEVELS.clip(0, 102)
            levels[-1, index + 3 * (split == "val")] = 51
            Image.fromarray((black + levels * (white - black) / 255).astype(dtype)).save(root / split / scene.name)


@pytest.mark.parametrize(
    ("black", "white", "dtype", "suffix"),
    [(0, 255, "<u2", "png"), (0, 4080, ">u2", "tif"), (29000, 29510, "<u2", "png"), (-20, 43.75, "<f4", "tif")],
)
def test_one_range_from_the_training_pictures_serves_every_split(black, white, dtype, suffix, tmp_path):
    put_pictures(tmp_path, black, white, dtype, suffix)
    dataset = x.load(tmp_path)
    train, val = dataset.splits.values()
    assert train.pixel_range == val.pixel_range == (black, white)
    assert f"data.pixel_range=[{black},{white}]" in dataset.describe()
    assert EvalSamples(val, Resize(64, 64))[0].image[0, 0, ::16].tolist() == [0, 51, 102, 102]
    plain = {"flip": 0, "vertical_flip": 0, "shift": 0, "colour": 0, "zoom": 1, "min_sizes": []}
    assert TrainSamples(train, Resize(64, 64), plain, 0)[0, 0].image[0, 0, ::16].tolist() == [0, 51, 102, 255]


def test_the_full_range_stays_where_it_is_used_or_asked_for(tmp_path):
    put_pictures(tmp_path, 1000, 52000)
    assert x.load(tmp_path).splits["val"].pixel_range is None
    put_pictures(tmp_path, 0, 255)
    assert x.load(tmp_path, pixel_range="full").splits["val"].pixel_range is None
    assert x.load(tmp_path, pixel_range=[3, 9]).splits["val"].pixel_range == (3, 9)


def test_a_hot_pixel_does_not_darken_the_rest(tmp_path):
    put_pictures(tmp_path, 0, 255)
    values = np.tile(LEVELS, (4, 4)).astype("<u2")
    values[5, 5] = 65535
    Image.fromarray(values).save(tmp_path / "train/train0.png")
    assert x.load(tmp_path, size_mismatch="keep").splits["train"].pixel_range == (0, 255)


def colour_png(values):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + rows) + chunk(b"IEND")


def colour_tiff(values, *, deflate):
    data = zlib.compress(values.astype("<u2").tobytes()) if deflate else values.astype("<u2").tobytes()
    height, width = values.shape[:2]
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    "encode",
    [colour_png, lambda values: colour_tiff(values, deflate=False), lambda values: colour_tiff(values, deflate=True)],
)
def test_colour_keeps_both_of_its_bytes(encode, tmp_path):
    levels = np.stack([LEVELS, 255 - LEVELS, LEVELS.T], axis=2)
    file = x.put(tmp_path / "a.png", encode(200 + 2 * levels))
    assert np.array_equal(read_image(file, pixel_range=(200, 710)).permute(1, 2, 0), levels)
    with Image.open(file) as image:
        assert np.array_equal(to_rgb_tensor(image, (200, 710)).permute(1, 2, 0), levels)
    x.put(tmp_path / "labels.json", x.coco([x.Scene("a.png", 64, 64, (("cat", 1, 1, 9, 9),))]))
    assert x.load(tmp_path, train=".", val=".").splits["val"].pixel_range == (200, 710)


@pytest.fixture(scope="module")
def thermal_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thermal")
    put_pictures(folder / "data", 29000, 29510)
    run = Run(folder / "run", folder / "data", "trainer.max_epochs=1")
    run.start()
    return run


def test_the_checkpoint_keeps_the_range_for_every_kind_of_input(thermal_run, frcnn_cli, tmp_path):
    file = thermal_run.folder.parent / "data/train/train0.png"
    detector, values = Detector.load(thermal_run.file()), np.asarray(Image.open(file))
    wanted = detector(((values - 29000) // 2).astype(np.uint8), threshold=0)
    assert len(wanted)
    for image in (file, Image.open(file), values, values.astype(np.float32)):
        assert detector(image, threshold=0).scores.equal(wanted.scores)

    Image.fromarray(values - 29000).save(tmp_path / "cold.png")
    settings = f"ckpt_path={thermal_run.file()}", f"source=[{file},cold.png]", "threshold=0", "out=found"
    output = " ".join(frcnn_cli("predict", *settings).output.split())
    first = json.loads((tmp_path / "found/predictions.jsonl").read_text().splitlines()[0])
    assert [each["score"] for each in first["detections"]] == pytest.approx(wanted.scores.tolist(), abs=1e-5)
    assert output.count("looks blank") == 1
    assert "cold.png has more than 8 bits" in output


@pytest.mark.slow
def test_onnx_and_eval_use_the_checkpoints_range(thermal_run, frcnn_cli, tmp_path):
    assert frcnn_cli("export", f"ckpt_path={thermal_run.file()}", "out=model.onnx").status == 0
    assert Detector.load(tmp_path / "model.onnx").card.pixel_range == (29000, 29510)
    put_pictures(tmp_path / "other", 29000, 29255)
    for name, extra in (("own", ()), ("given", ("data.pixel_range=[29000,29510]",))):
        assert frcnn_cli("eval", "ckpt_path=model.onnx", "data.root=other", f"out={name}", *extra).status == 0
    assert (tmp_path / "own/detections.json").read_text() == (tmp_path / "given/detections.json").read_text()
