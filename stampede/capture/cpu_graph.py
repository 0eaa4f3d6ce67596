"""What a CUDA graph is to a GPU, for a CPU: a function's operations, recorded once and replayed into the same memory.

A small network spends most of its time on Python, autograd, views and allocation. A replay has none of them.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from stampede.capture.cpu_calls import bind, bind_python
from stampede.tensors import Tensors

aten = torch.ops.aten

_OF_SHAPE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}


def record_cpu_graph(function: Callable[[], Tensors]) -> Callable[[], Tensors]:
    """Records the operations of `function`. The result runs them again, into the same output tensors."""
    function()  # creates the state that is made at first use
    with torch.autograd.set_detect_anomaly(False), _Recording() as recording:  # that check reads every gradient
        outputs = function()
    recording.keep_what_is_still_used()
    with torch.inference_mode(), np.errstate(all="ignore"):
        calls = list(_with_memory(_without_constants(_without_unused(recording.operations))))

    def replay() -> Tensors:
        with torch.inference_mode(), np.errstate(all="ignore"):
            for call in calls:
                call()
        return outputs

    return replay


def left_out_of_graph(function: Callable[[Tensors], Tensor], inputs: Tensors) -> Tensor:
    """Calls `function`. A graph that is being recorded will call it again at each replay, without gradients."""
    recording = None if torch.compiler.is_compiling() else _get_current_dispatch_mode()
    return recording.add_call(function, inputs) if isinstance(recording, _Recording) else function(inputs)


@dataclass(eq=False)
class _Memory:
    """The bytes under some tensors. An intermediate result has no `storage` until the recording is over."""

    size: int
    storage: UntypedStorage | None = None


@dataclass(frozen=True)
class _View:
    """A tensor without its values, so that recording keeps no intermediate result alive."""

    memory: _Memory
    dtype: torch.dtype
    layout: tuple[Any, ...]  # its offset, sizes and strides

    def tensor(self) -> Tensor:
        assert self.memory.storage is not None
        return torch.empty(0, dtype=self.dtype).set_(self.memory.storage, *self.layout)


class _Operation(NamedTuple):
    overload: OpOverload | Callable[[Tensors], Tensor]  # the latter is left out of the graph
    arguments: Any  # positional and by name, with a `_View` for each tensor
    results: list[_View | None]
    read: list[_Memory]
    written: list[_Memory]  # in place

    @property
    def made(self) -> list[_Memory]:
        return [] if self.written else [view.memory for view in self.results if view]

    @property
    def is_random(self) -> bool:
        return not isinstance(self.overload, OpOverload) or torch.Tag.nondeterministic_seeded in self.overload.tags

    def bound(self) -> Callable[[], object]:
        (args, kwargs), results = _mapped((self.arguments, self.results), _View, _View.tensor)
        if isinstance(self.overload, OpOverload):
            return bind(self.overload, args, kwargs, results)
        return bind_python(self.overload, kwargs, results[0])


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self._memories = weakref.WeakKeyDictionary[UntypedStorage, _Memory]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes a second

    def __torch_dispatch__(self, overload: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # torch has not split `to` or `reshape` then, which may or may not copy
            with self:
                if (result := overload.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if _needs_values_on_host(overload, args):
            raise RuntimeError("called a synchronizing operation")
        if overload is aten.lift_fresh.default:  # a tensor from Python values, which the function may go on to change
            overload = aten.clone.default
        if overload.is_view or overload is aten._unsafe_view.default or torch.Tag.inplace_view in overload.tags:
            return overload(*args, **kwargs)
        arguments = _mapped((args, kwargs), Tensor, self._view)
        result = overload(*args, **kwargs)
        returned = result if isinstance(result, tuple | list) else [result]
        results = [self._view(each, is_result=True) if each is not None else None for each in returned]
        declared = overload._schema.arguments if overload._schema.is_mutable else []
        named = dict(zip((each.name for each in declared), arguments[0], strict=False)) | arguments[1]
        written = [named[each.name] for each in declared if each.is_write]
        self.operations.append(_Operation(overload, arguments, results, _memories(arguments), _memories(written)))
        return result

    def add_call(self, function: Callable[[Tensors], Tensor], inputs: Tensors) -> Tensor:
        with _disable_current_modes():
            result = function(inputs).clone()
        views = {key: self._view(tensor) for key, tensor in inputs.items()}
        self.operations.append(_Operation(function, ((), views), [self._view(result, True)], _memories(views), []))
        return result

    def keep_what_is_still_used(self) -> None:
        """Results that outlive the function, such as its outputs, stay in the memory where their owners look."""
        for storage, memory in self._memories.items():
            memory.storage = storage

    def _view(self, tensor: Tensor, is_result: bool = False) -> _View:
        storage = tensor.untyped_storage()
        if storage not in self._memories:
            self._memories[storage] = _Memory(storage.nbytes(), None if is_result else storage)
        return _View(self._memories[storage], tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))


def _needs_values_on_host(overload: OpOverload, args: Any) -> bool:
    if overload is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in overload.tags or torch.Tag.dynamic_output_shape in overload.tags


def _mapped(tree: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Replaces each leaf of that `kind`. With torch's own trees, recording would take twice as long."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _mapped(each, kind, function) for key, each in tree.items()}
    return [_mapped(each, kind, function) for each in tree] if isinstance(tree, tuple | list) else tree


def _memories(views: Any) -> list[_Memory]:
    found: list[_Memory] = []
    _mapped(views, _View, lambda view: found.append(view.memory))
    return found


def _without_unused(operations: list[_Operation]) -> list[_Operation]:
    """Leaves out the operations whose results nothing reads. Draws stay, since they move the generator."""
    needed, used = set[_Memory](), []
    for operation in reversed(operations):
        changed = (*operation.made, *operation.written)
        if operation.is_random or not changed or any(each in needed or each.storage is not None for each in changed):
            needed.update(operation.read)
            used.append(operation)
    return used[::-1]


def _without_constants(operations: list[_Operation]) -> list[_Operation]:
    """Runs the operations whose results are the same at every replay, such as `arange`, and returns the others."""
    changing = {memory for operation in operations for memory in operation.written}
    constants, others = set[_Memory](), []
    for operation in operations:
        reads_only_shapes = getattr(operation.overload, "overloadpacket", None) in _OF_SHAPE
        is_fixed = reads_only_shapes or constants.issuperset(operation.read)
        if not is_fixed or operation.is_random or not operation.made or changing.intersection(operation.made):
            others.append(operation)
            continue
        borrowed = [memory for memory in operation.read if memory.storage is None]  # only their shapes are read
        for memory in (*operation.made, *borrowed):
            memory.storage = UntypedStorage(memory.size) if memory.storage is None else memory.storage
        operation.bound()()
        for memory in borrowed:
            memory.storage = None
        constants.update(operation.made)
    return others


def _with_memory(operations: list[_Operation]) -> Iterator[Callable[[], object]]:
    """Gives each result the storage of the latest one that is no longer needed, which is then still in the cache."""
    last_use = {
        memory: place
        for place, operation in enumerate(operations)
        for memory in (*operation.read, *operation.made)
        if memory.storage is None
    }
    free = defaultdict[int, list[Any]](list)
    for place, operation in enumerate(operations):
        for memory in operation.made:
            if memory.storage is None:
                memory.storage = free[memory.size].pop() if free[memory.size] else UntypedStorage(memory.size)
        yield operation.bound()
        for memory in dict.fromkeys((*operation.read, *operation.made)):
            if last_use.get(memory) == place:
                free[memory.size].append(memory.storage)
