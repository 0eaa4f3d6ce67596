"""One agent of a team with unequal spaces, as a policy for that agent's own spaces."""

import copy
import math

import torch
from torch import Tensor, nn

from stampede.arrays import Array
from stampede.envs.spaces.dummy import random_observations
from stampede.envs.spaces.unequal import members_of
from stampede.envs.spec import AGENT, MASK
from stampede.errors import BadInput, nearest
from stampede.networks.torso import Torsos
from stampede.policies.actor_critic import ActorCritic
from stampede.policies.base import Decision, Policy
from stampede.tensors import Tensors, to_device


class OneAgent(Policy):
    """The team's networks get stand-ins for the other agents' observations, which decide nothing for this agent."""

    def __init__(self, policy: Policy, name: str) -> None:
        members = members_of(policy.spec)
        if not members:
            raise BadInput("Only a team with unequal spaces has a policy for each agent. Leave the agent out.")
        if name not in (names := [member.name for member in members]):
            raise BadInput(f"The policy plays {', '.join(names)}, but not {name}.{nearest(name, names)}")
        self.index, self._member = names.index(name), members[names.index(name)]
        super().__init__(self._member.spec)
        self.policy, self.clock = _with_own_torsos(policy, self.index), policy.clock
        self.memory_size = policy.memory_size
        self.has_value, self.stand_ins = policy.has_value, nn.Module()
        self._keys = [part.key for part in policy.spec.parts]
        example = to_device(random_observations(policy.spec, 1), "cpu")
        for place, key in enumerate(self._keys):
            self.stand_ins.register_buffer(str(place), example[key])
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
        stand_ins = zip(self._keys, self.stand_ins.buffers(), strict=True)
        team = {key: row.expand(step.shape[0], *row.shape[1:]) for key, row in stand_ins}
        team |= {key: obs[own] for own, key in member.keys.items()}
        if self.spec.masked:
            around = member.flags.start, flags - member.flags.stop
            team[MASK] = nn.functional.pad(obs[MASK].float(), around, value=1) > 0
        return team | {"step": step, AGENT: torch.full_like(step, self.index, dtype=torch.int64)}


def _with_own_torsos(policy: Policy, agent: int) -> Policy:
    """The policy without the other agents' torsos. It shares all its modules with the original."""
    own = copy.copy(policy)
    own._modules = {
        name: module.torsos[agent] if isinstance(module, Torsos) else module for name, module in policy._modules.items()
    }
    return own


def _log_scale(choices: tuple[int, ...], radii: Array) -> float:
    """The negative log-probability of uniform choices, and of standard normal amounts at their means."""
    amounts = (math.log(2 * math.pi) / 2 + math.log(radius or 1) for radius in radii)
    return sum(map(math.log, choices)) + sum(amounts)
