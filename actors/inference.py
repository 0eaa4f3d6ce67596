"""The policy as a collector runs it: compiled, captured, audited, with its recurrent state inside."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from stampede.arrays import Array, Batch, is_tensor, select
from stampede.capture.audit import Audit
from stampede.capture.graph import Captured, Speedups, preserved
from stampede.envs.spaces.dummy import random_observations
from stampede.multipliers import GREEDY
from stampede.networks.user_encoder import can_be_compiled, speedups_for, user_encoders
from stampede.policies.base import EXPLORATION, Decision, Policy
from stampede.policies.weights import Weights
from stampede.tensors import Tensors, start_to_host, to_device

REPORTED = "reported/"


class StatefulPolicy(nn.Module):
    """A policy with each lane's recurrent and exploration state.

    `rank` [group, lane] is each lane's place from 0 to 1 among the run's environments, and sets how much it explores.
    The lanes in the mask `greedy` do not explore at all.
    """

    def __init__(self, policy: Policy, rank: Tensor, samples: bool = True, greedy: Tensor | None = None) -> None:
        super().__init__()
        self.policy, self.samples = policy, samples
        self.rank = nn.Buffer(rank)
        self.greedy_lanes = None if greedy is None else nn.Buffer(greedy.to(rank.device))
        self.memory = nn.Buffer(rank.new_zeros(*rank.shape, policy.memory_size))
        self.exploration = nn.Buffer(rank.new_zeros(*rank.shape, policy.exploration_size))
        self.groups = nn.Buffer(torch.arange(len(rank), device=rank.device)[:, None])

    def step(self, obs: Tensors) -> Tensors:
        """`obs` also has the `group` [1], a tensor so that one graph serves all, and perhaps the mask `acting`."""
        memory = self.memory.index_select(0, obs["group"])[0] if self.policy.memory_size else None
        if self.samples:
            if self.policy.exploration_size:
                obs = obs | {EXPLORATION: self.exploration.index_select(0, obs["group"])[0]}
            decision = self.policy.sample(obs, memory, self.rank.index_select(0, obs["group"])[0])
            if self.greedy_lanes is not None:
                greedy, best = self.greedy_lanes.index_select(0, obs["group"])[0], self.policy.mode(obs, memory)[0]
                decision.stored.update({GREEDY: greedy, "action": select(greedy, best, decision.stored["action"])})
        else:
            action, next_memory = self.policy.mode(obs, memory)
            decision = Decision({"action": action}, {}, next_memory)
        outputs = decision.stored | {"command": self.policy.command(decision.stored["action"])}
        if memory is not None and decision.memory is not None:
            outputs["memory"] = memory  # the state before the step, to replay it from
            _move_on(self.memory, memory, decision.memory, obs)
        if decision.exploration is not None:
            _move_on(self.exploration, obs[EXPLORATION], decision.exploration, obs)
        return outputs | {REPORTED + name: value for name, value in decision.reported.items()}


class InferencePolicy(StatefulPolicy):
    """Captures the policy by itself. It takes a copy of the policy that nothing else trains."""

    def __init__(
        self,
        policy: Policy,
        rank: Tensor,
        device: torch.device,
        speedups: Speedups,
        samples: bool = True,
        greedy: Tensor | None = None,
    ) -> None:
        super().__init__(policy.eval().requires_grad_(False), rank, samples, greedy)
        speedups = speedups_for(policy, speedups).compiled_if(can_be_compiled(policy, training=False))
        self.to(device)
        self._has_state = bool(policy.memory_size or policy.exploration_size)
        everyone = {"acting": torch.ones(rank.shape[1], dtype=torch.bool, device=device)} if self._has_state else {}
        self._of_group = [{"group": group} | everyone for group in self.groups]  # inputs that need no upload
        self._rng = np.random.default_rng(0)
        self._step = Captured("policy", speedups.compile(self.step), self._dummy_inputs(), self, speedups)
        inputs = self._step.inputs
        self._host_inputs = {key: values.numpy() for key, values in inputs.items()} if device.type == "cpu" else {}

    @classmethod
    def greedy(cls, policy: Policy, lanes: int) -> "InferencePolicy":
        """One that plays the best action, on the CPU."""
        cpu = torch.device("cpu")
        inference = cls(policy, torch.zeros(1, lanes), cpu, Speedups.on(cpu, "actors", False, True), samples=False)
        inference.audit()
        return inference

    def act(self, obs: Batch, group: int = 0, acting: Array | None = None) -> Callable[[], Batch]:
        """Sets a GPU to work; see `stampede.actors.collector.Act`. Tensors give tensors, and numpy gives numpy."""
        some = {"acting": acting} if self._has_state and acting is not None else {}
        if is_tensor(obs["step"]):
            decided = self._step(obs | self._of_group[group] | to_device(some, self.rank.device))
            return lambda: decided
        if self.rank.is_cuda:
            return start_to_host(self._step(self._of_group[group] | to_device(obs | some, self.rank.device)))
        given = obs | {"group": group, "acting": True} | some
        for key, buffer in self._host_inputs.items():
            buffer[...] = given[key]
        with torch.no_grad():
            arrays = {key: values.numpy().copy() for key, values in self._step.replay().items()}
        return lambda: arrays

    def audit(self, step: Captured | None = None) -> None:
        if self._step.speedups.has_cpu_graph and user_encoders(self.policy):
            return  # such an encoder may count or draw in Python, so two calls need not agree
        changes = {"new weights": self._load_other_weights, "new schedule values": self._load_later_clock}
        Audit(step or self._step, self._dummy_inputs, changes).run()

    def compile(self) -> None:
        """Does the compiling that was put off at the start."""
        speedups = self._step.speedups.undeferred()
        step = Captured("policy", speedups.compile(self.step), self._step.inputs, self, speedups)
        self.audit(step)
        self._step = step

    def _dummy_inputs(self) -> Tensors:
        groups, lanes = self.rank.shape
        obs = random_observations(self.policy.spec.with_critic("own"), lanes, self._rng)
        obs |= {"acting": self._rng.random(lanes) < 0.75} if self._has_state else {}
        return to_device(obs, self.rank.device) | {"group": self.groups[self._rng.integers(groups)]}

    def _load_other_weights(self) -> None:
        with preserved(self.policy):
            self.policy.shake_weights()
            weights = Weights.of(self.policy, 0)
        weights.copy_into(self.policy)

    def _load_later_clock(self) -> None:
        weights = Weights.of(self.policy, 0)
        weights.arrays["clock.env_steps"] += 10**12
        weights.arrays["clock.progress"].fill(0.9)
        weights.copy_into(self.policy)


def _move_on(state: Tensor, before: Tensor, after: Tensor, obs: Tensors) -> None:
    """Writes a group's `state` [group, lane, size]. A lane that does not act keeps the state that it had."""
    state.index_copy_(0, obs["group"], (select(obs["acting"], after, before) if "acting" in obs else after)[None])
