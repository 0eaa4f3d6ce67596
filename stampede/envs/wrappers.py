"""The wrappers that a config names, and finding those that keep running statistics."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import vector
from torch import nn

from stampede.envs.steppers import Env
from stampede.importing import named_with_arguments

_SAMPLES = 50
_OWN = "Remove it: algorithm.normalize_{} does the same, with statistics that are shared and saved."
_REWARDS = (
    "Warning: {} rescales rewards as it goes, so returns cannot be compared and the best policy may be picked wrongly. "
) + _OWN.format("rewards")
_OBSERVATIONS = (
    "Warning: {} keeps running statistics that are not saved, so the policy will see other values in evaluation and "
    "after export, and may play at chance there. "
) + _OWN.format("observations")


def wrapper_for(entry: Any) -> functools.partial[Any]:
    return named_with_arguments(entry, "env.wrappers", "Wrapper", "the environment")


def running_statistics(env: Env) -> Iterator[str]:
    """A warning for each, since no other copy and no saved policy has them. The environment is spoilt afterwards."""
    while isinstance(env, gym.Wrapper):
        name = type(env).__name__
        if isinstance(env, gym.wrappers.NormalizeReward) and env.update_running_mean:
            yield _REWARDS.format(name)
        elif isinstance(env, gym.ObservationWrapper) and _drifts(env):
            yield _OBSERVATIONS.format(name)
        env = env.env


def running_vector_statistics(env: Any) -> Iterator[str]:
    for part in env.modules() if isinstance(env, nn.Module) else ():  # TorchRL's transforms
        if type(part).__name__.startswith("VecNorm") and not part.frozen:
            kinds = {_REWARDS if "reward" in key else _OBSERVATIONS for key in cast(Any, part).in_keys}
            yield from (warning.format(type(part).__name__) for warning in sorted(kinds))
    while isinstance(env, gym.vector.VectorWrapper):
        if isinstance(env, vector.NormalizeReward | vector.NormalizeObservation) and env.update_running_mean:
            yield (_REWARDS if isinstance(env, vector.NormalizeReward) else _OBSERVATIONS).format(type(env).__name__)
        env = env.env


def _drifts(wrapper: gym.ObservationWrapper[Any, Any, Any]) -> bool:
    """Whether what it makes of a first observation depends on what it has been shown before."""
    if isinstance(wrapper, gym.wrappers.NormalizeObservation):
        return wrapper.update_running_mean

    def first(env: Env) -> Any:
        return np.asarray(gym.spaces.flatten(env.observation_space, env.reset(seed=0)[0]), float)

    with contextlib.suppress(Exception):  # a wrapper need not take observations that its environment never gives
        inner, before, again = first(wrapper.env), first(wrapper), first(wrapper)
        wrapper.env.observation_space.seed(0)
        for _ in range(_SAMPLES):
            wrapper.observation(wrapper.env.observation_space.sample())
        after, noise = first(wrapper), np.abs(again - before).max()
        return np.array_equal(first(wrapper.env), inner) and bool(np.abs(after - before).max() > 10 * noise + 1e-6)
    return False
