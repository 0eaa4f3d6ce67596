"""The wrappers that a config names, and those that an environment turns out to have."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from stampede.envs.single.team import is_team
from stampede.errors import BadInput
from stampede.importing import named_with_arguments

OF_OBSERVATIONS = gym.ObservationWrapper | gym.vector.VectorObservationWrapper
OF_REWARDS = gym.RewardWrapper | gym.vector.VectorRewardWrapper


def wrapper_for(entry: Any) -> functools.partial[Any]:
    return named_with_arguments(entry, "env.wrappers", "Wrapper", "the environment")


def wrapped(env: Any, wrappers: Sequence[functools.partial[Any]]) -> Any:
    for wrap in wrappers:
        if isinstance(wrap.func, type) and issubclass(wrap.func, gym.Wrapper) and is_team(env):
            raise BadInput(f"env.wrappers: {wrap.func.__name__} is for one agent, but the environment is a team.")
        env = wrap.func(env, **copy.deepcopy(wrap.keywords))
    return env


def layers_of(env: Any) -> list[Any]:
    """The wrappers of a single environment, a vector environment or a team, from the innermost to the outermost."""
    wraps_team = is_team(getattr(env, "__dict__", {}).get("env")) and is_team(env)
    return [*layers_of(env.env), env] if wraps_team or isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else []


def names_of(env: Any, make: Any, wrappers: Sequence[functools.partial[Any]]) -> list[tuple[str, str]]:
    """The module and name of an environment's class, of its wrappers, and of the function that has made it."""
    inner = env.unwrapped if isinstance(env, gym.Env | gym.vector.VectorEnv) else env
    singles = inner.envs[:1] if isinstance(inner, gym.vector.SyncVectorEnv) else []
    kinds = map(type, (inner, *(layer.env for layer in layers_of(env)), env, *(single.unwrapped for single in singles)))
    code = (make, *(wrap.func for wrap in wrappers), *kinds)
    return [(getattr(each, "__module__", ""), getattr(each, "__name__", "")) for each in code]
