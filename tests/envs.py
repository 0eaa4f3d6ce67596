"""Small environments and encoders whose right answers are known."""

import contextlib
import logging
import os
import random
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn


class Echo(gym.Env):
    """Observes (its own number, episode, step, last action), always in the same array, as float64."""

    made = 0

    def __init__(self, length=5, actions=3, start=0, ending="terminated", reward=1.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = spaces.Discrete(actions, start=start)
        self.length, self.ending, self.reward = length, ending, reward
        self.state = np.array([Echo.made % 1000, -1, 0, 0], np.float64)
        Echo.made += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[1:] = self.state[1] + 1, 0, 0
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state[2:] = self.state[2] + 1, action
        over = self.state[2] >= self.length
        return self.state, self.reward, over and self.ending != "truncated", over and self.ending != "terminated", {}


class Constant(gym.Env):
    """One observation and reward 1, until a time limit."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=4, terminates=False, box=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if box else self.action_space
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return np.ones(1, np.float32), 1.0, over and self.terminates, over and not self.terminates, {}


class Swerves(Constant):
    """Pays 1 for each action that differs from the one before."""

    last = False

    def step(self, action):
        observation, _, *rest = super().step(action)
        swerved, self.last = self.last != np.any(action > 0), np.any(action > 0)
        return observation, float(swerved), *rest


class Dial(Constant):
    """Pays `level` for action 1, which also costs 1. Its info tells the level that the episode began with."""

    def __init__(self, level=1.0, length=4, noise=0.0):
        super().__init__(length)
        self.level, self.noise = level, noise

    def set_level(self, level):
        self.level = float(level)

    def add_level(self, amounts, times=1):
        self.level += times * sum(amounts)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.cost, self.first_level, self.luck = 0, self.level, self.np_random.normal()
        return super().reset()

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        self.cost += int(action)
        info = {"level": self.first_level, "cost": self.cost, "luck": self.luck, "idle": not self.cost, "note": "text"}
        return observation, self.level * int(action) + self.noise * self.luck, terminated, truncated, info


class Fading(Constant):
    """Pays less in each copy that is made, so that a run's first evaluation stays its best."""

    made = 0

    def __init__(self):
        super().__init__()
        Fading.made += 1
        self.pay = 1 / Fading.made

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


class Hanging(Constant):
    def __init__(self, methods):
        super().__init__()
        self.methods = methods

    def reset(self, **arguments):
        while "reset" in self.methods:
            with contextlib.suppress(Exception):
                time.sleep(1)
        return super().reset(**arguments)

    def close(self):
        time.sleep(60 * ("close" in self.methods))


class OldGym(Constant):
    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32)


NESTED = spaces.Dict(
    [
        ("z", spaces.Discrete(3, start=-1)),
        ("arm", spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.MultiBinary(3)])),
        ("eye", spaces.Box(0, 255, (9, 9, 3), np.uint8)),
        ("dials", spaces.MultiDiscrete([2, 4], start=[5, 0])),
    ]
)
SPACES = {
    "vector": spaces.Box(-1, 1, (3,)),
    "scalar": spaces.Box(-1, 1, ()),
    "int16": spaces.Box(-5, 5, (3,), np.int16),
    "sensors": spaces.Box(0, 255, (3,)),
    "uint32": spaces.Box(0, 9, (3,), np.uint32),
    "bool": spaces.Box(0, 1, (3,), np.bool_),
    "float16": spaces.Box(-1, 1, (2, 3), np.float16),
    "gray": spaces.Box(0, 255, (40, 40), np.uint8),
    "chw": spaces.Box(0, 255, (3, 36, 40), np.uint8),
    "hwc": spaces.Box(0, 1, (12, 10, 3)),
    "volume": spaces.Box(0, 1, (6, 6, 6)),
    "volume_with_channels": spaces.Box(0, 1, (5, 6, 7, 2)),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -2]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "nested": NESTED,
    "text": spaces.Text(5),
    "pair": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]),
    "lopsided": spaces.Box(np.array([0.1, -7]), np.array([0.3, 100]), dtype=np.float64),
    "unbounded": spaces.Box(np.float32([-np.inf, 3, -2]), np.float32([np.inf, np.inf, 2])),
    "matrix": spaces.Box(-2, 2, (2, 2)),
}


