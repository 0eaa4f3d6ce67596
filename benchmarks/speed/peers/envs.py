"""The fastest vector that we know of a workload's environments, for peers that can take one."""

import multiprocessing
import os
from multiprocessing.connection import Connection

import ale_py
import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from benchmarks.speed.workloads import Workload

gym.register_envs(ale_py)
CORES = len(os.sched_getaffinity(0))
WORKERS = max(1, CORES - 2)


def vector(workload: Workload) -> VectorEnv:
    """Pong's rewards are -1, 0 and 1, so clipping changes no score.

    It resets in the step that ends an episode. Only CartPole's native class, which Stampede uses too, resets a step
    later, so a peer counts one idle step in each episode as work done. The peers are given no final observations, which
    spares them work and makes their values inexact at a time limit. So compare only their rates on these.
    """
    same_step = {"autoreset_mode": AutoresetMode.SAME_STEP}
    if workload.pixels:
        return gym.make_vec(workload.env, 16 * CORES, num_threads=CORES, **same_step, **workload.env_kwargs)
    if workload.env.startswith("CartPole"):  # a message to another process costs more than its steps
        return gym.make_vec(workload.env, 128, "vector_entry_point", **workload.env_kwargs)
    return Spread(gym.make_vec(workload.env, 32, "sync", same_step, **workload.env_kwargs), WORKERS)


class Spread(VectorEnv):
    """A copy of `envs` in each of `count` processes, as one. Gymnasium's own has a process for each environment."""

    def __init__(self, envs: VectorEnv, count: int) -> None:
        self.single_observation_space = envs.single_observation_space
        self.single_action_space = envs.single_action_space
        self.num_envs = count * envs.num_envs
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
        for pipe in theirs:
            multiprocessing.get_context("fork").Process(target=_serve, args=(envs, pipe), daemon=True).start()

    def reset(self) -> tuple:
        return self._ask([None] * len(self._pipes))

    def step(self, actions: np.ndarray) -> tuple:
        return self._ask(np.split(actions, len(self._pipes)))

    def _ask(self, messages: list[np.ndarray | None]) -> tuple:
        for pipe, message in zip(self._pipes, messages, strict=True):
            pipe.send(message)
        return *map(np.concatenate, zip(*(pipe.recv() for pipe in self._pipes), strict=True)), {}


def _serve(envs: VectorEnv, pipe: Connection) -> None:
    while True:
        actions = pipe.recv()
        pipe.send((envs.reset() if actions is None else envs.step(actions))[:-1])


def vmas_spread(num_envs: int, device: str) -> object:
    import vmas

    return vmas.make_env("simple_spread", num_envs, device, max_steps=25)


def playground(num_envs: int, device: str, task: str = "CheetahRun") -> object:
    """MuJoCo Playground's, behind its own wrapper for rsl_rl."""
    from mujoco_playground import registry, wrapper_torch

    env = registry.load(task, config_overrides={"impl": "jax"})
    batch = wrapper_torch.RSLRLBraxWrapper(env, num_envs, seed=0, episode_length=1000, action_repeat=1)
    batch.device, batch.cfg = device, None
    return batch
