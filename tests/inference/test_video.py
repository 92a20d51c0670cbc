import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import av
import numpy as np
import pytest

from frcnn.inference.sources import find_sources
from frcnn.inference.video import VideoError, VideoReader
from tests.inference.videos import damage, set_display_matrix, write_video

CONTAINERS = {
    **dict.fromkeys(("mp4", "mov", "mkv", "ts", "m2ts", "flv", "avi", "nut", "h264"), "libx264"),
    **{"webm": "libvpx", "wmv": "wmv2", "mpg": "mpeg2video", "vob": "mpeg2video", "mxf": "mpeg2video"},
    **{"mjpeg": "mjpeg", "ivf": "libvpx"},
}


def read(file):
    with closing(VideoReader(file)) as reader:
        return list(reader.frames())


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS.items())
def test_a_healthy_video_is_found_and_read_whole_without_a_word(tmp_path, capsys, suffix, codec):
    write_video(tmp_path / f"a.{suffix}", range(30), codec=codec)
    (source,) = find_sources([str(tmp_path)])
    assert source.is_video
    assert [frame.seconds for frame in read(source.place)] == pytest.approx(np.arange(30) / 25)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_sound_that_goes_on_is_no_loss(tmp_path, capsys, suffix):
    write_video(tmp_path / f"a.{suffix}", range(10), sound=3)
    assert len(read(tmp_path / f"a.{suffix}")) == 10
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("numbers", "count"),
    [(range(-20, 30), 30), (range(50, 80), 30), ([*range(40), *range(40, 70, 5)], 46), ([0, 1, 5, 7, 20, 21, 24], 7)],
    ids=["trimmed by an edit list", "delayed by an edit list", "two rates", "no rate"],
)
def test_edit_lists_and_varying_rates_are_no_loss(tmp_path, capsys, numbers, count):
    write_video(tmp_path / "a.mp4", numbers)
    assert len(read(tmp_path / "a.mp4")) == count
    assert not capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["mts", "mp4", "mkv", "avi"])
def test_gaps_are_counted_and_named(tmp_path, capsys, suffix):
    write_video(tmp_path / f"a.{suffix}", [*range(20), *range(60, 70), *range(71, 80)], codec="mpeg4")
    assert len(read(tmp_path / f"a.{suffix}")) == 39
    assert "41 frames missing or too damaged to decode (gaps: 40 at 0.80 s, 1 at 2.80 s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "codec", "broken"),
    [("a.mp4", "libx264", [13]), ("a.mkv", "libx264", [29]), ("a.avi", "mjpeg", [0, 7, 8]), ("a.mov", "mjpeg", [0])],
)
def test_damaged_frames_are_counted_and_the_others_read(tmp_path, capsys, name, codec, broken):
    write_video(tmp_path / name, range(30), codec=codec)
    damage(tmp_path / name, broken)
    assert len(read(tmp_path / name)) == 30 - len(broken)
    assert f"has {len(broken)} frame" in capsys.readouterr().out


def test_a_recording_goes_on_after_a_stretch_of_rubbish(tmp_path, capsys):
    write_video(tmp_path / "a.ts", range(40))
    content = (tmp_path / "a.ts").read_bytes()
    middle = len(content) // 188 // 2 * 188
    (tmp_path / "a.ts").write_bytes(content[:middle] + bytes(188 * 2000) + content[middle + 188 * 12 :])
    frames = read(tmp_path / "a.ts")
    assert frames[-1].seconds == pytest.approx(39 / 25)
    assert f"has {40 - len(frames)} frames missing" in capsys.readouterr().out


def test_a_recording_that_starts_between_key_frames_says_what_it_lacks(tmp_path, capsys):
    write_video(tmp_path / "a.ts", range(30))
    (tmp_path / "a.ts").write_bytes((tmp_path / "a.ts").read_bytes()[188 * 4 :])
    assert len(read(tmp_path / "a.ts")) == 20
    assert "has 9 frames missing" in capsys.readouterr().out  # of the very first, no trace is left


def test_time_goes_on_through_joined_recordings(tmp_path):
    write_video(tmp_path / "a.ts", range(10))
    (tmp_path / "a.ts").write_bytes((tmp_path / "a.ts").read_bytes() * 2)
    assert [frame.seconds for frame in read(tmp_path / "a.ts")] == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_a_long_video_that_lacks_only_its_last_seconds_is_an_error(tmp_path, name, options):
    write_video(tmp_path / name, range(100), codec="mjpeg", rate=2, options=options)
    with av.open(str(tmp_path / name)) as container:
        cut = [packet.pos for packet in container.demux()][95]
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:cut])
    with pytest.raises(VideoError, match=r"it ends at 47\.5 s of 50\.0 s, about 5 frames early"):
        read(tmp_path / name)


def test_a_wmv_file_that_was_cut_short_is_named(tmp_path, capsys):
    write_video(tmp_path / "a.wmv", range(200), codec="wmv2")
    content = (tmp_path / "a.wmv").read_bytes()
    (tmp_path / "a.wmv").write_bytes(content[: len(content) // 2])
    assert len(read(tmp_path / "a.wmv")) < 200
    assert "a.wmv may be incomplete" in capsys.readouterr().out


@pytest.mark.parametrize(
    "matrix", [each for x in (1, -1) for y in (1, -1) for each in [(x, 0, 0, y), (0, x, y, 0)]], ids=str
)
def test_each_display_matrix_is_followed(tmp_path, matrix):
    write_video(tmp_path / "a.mp4", range(2))
    set_display_matrix(tmp_path / "a.mp4", matrix)
    turn = np.reshape(matrix, (2, 2))
    size = abs(np.array([64, 48]) @ turn)
    x, y = np.array([8 - 32, 8 - 24]) @ turn + size // 2  # the white square's centre, turned about the frame's
    for frame in read(tmp_path / "a.mp4"):
        assert frame.upright().size == tuple(size)
        assert min(frame.upright().getpixel((x, y))) > 200


def test_a_video_whose_tags_are_not_utf8_is_read(tmp_path):
    write_video(tmp_path / "clip.avi", range(2))
    content = (tmp_path / "clip.avi").read_bytes()
    assert b"Lavf" in content  # the tag that names the muxer
    (tmp_path / "clip.avi").write_bytes(content.replace(b"Lavf", "café".encode("cp1252")))
    assert len(read(tmp_path / "clip.avi")) == 2


def test_a_file_without_a_known_suffix_is_taken_for_what_it_holds(tmp_path):
    write_video(tmp_path / "recording", range(2), format="matroska")
    read(tmp_path / "recording")[0].upright().save(tmp_path / "photo", "PNG")
    sources = find_sources([str(tmp_path / name) for name in ("recording", "photo")])
    assert [source.is_video for source in sources] == [True, False]
    (tmp_path / "notes.txt").write_text("no video\n" * 200)
    with pytest.raises(VideoError, match=r"notes\.txt"):
        read(tmp_path / "notes.txt")


@pytest.mark.skipif(sys.platform != "linux", reason="loader workers are forked only there")
def test_after_a_frame_was_read_another_thread_can_fork_a_worker(tmp_path):
    write_video(tmp_path / "a.mp4", range(1))
    assert read(tmp_path / "a.mp4")[0].upright().size == (64, 48)
    worker = multiprocessing.get_context("fork").Process(target=os._exit, args=(0,))
    with ThreadPoolExecutor() as threads:
        threads.submit(worker.start).result()
    worker.join(20)
    worker.kill()
    assert worker.exitcode == 0
