"""Resetting an environment so that the seed decides its episode, whichever generators it draws from."""

import re
from typing import Any

import gymnasium as gym
import numpy as np

from stampede.envs.single.generators import own_generators, seed_generators
from stampede.envs.wrapping.proxy import Proxy
from stampede.errors import BadInput
from stampede.seeds import derive_seed


def first_reset(env: Any, name: str) -> Any:
    try:
        return env.reset(seed=0)
    except TypeError as error:
        if not re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise
    raise BadInput(f"{name}: reset() must take `seed` and `options`, as in reset(self, *, seed=None, options=None).")


class Seeder:
    """Resets `env` with a seed. If `seeds_all`, the seed also reaches the generators that it keeps itself."""

    def __init__(self, env: Any, seeds_all: bool) -> None:
        self._env, self._seeds_all, self._begun = env, seeds_all, False

    def reset(self, seed: int, episode: int) -> Any:
        env, own = self._env, derive_seed(seed, "env", episode)
        if self._seeds_all and not self._begun and own_generators(env):
            env.reset(seed=own)  # the first reset may draw what should be the same in all copies, such as a map
        if self._seeds_all and (generators := own_generators(env)):
            seed_generators(generators, derive_seed(seed, "own generators", episode))
        self._begun = True
        if isinstance(env, gym.Env):
            _seed_spaces_and_np_random(env.unwrapped, derive_seed(seed, "generators", episode))
        return env.reset(seed=own)


def with_own_generators_seeded(env: Any) -> Any:
    """Wraps one environment of a vector environment, so that a reset with a seed also seeds its own generators."""
    seeder = Seeder(env, seeds_all=True)

    def reset(*, seed: int | None = None, options: Any = None) -> Any:
        return env.reset(seed=seed, options=options) if seed is None else seeder.reset(seed, 0)

    return Proxy(env, reset=reset) if own_generators(env) else env


def _seed_spaces_and_np_random(env: gym.Env[Any, Any], seed: int) -> None:
    """`reset(seed=...)` never seeds the spaces, and seeds `np_random` only if the environment passes the seed on."""
    if getattr(env, "_np_random", None) is None:
        env.np_random = np.random.default_rng(seed)
    for offset, name in enumerate(("observation_space", "action_space"), 1):
        if isinstance(space := getattr(env, name, None), gym.Space):
            space.seed(seed + offset)
