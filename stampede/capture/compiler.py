"""Compiling functions, either at their first call or one by one in the course of a run."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stampede.errors import BadInput, RunFailure

log = logging.getLogger(__name__)

Function = Callable[..., Any]

_OPTIONS: dict[str, Any] = {
    # Eager's random numbers in eager's order, so that the audit can compare the two draw for draw.
    "fallback_random": True,
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    "online_softmax": False,  # it helps only with thousands of classes, and prints a warning otherwise
}
AUTOTUNING: dict[str, Any] = {
    "max_autotune_gemm": True,
    "autotune_num_choices_displayed": 0,  # or it prints a table for each matrix product
    "max_autotune_report_choices_stats": False,
}


def compiled(function: Function, options: dict[str, Any]) -> Function:
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # the setting `tf32` decides that
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="torch._inductor")
    logging.getLogger("torch._inductor.select_algorithm").addFilter(_matters)
    return torch.compile(function, dynamic=False, options=_OPTIONS | options)


def _matters(record: logging.LogRecord) -> bool:
    """Autotuning logs an error for each kernel that it tries and that does not fit the GPU."""
    return "Ignoring this choice" not in record.getMessage()


def is_out_of_memory(error: Exception) -> bool:
    return "out of memory" in str(error)  # CUDA and its driver do not raise torch's own class for that


@contextlib.contextmanager
def surviving_failure(then: str = "goes on with its uncompiled graphs, which are slower") -> Iterator[None]:
    """For compiling in the course of a run, which has sound graphs already."""
    try:
        yield
    except (BadInput, RunFailure, RuntimeError) as error:
        if not (isinstance(error, BadInput | RunFailure) or is_out_of_memory(error)):
            raise
        log.warning(f"The run {then}. {error}")


class DeferredCompiler:
    """Functions run as they are until `compile_one` reaches them. Until then, torch's compiler is not even imported."""

    def __init__(self) -> None:
        self._compiled: dict[Function, Function] = {}
        self._may_compile = False
        self.autotune = False

    def defer(self, function: Function, options: dict[str, Any]) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # it is a part of another compiled function
                return function(*args, **kwargs)
            if self._may_compile and function not in self._compiled:
                self._may_compile = False
                self._compiled[function] = compiled(function, options | AUTOTUNING if self.autotune else options)
            return self._compiled.get(function, function)(*args, **kwargs)

        return function if isinstance(function, torch.nn.Module) else call  # a module's owner needs its parameters

    def compile_one(self, caller: Callable[[], object]) -> bool:
        """Compiles the first function that `caller` calls and that is not compiled yet. False if there is none."""
        self._may_compile = True
        caller()
        found, self._may_compile = not self._may_compile, False
        return found

    def stop_autotuning(self) -> None:
        """Functions that have been compiled are compiled anew."""
        self.autotune = False
        self._compiled.clear()
