"""Watching PyTorch's operations for those at which a GPU would keep the host waiting, and a GPU of fake tensors."""

import copy
from collections import Counter, defaultdict
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes, self.waits = [], []  # of each operation that is no view; the names of those that wait

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if _waits(func, args, kwargs or {}, result):
            self.waits.append(str(func))
        if (
            func.namespace in ("aten", "torchvision", "mkldnn")
            and not func.is_view
            and func is not aten._unsafe_view.default
        ):
            self.shapes.append((str(func), *(each.shape for each in tree_leaves(result) if isinstance(each, Tensor))))
        return result


class _Reads(TorchFunctionMode):
    """On a CPU these reach no operator."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (Tensor.tolist, Tensor.numpy):
            self._waits.append(func.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def watched():
    with Operations() as operations, _Reads(operations.waits):
        yield operations


def _waits(func, args, kwargs, result):
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if func is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if func in (aten._to_copy.default, aten.copy_.default):
        source, blocks = (
            (args[1], not any(args[2:])) if func is aten.copy_.default else (args[0], not kwargs.get("non_blocking"))
        )
        return source.device != result.device and blocks
    by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(by_values & set(func.tags)) or str(func).startswith("torchvision.nms")


class FusedUpdatesSkipped(TorchDispatchMode):
    """PyTorch cannot fake these kernels with a tensor as the rate. They work in place, and return nothing."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (aten._fused_adamw_.tensor_lr, aten._fused_sgd_.tensor_lr):
            assert {each.device.type for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)} == {"cuda"}
            return None
        return func(*args, **(kwargs or {}))


def on_fake_gpu(module, **shared):
    """A copy whose weights are on CUDA, within a FakeTensorMode."""
    copies = {id(each): each for each in shared.values()}
    for tensor in (*module.parameters(), *module.buffers()):
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")
        copies[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
    return copy.deepcopy(module, copies)


@torch.no_grad()
def backward_without_a_driver(loss):
    """`loss.backward()`, node by node: PyTorch's own engine asks the driver for streams, even for fake tensors."""
    users, unseen = Counter(), [loss.grad_fn]
    while unseen:
        for node, _ in unseen.pop().next_functions:
            users[node] += 1
            if node is not None and users[node] == 1:
                unseen.append(node)
    grads, ready = defaultdict(dict, {loss.grad_fn: {0: torch.ones_like(loss)}}), [loss.grad_fn]
    while ready:
        node = ready.pop()
        given = grads.pop(node)
        if hasattr(node, "variable"):
            node.variable.grad = given[0]
            continue
        results = getattr(node, "apply", node)(*map(given.get, range(len(node._input_metadata))))
        results = results if isinstance(results, tuple) else [results]
        for (source, place), grad in zip(node.next_functions, results, strict=False):  # ours add a None
            if source is None:
                continue
            like = source._input_metadata[place]
            grad = grad.sum_to_size(like.shape).to(like.dtype)
            grads[source][place] = grads[source][place] + grad if place in grads[source] else grad
            users[source] -= 1
            if not users[source]:
                ready.append(source)
