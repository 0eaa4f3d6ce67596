"""A trained policy in a user's own loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stampede.arrays import Array, Arrays
from stampede.envs.checks import Checks
from stampede.envs.observed import Misfit, blank, flatten_batch, stack_frames, write_observation
from stampede.envs.spec import AGENT, MASK
from stampede.errors import BadInput
from stampede.policies.base import Policy
from stampede.tensors import to_device


class Player:
    """Plays the best action. It stacks frames and keeps memory itself, so call `reset` before each episode."""

    def __init__(self, policy: Policy, agent: int = 0) -> None:
        self.policy, self._agent = policy.eval(), agent
        self._spec = policy.spec.with_critic("own")
        self._checks = Checks(self._spec)
        self._memory: torch.Tensor | None = None
        self.reset()

    def reset(self, rows: Any = None) -> None:
        """Begins new episodes: in a batch, only in the `rows` that a mask or a list of indices names."""
        if rows is None:
            self._obs: Arrays = {}
        elif self._obs:
            self._obs["step"][rows] = -1

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """The action for what the environment returned. `info` is needed if the action mask is in it.

        A batch, as a vector environment gives it, gets a batch of actions. A policy that learnt from a table also
        takes a row or a DataFrame by column names, with the columns of its mask, and gives text actions by their names.
        """
        spec, columns = self._spec, self._spec.columns
        if columns:
            rows = columns.encode(observation)
            if columns.action_mask and MASK not in (info or {}):
                info = {MASK: columns.mask(observation, spec.actions)}
            observation = columns.nest(rows if spec.parts[0].shape else rows[..., 0])
        count = self._batch_size(observation)
        try:
            if count is None:
                write_observation(spec, observed := blank(spec, 1), 0, observation, info or {})
            else:
                observed = flatten_batch(spec, count, observation, info or {})
            self._checks.require(observed)
        except Misfit as misfit:
            raise BadInput(f"The policy cannot act: {misfit.problem}.") from None
        commands = self._decide(observed, count or 1)
        action = spec.action_tree.nest(commands if count else commands[0])
        return np.array(columns.choices, object)[action] if columns and columns.choices else action

    def _batch_size(self, observation: Any) -> int | None:
        """How many observations a batch has. None for a single observation, and for anything that is no batch."""
        part = self._spec.parts[0]
        try:
            shape = np.shape(part.pick(observation))
        except (KeyError, IndexError, TypeError, ValueError):
            return None
        return shape[0] if shape and shape[0] and shape[1:] == part.shape else None

    @torch.no_grad()
    def _decide(self, observed: Arrays, count: int) -> Array:
        spec, policy = self._spec, self.policy
        if self._obs and len(self._obs["step"]) != count:
            if policy.memory_size or spec.frames > 1:
                raise BadInput(f"The policy remembers {len(self._obs['step'])} episodes, not {count}. Call reset().")
            self.reset()
        memory = self._memory if self._obs else policy.blank_memory(count)
        step = self._obs["step"] + 1 if self._obs else np.zeros(count, np.int32)
        self._obs = stack_frames(spec, observed | {AGENT: np.full(count, self._agent)}, step, self._obs)
        action, self._memory = policy.mode(to_device(self._obs, "cpu"), memory)
        return policy.command(action).numpy()


class TeamPlayer:
    """Plays the best actions of a team, with PettingZoo's dictionaries by agent."""

    def __init__(self, policy: Policy, agents: Sequence[str]) -> None:
        self.policy = policy
        self._players = {agent: Player(policy, index) for index, agent in enumerate(agents)}

    def reset(self) -> None:
        for player in self._players.values():
            player.reset()

    def act(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
        """An action for each agent in `observations`. One that is left out begins anew when it returns."""
        if strangers := [agent for agent in observations if str(agent) not in self._players]:
            raise BadInput(f"The policy plays {', '.join(self._players)}, but not {strangers[0]}.")
        for absent in self._players.keys() - set(map(str, observations)):
            self._players[absent].reset()
        infos = infos or {}
        return {agent: self._players[str(agent)].act(obs, infos.get(agent)) for agent, obs in observations.items()}
