"""Inputs that grow in one way, and otherwise cost next to nothing."""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces
from pettingzoo import ParallelEnv

_STEPS = 25  # of an episode


class Keys(gym.Env):
    """Observes a Dict with so many pairs of numbers."""

    action_space = spaces.Discrete(3)

    def __init__(self, size: int) -> None:
        self.observation_space = spaces.Dict({f"key {index}": spaces.Box(0, 1, (2,)) for index in range(size)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self._time += 1
        return self._observe(), float(action == 1), False, self._time == _STEPS, {}

    def _observe(self) -> dict:
        pairs = self.np_random.random((len(self.observation_space), 2), np.float32)
        return dict(zip(self.observation_space, pairs, strict=True))


class Team(ParallelEnv):
    """So many agents, who each observe four numbers."""

    def __init__(self, size: int) -> None:
        self.metadata, self._rng = {}, np.random.default_rng()
        self.possible_agents = [f"agent {index}" for index in range(size)]
        self._widths = dict.fromkeys(self.possible_agents, 4)

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(0, 1, (self._widths[agent],))

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(3)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.agents, self._time = self.possible_agents[:], 0
        return self._observe(), {}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        self._time += 1
        self.agents = self.agents * (self._time < _STEPS)
        rewards = {agent: float(action == 1) for agent, action in actions.items()}
        return self._observe(), rewards, dict.fromkeys(actions, False), dict.fromkeys(actions, not self.agents), {}

    def _observe(self) -> dict:
        return {agent: self._rng.random(width, np.float32) for agent, width in self._widths.items()}


class UnequalTeam(Team):
    """One of them observes a number more."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._widths["agent 0"] += 1


def table(rows: int) -> pd.DataFrame:
    """The episode, the action and the reward, and then 50 columns of numbers and one of names."""
    rng = np.random.default_rng(0)
    first = {
        "episode": np.arange(rows) // _STEPS,
        "action": rng.choice(["buy", "sell"], rows),
        "reward": rng.random(rows),
    }
    numbers = {f"x{index}": rng.random(rows).round(4) for index in range(50)}
    return pd.DataFrame(first | numbers | {"shop": rng.choice(["north", "south", "west"], rows)})
