import pytest
import torch

from tests.training.conftest import new_run, seven_images  # noqa: F401 (fixtures)


@pytest.fixture(autouse=True)
def needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
