"""The quickest call that repeats one of torch's operations on given tensors, and puts its results into given ones."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from stampede.capture.cpu_kernels import quicker_call
from stampede.capture.cpu_numpy import numpy_call

_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format"}  # options that a given tensor settles


def bind(
    overload: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
) -> Callable[[], object]:
    name = overload.overloadpacket.__name__
    if name in ("clone", "_to_copy"):
        name, args, kwargs, overload = "copy_", (results[0], args[0]), {}, torch.ops.aten.copy_.default
    if not kwargs and len(results) == 1 and (call := numpy_call(name.removesuffix("_"), args, results[0])):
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
