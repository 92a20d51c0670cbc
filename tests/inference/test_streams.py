import itertools
import threading
import time

import av
import pytest

from frcnn import Detector, UserError
from frcnn.addresses import Address
from frcnn.inference import live, video
from frcnn.inference.outputs import write_behind
from frcnn.inference.streaming import read_ahead
from tests.commands.test_predict import contents, lines, write_clip, write_photo
from tests.inference.servers import PASSWORD, Camera
from tests.inference.videos import write_video


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(live, "_FIRST_PAUSE", 0.01)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def checkpoint(trained_run):
    return trained_run / "checkpoints" / "best.ckpt"


@pytest.fixture(scope="module")
def detector(checkpoint):
    return Detector.load(checkpoint)


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_lost_stream_is_retried_with_a_limit_and_leaves_whole_files_without_its_password(
    frcnn_cli, checkpoint, tmp_path, scheme
):
    with Camera([30, 30]) as camera:
        source = f"source={camera.address(scheme, 'live?pwd=s3cr2&channel=1')}"
        status, output = frcnn_cli("predict", f"ckpt_path={checkpoint}", source, "retries=2", "labels=coco", "out=out")
    assert status == 2, output
    assert "Retry 2 of 2" in output, output
    assert "Gave up" in output, output
    written = lines(tmp_path / "out")
    assert written[-1]["frame"] > 50
    assert written[0]["source"].startswith(f"{scheme}://admin:***@127.0.0.1:")
    for key in ("frame", "time"):
        assert [line[key] for line in written] == sorted({line[key] for line in written})
    (drawn,) = (tmp_path / "out" / "drawn").iterdir()
    with av.open(str(drawn)) as container:
        assert len(list(container.decode(video=0))) == len(written)
    everything = output.encode() + b"".join(bytes(file) + content for file, content in contents(tmp_path).items())
    assert b"s3cr" not in everything
    assert b"e@t" not in everything


def test_a_slow_reader_of_a_live_stream_gets_the_newest_frame(detector):
    with Camera([120]) as camera:
        frames = detector.stream(camera.address("http"), retries=0)
        first = next(frames)
        while any(thread.name.endswith("(_read)") for thread in threading.enumerate()):
            time.sleep(0.01)
        assert first.frame < 119
        assert next(frames).frame == 119
        with pytest.raises(UserError, match="could not be read"):
            next(frames)


def test_leaving_a_live_stream_closes_it(detector):
    with Camera() as camera:
        for _ in detector.stream(camera.address("rtsp")):
            break
        assert not any(thread.name.endswith("(_read)") for thread in threading.enumerate())


def test_a_silent_server_is_given_up(detector, monkeypatch, capsys):
    monkeypatch.setattr(video, "_TIMEOUT", 0.5)
    with Camera([30]) as camera, pytest.raises(UserError):
        camera.hangs = True
        list(detector.stream(camera.address("http"), retries=0))
    assert "has not answered for 0.5 s" in capsys.readouterr().out


