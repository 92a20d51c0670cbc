import itertools

import pytest
import torch

from frcnn.datasets.demo import write_shapes
from tests.training.harness import SMALL_BACKBONE, Run


@pytest.fixture(scope="session")
def seven_images(tmp_path_factory):
    """No batch size above 1 divides either split."""
    folder = tmp_path_factory.mktemp("seven")
    write_shapes(folder, counts={"train": 7, "val": 5})
    return folder


@pytest.fixture
def one_thread(monkeypatch):
    """As in the processes that the tests start, so that results can be compared bit for bit."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def new_run(seven_images, tmp_path, monkeypatch):
    """Makes runs of 2 epochs with 4 batches each."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def new_run(*settings, data=seven_images):
        has_model = any(setting.startswith(("model=", "model.backbone", "weights=")) for setting in settings)
        return Run(tmp_path / f"run{next(numbers)}", data, *[SMALL_BACKBONE] * (not has_model), *settings)

    return new_run


@pytest.fixture(scope="session")
def unbroken_outcome(seven_images, tmp_path_factory):
    """That of `new_run("ema.decay=0.9")`."""
    run = Run(tmp_path_factory.mktemp("unbroken") / "run", seven_images, SMALL_BACKBONE, "ema.decay=0.9")
    run.start()
    return run.outcome()


@pytest.fixture
def tiny(seven_images, tmp_path, monkeypatch):
    """Settings for `frcnn.train`: 2 epochs of 4 batches, without the report and the pictures, which take longer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("frcnn.reporting.report.write_report", lambda *_, **__: None)
    monkeypatch.setattr("frcnn.training.callbacks.tracking._PICTURES", 0)
    return {"experiment": "smoke", "trainer.accelerator": "cpu", "data.root": seven_images, "data.num_workers": 0}
