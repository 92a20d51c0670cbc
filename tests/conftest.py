import contextlib
import gc
import importlib.metadata
import importlib.util
import io
import os
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from frcnn import cli

pytest_plugins = ["tests.tools"]

REPOSITORY = Path(__file__).parents[1]


class Outcome(NamedTuple):
    status: int
    output: str  # stdout and stderr together


def run_frcnn(*arguments):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            status = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, output.getvalue())


def pytest_collection_finish():
    """Each run collects garbage, which is quick once the libraries' objects are left out."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_machine(tmp_path_factory):
    """No test reaches the network or the user's cache."""
    from matplotlib import get_cachedir

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPLCONFIGDIR", get_cachedir())  # or every new process scans the fonts again
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def skipped_without_onnxruntime():
    """The newest Python gets its wheels late. Until then, a test is skipped at the point where it needs them."""

    def import_module(name):
        return pytest.importorskip(name) if name == "onnxruntime" else importlib.import_module(name)

    with pytest.MonkeyPatch.context() as patch:
        if importlib.util.find_spec("onnxruntime") is None:
            patch.setattr(
                "frcnn.errors.importlib", SimpleNamespace(import_module=import_module, metadata=importlib.metadata)
            )
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of public datasets that FRCNN_TEST_DATA names, or shared/data beside the repository."""
    folder = Path(os.environ.get("FRCNN_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public datasets: set FRCNN_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A tiny COCO dataset, shared by all tests: copy it before changing it."""
    from frcnn.datasets.demo import write_shapes

    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, counts={"train": 8, "val": 4})
    return folder


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """Overrides that give experiment=smoke the default's design, on a transformer of 0.3 million random weights."""
    import timm
    import torch

    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("vit") / "tiny.pth"
    torch.save(timm.create_model("test_vit").state_dict(), file)
    return (
        "model=dinov2_lite",
        "optim=muon",
        "model.vit.name=test_vit",
        f"model.vit.file={file}",
        "model.vit.width=16",
        "model.vit.cell=16",
    )


@pytest.fixture
def no_charts(monkeypatch):
    """Rendering a report's charts takes most of a small `eval`."""
    monkeypatch.setattr("frcnn.reporting.pages.chart_uri", lambda axes: "")


@pytest.fixture
def frcnn_cli(tmp_path, monkeypatch):
    """Runs `frcnn ARGUMENTS...` in this process, with tmp_path as the working directory."""
    monkeypatch.chdir(tmp_path)
    return run_frcnn


@pytest.fixture(scope="session")
def trained_run(shapes, tmp_path_factory):
    """The folder of a finished `experiment=smoke` run on `shapes`, shared by all tests: copy it before changing it."""
    folder = tmp_path_factory.mktemp("runs") / "smoke"
    status, output = run_frcnn(
        "train", "experiment=smoke", "trainer.accelerator=cpu", f"data.root={shapes}", f"run_dir={folder}"
    )
    assert status == 0, output
    return folder
