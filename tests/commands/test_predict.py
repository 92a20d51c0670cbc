import json
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from frcnn import Detector, terminal
from frcnn.data import tiles
from frcnn.datasets.dataset import open_dataset
from frcnn.inference import live, video
from frcnn.runs.checkpoint import read_checkpoint
from tests.inference.videos import damage, set_display_matrix, write_video


@pytest.fixture
def checkpoint(trained_run):
    return trained_run / "checkpoints" / "best.ckpt"


@pytest.fixture
def predict(frcnn_cli, checkpoint):
    return lambda *arguments: frcnn_cli("predict", f"ckpt_path={checkpoint}", "threshold=0", "out=out", *arguments)


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(["a/x.jpg", "a/x.png", "a/x.bmp", "a/x.bmp.jpg", "März [1]/x.jpg", "a_x.jpg"]):
        write_photo(tmp_path / "photos" / name, seed)
    (tmp_path / "photos" / "._x.jpg").write_text("a fork that macOS leaves")
    (tmp_path / "photos" / "notes.txt").write_text("no picture")
    return tmp_path / "photos"


def write_photo(file, seed=0, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)).save(file, **options)


def write_clip(file, *, size=(81, 61), frames=6, codec="mpeg4"):
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, rate=Fraction(30000, 1001))
        stream.codec_context.width, stream.codec_context.height = size
        for seed in range(frames):
            pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
            pixels[:20, :20] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def lines(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_tree_gives_the_apis_detections_and_a_drawing_of_its_own_for_each_image(
    predict, photos, checkpoint, tmp_path
):
    status, output = predict("source=photos")
    assert status == 0, output
    written = lines(tmp_path / "out")
    assert len(written) == len(set(contents(tmp_path / "out" / "drawn").values())) == 6
    assert list(written[0]) == ["source", "frame", "time", "width", "height", "detections"]
    assert (written[0]["frame"], written[0]["width"], written[0]["height"]) == (None, 80, 60)
    found = Detector.load(checkpoint)(tmp_path / written[0]["source"], threshold=0)
    assert found.names
    assert found.names == [each["label"] for each in written[0]["detections"]]
    np.testing.assert_allclose([each["box"] for each in written[0]["detections"]], found.boxes, atol=1e-3)


def test_the_threshold_defaults_to_the_checkpoints(frcnn_cli, checkpoint, photos, tmp_path):
    threshold = read_checkpoint(checkpoint)["frcnn"]["threshold"]
    status, output = frcnn_cli("predict", f"ckpt_path={checkpoint}", "source=photos/a_x.jpg", "draw=false")
    assert status == 0
    assert f"at threshold {threshold}" in output
    scores = Detector.load(checkpoint)(photos / "a_x.jpg", threshold=0).scores
    assert len(lines(tmp_path / "runs" / "predict")[0]["detections"]) == (scores >= threshold).sum() < len(scores)
    assert not (tmp_path / "runs" / "predict" / "drawn").exists()


def test_unreadable_files_are_named_and_skipped_and_the_status_shows_it(predict, tmp_path):
    write_photo(tmp_path / "in" / "good.jpg")
    (tmp_path / "in" / "cut.jpg").write_bytes((tmp_path / "in" / "good.jpg").read_bytes()[:900])
    (tmp_path / "in" / "empty.mp4").touch()
    status, output = predict("source=in")
    assert status == 2
    assert "cut.jpg" in output
    assert "empty.mp4" in output
    assert "2 of 3" in output
    assert [line["source"] for line in lines(tmp_path / "out")] == ["in/good.jpg"]


def test_inputs_are_never_overwritten_nor_outputs_read_again(predict, photos):
    before = contents(photos)
    for _ in range(2):
        assert predict("source=photos", "out=photos").status == 0
        assert len(lines(photos)) == 6
    assert before.items() <= contents(photos).items()
    for source in ("photos", "photos/**/*.*"):
        assert predict(f"source={source}", "out=photos/later").status == 0
        assert len(lines(photos / "later")) == 6
    before = contents(photos)
    status, output = predict("source=photos/drawn", "out=photos")
    assert status == 2
    assert "lies where the output" in output
    assert contents(photos) == before


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo", "labelstudio", "labelme"])
def test_our_reader_reads_the_labels_back_and_corrections_are_safe(predict, photos, tmp_path, kind):
    turned = Image.Exif()
    turned[0x0112] = 6
    write_photo(photos / "turned.jpg", exif=turned)
    assert predict("source=photos", f"labels={kind}", "model.max_detections=3").status == 0
    dataset = open_dataset({"root": str(tmp_path / "out" / kind)})

    def images(catalog):
        for index in range(len(catalog)):
            rows = catalog.rows(index)
            names = [catalog.classes[label] for label in catalog.labels[rows]]
            yield catalog.sizes[index].tolist(), names, catalog.boxes[rows].tolist()

    read_back = [image for catalog in dataset.splits.values() for image in images(catalog)]
    assert len(read_back) == 7
    for line in lines(tmp_path / "out"):
        boxes = [pytest.approx(each["box"], abs=0.5 if kind == "voc" else 0.01) for each in line["detections"]]
        assert ([line["height"], line["width"]], [each["label"] for each in line["detections"]], boxes) in read_back
    status, output = predict("source=photos", f"labels={kind}")
    assert status == 2
    assert "corrected by hand" in output


def test_a_video_of_odd_size_becomes_a_playable_one_of_the_same_length(predict, tmp_path):
    write_clip(tmp_path / "a:clip.avi")
    status, output = predict("source=a:clip.avi", "every_n_frames=2", "labels=coco")
    assert status == 0, output
    assert [(line["frame"], line["width"]) for line in lines(tmp_path / "out")] == [(0, 81), (2, 81), (4, 81)]
    with av.open(str(tmp_path / "out" / "drawn" / "a:clip.avi.mp4")) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 2.002 / 30, 4.004 / 30])
    assert frames[0].format.name == "yuv420p"
    assert len(list((tmp_path / "out" / "coco" / "images").iterdir())) == 3


