"""Making the user's batch of environments, whichever library it is written for."""

import contextlib
import copy
import dataclasses
import functools
import os
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from stampede.envs.adjustments import Adjustments, adjustments_for, check_no_normalizer_is_left
from stampede.envs.batched.base import BatchedEnv
from stampede.envs.batched.flat import FlatBatch
from stampede.envs.batched.gymnasium import GymnasiumBatch
from stampede.envs.batched.rsl_rl import PlaygroundBatch, RslRlBatch
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.envs.batched.torchrl import TorchRLBatch
from stampede.envs.batched.transforms import check_transforms, take_out_normalizers
from stampede.envs.batched.vmas import VmasBatch
from stampede.envs.conversion import Conversion, conversion_for
from stampede.envs.effects import effects_of
from stampede.envs.hash_order import Recipe
from stampede.envs.masks import has_masks_method, with_masks
from stampede.envs.processes import ProcessSettings
from stampede.envs.random_play import take_one_step
from stampede.envs.registry import loses_steps
from stampede.envs.seeding import with_own_generators_seeded
from stampede.envs.source import EnvConfig, EnvSource, Source
from stampede.envs.spec import MASK, Spec, Team, split_keys
from stampede.envs.timing import StepTime
from stampede.envs.wrappers import names_of, wrapped, wrapper_for
from stampede.errors import BadInput
from stampede.importing import check_arguments, import_callable
from stampede.machine import usable_gpus
from stampede.seeds import own_random_state

_CRITIC_KEYS = ("critic", "privileged_state")  # as Isaac Lab and MuJoCo Playground name them
_PROBED = 2  # environments


