import pytest

from frcnn.serving.model import warn_once
from tests.serving.harness import serving


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", "studio-token")
    monkeypatch.delenv("FRCNN_TOKEN", raising=False)
    warn_once.cache_clear()


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url
