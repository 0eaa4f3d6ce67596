"""A task that cannot be solved without memory: `env.factory=stampede.envs.recall:Recall`."""

from typing import Any

import gymnasium as gym
import numpy as np

from stampede.arrays import Array


class Recall(gym.Env[Array, Any]):
    """The first observation shows one of `cues` cues. After `delay` blank ones, the agent is asked for it.

    The right answer earns 1 and anything else 0, so a policy without memory scores 1 / `cues`.
    """

    def __init__(self, cues: int = 4, delay: int = 8) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (cues + 1,))  # the cue, and whether it is asked for
        self.action_space = gym.spaces.Discrete(cues)
        self._cues, self._question = cues, delay + 1

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(self._cues)), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        answered = self._time == self._question
        self._time += 1
        return self._observe(), float(answered and action == self._cue), answered, False, {}

    def _observe(self) -> Array:
        observation = np.zeros(self._cues + 1, np.float32)
        observation[self._cue] = self._time == 0
        observation[-1] = self._time == self._question
        return observation