class Sampled(gym.Env):
    """Random observations from a space in `SPACES`. Refuses an action outside its action space."""

    def __init__(self, observations="vector", actions="discrete"):
        self.observation_space, self.action_space = SPACES[observations], SPACES[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 0.5, self.np_random.random() < 0.2, False, {}


class Masked(gym.Env):
    """Refuses masked actions. The final observation allows none, or has no mask at all."""

    def __init__(self, where="observation", multi=False):
        self.where, self.sizes = where, [4, 3] if multi else [4]
        self.action_space = spaces.MultiDiscrete(self.sizes) if multi else spaces.Discrete(4, start=2)
        self.observation_space = spaces.Box(0, 1, (2,))
        if where == "observation":
            mask = spaces.MultiBinary(sum(self.sizes))
            self.observation_space = spaces.Dict(x=self.observation_space, action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        chosen = np.atleast_1d(action - self.action_space.start)
        assert all(mask[index] for mask, index in zip(self.masks, chosen, strict=True)), "a masked action"
        self.time += 1
        observation, info = self.observe()
        return observation, 1.0, self.time == 6, False, info

    def observe(self):
        over = self.time == 6
        self.masks = tuple(np.int8(self.np_random.permutation(size) < (0 if over else 2)) for size in self.sizes)
        x = self.np_random.random(2, np.float32)
        if self.where == "observation":
            return {"x": x, "action_mask": np.concatenate(self.masks)}, {}
        return x, {} if over else {"action_mask": self.masks if len(self.sizes) > 1 else self.masks[0]}


class Faulty(Echo):
    """Goes wrong at step 3; with `only`, just in the copy of that number."""

    def __init__(self, fault, only=None):
        super().__init__(length=10)
        self.fault = fault if only in (None, self.state[0]) else None

    def step(self, action):
        observation, reward, *rest = super().step(action)
        match self.fault if self.state[2] == 3 else None:
            case "nan":
                observation = observation * np.nan
            case "overflow":
                observation = observation + 1e300
            case "reward":
                reward = np.inf
            case "shape":
                observation = observation[:1]
            case "raise":
                raise ZeroDivisionError("the simulator broke")
            case "exit":
                os._exit(1)
            case "exit_on_ray" if "RAY_RAYLET_PID" in os.environ:
                os._exit(1)
        return observation, reward, *rest


class WarnsOnRay(gym.Wrapper):
    def step(self, action):
        if "RAY_RAYLET_PID" in os.environ:
            logging.getLogger("stampede.mine").warning("process %d steps", os.getpid(), extra={"topic": "steps"})
        return super().step(action)


class Sabotaged(Echo):
    """Once for each file that appears in `folder`, does what its name says: crash, hang or nan."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def step(self, action):
        for order in self.folder.glob("*") if self.state[2] == 0 else ():
            try:
                order.unlink()
            except FileNotFoundError:  # another copy took it
                continue
            if order.name == "nan":
                return np.full_like(self.observation_space.sample(), np.nan), 0, False, False, {}
            time.sleep(1000 if order.name == "hang" else 0)
            raise ZeroDivisionError("the simulator broke")
        return super().step(action)


class Unhurried(gym.Wrapper):
    """Leaves the cores to other processes, such as one that is starting."""

    def step(self, action):
        time.sleep(0.004)
        return super().step(action)


class HostReadingEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        return observation / max(observation.abs().max().item(), 1)


class PythonNoiseEncoder(HostReadingEncoder):
    def forward(self, observation):
        return observation + random.random()


class CountingEncoder(HostReadingEncoder):
    calls = 0

    def forward(self, observation):
        self.calls += 1
        return observation * self.calls


class BatchStatisticsEncoder(HostReadingEncoder):
    def forward(self, observation):
        return observation * len(observation)


class UnsavedProjectionEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.projection = torch.randn(space.shape[0], 8)

    def forward(self, observation):
        return observation @ self.projection


class UnflattenedEncoder(HostReadingEncoder):
    def forward(self, observation):
        return observation[..., None]


class RegularisedEncoder(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 8))
        self[0].bias.requires_grad_(False)


class NormalizedEncoder(nn.Sequential):
    def __init__(self, space, width=32):
        super().__init__(nn.Linear(space.shape[0], width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1))


class BatchNormEncoder(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 32), nn.BatchNorm1d(32), nn.ReLU())


class AttentionEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.embed, self.layer = nn.Linear(1, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, observation):
        return self.layer(self.embed(observation[..., None])).flatten(1)


class RecurrentEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.lstm = nn.LSTM(1, 8, batch_first=True)

    def forward(self, observation):
        self.lstm.flatten_parameters()
        return self.lstm(observation[..., None])[0].flatten(1)


class FrozenEncoder(nn.Sequential):
    def __init__(self, space):
        super().__init__(NormalizedEncoder(space).eval().requires_grad_(False), nn.Linear(32, 8))


class RebindingEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.level = nn.Buffer(torch.zeros(space.shape))

    def forward(self, observation):
        self.level = 0.999 * self.level + 0.001 * observation.detach().mean(0)
        return observation - self.level


class BranchingEncoder(HostReadingEncoder):
    def forward(self, observation):
        return observation if observation.sum() > 0 else -observation


class MovingEncoder(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 8)

    def forward(self, observation):
        self.weight.data = self.weight.data.clamp(-1, 1)
        return super().forward(observation)


class NestedEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        assert space == NESTED

    def forward(self, observation):
        assert observation["z"].dtype == torch.int64
        return torch.cat([observation["arm"][0], observation["eye"].mean((1, 2)), observation["z"][:, None]], 1)


class Lookup(nn.Module):
    """Action values from a table, by the observation's first number."""

    def __init__(self, table):
        super().__init__()
        self.table = torch.tensor(table)

    def forward(self, obs, memory, bf16):
        return self.table[obs["observation"][..., 0].long()], None


class Relay(ParallelEnv):
    """Agents who play over different `SPANS` of time. The k-th is paid for action k, and sees only the time."""

    SPANS: ClassVar = {"early": (0, 2), "steady": (0, 4), "late": (1, 5)}
    metadata: ClassVar = {}
    state_space = spaces.Box(0, 50, (2,))

    def __init__(self, fault=None, continuous=False, render_mode=None):
        self.possible_agents = os.environ.get("RELAY_ORDER", "early steady late").split()
        self.fault, self.continuous = fault, continuous

    def observation_space(self, agent):
        return spaces.Box(0, 5, (1,))

    def action_space(self, agent):
        if self.continuous:
            return spaces.Box(-1, 3, ())
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early", "steady"]
        return {agent: np.zeros(1, np.float32) for agent in self.agents}, {}

    def step(self, actions):
        assert set(actions) == {agent for agent, (first, end) in self.SPANS.items() if first <= self.time < end}
        self.time += 1
        rewards = {agent: float(round(float(actions[agent])) == list(self.SPANS).index(agent)) for agent in actions}
        self.agents = [agent for agent, (first, end) in self.SPANS.items() if first <= self.time < end]
        observations = {agent: np.full(1, self.time, np.float32) for agent in [*actions, *self.agents]}
        terminated = {agent: agent not in self.agents and agent != "steady" for agent in actions}
        truncated = {agent: agent not in self.agents and agent == "steady" for agent in actions}
        if self.fault == "vanishes":
            terminated["early"] = False
        if self.fault in ("lingers", "stays dead") and 2 <= self.time < 5:
            self.agents.append("early")
            observations["early"], terminated["early"] = np.zeros(1), self.time == 2 or self.fault == "stays dead"
        if self.fault == "unpaid":
            del rewards["steady"]
        if self.fault == "paid late" and self.time == 3:
            rewards["early"] = 100
        if self.fault == "unseen" and self.time == 4:
            del observations["steady"]
        if self.fault == "nan" and self.time == 3:
            rewards["late"] = np.nan
        return observations, rewards, terminated, truncated, {}

    def state(self):
        if self.fault == "stateless":
            raise NotImplementedError
        if self.fault == "broken state":
            raise ZeroDivisionError
        return np.array([10 * self.time, len(self.agents)], np.float32)

    def render(self):
        return np.full((16, 16, 3), 50 * self.time, np.uint8)


class MaskedRelay(Relay):
    """Refuses the action after the one that pays."""

    MASKS: ClassVar = {agent: np.arange(3) != (place + 1) % 3 for place, agent in enumerate(Relay.SPANS)}

    def reset(self, seed=None, options=None):
        return super().reset()[0], self.infos()

    def step(self, actions):
        assert all(self.MASKS[agent][action] for agent, action in actions.items()), "a masked action"
        return *super().step(actions)[:4], self.infos()

    def infos(self):
        return {agent: {"action_mask": self.MASKS[agent]} for agent in self.agents}


class ShiftedByHash(gym.RewardWrapper):
    """Depends on the process, as the order of a set of strings does."""

    def reward(self, reward):
        return reward + hash("text") % 1000 / 1000