class VectorSource:
    """Once it is probed, it knows whether its batches reset in the `same_step`, and can be `captured`."""

    batched, step_time = True, StepTime()
    processes: ProcessSettings | None = None

    def __init__(self, config: EnvConfig) -> None:
        _share_the_gpu()
        self.config, self.name = config, str(config.name)
        self.notices: list[str] = []
        self.adjustments, self.conversion, self.shows_generators = Adjustments(), Conversion(), False
        self._of_singles = Adjustments()  # for each environment in a `SyncVectorEnv`
        self._names: list[tuple[str, str]] = []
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

    def recipe(self) -> Recipe:
        kwargs = self.config.kwargs | {"num_envs": _PROBED, "device": self.device}
        return Recipe(self._factory, kwargs, self._wrappers, self._names)

    def make_batch(self, spec: Spec, count: int) -> FlatBatch:
        batch = self._batch_of(self._adjusted(self._make(count)), count)
        return FlatBatch(batch, spec, self.config, count, self.device)

    def probe(self) -> Spec:
        with own_random_state():
            env = wrapped(raw := self._make_raw(_PROBED), self._wrappers)
            with contextlib.closing(batch := self._batch_of(env, _PROBED)):
                self.same_step, self.captured = batch.same_step, isinstance(env, TensorEnv)
                self.shows_generators = isinstance(env, VectorEnv) and isinstance(
                    env.unwrapped, TensorEnv | SyncVectorEnv
                )
                self._names, spec = names_of(env, self._factory, self._wrappers), self._spec_of(batch)
                if not self.config.legacy:
                    spec = self._adjust(raw, batch, spec)
        self.notices += [*self._of_singles.describe(), *self.adjustments.describe()]
        return spec

    def _adjust(self, raw: Any, batch: BatchedEnv, spec: Spec) -> Spec:
        """Decides what is changed in each batch, and returns the spaces after that."""
        env = batch.env
        if not isinstance(env, VectorEnv):
            if isinstance(batch, TorchRLBatch):
                check_transforms(env, functools.partial(self._make, _PROBED))
            check_no_normalizer_is_left(env)
            self.conversion = Conversion([getattr(wrap.func, "__name__", "a wrapper") for wrap in self._wrappers])
            return spec
        if loses_steps(type(env.unwrapped)):
            raise BadInput(
                "In Gymnasium 1.4.0's FunctionalJaxVectorEnv, each reset of one environment makes all the others lose "
                "a step, so the policy would learn wrong dynamics. Use another version of Gymnasium, or env.id."
            )
        if isinstance(env.unwrapped, AsyncVectorEnv):
            self._check_workers(env.unwrapped)
        masks = not self.captured and has_masks_method(env, spec)
        if isinstance(env.unwrapped, SyncVectorEnv):
            self._of_singles = self._adjustments_of_singles(env, not masks)
            self._adjust_singles(env.unwrapped)
        effects = effects_of(env, lambda same: self._take_one_step(with_masks(same) if masks else same))
        self.adjustments = dataclasses.replace(adjustments_for(env, effects), masks=masks)
        if self._of_singles.scored_beneath and self.adjustments.scored_beneath:
            self.adjustments.scored_beneath = None  # the score from inside passes through
        self.conversion = conversion_for(raw, env, effects, self.adjustments.removed, spec)
        check_no_normalizer_is_left(env := self.adjustments.apply(env))
        return self._spec_of(self._batch_of(env, _PROBED)) if self.adjustments or self._of_singles else spec

    def _adjustments_of_singles(self, env: Any, may_mask: bool = True) -> Adjustments:
        """`env` is a `SyncVectorEnv`, perhaps in wrappers."""
        singles, first = env.unwrapped.envs, env.unwrapped.envs[0]
        masks = may_mask and has_masks_method(first, self._spec_of(GymnasiumBatch(env)))

        def step(same: Any) -> None:
            env.unwrapped.envs = [with_masks(single) if masks else single for single in (same, *singles[1:])]
            self._take_one_step(env)

        effects = effects_of(first, step)
        env.unwrapped.envs = singles
        return dataclasses.replace(adjustments_for(first, effects), masks=masks)

    def _check_workers(self, env: AsyncVectorEnv) -> None:
        """Makes one copy only, as Gymnasium does, since a simulator may allow no more in a process."""
        with contextlib.closing(SyncVectorEnv(env.env_fns[:1])) as in_this_process:
            needed = self._adjustments_of_singles(in_this_process)
        if needed:
            places = [*needed.removed, *filter(None, [needed.scored_beneath])]
            names = ", ".join([name for name, _ in places] + ["action_masks()"] * needed.masks)
            raise BadInput(
                f"Stampede has to handle {names} itself, but cannot inside the processes of an AsyncVectorEnv. Name "
                "the single environment in env.factory, which is played in several processes too."
            )

    def _take_one_step(self, env: Any) -> None:
        spec = self._spec_of(batch := GymnasiumBatch(env))
        take_one_step(FlatBatch(batch, spec, self.config, env.num_envs, self.device), spec)

    def _adjusted(self, env: Any) -> Any:
        if not isinstance(env, VectorEnv):
            return env
        if isinstance(env.unwrapped, SyncVectorEnv):
            self._adjust_singles(env.unwrapped)
        return self.adjustments.apply(env)

    def _adjust_singles(self, env: SyncVectorEnv) -> None:
        env.envs = [self._of_singles.apply(single) for single in env.envs]
        if self.config.check_seeding:
            env.envs = [with_own_generators_seeded(single) for single in env.envs]

    def _batch_of(self, env: Any, count: int) -> BatchedEnv:
        libraries = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
        size = tuple(env.batch_size) if "torchrl" in libraries else (getattr(env, "num_envs", count),)
        if size != (count,):
            raise BadInput(f"{self.name} was asked for num_envs={count}, but made a batch of size {list(size)}.")
        if "torchrl" in libraries:
            self.adjustments = Adjustments() if self.config.legacy else take_out_normalizers(env)
            return TorchRLBatch(env, self.adjustments.scored_beneath is not None)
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

    def _spec_of(self, batch: BatchedEnv) -> Spec:
        config, space, actions, team = self.config, batch.observation_space, batch.action_space, batch.agents
        if team and config.critic_keys:
            raise BadInput("env.critic_keys is for a single agent. For a team, see algorithm.critic.")
        groups = space.keys() - set(config.observation_keys) if isinstance(space, gym.spaces.Dict) else ()
        critic_keys = config.critic_keys or [key for key in _CRITIC_KEYS if key in groups and not team]
        observations, privileged = split_keys(space, config.observation_keys, critic_keys)
        Spec(observations, actions)  # refuses a space before the environment is reset
        masked = MASK in batch.reset(0).info
        return Spec(observations, actions, masked, config.frame_stack, Team(team, None) if team else None, privileged)

    def _make(self, count: int) -> Any:
        return wrapped(self._make_raw(count), self._wrappers)

    def _make_raw(self, count: int) -> Any:
        _share_the_gpu()
        return self._factory(num_envs=count, device=self.device, **copy.deepcopy(self.config.kwargs))


def source_for(config: EnvConfig) -> Source:
    return EnvSource(config) if config.vector_factory is None else VectorSource(config)


def _share_the_gpu() -> None:
    """JAX would otherwise take most of its memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
