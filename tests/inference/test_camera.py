"""A camera that behaves as FFmpeg's AVFoundation driver does, with the frames of its test source."""

import errno
import itertools
from fractions import Fraction

import av
import pytest

from frcnn.inference import live, video


class Impatient:
    """Has no frame ready at any second request, nor at any after the last."""

    def __init__(self, container, frames):
        self._container = container
        self._packets = itertools.islice(container.demux(video=0), frames)

    def __getattr__(self, name):
        return getattr(self._container, name)

    def demux(self, stream):
        yield from itertools.islice(self._packets, 1)
        raise av.BlockingIOError(errno.EAGAIN, "Resource temporarily unavailable")


@pytest.fixture
def camera(monkeypatch):
    def plug_in(*, rate, frames=10):
        def open_camera(device, *, format, options=None, real_open=av.open):
            assert (device, format) == ("0", "avfoundation")
            if abs(Fraction((options or {}).get("framerate", "30000/1001")) - rate) >= 0.01:
                raise av.error.OSError(errno.EIO, "Input/output error")
            return Impatient(real_open("testsrc=size=80x60:rate=1000000", format="lavfi"), frames)

        monkeypatch.setattr(av, "open", open_camera)
        monkeypatch.setattr(live, "camera_device", lambda index: (str(index), "avfoundation"))

    return plug_in


@pytest.mark.parametrize("rate", [30, 29.97, 25, 15])
def test_a_rate_is_found_and_frames_are_waited_for(camera, rate):
    camera(rate=rate)
    reader = live.CameraReader(0)
    assert float(reader.rate) == pytest.approx(rate, abs=0.01)
    assert [frame.number for frame in itertools.islice(reader.frames(), 4)] == [0, 1, 2, 3]


def test_a_camera_that_cannot_be_opened_points_to_the_permission(camera):
    camera(rate=0)
    with pytest.raises(video.VideoError, match=r"Cannot read camera 0: .*Privacy & Security"):
        live.CameraReader(0)


def test_a_camera_that_falls_silent_is_not_waited_for_forever(camera, monkeypatch):
    camera(rate=30, frames=2)
    monkeypatch.setattr(live, "_SECONDS_WITHOUT_FRAME", 0.05)
    with pytest.raises(video.VideoError, match="camera 0: it has sent no frame"):
        list(live.CameraReader(0).frames())
