"""Mocks of simulators that limit where and how often they are made. Each notes in the folder `log` who made it."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch
from tensordict import TensorDict

from tests.envs import Dial

made = []  # in this process


def _note(log, count, refuses_driver):
    is_role = psutil.Process().cmdline()[0].startswith("ray::")
    if refuses_driver and not is_role:
        raise OSError("This machine has no licence.")
    with Path(log, str(os.getpid())).open("a") as file:
        print(count, file=file)


def sizes_made(log):
    """By each process."""
    return sorted([int(size) for size in file.read_text().split()] for file in Path(log).iterdir())


class OnlyOne:
    """An rsl_rl environment that, like Isaac Lab, allows one simulation in a process's life, even after `close`."""

    num_actions = 1

    def __init__(self, num_envs, device, log, pay=1.0, refuses_driver=False):
        if made:
            raise RuntimeError("Simulation context already exists.")
        made.append(self)
        _note(log, num_envs, refuses_driver)
        self.num_envs, self.device, self.pay, self.closed = num_envs, device, pay, False
        self.time = torch.zeros(num_envs, device=device)

    def reset(self):
        self.time.zero_()

    def get_observations(self):
        picture = self.time.to(torch.uint8)[:, None, None, None].repeat(1, 8, 8, 3)
        return TensorDict({"policy": self.time[:, None].clone(), "camera": picture}, [self.num_envs])

    def step(self, action):
        assert not self.closed
        self.time = (self.time + 1) % 5
        return self.get_observations(), torch.full_like(self.time, self.pay), self.time == 0, {}

    def close(self):
        self.closed = True


def licensed(log):
    _note(log, 1, refuses_driver=True)
    return Dial()


class Counting(gym.vector.VectorRewardWrapper):
    """Counts the rewards that pass, which the trials of a wrapper make up by the hundred."""

    seen = 0

    def rewards(self, rewards):
        self.seen += 1
        return np.asarray(rewards)