def test_a_file_on_a_server_is_read_frame_by_frame_and_one_cut_short_is_named(detector, tmp_path):
    write_clip(tmp_path / "a.mkv", frames=12)
    write_photo(tmp_path / "a.jpg")
    clip, photo = (tmp_path / "a.mkv").read_bytes(), (tmp_path / "a.jpg").read_bytes()
    with Camera(files={"a.mkv": clip, "a.jpg": photo, "cut.mkv": (clip, len(clip) // 2)}) as camera:
        found = detector.stream([camera.address("http", name) for name in ("a.mkv", "a.jpg")])
        assert [each.frame for each in found] == [*range(12), 0]
        with pytest.raises(UserError, match=r"cut\.mkv"):
            list(detector.stream(camera.address("http", "cut.mkv"), retries=0))


def test_addresses_that_differ_only_in_their_secrets_are_tracked_apart(detector, tmp_path):
    write_clip(tmp_path / "a.mkv", frames=2)
    files = dict.fromkeys(["a.mkv?door=s3cr1", "a.mkv?door=s3cr2"], (tmp_path / "a.mkv").read_bytes())
    with Camera(files=files) as camera:
        found = list(detector.stream([camera.address("http", name) for name in files], threshold=0, track=True))
    assert [each.source.partition("?")[2] for each in found] == ["door=***"] * 2 + ["door=*** (2)"] * 2
    assert max(found[1].ids) < min(found[2].ids)


class Broadcast(dict):
    """The files of a live HLS stream of three segments. Each reading of its playlist shows one more."""

    def __init__(self, folder):
        for number in range(3):
            write_video(folder / "part.ts", range(10 * number, 10 * number + 10), rate=50)
            self[f"{number}.ts"] = (folder / "part.ts").read_bytes()
        self._readings = itertools.count(1)

    def get(self, name):
        if name != "live.m3u8":
            return super().get(name)
        count = next(self._readings)
        segments = "".join(f"#EXTINF:0.2,\n{number}.ts\n" for number in range(min(count, 3)))
        start = "#EXTM3U\n#EXT-X-VERSION:3\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n"
        return (start + segments + "#EXT-X-ENDLIST\n" * (count >= 3)).encode()


def test_hls_loses_no_frame_to_a_reader_that_keeps_up_and_ends_with_its_broadcast(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(live, "_WARM_UP", 20)  # for a busy machine
    with Camera(files=Broadcast(tmp_path)) as camera:
        connection, frames = video.VideoReader(Address(camera.address("http", "live.m3u8"))), []
        assert connection.is_live
        for frame in live.LiveReader(connection, every=1, retries=0).frames():
            frames.append(frame)
            time.sleep(0.005)
    assert [frame.number for frame in frames] == list(range(30))
    assert [frame.seconds for frame in frames] == pytest.approx([number / 50 for number in range(30)])
    assert not capsys.readouterr().out


def test_hls_does_not_wait_for_a_slow_reader_and_counts_what_it_drops(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(live, "_WARM_UP", 0)
    with Camera(files=Broadcast(tmp_path)) as camera:
        connection = video.VideoReader(Address(camera.address("http", "live.m3u8")))
        frames = live.LiveReader(connection, every=1, retries=0).frames()
        next(frames)
        while any(thread.name.endswith("(_read)") for thread in threading.enumerate()):
            time.sleep(0.01)
        assert [frame.number for frame in frames] == [29]
    assert "Dropped 28 of 30 frames" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("password", "more", "status", "expected"),
    [
        ("s3cr-wrong", [], 2, "401"),
        ("s3cr#/et", [], 2, "%23"),
        (PASSWORD, ["--cfg", "job"], 0, "admin:***@"),
        (PASSWORD, ["-m", "threshold=0.1,0.2", "retries=0"], 2, "Job 1"),
        (PASSWORD, ["{address}"], 2, "KEY=VALUE"),
        (PASSWORD, ["threshold={address}"], 2, "not valid"),
    ],
)
def test_no_refusal_shows_the_password(frcnn_cli, checkpoint, password, more, status, expected):
    with Camera(lengths=(10, 10)) as camera:
        address = camera.address("rtsp", password=password)
        more = [word.format(address=address) for word in more]
        outcome = frcnn_cli("predict", f"ckpt_path={checkpoint}", f"source={address}", *more)
    assert outcome.status == status, outcome.output
    assert expected in outcome.output, outcome.output
    assert "s3cr" not in outcome.output, outcome.output


def test_reading_and_writing_overlap_the_main_thread_but_stay_near_it():
    read, written, wrote_one = [], [], threading.Event()

    def reading():
        for number in range(1, 50):
            read.append(number)
            yield number

    def detecting():
        for number in read_ahead(reading(), depth=2):
            assert len(read) <= number + 2
            assert len(written) >= number - 4
            assert number < 2 or wrote_one.wait(10)
            yield number

    def write(numbers):
        for number in numbers:
            written.append(number)
            wrote_one.set()

    write_behind(write, detecting(), depth=2)
    assert written == read == list(range(1, 50))


def test_a_failed_write_stops_an_endless_source():
    def write(items):
        next(items)
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        write_behind(write, iter(lambda: 1, 0), depth=2)
