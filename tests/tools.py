"""Fixtures for slow tests that need a real labelling tool. The first use of each downloads it."""

import hashlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
import pytest
import requests
from filelock import FileLock

LABEL_STUDIO = "label-studio==1.23.2"
# Both are taken before the tests get a cache of their own.
_TOOLS = platformdirs.user_cache_path("frcnn-test-tools", appauthor=False)
_USERS_ENVIRONMENT = dict(os.environ)
_NO_TELEMETRY = {
    "LABEL_STUDIO_COLLECT_ANALYTICS": "false",
    "LABEL_STUDIO_LATEST_VERSION_CHECK": "false",
    "LABEL_STUDIO_SENTRY_DSN": "",
    "LABEL_STUDIO_FRONTEND_SENTRY_DSN": "",
}
_LONGEST_START = 600  # seconds


@pytest.fixture(scope="session")
def install_tool():
    """`install_tool("name==1.2", ...)` is the folder of programs, `python` among them, of an environment with these."""

    def install(*requirements):
        digest = hashlib.sha256(repr((requirements, sys.version)).encode()).hexdigest()[:8]
        folder = _TOOLS / f"{requirements[0].replace('==', '-')}-{digest}"
        _TOOLS.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / "installed").exists():
                uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
                _run([*uv, "venv", "--clear", "--python", sys.executable, folder], _USERS_ENVIRONMENT)
                _run([*uv, "pip", "install", "--python", folder, *requirements], _USERS_ENVIRONMENT)
                (folder / "installed").touch()
        return folder / ("Scripts" if os.name == "nt" else "bin")

    return install


class LabelStudio(NamedTuple):
    url: str
    token: str
    document_root: Path  # the folder below which it may serve local files
    log: Path

    def call(self, method, path, **options):
        """`call("POST", "/api/projects", json={...})` is a response that has succeeded."""
        headers = {"Authorization": f"Token {self.token}"}
        response = requests.request(method, self.url + path, headers=headers, timeout=300, **options)
        assert response.ok, f"{method} {path}: {response.status_code} {response.text[:2000]}"
        return response


@pytest.fixture(scope="session")
def label_studio(install_tool, tmp_path_factory):
    """A Label Studio without projects, on the loopback address."""
    programs, data = install_tool(LABEL_STUDIO), tmp_path_factory.mktemp("label-studio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    studio = LabelStudio(f"http://127.0.0.1:{port}", secrets.token_hex(20), data.parent, data / "log.txt")
    environment = {
        **os.environ,
        **_NO_TELEMETRY,
        "PYTHONPATH": "",
        "LABEL_STUDIO_BASE_DATA_DIR": str(data),
        "LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED": "true",
        "LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT": str(studio.document_root),
        "LABEL_STUDIO_ML_BLOCK_LOCAL_IP": "false",  # as for anyone whose model runs on the same machine
        "LABEL_STUDIO_SSRF_PROTECTION_ENABLED": "false",  # likewise: connecting a model adds a webhook to its address
    }
    database, empty = data / "label_studio.sqlite3", programs.parent / "empty.sqlite3"
    with FileLock(f"{programs.parent}.lock"):  # making its tables takes most of a first start
        if not empty.exists():
            _run([programs / "label-studio", "version"], environment)
            Path(shutil.copy(database, empty.with_suffix(".partial"))).replace(empty)
    shutil.copy(empty, database)

    command = [programs / "label-studio", "start", "--no-browser", "--internal-host=127.0.0.1", f"--port={port}"]
    command += ["--username=tests@example.com", f"--password={secrets.token_hex()}"]
    command += [f"--user-token={studio.token}", "--enable-legacy-api-token"]
    with (
        studio.log.open("wb") as log,
        subprocess.Popen(command, env=environment, cwd=data, stdout=log, stderr=log) as server,
    ):
        try:
            _wait_for(studio, server)
            yield studio
        finally:
            server.kill()


def _wait_for(studio, server):
    deadline = time.monotonic() + _LONGEST_START
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            studio.call("GET", "/health")
            return
        time.sleep(0.5)
    pytest.fail(f"Label Studio did not start:\n{studio.log.read_text(errors='replace')}")


def _run(command, environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
