"""A policy that itself does the rescaling which `env.wrappers` did to its observations and actions in training."""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from stampede.envs.spaces.spec_json import spec_from_json
from stampede.envs.spec import OBSERVATION, Spec
from stampede.envs.wrapping.conversion import Affine, Conversion
from stampede.policies.base import Decision, Policy
from stampede.tensors import Tensors, torch_type


class Converted(Policy):
    """Takes the environment's own observations, and gives commands in its own units."""

    def __init__(self, policy: Policy, conversion: Conversion) -> None:
        assert conversion.raw_spec
        raw, spec = spec_from_json(conversion.raw_spec), policy.spec
        observations = raw.observations if conversion.observations else spec.observations
        actions = raw.actions if conversion.actions else spec.actions
        super().__init__(Spec(observations, actions, spec.masked, spec.frames, columns=spec.columns, sets=spec.sets))
        self.policy, self.clock, self.memory_size = policy, policy.clock, policy.memory_size
        self.draw_size, self.has_value = policy.draw_size, policy.has_value
        self.observations = _Rescale(conversion.observations) if conversion.observations else None
        self.actions = _Rescale(conversion.actions) if conversion.actions else None
        if isinstance(raw.actions, spaces.Box):
            self.low, self.high = (nn.Buffer(torch.tensor(end).double()) for end in (raw.actions.low, raw.actions.high))

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        return self.policy.sample(self._wrapped(obs), memory, rank)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.policy.mode(self._wrapped(obs), memory)

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        action, log_prob, memory = self.policy.draw(self._wrapped(obs), memory, noise)
        if self.actions:
            log_prob = log_prob - self.actions.factor.abs().log().expand_as(self.low).sum().float()
        return action, log_prob, memory

    def state_value(self, obs: Tensors, memory: Tensor | None) -> Tensor:
        return self.policy.state_value(self._wrapped(obs), memory)

    def command(self, action: Tensor) -> Tensor:
        command = self.policy.command(action)
        return command if self.actions is None else self.actions(command).maximum(self.low).minimum(self.high)

    def _wrapped(self, obs: Tensors) -> Tensors:
        if self.observations is None:
            return obs
        return obs | {OBSERVATION: self.observations(obs[OBSERVATION]).to(torch_type(self.policy.spec.parts[0].dtype))}


class _Rescale(nn.Module):
    def __init__(self, steps: list[Affine]) -> None:
        super().__init__()
        total, shift = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
        for step in steps:
            factor, offset = (torch.tensor(values, dtype=torch.float64) for values in step)
            total, shift = total * factor, shift * factor + offset
        self.factor, self.offset = nn.Buffer(total), nn.Buffer(shift)

    def forward(self, x: Tensor) -> Tensor:
        return x.double() * self.factor + self.offset
