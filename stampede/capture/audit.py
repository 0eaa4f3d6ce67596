"""The capture audit: shows, on the user's own model, that compile and capture changed nothing.

A recording that froze a value, repeats its random draws or reads stale weights raises no error. It
trains, and learns nothing. So each captured function is run against its plain self before it is trusted.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stampede.capture.graph import Backup, Captured, preserved
from stampede.errors import RunFailure
from stampede.tensors import Tensors

# Allowed relative differences. A CUDA graph launches the very same kernels, and only the order of atomic sums
# varies. The compiler and a graph on a CPU have other kernels and so round elsewhere. That shows most in bf16, and in
# TF32, which Triton's kernels round toward zero and cuBLAS's to the nearest number.
_CAPTURE_TOLERANCE = 0.01
_COMPILE_TOLERANCE = 0.05
_COMPILE_TOLERANCE_LOW_PRECISION = 0.3
_ATTEMPTS = 3  # rounding may tip one argmax; a fault shows on every input
_DRAWS = 24  # in so many calls a fair coin shows both sides, in all but one of 8 million audits

_LEAST_CHANGE = 1e-4  # a change below this share of a buffer's norm may be only rounding
_CHANGE, _STEP = "the change in ", "the step of "

Call = Callable[[Tensors], Tensors]


@dataclass
class Audit:
    captured: Captured
    make_inputs: Callable[[], Tensors] = dict
    changes: Mapping[str, Callable[[], None]] = field(default_factory=dict)
    """What will happen to the state between calls, by name, each done the way that training does it."""
    low_precision: bool = False  # it multiplies matrices in bf16 or TF32
    verdict: Callable[[str | None], str | None] = lambda found: found
    """Has the last word on each comparison. Ranks that audit together use it to make the same number of calls."""

    def __post_init__(self) -> None:
        self._seeds = itertools.count()

    def run(self) -> None:
        """Raises `RunFailure` with what differed. The state and the random generators end as they began."""
        speedups = self.captured.speedups
        if not (speedups.compiled or speedups.recorder):
            return
        with preserved(self.captured.state):
            if not speedups.has_cpu_graph:  # these three faults come only from a user's code
                with preserved(self.captured.state):
                    self._check_buffers_stay()
                    self._check_draws_are_fresh()
                    self._check_outputs_are_kept()
            self._check_agreement("on new inputs")
            for name, change in self.changes.items():
                change()
                self._check_agreement(f"after {name}")

    def differences_beyond_rounding(self, reference: Call, candidate: Call) -> str | None:
        """Names what differs between two calls that do the same sums in other kernels."""
        tolerance = _COMPILE_TOLERANCE_LOW_PRECISION if self.low_precision else _COMPILE_TOLERANCE
        return self._disagreement(reference, candidate, tolerance, self._least_changes())

    def eager(self, inputs: Tensors) -> Tensors:
        compiled = self.captured.speedups.compiled
        with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
            return self.captured.function(inputs)

    def _check_buffers_stay(self) -> None:
        before = dict(self.captured.state.named_buffers())
        self.eager(self.make_inputs())
        for name, buffer in self.captured.state.named_buffers() if self.captured.speedups.recorder else ():
            if before.get(name, buffer) is not buffer:
                own = name.rpartition(".")[2]
                advice = f"Change it in place, as in self.{own}.copy_(...)"
                raise self._failure(f"the buffer {name} is replaced, and a graph keeps the old one", "capture", advice)

    def _check_draws_are_fresh(self) -> None:
        inputs = self.make_inputs()

        def varies(call: Call) -> bool:
            first = self._effects(call, inputs)
            return any(self.verdict(_difference(first, self._effects(call, inputs), 0.001)) for _ in range(_DRAWS))

        if varies(self.eager) and not varies(self.captured):
            raise self._failure("its random draws repeat from call to call", self._last_speedup)

    def _check_outputs_are_kept(self) -> None:
        kept = self.captured(self.make_inputs())
        copies = {key: value.clone() for key, value in kept.items()}
        for _ in range(_ATTEMPTS):
            self.captured(self.make_inputs())
            if found := self.verdict(_difference(copies, kept, 0)):
                raise self._failure(f"a later call overwrote outputs that were kept: {found}", "capture")

    def _check_agreement(self, when: str) -> None:
        speedups, plain = self.captured.speedups, self.captured.function
        if speedups.compiled and (found := self.differences_beyond_rounding(self.eager, plain)):
            raise self._failure(f"{when}, compiled and eager calls differ: {found}", "compile")
        if speedups.has_cpu_graph:
            found = self.differences_beyond_rounding(plain, self.captured)
        else:
            found = self._disagreement(plain, self.captured, _CAPTURE_TOLERANCE, {}) if speedups.recorder else None
        if found:
            raise self._failure(f"{when}, captured and uncaptured calls differ: {found}", "capture")

    def _least_changes(self) -> dict[str, float]:
        """For each buffer, the least change that differences are measured against. A smaller one may be rounding."""
        floats = ((name, buffer) for name, buffer in self.captured.state.named_buffers() if buffer.is_floating_point())
        return _read({_CHANGE + name: _LEAST_CHANGE * buffer.nan_to_num(0, 0, 0).norm() for name, buffer in floats})

    def _disagreement(self, reference: Call, candidate: Call, tolerance: float, least: dict[str, float]) -> str | None:
        for _ in range(_ATTEMPTS):
            inputs, seed = self.make_inputs(), next(self._seeds)
            expected, actual = (self._effects(call, inputs, seed) for call in (reference, candidate))
            if not (found := self.verdict(_difference(expected, actual, tolerance, least))):
                return None
        expected, actual = (self._effects(call, inputs, seed, of_parameters=True) for call in (reference, candidate))
        gaps = _read({name: _gap(expected[name], actual[name]) for name in expected if name.startswith(_STEP)})
        worst = max(gaps, key=lambda name: gaps[name], default=None)
        return f"{found}, and most of all {worst}" if worst and gaps[worst] > tolerance else found

    def _effects(self, call: Call, inputs: Tensors, seed: int | None = None, of_parameters: bool = False) -> Tensors:
        """The outputs of one call and its changes to the state, which are then undone.

        It compares changes and not values, since one update moves a weight by too little to show in the weight.
        """
        state = self.captured.state
        before = Backup(state)
        if seed is not None:
            torch.manual_seed(seed)
        effects = {key: value.detach().clone() for key, value in call(inputs).items()}
        for name, buffer in state.named_buffers():  # trained parameters are views of one buffer
            effects[_CHANGE + name] = buffer.double() - before.tensors[name].double()
        for name, parameter in state.named_parameters() if of_parameters else ():
            effects[_STEP + name] = parameter.detach() - before.tensors[name]
        before.restore()
        return effects

    def _module_with_python_state(self) -> str | None:
        """The innermost module whose output differs between two eager calls from the same tensors and seed."""
        outputs: list[tuple[str, Tensor]] = []

        def keep(name: str, module: nn.Module, _: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                outputs.append((f"{name} ({type(module).__name__})", output.detach().clone()))

        with contextlib.ExitStack() as hooks:
            for name, module in self.captured.state.named_modules():
                hooks.enter_context(module.register_forward_hook(functools.partial(keep, name)))
            inputs = self.make_inputs()
            self._effects(self.eager, inputs, seed=0)
            first, outputs = outputs, []
            self._effects(self.eager, inputs, seed=0)
        pairs = zip(first, outputs, strict=False)
        return next((name for (name, one), (_, other) in pairs if _gap(one, other) > _CAPTURE_TOLERANCE / 10), None)

    @property
    def _last_speedup(self) -> str:
        return "capture" if self.captured.speedups.recorder else "compile"

    def _failure(self, finding: str, speedup: str, advice: str | None = None) -> RunFailure:
        if advice is None:
            advice = (
                "Keep whatever changes between calls in parameters or buffers, change it in place, and draw random "
                "numbers with torch"
            )
            if culprit := self._module_with_python_state():
                advice = f"{culprit} draws or counts in Python, which a graph freezes. {advice}"
        return RunFailure(
            f"The {self.captured.name} failed the capture audit: {finding}. {advice}; "
            f"or set {self.captured.speedups.section}.{speedup}=false."
        )


def _difference(
    expected: Tensors, actual: Tensors, tolerance: float, least: dict[str, float] | None = None
) -> str | None:
    """Names the entries that differ by more than `tolerance`."""
    gaps = _read({key: _gap(value, actual[key], (least or {}).get(key, 0)) for key, value in expected.items()})
    found = [f"{key} by {gap:.1%}" for key, gap in gaps.items() if gap > tolerance]
    return ", ".join(found[:4]) or None


def _read(scalars: Tensors) -> dict[str, float]:
    """In one host read. On a GPU that another process uses, each read waits milliseconds for its turn."""
    values = [scalar.double() for scalar in scalars.values()]
    read = torch.stack([value.to(values[0].device) for value in values]).tolist() if values else []
    return dict(zip(scalars, read, strict=True))


def _gap(expected: Tensor, actual: Tensor, least: float = 0) -> Tensor:
    """The share of unequal elements for integers; otherwise the relative norm of the difference."""
    if not expected.is_floating_point():
        return (expected != actual).float().mean()
    expected, actual = (each.double().nan_to_num(1e30, 1e30, -1e30) for each in (expected, actual))
    # A scalar such as a mean advantage may be zero but for rounding.
    floor = max(least, 1e-2 if expected.ndim == 0 else 1e-6)
    return (expected - actual).norm() / (expected.norm() + floor)
