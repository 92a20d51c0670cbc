import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import nms

import frcnn

PIXELS = np.random.default_rng(0).integers(0, 256, (70, 110, 3), np.uint8)


@pytest.fixture(scope="module")
def checkpoint(trained_run):
    return trained_run / "checkpoints" / "best.ckpt"


@pytest.fixture(scope="module")
def detector(checkpoint):
    return frcnn.Detector.load(str(checkpoint))


def test_every_form_of_a_picture_gives_the_same_detections(detector, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(PIXELS), tensor, tensor.numpy()]
    forms += [(tensor / 255).requires_grad_(), PIXELS / 255, PIXELS.astype(np.uint16) * 257, PIXELS.astype(int)]
    forms += [
        PIXELS[:, :, ::-1].copy()[:, :, ::-1],
        np.dstack([PIXELS, PIXELS[:, :, 0] | 255]),
        torch.from_numpy(PIXELS),
    ]
    forms += [kind((tmp_path / "a.png").read_bytes()) for kind in (bytes, bytearray, memoryview)]
    expected = detector(PIXELS, threshold=0)
    assert len(expected) > 0
    assert expected.names == [detector.classes[label] for label in expected.labels]
    for found in detector(forms, threshold=0):
        assert torch.equal(found.boxes, expected.boxes)
        assert torch.equal(found.scores, expected.scores)


def test_batches_of_mixed_sizes_find_what_single_pictures_do(checkpoint, detector):
    batching = frcnn.Detector.load(checkpoint)
    batching.batch_size = 3
    pictures = [PIXELS, PIXELS[:50, :50], PIXELS[::-1], PIXELS[:, ::-1]]
    for together, alone in zip(batching(pictures, threshold=0), detector(pictures, threshold=0), strict=True):
        torch.testing.assert_close(together.boxes[:5], alone.boxes[:5], atol=1e-2, rtol=0)


def test_size_and_proposals_replace_the_models_own(checkpoint, detector):
    small = frcnn.Detector.load(checkpoint, size=48, proposals=2)
    own = detector._model.resize
    assert small._model.resize.min_size == 48
    assert small._model.resize.max_size == pytest.approx(48 * own.max_size / own.min_size, abs=1)
    assert 0 < len(small(PIXELS, threshold=0)) <= 2 * len(small.classes) < len(detector(PIXELS, threshold=0))
    with pytest.raises(frcnn.UserError, match="size must be"):
        frcnn.Detector.load(checkpoint, size=(640, 480))


def test_a_grey_array_is_read_like_a_grey_picture(detector):
    from_array, from_picture = detector([PIXELS[:, :, 0], Image.fromarray(PIXELS[:, :, 0])], threshold=0)
    assert torch.equal(from_array.scores, from_picture.scores)


def test_a_transparent_array_is_read_like_a_transparent_image(detector):
    black_shapes = np.dstack([PIXELS * 0, PIXELS[:, :, 0]])
    from_array, from_floats, from_image = detector([black_shapes, black_shapes / 255, Image.fromarray(black_shapes)])
    assert from_array[[]].draw() == from_floats[[]].draw() == from_image[[]].draw()
    assert np.asarray(from_array[[]].draw()).any()


def test_features_come_on_request_and_follow_the_threshold(detector):
    everything = detector(PIXELS, threshold=0, features=True)
    assert everything.features.shape == (len(everything), 32)
    assert torch.equal(
        detector(PIXELS, threshold=everything.scores[4].item(), features=True).features, everything.features[:5]
    )
    assert detector(PIXELS).features is None
    assert detector(PIXELS, threshold=1, features=True).boxes.shape == (0, 4)


@pytest.mark.parametrize("tile", [0, 64])
def test_reaching_the_cap_is_marked_and_said_once(checkpoint, capsys, tile):
    detector = frcnn.Detector.load(checkpoint, max_detections=4)
    assert not detector(PIXELS, threshold=1, tile=tile).capped
    assert not capsys.readouterr().out
    assert [detector(PIXELS, threshold=0, tile=tile).capped for _ in range(2)] == [True, True]
    assert capsys.readouterr().out.count("reaches the model's cap of 4 detections") == 1


@pytest.mark.parametrize("tile", [0, 64])
def test_agnostic_nms_leaves_what_nms_over_all_classes_does(detector, tile):
    every = detector(PIXELS, threshold=0, tile=tile, features=True)
    expected = every[nms(every.boxes, every.scores, detector.card.nms_iou)]
    found = detector(PIXELS, threshold=0, tile=tile, features=True, agnostic_nms=True)
    assert len(found) < len(every)
    assert found.to_records() == expected.to_records()
    assert torch.equal(found.features, expected.features)


def test_a_box_under_its_threshold_suppresses_no_other(detector):
    for name in detector.classes:
        only = dict.fromkeys(detector.classes, 1.0) | {name: 0.0}
        assert len(detector(PIXELS, threshold=only, agnostic_nms=True)) == len(detector(PIXELS, threshold=only))


def test_a_call_overrides_the_agnostic_nms_of_loading(checkpoint, detector):
    agnostic = frcnn.Detector.load(checkpoint, agnostic_nms=True)
    assert len(agnostic(PIXELS, threshold=0)) == len(detector(PIXELS, threshold=0, agnostic_nms=True))
    assert len(agnostic(PIXELS, threshold=0, agnostic_nms=False)) == len(detector(PIXELS, threshold=0))
    assert len(agnostic(PIXELS, threshold=1)) == 0


def test_best_and_last_are_the_most_recent_runs(trained_run, detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(frcnn.UserError, match="finds no saved run"):
        frcnn.Detector.load("best")
    assert frcnn.Detector.load("last", runs_dir=trained_run.parent).classes == detector.classes
    shutil.copytree(trained_run, "runs/a")
    assert torch.equal(frcnn.Detector.load("best")(PIXELS, threshold=0).scores, detector(PIXELS, threshold=0).scores)


def test_tiles_lift_the_cap_for_the_whole_picture(checkpoint):
    detector = frcnn.Detector.load(checkpoint, max_detections=4)
    tiled = detector(PIXELS, threshold=0, tile=48, features=True)
    assert len(tiled) == len(tiled.features) > len(detector(PIXELS, threshold=0)) == 4
    assert (tiled.scores.diff() <= 0).all()
    assert (tiled.boxes <= torch.tensor([110, 70, 110, 70])).all()


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (PIXELS.astype(float), "from 0 to 1"),
        (PIXELS[None], "as a list"),
        (PIXELS[:0], "shape"),
        ("gone.jpg", "missing"),
        (b"no picture", "of 10 bytes: it is empty"),
    ],
)
def test_what_is_no_picture_is_explained(detector, image, expected):
    with pytest.raises(frcnn.UserError, match=expected):
        detector(image)


def test_a_device_that_is_not_there_is_explained(checkpoint):
    with pytest.raises(frcnn.UserError, match="cuda:99"):
        frcnn.Detector.load(checkpoint, device="cuda:99")


@pytest.mark.gpu
def test_a_gpu_finds_the_same(checkpoint):
    on_gpu, on_cpu = (frcnn.Detector.load(checkpoint, device=each)(PIXELS, threshold=0) for each in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu.scores[:5], on_cpu.scores[:5], atol=1e-2, rtol=0)
