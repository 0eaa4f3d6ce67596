"""A VMAS environment, as a team."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from stampede.envs.batched.base import BatchedEnv, BatchStep, Observed, space_of
from stampede.envs.spec import Space
from stampede.errors import BadInput


class VmasBatch(BatchedEnv):
    """VMAS leaves resets to its caller, and takes their places from the host."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        env.terminated_truncated, env.dict_spaces = True, False
        self.agents = tuple(agent.name for agent in env.agents)
        self.observation_space = self._common("observation", [space_of(each) for each in self._observations()])
        self.action_space = self._common("action", [_space(env.get_agent_action_space(each)) for each in env.agents])

    def reset(self, seed: int) -> Observed:
        return Observed(_by_lane(self.env.reset(seed=seed)))

    def step(self, action: Tensor) -> BatchStep:
        env, agents = self.env, len(self.agents)
        actions = action.reshape(env.num_envs, agents, -1).unbind(1)
        observations, rewards, terminated, truncated, infos = env.step(list(actions))
        observed = final = Observed(_by_lane(observations), self._shared_info(infos))
        if ended := (terminated | truncated).nonzero().flatten().tolist():
            if len(ended) == env.num_envs:
                env.reset(return_observations=False)
            else:
                for index in ended:
                    env.reset_at(index, return_observations=False)
            observed = Observed(_by_lane(self._observations()))
        terminated, truncated = (flags.repeat_interleave(agents) for flags in (terminated, truncated))
        return BatchStep(observed, _by_lane(rewards), terminated, truncated, final)

    def _observations(self) -> list[Any]:
        return self.env.get_from_scenario(get_observations=True, get_rewards=False, get_infos=False, get_dones=False)[0]

    def _shared_info(self, infos: list[dict[str, Any]]) -> dict[str, Tensor]:
        keys = [key for key in infos[0] if all(isinstance(info.get(key), Tensor) for info in infos)]
        single = [key for key in keys if all(info[key].numel() == self.env.num_envs for info in infos)]
        return {key: _by_lane([info[key].flatten() for info in infos]) for key in single}

    def _common(self, kind: str, each: list[Space]) -> Space:
        for agent, space in zip(self.agents, each, strict=True):
            if space != each[0]:
                raise BadInput(
                    f"All agents must have the same {kind} space, but {self.agents[0]} has {each[0]} and {agent} has "
                    f"{space}. Pad them in the scenario."
                )
        return each[0]


def _by_lane(by_agent: list[Any]) -> Any:
    if isinstance(by_agent[0], dict):
        from tensordict import TensorDict  # takes a second, since it imports the compiler

        by_agent = [TensorDict(each).auto_batch_size_(1) for each in by_agent]
    return torch.stack(by_agent, 1).flatten(0, 1)


def _space(old: Any) -> Space:
    """Converts a space of Gym, which VMAS uses, to Gymnasium's."""
    if hasattr(old, "nvec"):
        return spaces.MultiDiscrete(old.nvec)
    return spaces.Discrete(old.n) if hasattr(old, "n") else spaces.Box(old.low, old.high)
