"""A collector's step as CUDA graphs, for environments that are tensors on the policy's device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stampede.actors.collector import Collector
from stampede.actors.inference import StatefulPolicy
from stampede.actors.writers import RowSlots
from stampede.capture.audit import Audit
from stampede.capture.graph import Captured, Speedups, draws_random_numbers, preserved
from stampede.envs.batched.base import BatchStep, Observed
from stampede.envs.batched.flat import FlatBatch
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.envs.vector import Envs
from stampede.networks.modes import evaluating
from stampede.networks.precision import consistent_tf32_flags, in_tf32
from stampede.networks.user_encoder import can_be_compiled
from stampede.tensors import Tensors, torch_type

_MOST_AT_ONCE = 32  # steps in one graph


class CapturedStep:
    """Records and audits the two halves of `Collector.step`. Calling it plays on without a host read.

    For a `TensorEnv`, the halves and the environment's own step are one graph. Any other batch steps as it likes,
    between two graphs.
    """

    def __init__(self, envs: Envs, policy: StatefulPolicy, writer: RowSlots, speedups: Speedups, tf32: bool) -> None:
        assert isinstance(envs.batch, FlatBatch)
        self._envs, self._batch, self._policy, self._speedups, self._tf32 = envs, envs.batch, policy, speedups, tf32
        self._collector, self._writer = Collector([envs], self._act, writer), writer
        self.holds_environment = isinstance(envs.batch.env, TensorEnv)
        self._steps_at_once = 1
        envs.start_review()()
        with torch.no_grad(), envs.explaining():
            self._step = self._capture_all(envs.batch.env) if self.holds_environment else self._capture_around()

    @torch.no_grad()
    def __call__(self, more: bool) -> None:
        self._step()
        self._writer.counts += self._steps_at_once

    def _act(self, obs: Tensors, group: int, acting: Any) -> Callable[[], Tensors]:
        return lambda: self._policy.step(obs | {"group": self._policy.groups[group]})

    def _decide(self, _: Tensors) -> Tensors:
        decided = self._collector.act(self._envs.obs, 0, None)()
        self._collector.keep_decision(0, decided)
        return decided

    def _keep(self, step: Tensors) -> Tensors:
        self._collector.keep_outcome(0, step)
        return {}

    def _capture_all(self, env: TensorEnv) -> Callable[[], Any]:
        def keep(observation: Any, reward: Tensor, terminated: Tensor, truncated: Tensor, info: Tensors) -> Tensors:
            self._keep(self._batch.flattened(BatchStep(Observed(observation, info), reward, terminated, truncated)))
            self._envs.statistics.add_measures(self._batch.measures_in(info), self._envs.ended)
            return {"reward": reward}

        def nest(command: Tensor) -> Any:
            tree = self._envs.spec.action_tree
            return tree.nest(command, lambda part, dtype: part.to(torch_type(dtype))) if tree.is_nested else command

        def end_episodes() -> None:
            for ended in (env.ended, self._envs.state["final"], self._envs.state["over"]):
                ended[::2] = True

        with preserved(self._state()), evaluating(self._policy):  # a first step makes the sums and the writer's slots
            command = self._decide({})["command"]
            keep(*env.step(nest(command)))
            draws = draws_random_numbers(lambda: env.transition(env.state.read(), nest(command)))
        self._envs.statistics.clear()
        decide, compiled_keep = self._deciding(), self._speedups.compile(keep, combined=True)
        advance = env.advance if draws else self._speedups.compile(env.advance)

        def step(_: Tensors) -> Tensors:
            decided = decide({})
            return decided | compiled_keep(*advance(nest(decided["command"]), env.initial()))

        name = f"step of {self._envs.source.name}"
        audited = self._audited(name, step, dict, {"episodes have ended": end_episodes})
        if not (self._speedups.recorder and self._writer.cursor.is_cuda):
            return audited.replay
        # Many steps in one graph keep the host ahead of the GPU.
        count = self._steps_at_once = max(n for n in range(1, _MOST_AT_ONCE + 1) if self._writer.length % n == 0)
        with preserved(self._state()), consistent_tf32_flags():
            return self._speedups.recorder(lambda: [step({}) for _ in range(count)][-1])

    def _capture_around(self) -> Callable[[], Any]:
        with preserved(self._state()), evaluating(self._policy):
            self._decide({})
            self._keep(self._random_step())
        self._envs.statistics.clear()
        decide = self._audited("policy", self._deciding(), dict, {})
        keep = self._audited("storing of a step", self._speedups.compile(self._keep), self._random_step, {})

        def step() -> None:
            stepped = self._envs.send(decide.replay()["command"])
            torch._foreach_copy_(list(keep.inputs.values()), [stepped[key] for key in keep.inputs])
            keep.replay()
            self._envs.count_measures()

        return step

    def _deciding(self) -> Callable[[Tensors], Tensors]:
        speedups = self._speedups.compiled_if(can_be_compiled(self._policy.policy, training=False))
        compiled = speedups.compile(self._decide, combined=True)

        def decide(_: Tensors) -> Tensors:
            with evaluating(self._policy), in_tf32(self._tf32):
                return compiled({})

        return decide

    def _audited(
        self,
        name: str,
        function: Callable[[Tensors], Tensors],
        make_inputs: Callable[[], Tensors],
        changes: dict[str, Callable[[], None]],
    ) -> Captured:
        captured, policy = Captured(name, function, make_inputs(), self._state(), self._speedups), self._policy.policy
        later = {"new weights": policy.shake_weights, "new schedule values": lambda: policy.clock.set(10**12, 0.9)}
        Audit(captured, make_inputs, later | changes, low_precision=self._tf32).run()
        return captured

    def _state(self) -> nn.Module:
        """All that a step changes, but for the rows that it writes."""
        envs, statistics = self._envs, self._envs.statistics
        state = nn.ModuleDict({"policy": self._policy} | ({"env": envs.batch.env} if self.holds_environment else {}))
        state.register_buffer("cursor", self._writer.cursor)
        kinds = {"obs": envs.obs, "state": envs.state, "sum of": statistics.sums, "count of": statistics.counts}
        for kind, tensors in kinds.items():
            for key, tensor in tensors.items():
                state.register_buffer(f"{kind} {key}".replace(".", "/"), tensor)
        return state

    def _random_step(self) -> Tensors:
        return self._batch.random_step(np.random.default_rng(int(torch.randint(999, ()))))