def test_tracking_gives_ids_and_times_and_classes_filter(predict, tmp_path):
    write_clip(tmp_path / "clip.mp4", frames=3)
    assert predict("source=clip.mp4", "draw=false").status == 0
    everything = lines(tmp_path / "out")
    name = everything[0]["detections"][0]["label"]
    status, output = predict("source=clip.mp4", "track=true", f"classes=[{name}]", "batch_size=2")
    assert status == 0, output
    assert "tracked through" in output, output
    tracked = lines(tmp_path / "out")
    assert [line["time"] for line in tracked] == pytest.approx([0, 1.001 / 30, 2.002 / 30], abs=1e-6)
    for line, unfiltered in zip(tracked, everything, strict=True):
        wanted = [each["label"] for each in unfiltered["detections"] if each["label"] == name]
        assert [each["label"] for each in line["detections"]] == wanted
        assert len({each["id"] for each in line["detections"]}) == len(wanted)


@pytest.mark.parametrize("name", ["clip.avi", "clip.mkv"])
def test_a_video_that_was_cut_short_is_named_and_its_frames_are_kept(predict, tmp_path, name):
    write_clip(tmp_path / name, frames=12)
    assert len(list(video.VideoReader(tmp_path / name).frames())) == 12
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) * 2 // 3])
    status, output = predict(f"source={name}")
    assert status == 2
    assert name in output
    assert 0 < len(lines(tmp_path / "out")) < 12


def test_the_drawn_video_keeps_the_shape_of_its_pixels(predict, tmp_path):
    write_video(tmp_path / "wide.mp4", range(2), pixel_aspect=Fraction(2))
    write_video(tmp_path / "turned.mp4", range(2), pixel_aspect=Fraction(2))
    set_display_matrix(tmp_path / "turned.mp4", (0, 1, -1, 0))
    assert predict("source=*.mp4").status == 0
    for name, aspect in (("wide.mp4", 2), ("turned.mp4", Fraction(1, 2))):
        with av.open(str(tmp_path / "out" / "drawn" / name)) as container:
            assert container.streams.video[0].sample_aspect_ratio == aspect


