import base64
import io
import os
import subprocess
import sys
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from PIL import Image

from frcnn.serving import limits
from tests.serving.harness import (
    BOXES,
    HEIGHT,
    ODD,
    WIDTH,
    ColourFinder,
    encoded,
    picture,
    recording_server,
    serving,
    wait_until,
)


def boxes(response):
    assert response.status_code == 200, response.text
    return {each["label"]: each["box"] for each in response.json()["detections"]}


def test_a_form_gets_the_line_of_its_image(url):
    assert requests.post(f"{url}/detect", files={"image": ("猫.png", picture())}).json() == {
        "source": "猫.png",
        "frame": None,
        "time": None,
        "width": WIDTH,
        "height": HEIGHT,
        "detections": [
            {"label": "red", "score": 0.9, "box": BOXES["red"]},
            {"label": ODD, "score": 0.6, "box": BOXES[ODD]},
        ],
    }


@pytest.mark.parametrize("content_type", [None, "image/png", "application/x-www-form-urlencoded"])
def test_the_body_may_be_the_image(url, content_type):
    assert list(boxes(requests.post(f"{url}/detect", picture(), headers={"Content-Type": content_type}))) == [
        "red",
        ODD,
    ]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_boxes_and_preview_of_a_rotated_photo_are_upright(url, kind):
    response = requests.post(f"{url}/detect?preview=true", picture(kind, rotated=True))
    assert boxes(response)["red"] == pytest.approx(BOXES["red"], abs=1)
    preview = Image.open(io.BytesIO(base64.b64decode(response.json()["preview"].partition(",")[2])))
    assert preview.size == (WIDTH, HEIGHT)
    assert preview.getpixel((70, 70)) == pytest.approx((255, 0, 0), abs=10)


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ({"threshold": 0}, ["red", ODD, "blue"]),
        ({"threshold": 0.7}, ["red"]),
        ({"classes": ODD}, [ODD]),
        ({"threshold": 0, "classes": "red,blue"}, ["red", "blue"]),
        ({"threshold": 0, "classes": ["red", "blue"]}, ["red", "blue"]),
    ],
)
def test_the_query_chooses_the_boxes(url, query, names):
    assert list(boxes(requests.post(f"{url}/detect", picture(), params=query))) == names


def test_the_commands_keys_are_defaults_that_a_request_replaces():
    network = ColourFinder()
    with serving(network, threshold={"blue": 0.2}, classes=["red", "blue"], tile=200) as url:
        assert list(boxes(requests.post(f"{url}/detect", picture()))) == ["red", "blue"]
        assert len(network.batches) == 1 + 4
        assert list(boxes(requests.post(f"{url}/detect", picture(), params={"classes": ODD, "tile": 0}))) == [ODD]
        assert len(network.batches) == 1 + 4 + 1
        described = requests.get(f"{url}/model").json()
    assert described["threshold"] == {"red": 0.5, ODD: 0.5, "blue": 0.2}
    assert described["default_classes"] == ["red", "blue"]


