"""CPU seconds until 95 of 100 goals are reached: Stampede's general presets against Stable-Baselines3 with HER.

Each runs in this process on one thread. The time includes its start, but neither imports nor evaluations.
The maze needs gymnasium-robotics.

    python -m benchmarks goals bits maze --library stampede sb3 --seeds 0 1 2
"""

import functools
import tempfile
import time
from collections.abc import Mapping
from typing import NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

import stampede
from benchmarks.result_file import ResultFile, parser_for
from stampede.actors.evaluator import Evaluator

SHARE, EPISODES = 0.95, 100


class BitFlip(gym.Env):
    """Each action flips one bit. Every step costs 1 until the bits are the goal's (Andrychowicz et al. 2017)."""

    def __init__(self, bits=20):
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict({key: gym.spaces.MultiBinary(bits) for key in keys})
        self.action_space, self.size = gym.spaces.Discrete(bits), bits

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.steps = self.np_random.integers(2, size=(2, self.size), dtype=np.int8), 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.bits, self.goal, {}))
        return self.observe(), reward, reward == 0, self.steps == self.size, {"is_success": reward == 0}

    def observe(self):
        return {"observation": self.bits.copy(), "achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(np.float32)


gym.register("BitFlip-v0", "benchmarks.goals:BitFlip")


class Task(NamedTuple):
    id: str
    algorithm: str
    success: str  # the key in the info
    every: int  # steps between evaluations
    kwargs: Mapping = {}


TASKS = {
    "bits": Task("benchmarks.goals:BitFlip-v0", "dqn", "is_success", 2500),
    "maze": Task("gymnasium_robotics:PointMaze_UMaze-v3", "sac", "success", 2500, {"continuing_task": False}),
    "maze-stay": Task("gymnasium_robotics:PointMaze_UMaze-v3", "sac", "success", 2500),
}
SB3 = {
    "dqn": {"train_freq": 8, "target_update_interval": 400, "exploration_fraction": 0.15, "gamma": 0.98},
    "sac": {"train_freq": 2, "gamma": 0.99, "tau": 0.01, "ent_coef": "auto_0.1"},
}
"""The presets' rate, and their sampled steps for each step played. Its own defaults are not meant for these tasks."""


def with_stampede(task, seed, seconds, settings):
    unpaid, work, train = [], Evaluator.work, stampede.train

    @functools.wraps(work)
    def off_the_clock(evaluator):
        start, evaluated = time.process_time(), work(evaluator)
        unpaid.append(time.process_time() - start)
        return evaluated

    class GiveUp(stampede.Callback):
        def on_metrics(self, run, row):
            if time.process_time() - began - sum(unpaid) > seconds:
                run.stop("out of time")

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Evaluator, "work", off_the_clock):
        given = [f"env.kwargs.{key}={value}" for key, value in task.kwargs.items()]
        given += [f"env.id={task.id}", f"seed={seed}", f"run.dir={folder}", "run.backend=local", "wandb.mode=disabled"]
        given += [f"eval.objective=info/{task.success}", f"run.target_objective={SHARE}", f"eval.episodes={EPISODES}"]
        given += [f"eval.every_steps={task.every}", f"eval.envs={EPISODES // 2}"]
        began = time.process_time()
        summary = train(task.algorithm, given + settings, [GiveUp()])
        return time.process_time() - began - sum(unpaid), summary.best.env_steps, summary.best.objective


def with_sb3(task, seed, seconds, _):
    from stable_baselines3 import DQN, SAC, HerReplayBuffer

    began, unpaid, best = time.process_time(), 0.0, 0.0
    judges = [gym.make(task.id, **task.kwargs) for _ in range(EPISODES)]
    unpaid += time.process_time() - began
    model = {"dqn": DQN, "sac": SAC}[task.algorithm](
        "MultiInputPolicy",
        gym.make(task.id, **task.kwargs),
        replay_buffer_class=HerReplayBuffer,
        learning_rate=1e-3,
        batch_size=256,
        learning_starts=1000,
        policy_kwargs={"net_arch": [128, 128] if task.algorithm == "sac" else [256, 256]},
        seed=seed,
        device="cpu",
        **SB3[task.algorithm],
    )

    def success():
        playing, reached = {env: env.reset()[0] for env in judges}, 0
        while playing:
            batch = {key: np.stack([obs[key] for obs in playing.values()]) for key in model.observation_space.spaces}
            for env, action in zip(list(playing), model.predict(batch, deterministic=True)[0], strict=True):
                playing[env], _, terminated, truncated, info = env.step(action)
                if terminated or truncated:
                    reached += float(info[task.success])
                    del playing[env]
        return reached / EPISODES

    def go_on(*_):
        nonlocal unpaid, best
        if model.num_timesteps % task.every == 0:
            start, best = time.process_time(), max(best, success())
            unpaid += time.process_time() - start
        return best < SHARE and time.process_time() - began - unpaid < seconds

    model.learn(200_000 if task.algorithm == "dqn" else 10**7, go_on)
    return time.process_time() - began - unpaid, model.num_timesteps, best


def main():
    parser = parser_for("goals", __doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--library", nargs="+", choices=["stampede", "sb3"], default=["stampede", "sb3"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=600, help="after which a run gives up")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for Stampede")
    options = parser.parse_args()
    results = ResultFile(options)
    torch.set_num_threads(1)
    for seed in options.seeds:
        for name in options.tasks:
            for library in options.library:
                train = with_stampede if library == "stampede" else with_sb3
                seconds, steps, success = train(TASKS[name], seed, options.seconds, options.set)
                outcome = {"seconds": round(seconds, 1), "steps": steps, "success": success}
                results.add({"task": name, "library": library, "seed": seed, "settings": options.set} | outcome)