def test_a_damaged_frame_is_a_warning_and_costs_no_other(predict, tmp_path):
    write_video(tmp_path / "clip.mp4", range(12))
    damage(tmp_path / "clip.mp4", [11])
    status, output = predict("source=clip.mp4", "draw=false")
    assert status == 0
    assert "clip.mp4 has 1 frame missing" in output
    assert len(lines(tmp_path / "out")) == 11


def test_an_image_past_a_limit_costs_no_other(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "MOST_TILES", 10)
    write_photo(tmp_path / "in" / "c.jpg")
    Image.new("RGB", (2000, 64)).save(tmp_path / "in" / "a.png")
    Image.new("1", (14_000, 14_000)).save(tmp_path / "in" / "b.png")
    status, output = predict("source=in", "tile=64", "batch_size=2")
    assert status == 2
    assert "Cannot search in/a.png: tiles of 64 px" in output
    assert "2 of 3 inputs could not be read: in/a.png, in/b.png" in output
    assert [line["source"] for line in lines(tmp_path / "out")] == ["in/c.jpg"]


def test_files_and_pages_that_are_left_out_are_named(predict, tmp_path):
    write_photo(tmp_path / "in" / "a.tif", save_all=True, append_images=[Image.new("RGB", (80, 60))] * 2)
    write_photo(tmp_path / "in" / ".cache" / "b.jpg")
    (tmp_path / "in" / "c.raw").touch()
    status, output = predict("source=in")
    assert status == 0
    assert "Left out 2 files, hidden or not named as an image or video: in/.cache, in/c.raw" in output
    assert "in/a.tif has 3 pages" in output


def test_images_that_reach_the_cap_are_counted_and_named(predict, photos):
    output = predict("source=photos", "model.max_detections=2", "draw=false").output
    assert output.count("reaches the model's cap of 2 detections") == 1
    assert "6 images or frames reached the cap of detections, in photos/" in output
    assert "cap" not in predict("source=photos/a_x.jpg", "model.max_detections=2", "threshold=1").output


def test_the_progress_counts_the_frames_of_all_videos_from_the_start(predict, tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", range(-4, 4))  # an edit list hides the first four
    write_photo(tmp_path / "b.jpg")
    write_video(tmp_path / "c.mkv", range(6))
    write_video(tmp_path / "d.ts", range(4))
    totals = []
    monkeypatch.setattr(
        terminal.Bar, "advance", lambda bar: (totals.append(bar.total), setattr(bar, "done", len(totals)))
    )
    assert predict("source=.", "every_n_frames=2", "draw=false").status == 0
    assert totals == [8] * 8


def test_a_camera_runs_until_ctrl_c_and_leaves_a_playable_video(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "camera_device", lambda index: ("testsrc=size=80x60:rate=50,realtime", "lavfi"))
    detect, calls = Detector.predict_batch, iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return detect(*arguments)

    monkeypatch.setattr(Detector, "predict_batch", interrupted)
    assert predict("source=0").status == 130
    written = lines(tmp_path / "out")
    assert [line["source"] for line in written] == ["0"] * 3
    assert written[0]["frame"] < written[1]["frame"] < written[2]["frame"]
    with av.open(str(tmp_path / "out" / "drawn" / "camera0.mp4")) as container:
        assert len(list(container.decode(video=0))) == 3


def test_a_missing_camera_is_named(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "camera_device", lambda index: (str(tmp_path / "video3"), "v4l2"))
    status, output = predict("source=3")
    assert status == 2
    assert "Cannot read camera 3" in output


def test_a_missing_extra_gives_the_install_command(predict, tmp_path, monkeypatch):
    write_clip(tmp_path / "clip.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    status, output = predict("source=clip.mp4")
    assert status == 2
    assert f"{sys.executable} -m pip install 'av>=" in output
