"""Matrix products on the CPU through whichever of PyTorch's two libraries suits the instruction set."""

import torch
from torch import Tensor

from frcnn.ops.rows import transposed

_INSTRUCTION_SET = torch.backends.cpu.get_cpu_capability()
# `torch.mm` goes to MKL, which leaves AVX-512 unused on AMD processors; oneDNN is twice as fast there. No public
# function reaches oneDNN's float32 product without copying, so this is the operator that `torch.compile` emits.
ONEDNN = _INSTRUCTION_SET == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def suits_tuned_kernels(tensor: Tensor) -> bool:
    """Full precision on x86 is where the tuned products were measured; all else keeps the stock operators."""
    return (
        _INSTRUCTION_SET in ("AVX2", "AVX512")
        and tensor.device.type == "cpu"
        and tensor.dtype in (torch.float32, torch.float64)
        and tensor.numel() > 0
        and not torch.is_autocast_enabled("cpu")
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias + residual`, without a gradient."""
    if ONEDNN and left.dtype == torch.float32:
        # oneDNN falls back to a very slow reference kernel for a strided `right`.
        right = right if right.T.is_contiguous() else right.contiguous()
        if residual is None:
            return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(left, residual, right, bias, "add")
    result = torch.nn.functional.linear(left, right, bias)
    return result if residual is None else result.add_(residual)


def transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` for two tall matrices, without a gradient."""
    if not ONEDNN:
        return left.T @ right
    # oneDNN needs its left operand in rows, so the narrower matrix is the one to copy.
    if left.shape[1] > right.shape[1]:
        return transposed(transposed_product(right, left)[None])[0]
    return product(transposed(left.contiguous()[None])[0], right.contiguous().T)


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left[:, i] @ right[i].T` for each i, indexed as `left`, which may be overwritten.

    In memory the result is laid out like `left` with oneDNN, and by i otherwise: `bmm` is slower into a strided result.
    """
    if not ONEDNN:
        return torch.bmm(left.transpose(0, 1), right.transpose(1, 2)).transpose(0, 1)
    in_place = right.shape[1] == right.shape[2]  # what was just read is still in the cache
    result = left if in_place else left.new_empty(len(left), *right.shape[:2])
    for index in range(len(right)):
        result[:, index] = product(left[:, index], right[index])
    return result


def add_transposed_products(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total[i] + left[:, i].T @ right[:, i]` for each i, in place. No total counts as zero."""
    if not ONEDNN:
        operands = left.permute(1, 2, 0), right.transpose(0, 1)
        return torch.bmm(*operands) if total is None else total.baddbmm_(*operands)
    total = left.new_zeros(*left.shape[1:], right.shape[2]) if total is None else total
    for index in range(len(total)):
        total[index] += transposed_product(left[:, index], right[:, index])
    return total
