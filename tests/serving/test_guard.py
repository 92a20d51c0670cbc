import http.client
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import pytest
import requests

from frcnn.serving import limits
from tests.serving.harness import ColourFinder, picture, serving, wait_until


def started_upload(url, length, content=b""):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/detect", content, {"Content-Length": str(length)})
    return closing(connection)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),  # through a tunnel
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "127.0.0.1.other.test", "Origin": "http://127.0.0.1.other.test"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_only_this_machine_and_its_own_page_may_ask(url, headers, status):
    assert requests.post(f"{url}/detect", picture(), headers=headers).status_code == status


def test_a_token_guards_all_but_the_empty_page():
    with serving(token="s3:cret") as url:

        def status(path, **options):
            return requests.get(url + path, **options).status_code

        assert {status(path) for path in ("/health", "/model", "/openapi.json")} == {401}
        assert {requests.post(url + path).status_code for path in ("/detect", "/setup", "/predict")} == {401}
        for wrong in ("Bearer s3", "Bearer é", "Bearer", "Basic é", "Basic czM6Y3JldA=="):
            assert status("/model", headers={"Authorization": wrong}) == 401
        assert status("/model", headers={"Authorization": "Bearer s3:cret", "Host": "lab.test"}) == 200
        assert status("/model", auth=("anyone", "s3:cret")) == 200
        assert status("/model", auth=("anyone", "s3:cret"), headers={"Origin": "http://other.test"}) == 403
        assert {status("/"), status("/page.js")} == {200}


def test_too_many_bytes_are_refused_before_they_are_sent(url):
    with started_upload(url, limits.MAX_BYTES + 1) as connection:
        response = connection.getresponse()
        assert response.status == 413
        assert b"50,000,000 bytes" in response.read()


def test_a_client_that_reads_only_after_sending_gets_the_refusal(url, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(urllib.request.HTTPError, match="413"):
        urllib.request.urlopen(f"{url}/detect", bytes(20_000_000))


@pytest.mark.parametrize(
    ("path", "content_type"),
    [("detect", "image/png"), ("detect", "multipart/form-data; boundary=x"), ("predict", "application/json")],
)
def test_a_body_of_unstated_length_has_the_same_limit(url, monkeypatch, path, content_type):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    chunks = iter([b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n', bytes(1000)])
    assert requests.post(f"{url}/{path}", chunks, headers={"Content-Type": content_type}).status_code == 413


def test_a_stalled_upload_gives_up_its_place(url, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SILENCE", 0.05)
    with started_upload(url, 100) as connection:
        assert connection.getresponse().status == 408


def test_a_full_queue_refuses_at_once_and_health_still_answers(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUESTS", 3)
    network = ColourFinder()
    network.gate.clear()
    with serving(network) as url, ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(requests.post, f"{url}/detect", picture()) for _ in range(4)]
        first = next(as_completed(calls, 60)).result()
        wait_until(lambda: network.batches)
        health = requests.get(f"{url}/health", timeout=30)
        network.gate.set()
        assert sorted(call.result().status_code for call in calls) == [200, 200, 200, 503]
        assert requests.post(f"{url}/detect", picture()).ok
    assert (first.status_code, first.headers["Retry-After"]) == (503, "1")
    assert health.json() == {"status": "UP"}


def test_the_model_does_not_run_for_callers_that_have_left():
    network = ColourFinder()
    network.gate.clear()
    with serving(network) as url:
        for _ in range(6):
            with started_upload(url, len(picture()), picture()):
                wait_until(lambda: network.batches)
        requests.get(f"{url}/health")  # by which time the server has seen them leave
        network.gate.set()
        assert requests.post(f"{url}/detect", picture()).ok
    assert sum(network.batches) <= 2 + 1  # two are decoded ahead
