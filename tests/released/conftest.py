import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import REPOSITORY

FILES = Path(__file__).parent / "files"


@pytest.fixture
def project(frcnn_cli, tmp_path):
    """The working directory holds a copy of what 81edc1a left: data, a stopped and a finished run, exports."""
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture
def vit_project(frcnn_cli, tmp_path):
    """Likewise of 5123721: the default's design on a tiny transformer, with a held-out validation split."""
    shutil.unpack_archive(FILES.with_name("5123721.tar.xz"), tmp_path, filter="data")
    return tmp_path


@pytest.fixture(scope="session")
def released_environment(tmp_path_factory):
    """For a process that is to run 81edc1a."""
    if not (REPOSITORY / ".git").exists():
        pytest.skip("needs a clone")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["git", "-C", REPOSITORY, "archive", "-o", folder / "old.tar", "81edc1a"], check=True)
    shutil.unpack_archive(folder / "old.tar", folder, filter="data")
    return os.environ | {"PYTHONPATH": str(folder / "src"), "OMP_NUM_THREADS": "1"}
