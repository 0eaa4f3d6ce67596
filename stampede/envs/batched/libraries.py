"""Telling which library a batch of environments is written for, and reading its spaces."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from stampede.envs.batched.base import BatchedEnv
from stampede.envs.batched.gymnasium import GymnasiumBatch
from stampede.envs.batched.rsl_rl import PlaygroundBatch, RslRlBatch
from stampede.envs.batched.torchrl import TorchRLBatch
from stampede.envs.batched.vmas import VmasBatch
from stampede.envs.config import EnvConfig
from stampede.envs.spec import MASK, Spec, Team, split_keys
from stampede.errors import BadInput

_CRITIC_KEYS = ("critic", "privileged_state")  # as Isaac Lab and MuJoCo Playground name them


def is_of(library: str, env: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(env).__mro__)


def check_size(env: Any, count: int, name: str) -> None:
    size = tuple(env.batch_size) if is_of("torchrl", env) else (getattr(env, "num_envs", count),)
    if size != (count,):
        raise BadInput(f"{name} was asked for num_envs={count}, but made a batch of size {list(size)}.")


def adapter_for(env: Any, name: str, make_again: Callable[[], Any], scored_beneath: bool) -> BatchedEnv:
    if is_of("torchrl", env):
        return TorchRLBatch(env, scored_beneath)
    if is_of("vmas", env) and hasattr(env, "reset_at"):
        return VmasBatch(env)
    if hasattr(env, "get_observations") and hasattr(env, "num_actions"):
        kind = PlaygroundBatch if is_of("mujoco_playground", env) else RslRlBatch
        return kind(env, make_again)
    if hasattr(env, "single_observation_space"):
        return GymnasiumBatch(env)
    raise BadInput(
        f"{name} returned a {type(env).__name__}, not a stampede.TensorEnv, a Gymnasium VectorEnv, an rsl_rl "
        "VecEnv, or an environment of TorchRL or VMAS. For a single environment, use env.factory."
    )


def spec_of(batch: BatchedEnv, config: EnvConfig) -> Spec:
    """Resets the batch, to see whether it masks actions."""
    space, actions, team = batch.observation_space, batch.action_space, batch.agents
    if team and config.critic_keys:
        raise BadInput("env.critic_keys is for a single agent. For a team, see algorithm.critic.")
    groups = space.keys() - set(config.observation_keys) if isinstance(space, gym.spaces.Dict) else ()
    critic_keys = config.critic_keys or [key for key in _CRITIC_KEYS if key in groups and not team]
    observations, privileged = split_keys(space, config.observation_keys, critic_keys)
    Spec(observations, actions)  # refuses a space before the environment is reset
    masked = MASK in batch.reset(0).info
    return Spec(observations, actions, masked, config.frame_stack, Team(team, None) if team else None, privileged)
