"""Making the user's batch of environments, whichever library it is written for."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import torch

from stampede.envs.batched.base import BatchedEnv
from stampede.envs.batched.gymnasium import GymnasiumBatch
from stampede.envs.batched.rsl_rl import PlaygroundBatch, RslRlBatch
from stampede.envs.batched.stepper import BatchStepper
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.envs.batched.torchrl import TorchRLBatch
from stampede.envs.batched.vmas import VmasBatch
from stampede.envs.source import EnvConfig, EnvSource, Source, loses_steps
from stampede.envs.spec import MASK, Spec, Team, split_keys
from stampede.envs.wrappers import running_vector_statistics, wrapper_for
from stampede.errors import BadInput
from stampede.importing import check_arguments, import_callable
from stampede.machine import usable_gpus
from stampede.seeds import own_random_state

_CRITIC_KEYS = ("critic", "privileged_state")  # as Isaac Lab and MuJoCo Playground name them
_PROBED = 2  # environments


class VectorSource:
    """Once it is probed, it knows whether its batches reset in the `same_step`, and can be `captured`."""

    batched = True

    def __init__(self, config: EnvConfig) -> None:
        _share_the_gpu()
        self.config, self.name = config, str(config.name)
        self.notices: list[str] = []
        self.first_observation = None
        self.same_step = self.captured = False
        self._factory = import_callable(self.name, "env.vector_factory")
        if taken := {"num_envs", "device"} & config.kwargs.keys():
            raise BadInput(
                f"env.kwargs.{min(taken)} is Stampede's to give. Set actors.envs and learner.device instead."
            )
        check_arguments(self._factory, self.name, num_envs=1, device="cpu", **config.kwargs)
        self._wrappers = [wrapper_for(entry) for entry in config.wrappers]
        anywhere = isinstance(self._factory, type) and issubclass(self._factory, TensorEnv)
        self.device = "cuda" if not anywhere and usable_gpus() else "cpu"

    def on(self, device: str) -> "VectorSource":
        source = copy.copy(self)
        source.device = "cuda" if device == "cuda" else "cpu"
        return source

    def rendering(self) -> None:
        return None

    def make_batch(self, count: int) -> BatchedEnv:
        env = self._make(count)
        libraries = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
        size = tuple(env.batch_size) if "torchrl" in libraries else (getattr(env, "num_envs", count),)
        if size != (count,):
            raise BadInput(f"{self.name} was asked for num_envs={count}, but made a batch of size {list(size)}.")
        if "torchrl" in libraries:
            return TorchRLBatch(env)
        if "vmas" in libraries and hasattr(env, "reset_at"):
            return VmasBatch(env)
        if hasattr(env, "get_observations") and hasattr(env, "num_actions"):
            kind = PlaygroundBatch if "mujoco_playground" in libraries else RslRlBatch
            return kind(env, functools.partial(self._make, count))
        if hasattr(env, "single_observation_space"):
            return GymnasiumBatch(env)
        raise BadInput(
            f"{self.name} returned a {type(env).__name__}, not a stampede.TensorEnv, a Gymnasium VectorEnv, an rsl_rl "
            "VecEnv, or an environment of TorchRL or VMAS. For a single environment, use env.factory."
        )

    def make_stepper(self, spec: Spec, count: int) -> BatchStepper:
        return BatchStepper(self.make_batch(count), spec, count, torch.device(self.device))

    def probe(self) -> Spec:
        config = self.config
        with own_random_state(), contextlib.closing(self.make_batch(_PROBED)) as batch:
            self.same_step, self.captured = batch.same_step, isinstance(batch.env, TensorEnv)
            self.notices += self._notices(batch.env)
            space, actions, team = batch.observation_space, batch.action_space, batch.agents
            if team and config.critic_keys:
                raise BadInput("env.critic_keys is for a single agent. For a team, see algorithm.critic.")
            groups = space.keys() - set(config.observation_keys) if isinstance(space, gym.spaces.Dict) else ()
            critic_keys = config.critic_keys or [key for key in _CRITIC_KEYS if key in groups and not team]
            observations, privileged = split_keys(space, config.observation_keys, critic_keys)
            Spec(observations, actions)  # refuses a space before the environment is reset
            masked = MASK in batch.reset(0).info
        return Spec(observations, actions, masked, config.frame_stack, Team(team, None) if team else None, privileged)

    def _make(self, count: int) -> Any:
        _share_the_gpu()
        env = self._factory(num_envs=count, device=self.device, **copy.deepcopy(self.config.kwargs))
        for wrap in self._wrappers:
            env = wrap.func(env, **copy.deepcopy(wrap.keywords))
        return env

    def _notices(self, env: Any) -> Iterator[str]:
        yield from running_vector_statistics(env)
        if self.config.terminal_on_life_loss:
            yield "env.terminal_on_life_loss has no effect with env.vector_factory."
        if isinstance(env, gym.vector.VectorEnv) and loses_steps(type(env.unwrapped)):
            yield (
                "Warning: in Gymnasium 1.4.0's FunctionalJaxVectorEnv, each reset of one environment makes all the "
                "others lose a step, so the policy learns from wrong dynamics. Use another version or class."
            )


def source_for(config: EnvConfig) -> Source:
    return EnvSource(config) if config.vector_factory is None else VectorSource(config)


def _share_the_gpu() -> None:
    """JAX would otherwise take most of its memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
