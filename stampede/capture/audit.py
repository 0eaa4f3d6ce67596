"""The capture audit: shows, on the user's own model, that compile and capture changed nothing.

A recording that froze a value, repeats its random draws or reads stale weights raises no error. It
trains, and learns nothing. So each captured function is run against its plain self before it is trusted.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stampede.capture.graph import Backup, Captured, preserved
from stampede.errors import RunFailure
from stampede.tensors import Tensors

# Allowed relative differences. A graph launches the very same kernels, and only the order of atomic sums
# varies. The compiler fuses kernels and so rounds elsewhere, which shows most in bf16.
_CAPTURE_TOLERANCE = 0.01
_COMPILE_TOLERANCE = 0.05
_COMPILE_TOLERANCE_BF16 = 0.3
_ATTEMPTS = 3  # rounding may tip one argmax; a fault shows on every input
_DRAWS = 24  # calls in which a fair coin shows both sides, all but once in 8 million audits

Call = Callable[[Tensors], Tensors]


@dataclass
class Audit:
    captured: Captured
    make_inputs: Callable[[], Tensors] = dict
    changes: Mapping[str, Callable[[], None]] = field(default_factory=dict)
    """What will happen to the state between calls, by name, each done the way that training does it."""
    bf16: bool = False

    def run(self) -> None:
        """Raises `RunFailure` with what differed. The state and the random generators end as they began."""
        speedups = self.captured.speedups
        if not (speedups.compiled or speedups.recorder):
            return
        self._seeds = itertools.count()
        with preserved(self.captured.state):
            self._check_draws_are_fresh()
            self._check_outputs_are_kept()
            self._check_agreement("on new inputs")
            for name, change in self.changes.items():
                change()
                self._check_agreement(f"after {name}")

    def _check_draws_are_fresh(self) -> None:
        inputs = self.make_inputs()

        def varies(call: Call) -> bool:
            first = self._effects(call, inputs)
            return any(_difference(first, self._effects(call, inputs), 0.001) for _ in range(_DRAWS))

        if not varies(self.captured) and varies(self._eager):
            raise self._failure("its random draws repeat from call to call", self._last_speedup)

    def _check_outputs_are_kept(self) -> None:
        kept = self.captured(self.make_inputs())
        copies = {key: value.clone() for key, value in kept.items()}
        for _ in range(_ATTEMPTS):
            self.captured(self.make_inputs())
            if found := _difference(copies, kept, 0):
                raise self._failure(f"a later call overwrote outputs that were kept: {found}", "capture")

    def _check_agreement(self, when: str) -> None:
        speedups, plain = self.captured.speedups, self.captured.function
        if speedups.compiled:
            tolerance = _COMPILE_TOLERANCE_BF16 if self.bf16 else _COMPILE_TOLERANCE
            if found := self._disagreement(self._eager, plain, tolerance):
                raise self._failure(f"{when}, compiled and eager calls differ: {found}", "compile")
        if speedups.recorder and (found := self._disagreement(plain, self.captured, _CAPTURE_TOLERANCE)):
            raise self._failure(f"{when}, captured and uncaptured calls differ: {found}", "capture")

    def _disagreement(self, reference: Call, candidate: Call, tolerance: float) -> str | None:
        for _ in range(_ATTEMPTS):
            inputs, seed = self.make_inputs(), next(self._seeds)
            expected, actual = (self._effects(call, inputs, seed) for call in (reference, candidate))
            if not (found := _difference(expected, actual, tolerance)):
                break
        return found

    def _effects(self, call: Call, inputs: Tensors, seed: int | None = None) -> Tensors:
        """The outputs of one call and its changes to the state, which are then undone.

        Changes, not values: one update moves a weight by too little to show beside the weight itself.
        """
        state = self.captured.state
        before = Backup(state)
        if seed is not None:
            torch.manual_seed(seed)
        effects = {key: value.detach().clone() for key, value in call(inputs).items()}
        for name, buffer in state.named_buffers():  # trained parameters are views of one buffer
            effects[f"the change in {name}"] = buffer.double() - before.tensors[name].double()
        before.restore()
        return effects

    def _eager(self, inputs: Tensors) -> Tensors:
        compiled = self.captured.speedups.compiled
        with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
            return self.captured.function(inputs)

    @property
    def _last_speedup(self) -> str:
        return "capture" if self.captured.speedups.recorder else "compile"

    def _failure(self, finding: str, speedup: str) -> RunFailure:
        return RunFailure(
            f"The {self.captured.name} failed the capture audit: {finding}. Keep whatever changes between "
            "calls in parameters or buffers, change it in place, and draw random numbers with torch; "
            f"or set {self.captured.speedups.section}.{speedup}=false."
        )


def _difference(expected: Tensors, actual: Tensors, tolerance: float) -> str | None:
    """Names the entries that differ by more than `tolerance`."""
    gaps = {key: _gap(value, actual[key]) for key, value in expected.items()}
    found = [f"{key} by {gap:.1%}" for key, gap in gaps.items() if gap > tolerance]
    return ", ".join(found[:4]) or None


def _gap(expected: Tensor, actual: Tensor) -> float:
    """The share of unequal elements for integers; otherwise the relative norm of the difference."""
    if not expected.is_floating_point():
        return (expected != actual).float().mean().item()
    expected, actual = (
        expected.double().nan_to_num(1e30, 1e30, -1e30),
        actual.double().nan_to_num(1e30, 1e30, -1e30),
    )
    # A scalar such as a mean advantage may be zero but for rounding.
    floor = 1e-2 if expected.ndim == 0 else 1e-6
    return ((expected - actual).norm() / (expected.norm() + floor)).item()
