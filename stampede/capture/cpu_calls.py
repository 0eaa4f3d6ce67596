"""The quickest call that repeats one of torch's operations on given tensors, and puts its results into given ones."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from stampede.capture.cpu_kernels import quicker_call

# Numpy starts these in a fifth of torch's time, and gives the same bits. On large arrays, torch is quicker.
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
}
_MOST_FOR_NUMPY = 2048  # elements
_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format"}  # options that a given tensor settles
_TYPES = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}


def bind(
    overload: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
) -> Callable[[], object]:
    name = overload.overloadpacket.__name__
    if name in ("clone", "_to_copy"):
        name, args, kwargs, overload = "copy_", (results[0], args[0]), {}, torch.ops.aten.copy_.default
    if not kwargs and len(results) == 1 and (call := _in_numpy(name.removesuffix("_"), args, results[0])):
        return call
    if not kwargs and (call := quicker_call(name, args, results)):
        return call
    if overload._schema.is_mutable:
        return partial(overload._op, *args, **kwargs)
    if (variant := _out_variant(overload)) and None not in results:
        outs = [each.name for each in variant._schema.arguments if each.is_out]
        kept = {each.name: kwargs[each.name] for each in variant._schema.arguments if each.name in kwargs}
        return partial(variant._op, *args, **kept, **dict(zip(outs, results, strict=True)))

    def call_and_copy() -> None:
        for result, new in zip(results, tree_leaves(overload(*args, **kwargs)), strict=True):
            if result is not None:
                result.copy_(new)

    return call_and_copy


def bind_python(
    function: Callable[[dict[str, Tensor]], Tensor], inputs: dict[str, Tensor], result: Tensor
) -> Callable[[], object]:
    """A call of any code, which runs as it would outside a graph."""
    with torch.inference_mode(False):
        ordinary = {key: torch.from_numpy(tensor.numpy()) for key, tensor in inputs.items()}

    def call() -> None:
        with torch.inference_mode(False), torch.no_grad():
            new = function(ordinary)
        result.copy_(new)

    return call


def _in_numpy(name: str, args: Sequence[Any], result: Tensor) -> Callable[[], object] | None:
    tensors = [each for each in (*args, result) if isinstance(each, Tensor)]
    if not all(each.dtype in _TYPES and each.numel() <= _MOST_FOR_NUMPY for each in tensors):
        return None
    if name == "copy":
        return partial(np.copyto, result.numpy(), args[1].numpy(), "unsafe")
    if name == "rsub":
        name, args = "sub", [args[1], args[0], *args[2:]]
    function = _ARITHMETIC.get(name) or _COMPARISONS.get(name)
    if function is None or len(args) != function.nin:
        return None
    # The type in which torch computes. Numpy's own rules would make float64 of float32 and int64.
    kind = torch.empty(0, dtype=torch.result_type(*args) if name in _COMPARISONS else result.dtype).numpy().dtype
    arrays = [each.numpy() if isinstance(each, Tensor) else np.array(each).astype(kind) for each in args]
    if all(array.dtype == kind for array in arrays):
        return partial(function, *arrays, out=result.numpy())
    signature = (*[kind] * len(arrays), None)
    return partial(function, *arrays, out=result.numpy(), signature=signature, casting="unsafe")


@functools.cache
def _out_variant(overload: OpOverload) -> OpOverload | None:
    """The form of an operation that writes into tensors which it is given."""

    def inputs(schema: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in schema.arguments if not each.kwarg_only]

    if any(not isinstance(each.type, torch.TensorType) for each in overload._schema.returns):
        return None
    packet = overload.overloadpacket
    taken = {each.name for each in overload._schema.arguments}
    for variant in (getattr(packet, name) for name in packet.overloads()):
        schema = variant._schema
        outs = sum(each.is_out for each in schema.arguments)
        has_options = taken - _OF_THE_RESULT <= {each.name for each in schema.arguments if not each.is_out} <= taken
        if outs == len(overload._schema.returns) and inputs(schema) == inputs(overload._schema) and has_options:
            return variant
    return None
