"""One agent of a team with unequal spaces, as a policy for that agent's own spaces."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from stampede.arrays import Array
from stampede.envs.spaces.unequal import members_of
from stampede.envs.spec import AGENT, MASK
from stampede.errors import BadInput, nearest
from stampede.networks.torso import Torsos
from stampede.policies.actor_critic import ActorCritic
from stampede.policies.base import Decision, Policy
from stampede.tensors import Tensors


class OneAgent(Policy):
    def __init__(self, policy: Policy, name: str) -> None:
        members = members_of(policy.spec)
        if not members:
            raise BadInput("Only a team with unequal spaces has a policy for each agent. Leave the agent out.")
        if name not in (names := [member.name for member in members]):
            raise BadInput(f"The policy plays {', '.join(names)}, but not {name}.{nearest(name, names)}")
        self.index, self._member = names.index(name), members[names.index(name)]
        super().__init__(self._member.spec)
        self.policy: Policy = _with_own_torsos(policy, self.index)
        self.clock, self.memory_size, self.has_value = policy.clock, policy.memory_size, policy.has_value
        if isinstance(policy, ActorCritic) and policy.distribution.takes_noise:
            own, tree = self.spec.action_tree, policy.action_tree
            self.draw_size = own.width
            self.spread_noise = nn.Buffer(torch.eye(tree.width)[self._member.columns])
            # The others' entries get no noise, so each choice is uniform and each amount at the peak of a Gaussian.
            self._of_others = _log_scale(tree.choices, tree.radius) - _log_scale(own.choices, own.radius)

    def sample(self, obs: Tensors, memory: Tensor | None, rank: Tensor) -> Decision:
        return self.policy.sample(self._of_team(obs), memory, rank)

    def mode(self, obs: Tensors, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.policy.mode(self._of_team(obs), memory)

    def draw(self, obs: Tensors, memory: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        action, log_prob, memory = self.policy.draw(self._of_team(obs), memory, noise @ self.spread_noise)
        return action, log_prob + self._of_others, memory

    def state_value(self, obs: Tensors, memory: Tensor | None) -> Tensor:
        return self.policy.state_value(self._of_team(obs), memory)

    def command(self, action: Tensor) -> Tensor:
        return self._member.command(self.policy.command(action))

    def _of_team(self, obs: Tensors) -> Tensors:
        step, member, flags = obs["step"], self._member, sum(self.policy.spec.choices)
        team = {key: obs[own] for own, key in member.keys.items()}
        if self.spec.masked:
            around = member.flags.start, flags - member.flags.stop
            team[MASK] = nn.functional.pad(obs[MASK].float(), around, value=1) > 0
        return team | {"step": step, AGENT: torch.full_like(step, self.index, dtype=torch.int64)}


def _with_own_torsos(module: Any, agent: int) -> Any:
    """The module without the other agents' torsos. It shares all its weights with the original."""
    if isinstance(module, Torsos):
        return module.torsos[agent]
    if module is None or not any(isinstance(inner, Torsos) for inner in module.modules()):
        return module
    own = copy.copy(module)
    own._modules = {name: _with_own_torsos(inner, agent) for name, inner in module._modules.items()}
    return own


def _log_scale(choices: tuple[int, ...], radii: Array) -> float:
    """The negative log-probability of uniform choices, and of standard normal amounts at their means."""
    amounts = (math.log(2 * math.pi) / 2 + math.log(radius or 1) for radius in radii)
    return sum(map(math.log, choices)) + sum(amounts)
