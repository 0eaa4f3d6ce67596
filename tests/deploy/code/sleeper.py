"""A simulator that needs next to no CPU, so that one machine can stand in for a cluster."""

import time

import gymnasium as gym
import numpy as np


class Sleeper(gym.Env):
    """The best action is the place of the observation's largest value."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(4)

    def __init__(self, seconds=0.02):
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 50
        return self.look(), {}

    def step(self, action):
        time.sleep(self.seconds)
        reward, self.left = float(action == self.seen.argmax()), self.left - 1
        return self.look(), reward, False, self.left == 0, {}

    def look(self):
        self.seen = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.seen