@pytest.mark.parametrize(
    ("query", "request_", "cause"),
    [
        ("", {"data": b"some text"}, "not an image"),
        ("", {"data": picture("JPEG")[:1500]}, "truncated"),
        ("", {"data": encoded(Image.new("RGB", (8, 8)), "EPS")}, "EPS files are not read"),
        ("", {}, "no image"),
        ("", {"files": {"file": picture()}}, "the file 'file'"),
        ("", {"files": {"image": (None, "photo.jpg")}}, "image=@photo.jpg"),
        ("", {"files": [("image", picture()), ("image", picture())]}, "Send one file"),
        ("", {"files": {"image": picture()}, "data": {"threshold": 0.1}}, "Options go in the query"),
        ("threshold=50", {"data": picture()}, "less than or equal to 1"),
        ("threshold=nan", {"data": picture()}, "threshold"),
        ("threshold=per_class", {"data": picture()}, "no threshold for each class"),
        ("treshold=0.1", {"data": picture()}, "treshold"),
        ("classes=rad", {"data": picture()}, "Use 'red'"),
        ("tile=5", {"data": picture()}, "32 pixels or more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_its_cause(url, query, request_, cause):
    response = requests.post(f"{url}/detect?{query}", **request_)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


def test_a_path_is_never_read(url, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(picture())
    for request in (
        {"data": str(file)},
        {"files": {"image": (None, str(file))}},
        {"files": {"image": (str(file), b"")}},
    ):
        assert requests.post(f"{url}/detect", **request).status_code == 422


def test_an_upload_is_not_kept(url, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert requests.post(f"{url}/detect", files={"image": encoded(Image.new("RGB", (800, 800)), "BMP")}).ok
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("side", [9_000, 20_000], ids=["our limit", "Pillow's"])
def test_too_many_pixels_are_refused_by_the_header(url, side):
    response = requests.post(f"{url}/detect", f"P5 {side} {side} 255 ".encode())
    assert response.status_code == 413
    assert f"{limits.MAX_PIXELS:,} pixels" in response.json()["detail"]


def test_too_many_tiles_are_refused(url):
    response = requests.post(f"{url}/detect?tile=32", encoded(Image.new("L", (1000, 1000))))
    assert response.status_code == 413
    assert f"limit is {limits.MAX_TILES}" in response.json()["detail"]


def test_a_failure_of_the_model_ends_only_its_request(monkeypatch):
    network = ColourFinder()
    with serving(network) as url:
        with monkeypatch.context() as patch:
            patch.setattr(network, "find", lambda image: 1 / 0)
            failed = requests.post(f"{url}/detect", picture())
        assert failed.status_code == 500
        assert "division by zero" in failed.json()["detail"]
        assert requests.post(f"{url}/detect", picture()).ok


def test_requests_that_share_a_batch_get_their_own_answers(monkeypatch):
    network, queue = ColourFinder(), deque()
    network.gate.clear()
    monkeypatch.setattr("frcnn.serving.model.deque", lambda: queue)

    def ask(width):
        image = Image.open(io.BytesIO(picture())).crop((0, 0, width, HEIGHT))
        return boxes(requests.post(f"{url}/detect?threshold={0 if width == 43 else 0.7}", encoded(image)))

    with serving(network, batch_size=4) as url, ThreadPoolExecutor(8) as pool:
        calls = []
        for width in range(40, 48):
            calls.append(pool.submit(ask, width))
            wait_until(lambda: network.batches and len(queue) == len(calls) - 1)
        network.gate.set()
        answers = [call.result() for call in calls]
    assert [answer["red"][2] for answer in answers] == list(range(40, 48))
    assert [row for row, answer in enumerate(answers) if "blue" in answer] == [3]
    assert network.batches == [1, 2, 1, 1, 3]  # the one with its own threshold splits the first four that waited


@pytest.mark.slow
def test_schemathesis_finds_no_fault(tmp_path):
    """Label Studio is a stand-in, and a body is often a real image or config, so that requests get past the checks."""
    (tmp_path / "hooks.py").write_text(HOOKS)
    with recording_server({"/data/upload/1/a.png": picture()}) as studio, serving(label_studio_url=studio.url) as url:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", "--seed=0", "-n", "100"]
        # Bytes that fit the schema need not be an image.
        command += ["--checks=all", "--exclude-checks=positive_data_acceptance"]
        environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)}
        (tmp_path / "image.png").write_bytes(picture())
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert studio.requests


HOOKS = """
import itertools, pathlib, schemathesis

IMAGE, TURNS = pathlib.Path("image.png").read_bytes(), itertools.cycle([True, False, True])
CONFIG = '''<View><Image name="i" value="$image"/>
<RectangleLabels name="l" toName="i"><Label value="red"/></RectangleLabels></View>'''

@schemathesis.hook
def before_call(context, case, **_):
    if not (case.meta.generation.mode.is_positive and next(TURNS)):
        return
    if case.path == "/detect":
        case.body, case.media_type = IMAGE, "application/octet-stream"
    elif case.path == "/setup":
        case.body |= {"schema": CONFIG}
    elif case.path == "/predict":
        tasks = [*case.body["tasks"], {"data": {"image": "/data/upload/1/a.png"}}]
        case.body |= {"label_config": CONFIG, "tasks": tasks}
"""
