"""Simulators of a known cost. They sleep, so that one machine can stand in for a cluster of hundreds of cores."""

import time

import gymnasium as gym
import numpy as np


class Sleeper(gym.Env):
    """A step takes `ms` on average, log-normal with `spread`. An episode has 100 to 300 steps."""

    observation_space, action_space = gym.spaces.Box(-5, 5, (32,)), gym.spaces.Discrete(4)

    def __init__(self, ms=20.0, spread=0.0, reset_ms=0.0):
        self.ms, self.spread, self.reset_ms = ms, spread, reset_ms

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.reset_ms / 1000)
        self.left = int(self.np_random.integers(100, 301))
        return self._look(), {}

    def step(self, action):
        if self.ms:
            time.sleep(self.ms / 1000 * self.np_random.lognormal(-(self.spread**2) / 2, self.spread))
        reward, self.left = float(action == self.seen[:4].argmax()), self.left - 1
        return self._look(), reward, False, self.left == 0, {}

    def _look(self):
        self.seen = self.np_random.uniform(-1, 1, 32).astype(np.float32)
        return self.seen


class Frames(gym.Env):
    """Pictures that cost nothing to make, for timing what carries them."""

    observation_space, action_space = gym.spaces.Box(0, 255, (1, 84, 84), np.uint8), gym.spaces.Discrete(4)
    frames = np.random.default_rng(0).integers(0, 256, (64, 1, 84, 84), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.frames[0], {}

    def step(self, action):
        self.steps += 1
        return self.frames[self.steps % 64], float(action == 0), False, self.steps == 500, {}


class SlowLander(gym.Wrapper):
    def __init__(self, ms=20.0):
        super().__init__(gym.make("LunarLander-v3"))
        self.ms = ms

    def step(self, action):
        if self.ms:
            time.sleep(self.ms / 1000)
        return self.env.step(action)
