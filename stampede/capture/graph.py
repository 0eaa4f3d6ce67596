"""Running a tensor function eagerly, compiled, or as a recorded graph."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from stampede.capture.compiler import AUTOTUNING, DeferredCompiler, compiled, is_out_of_memory
from stampede.capture.cpu_graph import record_cpu_graph
from stampede.errors import BadInput
from stampede.machine import can_compile_for
from stampede.networks.precision import consistent_tf32_flags
from stampede.tensors import Tensors

F = TypeVar("F", bound=Callable[..., Any])
Replay = Callable[[], Tensors]
Recorder = Callable[[Replay], Replay]


def record_cuda_graph(function: Replay) -> Replay:
    """Records the kernels of `function`. The result launches them again, into the same output tensors."""
    with _in_capture_stream() as stream:
        for _ in range(2):  # picks cuDNN algorithms and allocates workspaces
            function()
        # A host read during capture ruins the process's CUDA state, so look for one beforehand.
        with _forbid_host_reads():
            function()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = function()

    def replay() -> Tensors:
        graph.replay()
        return outputs

    return replay


@dataclass(frozen=True)
class Speedups:
    """Which of compile and capture a role uses. `section` is where the user switches them."""

    section: str
    compiled: bool = False
    recorder: Recorder | None = None
    compile_threads: int | None = None  # None leaves it to torch, which starts a pool of processes
    autotune: bool = False
    deferred: DeferredCompiler | None = None  # if the role may compile later

    @classmethod
    def on(
        cls, device: torch.device, section: str, compile: bool | None, capture: bool, compile_threads: int | None = None
    ) -> "Speedups":
        """If `compile` is None, a role that captures begins uncompiled."""
        recorder = (record_cuda_graph if device.type == "cuda" else record_cpu_graph) if capture else None
        defers = compile is None and capture
        speedups = cls(section, not defers, recorder, compile_threads, deferred=DeferredCompiler() if defers else None)
        return speedups.compiled_if(compile is not False and can_compile_for(device))

    @property
    def has_cpu_graph(self) -> bool:
        """Such a graph holds no code of the user's, and its kernels round otherwise than eager calls do."""
        return self.recorder is record_cpu_graph

    def compiled_if(self, possible: bool) -> "Speedups":
        return self if possible else dataclasses.replace(self, compiled=False, deferred=None)

    def undeferred(self) -> "Speedups":
        return dataclasses.replace(self, compiled=True, deferred=None) if self.deferred else self

    def without_cpu_graph(self) -> "Speedups":
        return dataclasses.replace(self, recorder=None) if self.has_cpu_graph else self

    def compile(self, function: F, combined: bool = False) -> F:
        """With `combined`, small kernels that do not depend on each other are launched as one."""
        options: dict[str, Any] = {"compile_threads": self.compile_threads} if self.compile_threads else {}
        options |= AUTOTUNING if self.autotune else {}
        options |= {"combo_kernels": True} if combined else {}
        if self.deferred:
            return cast(F, self.deferred.defer(function, options))
        return cast(F, compiled(function, options)) if self.compiled else function


class Captured:
    """`function`, recorded once if `speedups` say so. Building it leaves `state` as it was.

    The function may read its inputs, and read or change `state` in place. To a recording, everything else
    is a constant: Python numbers, branches, and tensors that are replaced instead of overwritten.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Tensors], Tensors],
        example: Tensors,
        state: nn.Module,
        speedups: Speedups,
    ) -> None:
        self.name, self.function, self.state, self.speedups = name, function, state, speedups
        self.inputs = {key: value.clone() for key, value in example.items()}
        self.replay: Replay = lambda: function(self.inputs)
        if speedups.compiled:
            self.rehearse()
            gc.collect()  # the compiler's garbage holds on to the autograd graph of that call
        if speedups.recorder:
            with preserved(state), consistent_tf32_flags(), self._explained("capture"):
                self.replay = speedups.recorder(self.replay)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """The outputs are the caller's to keep."""
        for key, buffer in self.inputs.items():
            buffer.copy_(inputs[key])
        return {key: value.clone() for key, value in self.replay().items()}

    def rehearse(self) -> None:
        """A call that leaves no trace, in which the compiler can do its work."""
        stream = _in_capture_stream() if self.speedups.recorder is record_cuda_graph else contextlib.nullcontext()
        with preserved(self.state), stream, consistent_tf32_flags(), self._explained("compile"):
            self.function(self.inputs)

    @contextlib.contextmanager
    def _explained(self, speedup: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            place = [f for f in frames if not Path(f.filename).is_relative_to(Path(torch.__file__).parent)][-1]
            reason = str(error).strip().partition("\n")[0]
            if "synchronizing" in reason:
                reason = "it reads a tensor's values in Python, as .item(), .cpu() or `if tensor:` do"
            raise BadInput(
                f"Cannot {speedup} the {self.name}: {reason} ({place.filename}:{place.lineno}: {place.line}). "
                f"Change that, or set {self.speedups.section}.{speedup}=false."
            ) from error


class Backup:
    """A copy of every parameter and buffer of a module."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.tensors = {name: tensor.detach().clone() for name, tensor in _tensors(module)}

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensor in _tensors(self._module):
            if name in self.tensors:
                tensor.copy_(self.tensors[name])


@contextlib.contextmanager
def preserved(state: nn.Module) -> Iterator[None]:
    """Undoes all changes to `state` and to torch's random generators, so that warm-up calls leave no trace."""
    backup = Backup(state)
    gpus = {tensor.device for tensor in backup.tensors.values() if tensor.is_cuda}
    with torch.random.fork_rng(devices=list(gpus)):
        try:
            yield
        finally:
            backup.restore()


def draws_random_numbers(function: Callable[[], object]) -> bool:
    """Whether one call of `function` moves torch's generators.

    A user's code that does so is captured but not compiled. Before torch 2.13 the compiler reorders draws, and the
    audit could then not tell a sound result from a wrong one.
    """

    def generators() -> Tensor:
        on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    before = generators()
    function()
    return not torch.equal(before, generators())


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextlib.contextmanager
def _in_capture_stream() -> Iterator[torch.cuda.Stream]:
    """The calls before a capture use its stream. Autograd remembers the stream in which it first met a parameter, for
    as long as anything holds that graph, and a capture fails if it has to wait for the default stream.
    """
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield stream
    torch.cuda.current_stream().wait_stream(stream)


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


@contextlib.contextmanager
def _forbid_host_reads() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
