"""Quicker ways to do the operations that take most of an update's time on a CPU. They round otherwise than torch does.

Each takes the operation's results and then its arguments, and returns a call, or None where torch is as quick.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stampede.machine import has_amd_cpu

Call = Callable[[], object]

_LEAST_ELEMENTS = 4096
_NARROW = 16
_LEAST_PRODUCTS = 2**16
_LEAST_FOR_ONEDNN = 1_500_000  # it takes some ten microseconds to begin


def quicker_call(name: str, args: Sequence[Any], results: Sequence[Any]) -> Call | None:
    kernel, tensors = _KERNELS.get(name), [each for each in (*args, *results) if isinstance(each, Tensor)]
    if not kernel or all(each.numel() < _LEAST_ELEMENTS for each in tensors):
        return None
    return kernel(*results, *args) if all(each.dtype == torch.float32 for each in tensors) else None


def _product(result: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Call | None:
    """Torch multiplies with MKL, which is the quickest on Intel's processors.

    On AMD's, it is half as fast as oneDNN, and four times as fast on a flat result as on a narrow one.
    """
    products = result.numel() * len(right)
    if not has_amd_cpu() or products < _LEAST_PRODUCTS:
        return None
    if bias is None and result.shape[1] <= _NARROW < len(result):
        flat = partial(torch.mm, right.T, left.T, out=result.new_empty(result.shape[::-1]))
        return lambda: result.T.copy_(flat())
    is_dense = (right.is_contiguous() or right.T.is_contiguous()) and (bias is None or bias.shape == right.shape[1:])
    if not (is_dense and torch.backends.mkldnn.is_available()) or products < _LEAST_FOR_ONEDNN:
        return None
    linear = partial(torch.ops.mkldnn._linear_pointwise.default._op, left, right.T, bias, "none", [], "")
    return lambda: result.copy_(linear())


def _products(results: Tensor, lefts: Tensor, rights: Tensor) -> Call | None:
    calls = [call for each in zip(results, lefts, rights, strict=True) if (call := _product(*each))]
    return (lambda: [call() for call in calls]) if calls else None


def _layer_norm(
    result: Tensor, mean: Tensor, factor: Tensor, x: Tensor, shape: list[int], gain: Any, shift: Any, epsilon: float
) -> Call | None:
    """Two passes over the rows take a third of the time of torch's running variance."""
    if len(shape) > 1 or gain is not None or shift is not None or not x.is_contiguous():
        return None
    rows, share, means = x.view(-1, *shape), torch.full(shape, 1 / shape[0]), mean.view(-1)
    centred, factors = result.view_as(rows).numpy(), factor.view(-1).numpy()

    def normalize() -> None:
        torch.mv(rows, share, out=means)
        torch.sub(x, mean, out=result)
        np.sqrt(shape[0] / (np.vecdot(centred, centred) + epsilon * shape[0]), out=factors)
        result.mul_(factor)

    return normalize


_KERNELS: dict[str, Callable[..., Call | None]] = {
    "mm": _product,
    "bmm": _products,
    "addmm": lambda result, bias, left, right: _product(result, left, right, bias),
    "native_layer_norm": _layer_norm,
    "relu": lambda result, x: partial(torch.clamp_min, x, 0, out=result),  # torch's own `out` makes a copy
    "tanh": lambda result, x: partial(np.tanh, x.numpy(), result.numpy()),
    "sqrt": lambda result, x: partial(np.sqrt, x.numpy(), result.numpy()),  # MKL is slow at zeros
}
