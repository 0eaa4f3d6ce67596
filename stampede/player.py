"""A trained policy in a user's own loop, one observation at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stampede.envs.observed import Misfit, blank, check_observed, stack_frames, write_observation
from stampede.envs.spec import AGENT
from stampede.errors import BadInput
from stampede.policies.base import Policy
from stampede.tensors import Arrays, to_device


class Player:
    """Plays the best action. It stacks frames and keeps memory itself, so call `reset` before each episode."""

    def __init__(self, policy: Policy, agent: int = 0) -> None:
        self.policy, self._agent = policy.eval(), agent
        self._spec = policy.spec.with_critic("own")
        self.reset()

    def reset(self) -> None:
        self._obs: Arrays = {}
        self._memory = self.policy.blank_memory(1)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """The action for what the environment returned. `info` is needed if the action mask is in it."""
        spec = self._spec
        observed = blank(spec, 1) | {AGENT: np.array([self._agent])}
        try:
            write_observation(spec, observed, 0, observation, info or {})
            check_observed(spec, observed, final=np.zeros(1, bool))
        except Misfit as misfit:
            raise BadInput(f"The policy cannot act: {misfit.problem}.") from None
        step = self._obs["step"] + 1 if self._obs else np.zeros(1, np.int32)
        self._obs = stack_frames(spec, observed, step, self._obs)
        with torch.no_grad():
            action, self._memory = self.policy.exploit(to_device(self._obs, "cpu"), self._memory)
            return self.policy.command(action).numpy().astype(spec.actions.dtype)[0]


class TeamPlayer:
    """The same for a team, with PettingZoo's dictionaries by agent."""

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
