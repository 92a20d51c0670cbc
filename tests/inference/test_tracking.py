import pytest
import torch

from frcnn import Detector, Prediction
from frcnn.inference.model_card import ModelCard
from frcnn.inference.outputs import ObjectCounter
from frcnn.inference.tracking import Tracker
from frcnn.model.structures import Detections
from tests.conftest import REPOSITORY
from tests.inference.videos import write_video
from tests.test_docs import blocks

THRESHOLDS = torch.tensor([0.15], dtype=torch.float64)


def frame(number, objects, *, source="a.mp4", rate=25, score=0.2):
    """`objects` are pairs of a name and the box's left side."""
    boxes = torch.tensor([[left, 10.0, left + 50, 60] for _, left in objects]).reshape(-1, 4)
    scores, labels = torch.full((len(boxes),), score), torch.zeros(len(boxes), dtype=torch.int64)
    names = [name for name, _ in objects]
    return Prediction(boxes, scores, labels, names, None, source=source, frame=number, time=number / rate)


def test_each_object_keeps_one_id_from_its_first_frame_and_counts_once():
    tracker, counter, ids = Tracker(THRESHOLDS), ObjectCounter(), {}
    for number in range(37):
        objects = {"bus": ("truck" if number == 9 else "bus", 3 * number), "car": ("car", 600 - 2 * number)}
        if 15 <= number < 20:
            del objects["bus"]
        if number == 30:
            objects["false alarm"] = ("car", 900)
        keys = sorted(objects, reverse=number % 2)
        found = tracker(frame(number, [objects[key] for key in keys]))
        counter.add(found)
        for key, each in zip(keys, found.ids.tolist(), strict=True):
            ids.setdefault(key, set()).add(each)
    assert ids == {"bus": {1}, "car": {2}, "false alarm": {3}}
    assert str(counter) == "Objects: 2 (bus 1, car 1), tracked through 70 detections."


@pytest.mark.parametrize("rate", [0.2, 1e9])
def test_ids_last_at_any_frame_rate_and_are_not_shared_between_videos(rate):
    tracker = Tracker(THRESHOLDS)
    found = [tracker(frame(n, [("bus", n)] * (n != 2), source=name, rate=rate)) for name in "ab" for n in range(4)]
    assert [each.ids.tolist() for each in found] == [[1], [1], [], [1], [2], [2], [], [2]]


@pytest.mark.parametrize("scores", [[0.2, 0.1] * 10, [0.2] * 2 + [0.1] * 70 + [0.2]], ids=["flickers", "fades"])
def test_an_object_keeps_its_id_while_its_score_is_under_the_threshold(scores):
    tracker = Tracker(THRESHOLDS)
    found = [tracker(frame(number, [("bus", 5 * number)], score=score)) for number, score in enumerate(scores)]
    assert [each.ids.tolist() for each in found] == [[1] if score == 0.2 else [] for score in scores]


def test_a_weak_box_starts_no_track():
    tracker = Tracker(THRESHOLDS)
    for number in range(3):
        tracker(frame(number, [("bus", 0)], score=0.1))
    assert tracker(frame(3, [("car", 300), ("bus", 0)])).ids.tolist() == [1, 2]


def test_a_stream_gives_the_tracker_the_weak_boxes(tmp_path):
    class Flickering:
        scores = iter([0.6, 0.3] * 3)

        def batch(self, images):
            box, label = torch.tensor([[5.0, 5, 40, 40]]), torch.tensor([0])
            return [Detections(box, torch.tensor([next(self.scores)]), label, torch.zeros(1, 0))]

    write_video(tmp_path / "a.mp4", range(6))
    detector = Detector(Flickering(), ModelCard(("bus",), (1,), 0.5, 100, 0.01, 0.5))
    assert [found.ids.tolist() for found in detector.stream(tmp_path / "a.mp4", track=True)] == [[1], []] * 3


def test_without_tracking_the_summary_does_not_call_detections_objects():
    counter = ObjectCounter()
    for number in range(3):
        counter.add(frame(number, [("bus", 0)]))
    assert str(counter).startswith("Detections over all frames: 3 (bus 3); track=true")


def test_the_documented_example_counts_a_crossing(monkeypatch, capsys):
    class Scripted:
        def stream(self, source, track):
            return map(Tracker(THRESHOLDS), (frame(n, [("bus", 200 + 10 * n), ("car", 500)]) for n in range(20)))

    monkeypatch.setattr(Detector, "load", lambda file: Scripted())
    (example,) = (text for kind, text in blocks(REPOSITORY / "docs" / "video.md") if kind == "python")
    exec(example, {})
    assert capsys.readouterr().out == "1 to the right and 0 to the left\n"
