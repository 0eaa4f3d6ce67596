"""Operations that numpy starts in a fifth of torch's time, with the same bits. On large arrays, torch is quicker.

Each function in `_CALLS` takes the operation's result and then its arguments. It returns a call, or None.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stampede.arrays import Array

Call = Callable[[], object]

_MOST_ELEMENTS = 2048
_TYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}


def numpy_call(name: str, args: Sequence[Any], result: Tensor) -> Call | None:
    tensors = [each for each in (*args, result) if isinstance(each, Tensor)]
    read = [result] if name in ("index", "index_select") else tensors  # these read no more than they write
    fits = all(each.dtype in _TYPES for each in tensors) and all(each.numel() <= _MOST_ELEMENTS for each in read)
    return _CALLS[name](result, *args) if fits and name in _CALLS else None


def _array(value: Any, kind: Any) -> Array:
    return value.numpy() if isinstance(value, Tensor) else np.array(value).astype(kind)


def _in_turn(first: Call, second: Call) -> Call:
    return lambda: (first(), second())


@functools.cache
def _numpy_type(dtype: torch.dtype) -> Any:
    return torch.empty(0, dtype=dtype).numpy().dtype


def _elementwise(function: np.ufunc, result: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Call | None:
    """It computes in torch's `dtype`. Numpy's own rules would make float64 of float32 and int64."""
    if len(args) != function.nin:
        return None
    kind = _numpy_type(dtype or result.dtype)
    arrays = [_array(each, kind) for each in args]
    if all(array.dtype == kind for array in arrays):
        return partial(function, *arrays, out=result.numpy())
    return partial(function, *arrays, out=result.numpy(), signature=(*[kind] * len(arrays), None), casting="unsafe")


def _comparison(function: np.ufunc, result: Tensor, *args: Any) -> Call | None:
    return _elementwise(function, result, *args, dtype=torch.result_type(args[0], args[-1]))


def _copy(result: Tensor, source: Any, where: Tensor | None = None) -> Call:
    out = result.numpy()
    return partial(np.copyto, out, _array(source, out.dtype), "unsafe", True if where is None else where.numpy())


def _clamp(result: Tensor, x: Tensor, low: Any = None, high: Any = None) -> Call | None:
    if low is None or high is None:
        return _elementwise(np.minimum, result, x, high) if low is None else _elementwise(np.maximum, result, x, low)
    raised, lowered = _clamp(result, x, low), _clamp(result, result, None, high)
    return raised and lowered and _in_turn(raised, lowered)


def _joined(result: Tensor, parts: list[Tensor], axis: int = 0) -> Call | None:
    if any(part.dtype != result.dtype or part.ndim != result.ndim for part in parts):
        return None
    return partial(np.concatenate, [part.numpy() for part in parts], axis, result.numpy())


def _stacked(result: Tensor, parts: list[Tensor], axis: int = 0) -> Call | None:
    return _joined(result, [part.unsqueeze(axis) for part in parts], axis)


def _selected(result: Tensor, x: Tensor, axis: int, index: Tensor) -> Call | None:
    """Numpy would first copy a source that is not contiguous."""
    takes = x.is_contiguous() and x.ndim and index.ndim
    return partial(x.numpy().take, index.numpy(), axis, result.numpy()) if takes else None


def _indexed(result: Tensor, x: Tensor, indices: list[Tensor | None]) -> Call:
    source, out = x.numpy(), result.numpy()
    where = tuple(slice(None) if index is None else index.numpy() for index in indices)
    return lambda: np.copyto(out, source[where])


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "remainder": np.remainder,
    "floor_divide": np.floor_divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "neg": np.negative,
    "abs": np.absolute,
    "reciprocal": np.reciprocal,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_not": np.invert,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "logical_and": np.logical_and,
}
_CALLS: dict[str, Callable[..., Call | None]] = {
    **{name: partial(_elementwise, function) for name, function in _ARITHMETIC.items()},
    **{name: partial(_comparison, function) for name, function in _COMPARISONS.items()},
    "rsub": lambda result, one, other, *alpha: _elementwise(np.subtract, result, other, one, *alpha),
    "copy": lambda result, _, source, *non_blocking: _copy(result, source),
    "where": lambda result, mask, chosen, other: _in_turn(_copy(result, other), _copy(result, chosen, mask)),
    "clamp": _clamp,
    "relu": lambda result, x: _clamp(result, x, 0),
    "cat": _joined,
    "stack": _stacked,
    "index_select": _selected,
    "index": _indexed,
}
