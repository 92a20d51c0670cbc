"""Real servers on the loopback address, and a model whose answers are known."""

import io
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import uvicorn
from PIL import ExifTags, Image

from frcnn.config.composing import compose_job
from frcnn.inference.detector import Detector
from frcnn.inference.model_card import ModelCard
from frcnn.model.structures import Detections
from frcnn.serving.app import create_app
from frcnn.serving.model import ServedModel
from frcnn.serving.server import listen
from frcnn.serving.studio_client import StudioClient

ODD = '<b>&"'
CARD = ModelCard(("red", ODD, "blue"), (1, 2, 3), 0.5, 100, 0.01, 0.5, validation={"AP": 0.5, "AP50": 0.75})
BOXES = {"red": [32, 48, 112, 96], ODD: [128, 160, 208, 288], "blue": [16, 208, 80, 272]}
WIDTH, HEIGHT = 240, 320


class ColourFinder:
    """Finds what is pure red (at 0.9), green (0.6) and blue (0.3). It works only while `gate` is set."""

    def __init__(self):
        self.gate, self.batches = threading.Event(), []
        self.gate.set()

    def __call__(self, image):
        return self.batch([image])[0]

    def batch(self, images):
        self.batches.append(len(images))
        assert self.gate.wait(60)
        return [self.find(image) for image in images]

    def find(self, image):
        masks = (image > 160) & (image.sum(0) < 400)
        labels = masks.flatten(1).any(1).nonzero()[:, 0]
        points = [masks[label].nonzero().flip(1) for label in labels]
        boxes = torch.tensor([[*each.amin(0), *each.amax(0) + 1] for each in points]).reshape(-1, 4).float()
        return Detections(boxes, torch.tensor([0.9, 0.6, 0.3])[labels], labels, torch.zeros(len(labels), 0))


def picture(kind="PNG", *, rotated=False):
    """A file with BOXES in it. A `rotated` one is stored on its side, as a phone does."""
    image, exif = Image.new("RGB", (WIDTH, HEIGHT), "#dddddd"), Image.Exif()
    for colour, box in zip(("#ff0000", "#00ff00", "#0000ff"), BOXES.values(), strict=True):
        image.paste(colour, box)
    if rotated:
        image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
    return encoded(image, kind, exif=exif, quality=98, subsampling=0)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(network=None, **keys):
    """The address of a server of `network`, with these keys of `frcnn serve`."""
    settings = compose_job("serve", None).settings.updated(keys)
    studio = settings.label_studio_url and StudioClient(settings.label_studio_url)
    detector = Detector(network or ColourFinder(), CARD)
    with listen("127.0.0.1", 0) as listener, ServedModel(detector, Path(__file__), settings) as model:
        app = create_app(model, token=settings.token, studio=studio)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def recording_server(answers):
    """Has `url`, and the `requests` that it got as (path, Authorization). `answers` has bytes, or a place to go."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append((self.path, self.headers["Authorization"]))
            answer = answers.get(self.path)
            self.send_response({bytes: 200, str: 302}.get(type(answer), 404))
            if isinstance(answer, str):
                self.send_header("Location", answer)
            self.end_headers()
            if isinstance(answer, bytes):
                self.wfile.write(answer)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
