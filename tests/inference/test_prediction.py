import io
import pickle

import numpy as np
import pandas
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from PIL import Image

import frcnn
from frcnn.inference import prediction
from tests.commands.test_predict import write_clip, write_photo
from tests.inference.test_detector import PIXELS


@pytest.fixture(scope="module")
def detector(trained_run):
    return frcnn.Detector.load(trained_run / "checkpoints" / "best.ckpt")


@pytest.fixture(scope="module")
def found(detector):
    return detector(PIXELS, threshold=0, features=True)


@pytest.mark.parametrize(
    ("index", "rows"),
    [(1, [1]), (-1, [3]), (slice(None, None, -2), [3, 1]), ([2, 0], [2, 0]), ([], []), (torch.tensor([2]), [2])]
    + [(kind([True, False, False, True]), [0, 3]) for kind in (list, np.array, torch.tensor)],
)
def test_indexing_keeps_the_fields_together(found, index, rows):
    picked = found[:4][index]
    assert picked.names == [found.names[row] for row in rows]
    for name in ("boxes", "scores", "labels", "features"):
        assert torch.equal(getattr(picked, name), getattr(found, name)[rows])


def test_filtering_and_iterating(found, detector):
    name, least = found.names[0], found.scores[5].item()
    kept = found.filter(classes=name, threshold=least)
    assert kept.names == [name] * found.names[:6].count(name)
    assert torch.equal(kept.boxes, detector(PIXELS, threshold=least, classes=[name]).boxes)
    assert [one.names for one in found[:3]] == [[each] for each in found.names[:3]]
    with pytest.raises(IndexError):
        found[len(found)]
    with pytest.raises(frcnn.UserError, match=f"Use '{name}'"):
        found.filter(classes=[name.title()])


def test_it_draws_itself_also_in_a_notebook(found):
    assert np.array_equal(found[[]].draw(), PIXELS)
    assert not np.array_equal(found[0].draw(), PIXELS)
    shown, _ = DisplayFormatter().format(pickle.loads(pickle.dumps(found)))
    assert "image/png" in shown
    assert np.array_equal(Image.open(io.BytesIO(found._repr_png_())), found.draw())


def test_collected_predictions_let_go_of_old_pictures(detector, monkeypatch):
    monkeypatch.setattr(prediction, "_KEPT_BYTES", 2 * PIXELS.size)
    monkeypatch.setattr(prediction.KeptImage, "_in_use", type(prediction.KeptImage._in_use)())
    best = detector(PIXELS)
    for _ in range(3):
        detector(PIXELS)
    expected = best.draw()
    later = detector([PIXELS] * 2)
    with pytest.raises(frcnn.UserError, match=r"draw\(image\)"):
        best.draw()
    assert best.draw(PIXELS) == later[0].draw() == expected
    assert best._repr_png_() is None


@pytest.mark.parametrize("count", [0, 3])
def test_records_and_supervision(found, count):
    some = found[:count]
    table, theirs = pandas.DataFrame(some.to_records()), some.to_supervision()
    assert len(table) == len(theirs) == count
    assert list(theirs.data["class_name"]) == some.names
    assert np.array_equal(theirs.xyxy, some.boxes)
    assert np.array_equal(theirs.class_id, some.labels)
    if count:
        assert np.array_equal(table[["x1", "y1", "x2", "y2"]], some.boxes)
        assert list(table.label) == some.names


def test_a_stream_gives_every_picture_and_frame_and_then_names_what_it_skipped(detector, tmp_path):
    write_photo(tmp_path / "a.jpg")
    write_clip(tmp_path / "b.mp4", frames=4)
    (tmp_path / "c.jpg").touch()
    write_photo(tmp_path / "d.jpg")
    found = []
    with pytest.raises(frcnn.UserError, match=r"1 of 4 .*c\.jpg"):
        found.extend(detector.stream(tmp_path, threshold=0, every_n_frames=2, track=True))
    assert [(each.source[-5:], each.frame) for each in found] == [
        *[("a.jpg", None), ("b.mp4", 0), ("b.mp4", 2), ("d.jpg", None)]
    ]
    assert [each.time for each in found] == [None, 0, pytest.approx(2.002 / 30), None]
    assert torch.equal(found[0].boxes, detector(tmp_path / "a.jpg", threshold=0).boxes)
    assert len(set(found[2].ids.tolist())) == len(found[2])
    assert found[2].draw().size == (81, 61)
    for source in (tmp_path / "b.mp4", tmp_path, "rtsp://127.0.0.1/a"):
        with pytest.raises(frcnn.UserError, match=r"detector\.stream"):
            detector(source)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"threshold": 2}, "threshold"), ({"classes": ["?"]}, "lacks"), ({"track": True}, "only images")],
)
def test_a_stream_refuses_before_it_starts(detector, tmp_path, options, expected):
    write_photo(tmp_path / "a.jpg")
    with pytest.raises(frcnn.UserError, match=expected):
        detector.stream(tmp_path, **options)
