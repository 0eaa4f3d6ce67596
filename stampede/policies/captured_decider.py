"""A `Decider` for a loop that asks it for one small batch after another, where Python takes most of the time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stampede.arrays import Arrays
from stampede.capture.cpu_graph import record_cpu_graph
from stampede.capture.graph import Speedups
from stampede.networks.user_encoder import speedups_for, user_encoders
from stampede.policies.base import Policy
from stampede.policies.decider import MEMORY, Decider
from stampede.tensors import to_device

_NOISE = "noise"
_CALLS_BEFORE_RECORDING = 100  # of one kind in a row, which take as long as recording does
_AUDITED_CALLS = 5
_MOST_ROWS = 64


class CapturedDecider:
    """Once calls of one kind repeat, it replays a graph. The first replays must agree with the decider's own answers.

    Unlike the decider, it must not be shared between threads.
    """

    def __init__(self, decider: Decider, may_record: bool = True) -> None:
        self._decider = decider
        has_graph = speedups_for(decider, Speedups("player", recorder=record_cpu_graph)).has_cpu_graph
        self._may_record = may_record and has_graph and not user_encoders(decider)
        self._kind: tuple[int, bool] | None = None  # the rows of the latest call, and whether it asked for values
        self._calls = 0
        self._replay: Callable[[Arrays], Arrays] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CapturedDecider, (self._decider, self._may_record)  # a graph would read the original's weights

    def hand_out_policy(self) -> Policy:
        """No graph is used from now on, since it would miss the caller's hooks, and weights that are replaced."""
        self._may_record, self._replay = False, None
        return self._decider.policy

    def decide(self, obs: Arrays, rng: np.random.Generator, with_value: bool) -> Arrays:
        noise = self._decider.noise(rows := len(obs["step"]), rng)
        if self._kind != (rows, with_value):
            self._kind, self._calls, self._replay = (rows, with_value), 0, None
        self._calls += 1
        if self._replay and self._calls > _CALLS_BEFORE_RECORDING + _AUDITED_CALLS:
            return self._replay(obs | {_NOISE: noise})
        decided = self._decider.decide_with(obs, noise, with_value)
        if self._replay and not _agree(decided, self._replay(obs | {_NOISE: noise})):
            self._replay = None
        if self._calls == _CALLS_BEFORE_RECORDING and self._may_record and rows <= _MOST_ROWS:
            self._replay = self._record(obs | {_NOISE: noise}, with_value)
        return decided

    @torch.no_grad()
    def _record(self, example: Arrays, with_value: bool) -> Callable[[Arrays], Arrays]:
        inputs = to_device(example, "cpu")
        buffers = {key: tensor.numpy() for key, tensor in inputs.items()}
        memory, noise = inputs.pop(MEMORY, None), inputs.pop(_NOISE)
        replay_graph = record_cpu_graph(lambda: self._decider.forward(inputs, memory, noise, with_value))
        outputs = {key: tensor.numpy() for key, tensor in replay_graph().items()}

        def replay(given: Arrays) -> Arrays:
            for key, buffer in buffers.items():
                buffer[...] = given[key]
            replay_graph()
            return {key: values.copy() for key, values in outputs.items()}

        return replay


def _agree(expected: Arrays, actual: Arrays) -> bool:
    return all(np.allclose(actual[key], values, rtol=1e-4, atol=1e-5) for key, values in expected.items())
