import asyncio
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import requests
import uvicorn

from frcnn.runs.checkpoint import outline_state
from frcnn.serving import server
from tests.released.conftest import FILES

BEST, PICTURE = FILES / "finished/checkpoints/best.ckpt", FILES / "data/val/val_0001.jpg"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FRCNN_TOKEN", raising=False)
    monkeypatch.delenv("LABEL_STUDIO_API_KEY", raising=False)


@pytest.fixture
def while_serving(frcnn_cli, monkeypatch):
    """Runs `frcnn serve KEYS` for as long as `ask(url)` takes. Returns its answer, and the command's output."""

    def run(ask, *keys):
        answers = []

        async def main_loop(self):
            url = f"http://127.0.0.1:{self.servers[0].sockets[0].getsockname()[1]}"
            answers.append(await asyncio.to_thread(ask, url))

        monkeypatch.setattr(uvicorn.Server, "main_loop", main_loop)
        status, output = frcnn_cli("serve", "port=0", *keys)
        assert status == 0, output
        return answers[0], output

    return run


@pytest.mark.parametrize("model", [BEST, FILES / "model.onnx"], ids=["checkpoint", "onnx"])
def test_the_answer_is_the_line_that_predict_writes(model, while_serving, frcnn_cli, tmp_path):
    if model.suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    queries = ["threshold=0", "threshold=0&tile=48"]

    def ask(url):
        files = {"image": (str(PICTURE), PICTURE.read_bytes())}
        return [requests.post(f"{url}/detect?{query}", files=files).text for query in queries]

    answers, _ = while_serving(ask, f"ckpt_path={model}")
    for query, answer in zip(queries, answers, strict=True):
        frcnn_cli("predict", f"ckpt_path={model}", f"source={PICTURE}", "out=out", "draw=false", *query.split("&"))
        assert json.loads(answer)["detections"]
        assert answer + "\n" == (tmp_path / "out/predictions.jsonl").read_text()


def test_the_model_is_described_to_those_with_the_token_which_is_not_printed(while_serving):
    def ask(url):
        return [requests.get(f"{url}/model", auth=("", password)) for password in ("other", "my-own-token")]

    (refused, described), output = while_serving(ask, f"ckpt_path={BEST}", "token=my-own-token")
    state = outline_state(BEST)
    assert refused.status_code == 401
    assert described.json()["classes"] == state.classes
    assert described.json()["validation"]["AR100"] == state.best["AR100"]
    assert "Serving at http://127.0.0.1:" in output
    assert "my-own-token" not in output


@pytest.mark.parametrize(("host", "is_needed"), [("127.0.0.1", False), ("::1", False), ("0.0.0.0", True), ("::", True)])
def test_any_other_host_gets_a_token_that_is_printed(host, is_needed):
    listener = SimpleNamespace(getsockname=lambda: (host, 8000))
    token = server.access_token(None, listener)
    assert bool(token.value) == is_needed
    assert (f":8000/#token={token.value}" in server.greeting(listener, token)) == is_needed


def test_a_port_in_use_is_explained(frcnn_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, output = frcnn_cli("serve", f"ckpt_path={BEST}", f"port={taken.getsockname()[1]}")
    assert status == 2
    assert "port=0 takes a free one" in output


@pytest.mark.parametrize(
    ("key", "remedy"),
    [
        ("label_studio_url=localhost:8080", "label_studio_url=http://localhost:8080"),
        ("label_studio_url=http://localhost:8080", "LABEL_STUDIO_API_KEY"),
        ("token=grün", "ASCII"),
        ("classes=[unicorn]", "which the model lacks"),
    ],
)
def test_a_wrong_key_is_explained_before_serving(frcnn_cli, key, remedy):
    status, output = frcnn_cli("serve", f"ckpt_path={BEST}", "port=0", key)
    assert status == 2
    assert remedy in output


@pytest.mark.parametrize("module", ["fastapi", "python_multipart", "uvicorn"])
def test_a_missing_extra_is_explained(frcnn_cli, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    status, output = frcnn_cli("serve", f"ckpt_path={BEST}", "port=0")
    assert status == 2
    assert "frcnn[serve]" in output


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_finishes_what_was_accepted(number):
    command = [sys.executable, "-m", "frcnn", "serve", f"ckpt_path={BEST}", "port=0"]
    with ExitStack() as stack:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        host = next(found[1] for line in process.stdout if (found := re.match(r"Serving at http://(\S+)", line)))
        connections = [stack.enter_context(closing(http.client.HTTPConnection(host))) for _ in range(12)]
        for connection in connections:
            connection.request("POST", "/detect?tile=48", PICTURE.read_bytes())
        requests.get(f"http://{host}/health")
        process.send_signal(number)
        assert [connection.getresponse().status for connection in connections] == [200] * 12
        assert process.wait(60) == 128 + number
        output = process.stdout.read()
    assert "Finishing" in output
    assert "Traceback" not in output
