"""Small videos with the faults and quirks of real ones."""

import struct
from fractions import Fraction

import av
import numpy as np


def write_video(file, numbers, *, codec="libx264", rate=25, pixel_aspect=None, sound=0, **muxing):
    """A frame at each of these multiples of 1 / rate. `sound` is in seconds."""
    with av.open(str(file), "w", **muxing) as container:
        stream = container.add_stream(codec, rate=rate, options={"g": "10", "sc_threshold": "0"})
        stream.width, stream.height = 64, 48
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        audio = container.add_stream("aac", rate=8000, layout="mono") if sound else None
        packets = []
        for number in numbers:
            pixels = np.full((48, 64, 3), number % 50, np.uint8)
            pixels[:16, :16] = 255
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, rate)
            packets += stream.encode(frame)
        container.mux(packets + stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), format="fltp", layout="mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode())


def damage(file, places):
    """Overwrite the packets at these places."""
    content = bytearray(file.read_bytes())
    with av.open(str(file)) as container:
        packets = list(container.demux(video=0))
    for packet in (packets[place] for place in places):
        start = content.index(bytes(packet), packet.pos)
        content[start : start + packet.size] = b"\xff" * packet.size
    file.write_bytes(content)


def set_display_matrix(file, matrix):
    """In an MP4's track header, which older versions of PyAV cannot write."""
    upright, wanted = (
        struct.pack(">9i", *(65536 * each for each in (a, b, 0, c, d, 0, 0, 0, 16384)))
        for a, b, c, d in [(1, 0, 0, 1), matrix]
    )
    before, header, after = file.read_bytes().rpartition(b"tkhd")
    file.write_bytes(before + header + after.replace(upright, wanted, 1))
