"""A simulator with a Dict observation and an action mask, with a wrapper and an encoder of its own."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class Warehouse(gym.Env):
    """Parcels arrive one by one. Put each into a bin that has room; a bin that is exactly full ships and pays."""

    def __init__(self, bins=3, room=6):
        self.bins, self.room = bins, room
        self.observation_space = gym.spaces.Dict(
            free=gym.spaces.MultiDiscrete([room + 1] * bins),
            parcel=gym.spaces.Discrete(3, start=1),
            action_mask=gym.spaces.MultiBinary(bins),
        )
        self.action_space = gym.spaces.Discrete(bins)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free = np.full(self.bins, self.room)
        return self.next_parcel(), {}

    def step(self, action):
        if self.free[action] < self.parcel:
            raise ValueError(f"Parcel {self.parcel} does not fit bin {action}")
        self.free[action] -= self.parcel
        shipped = self.free[action] == 0
        if shipped:
            self.free[action] = self.room
        observation = self.next_parcel()
        return observation, float(shipped), not observation["action_mask"].any(), False, {}

    def next_parcel(self):
        self.parcel = self.np_random.integers(1, 4)
        return {"free": self.free.copy(), "parcel": self.parcel, "action_mask": np.int8(self.free >= self.parcel)}


class LeftoverEncoder(nn.Module):
    """Describes each bin by the room that the parcel would leave in it."""

    def __init__(self, observation_space):
        super().__init__()
        self.embedding = nn.Embedding(int(observation_space["free"].nvec.max()), 8)

    def forward(self, observation):
        leftover = observation["free"] - observation["parcel"][:, None]
        return self.embedding(torch.clamp(leftover + 1, min=0)).flatten(1)
