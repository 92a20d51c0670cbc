"""The switch is CUDA's, but it can be set and read without a GPU."""

import pytest
import torch

from frcnn.training import trainer as training
from frcnn.training.callbacks.tf32 import TF32

matmul = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def untouched_switches():
    yield
    matmul.allow_tf32 = False
    matmul.fp32_precision = "none"


def test_it_is_on_in_a_step_and_off_in_validation_and_after_a_failure(new_run, monkeypatch):
    seen, build = [], training.build_callbacks

    def look(*_):
        seen.append(torch.get_float32_matmul_precision())
        if len(seen) == 3:
            raise MemoryError

    monkeypatch.setattr(training, "build_callbacks", lambda *given, **named: [TF32(), *build(*given, **named)])
    new_run("trainer.limit_train_batches=1").start(on_before_backward=look, on_validation_start=look, status=1)
    assert seen == ["high", "highest", "high"]
    assert (matmul.fp32_precision, matmul.allow_tf32) == ("none", False)


@pytest.mark.parametrize("own", ["ieee", "tf32"])
def test_the_users_own_setting_stays(own):
    matmul.fp32_precision, callback = own, TF32()
    callback.on_train_batch_start()
    during = matmul.fp32_precision
    callback.on_train_batch_end()
    assert (during, matmul.fp32_precision) == (own, own)
