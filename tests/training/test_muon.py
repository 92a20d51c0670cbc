import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from frcnn.training.muon import Muon, orthogonalise


def orthogonalised(*matrices):
    copies = [matrix.clone() for matrix in matrices]
    orthogonalise(copies)
    return copies


@pytest.fixture
def fast_products():
    """As a user asks for TF32."""
    backends = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    before = [backend.fp32_precision for backend in backends]
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
    for backend, precision in zip(backends, before, strict=True):
        backend.fp32_precision = precision


class TF32(TorchDispatchMode):
    """Rounds the factors of each product to ten binary places."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            args = (
                *args[:-2],
                *(((each.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for each in args[-2:]),
            )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("shape", [(8, 40), (40, 8), (16, 16), (1, 9)])
@pytest.mark.parametrize("rank", [1, 16])
def test_the_gram_form_gives_the_plain_iteration(shape, rank):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    x = matrix.double() / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    torch.testing.assert_close(orthogonalised(matrix)[0], x.float(), atol=5e-3, rtol=0)


def test_a_gradient_of_zeros_moves_nothing():
    assert not orthogonalised(torch.zeros(4, 6))[0].any()


def test_a_stack_gives_each_matrix_and_filter_its_own_result(request):
    torch.manual_seed(0)
    shapes = [(8, 40), (40, 8), (1, 9), (4, 3000), (6, 5, 3, 3), (30, 2, 3, 3), (7, 9, 1, 1)]
    updates = [torch.zeros(4, 6), *(torch.randn(shape, dtype=torch.float64).float() for shape in shapes)]
    updates[-2] = updates[-2].contiguous(memory_format=torch.channels_last)
    expected = orthogonalised(*updates)
    request.getfixturevalue("fast_products")
    torch.testing.assert_close(orthogonalised(*updates), expected, atol=5e-3, rtol=0)


def test_rounded_products_leave_the_update_its_size(request, monkeypatch):
    """Like real momentum, the matrix has a few strong directions and many weak ones."""
    torch.manual_seed(0)
    matrix = torch.randn(96, 2) @ torch.randn(2, 300) + 0.05 * torch.randn(96, 300)
    monkeypatch.setattr("frcnn.training.muon.suits_tuned_kernels", lambda _: False)
    with TF32():
        (unaware,) = orthogonalised(matrix)
        request.getfixturevalue("fast_products")
        (aware,) = orthogonalised(matrix)
    assert torch.linalg.matrix_norm(unaware, 2) > 2
    assert torch.linalg.matrix_norm(aware, 2) < 1.25
    assert torch.get_float32_matmul_precision() == "high"


def test_it_steps_as_torchs_muon_and_adamw_do():
    torch.manual_seed(0)
    ours = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    start = copy.deepcopy(ours)
    weight, bias = (nn.Parameter(each.detach().clone()) for each in (ours.weight.flatten(1), ours.bias))
    groups = [{"params": [ours.weight], "muon": True}, {"params": [ours.bias], "muon": False}]
    optimizers = [
        Muon(groups, lr=0.01, momentum=0.95, fused=True),
        torch.optim.Muon([weight], lr=0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([bias], lr=0.01),
    ]
    for _ in range(3):
        ours.weight.grad, ours.bias.grad = torch.randn_like(ours.weight), torch.randn_like(bias)
        weight.grad, bias.grad = ours.weight.grad.flatten(1).clone(), ours.bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.bias, bias)
    moved = (weight - start.weight.flatten(1)).norm()
    assert (ours.weight.flatten(1) - weight).norm() < 0.03 * moved  # torch's is in bfloat16
