"""Stable-Baselines3: on the CPU for small networks, as its docs advise, and on the GPU for pixels.

Its DQN has no prioritized replay and no double Q-learning, so it does less work for each sample than the others.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize

from benchmarks.speed.meter import Meter, assignment
from benchmarks.speed.peers.envs import vector
from benchmarks.speed.workloads import Workload


class Native(DummyVecEnv):
    """The vector environment that the other peers get. SB3's own step in Python, or take a process for each copy."""

    def __init__(self, envs: VectorEnv) -> None:
        self.native, self.envs = envs, [gym.Env()] * envs.num_envs
        VecEnv.__init__(self, envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        return self.native.reset()[0]

    def step_wait(self) -> tuple:
        observations, rewards, terminated, truncated, _ = self.native.step(self.actions)
        return observations, rewards.astype(np.float32), terminated | truncated, [{} for _ in rewards]


def environments(workload: Workload) -> VecEnv:
    envs = VecMonitor(Native(vector(workload)))
    return envs if workload.pixels or workload.algorithm == "dqn" else VecNormalize(envs)


def model_for(workload: Workload, seed: int) -> BaseAlgorithm:
    envs, pixels = environments(workload), workload.pixels
    common = {
        "policy": "CnnPolicy" if pixels else "MlpPolicy",
        "env": envs,
        "batch_size": workload.batch_size,
        "policy_kwargs": {"net_arch": [] if pixels else workload.hidden},  # its CNN ends in the layer of 512
        "device": "auto" if pixels else "cpu",
        "seed": seed,
    }
    if workload.algorithm == "ppo":
        return PPO(**common, n_steps=32 if pixels else 8, n_epochs=int(workload.samples_per_step))
    updates = round(envs.num_envs * workload.samples_per_step / workload.batch_size)
    return DQN(
        **common,
        learning_rate=3e-4 if pixels else 1e-3,
        buffer_size=100_000,
        learning_starts=1000,
        train_freq=1,
        gradient_steps=updates,
        target_update_interval=16_000 if pixels else 500,
        exploration_fraction=(400_000 if pixels else 20_000) / 1e9,
    )


def train(model: BaseAlgorithm, meter: Meter, steps: float = 1e9) -> None:
    iterations = 0

    def count(variables: dict, _: dict) -> bool:
        nonlocal iterations
        meter.note(info["episode"]["r"] for info in variables["infos"] if "episode" in info)
        if model._n_updates != iterations:  # only whole rounds of playing and learning give a true rate
            iterations = model._n_updates
            minibatches = model.n_steps * model.n_envs // model.batch_size if isinstance(model, PPO) else 1
            meter.count(model.num_timesteps, iterations * minibatches)
        return True

    model.learn(int(steps), count)


if __name__ == "__main__":
    workload, meter, options = assignment()
    torch.set_num_threads(4 if workload.pixels else 1)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    train(model_for(workload, options.seed), meter)
