"""Finding what has to be changed in the wrappers around a Gymnasium `VectorEnv`, and around its single environments."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from stampede.envs.batched.flat import FlatBatch
from stampede.envs.batched.gymnasium import GymnasiumBatch
from stampede.envs.batched.libraries import spec_of
from stampede.envs.batched.tensor_env import TensorEnv
from stampede.envs.config import EnvConfig
from stampede.envs.single.seeding import with_own_generators_seeded
from stampede.envs.suites.registry import loses_steps
from stampede.envs.trials.random_play import take_one_step
from stampede.envs.wrapping.adjustments import Adjustments, adjustments_for
from stampede.envs.wrapping.conversion import Conversion, conversion_for
from stampede.envs.wrapping.effects import Effect, effects_of
from stampede.envs.wrapping.layers import layers_of
from stampede.envs.wrapping.masks import has_masks_method, with_masks
from stampede.errors import BadInput


class VectorWrappers:
    """`inspect` decides the adjustments on one batch, and `apply` makes them in any other."""

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self.outer, self.conversion = Adjustments(), Conversion()
        self.inner = Adjustments()  # of each environment in a `SyncVectorEnv`

    def inspect(self, raw: Any, env: Any, device: str) -> Any:
        """`env` is `raw` inside `env.wrappers`. Returns it with the adjustments made."""
        if loses_steps(type(env.unwrapped)):
            raise BadInput(
                "In Gymnasium 1.4.0's FunctionalJaxVectorEnv, each reset of one environment makes all the others lose "
                "a step, so the policy would learn wrong dynamics. Use another version of Gymnasium, or env.id."
            )
        self._device, spec = device, spec_of(GymnasiumBatch(env), self._config)
        masks = not isinstance(env, TensorEnv) and has_masks_method(env, spec)
        if isinstance(env.unwrapped, AsyncVectorEnv):
            self._check_workers(env.unwrapped)
        if isinstance(env.unwrapped, SyncVectorEnv):
            self.inner = self._inspect_singles(env, may_mask=not masks)
            self._adjust_singles(env.unwrapped)
        effects = _effects_of(env, lambda same: self._take_one_step(with_masks(same) if masks else same))
        self.outer = dataclasses.replace(adjustments_for(env, effects), masks=masks)
        if self.inner.scored_beneath:
            self.outer.scored_beneath = None  # the score from inside passes through
        self.conversion = conversion_for(raw, env, effects, self.outer.removed, spec)
        return self.outer.apply(env)

    def apply(self, env: Any) -> Any:
        if isinstance(env.unwrapped, SyncVectorEnv):
            self._adjust_singles(env.unwrapped)
        return self.outer.apply(env)

    def _adjust_singles(self, env: SyncVectorEnv) -> None:
        env.envs = [self.inner.apply(single) for single in env.envs]
        if self._config.check_seeding:
            env.envs = [with_own_generators_seeded(single) for single in env.envs]

    def _inspect_singles(self, env: Any, may_mask: bool = True) -> Adjustments:
        """`env` is a `SyncVectorEnv`, perhaps in wrappers. Its first environment stands for all."""
        first, *others = singles = env.unwrapped.envs
        masks = may_mask and has_masks_method(first, spec_of(GymnasiumBatch(env), self._config))

        def step(stand_in: Any) -> None:
            env.unwrapped.envs = [with_masks(single) if masks else single for single in (stand_in, *others)]
            self._take_one_step(env)

        effects = _effects_of(first, step)
        env.unwrapped.envs = singles
        return dataclasses.replace(adjustments_for(first, effects), masks=masks)

    def _check_workers(self, env: AsyncVectorEnv) -> None:
        """Makes one copy only, as Gymnasium does, since a simulator may allow no more in a process."""
        with contextlib.closing(SyncVectorEnv(env.env_fns[:1])) as in_this_process:
            needed = self._inspect_singles(in_this_process)
        if needed:
            places = [*needed.removed, *filter(None, [needed.scored_beneath])]
            names = ", ".join([name for name, _ in places] + ["action_masks()"] * needed.masks)
            raise BadInput(
                f"Stampede has to handle {names} itself, but cannot inside the processes of an AsyncVectorEnv. Name "
                "the single environment in env.factory, which is played in several processes too."
            )

    def _take_one_step(self, env: Any) -> None:
        spec = spec_of(batch := GymnasiumBatch(env), self._config)
        take_one_step(FlatBatch(batch, spec, self._config, env.num_envs, self._device), spec)


def _effects_of(env: Any, step: Callable[[Any], None]) -> list[Effect]:
    """The trials leave made-up state in the wrappers. They get their own back, because they are played afterwards."""
    with contextlib.ExitStack() as stack:
        for layer in layers_of(env):
            stack.enter_context(mock.patch.dict(vars(layer)))
        return effects_of(env, step)
