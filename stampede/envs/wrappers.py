"""Finding wrappers that keep running statistics, which neither actors share nor a saved policy has."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from stampede.envs.steppers import Env

_SAMPLES = 50
_OWN = "Remove it: algorithm.normalize_{} does the same, with statistics that are shared and saved."


def running_statistics(env: Env) -> Iterator[str]:
    """A warning for each such wrapper. The environment is of no use afterwards."""
    while isinstance(env, gym.Wrapper):
        name = type(env).__name__
        if isinstance(env, gym.wrappers.NormalizeReward) and env.update_running_mean:
            yield (
                f"Warning: {name} rescales rewards as it goes, so returns cannot be compared and the best policy may "
                f"be picked wrongly. {_OWN.format('rewards')}"
            )
        elif isinstance(env, gym.ObservationWrapper) and _drifts(env):
            yield (
                f"Warning: {name} keeps running statistics that are not saved, so the policy will see other values in "
                f"evaluation and after export, and may play at chance there. {_OWN.format('observations')}"
            )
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
