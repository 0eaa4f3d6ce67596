"""Ways to step many environments at once and get flat arrays back. `team.py` and `batched/stepper.py` have more.

All reset as Gymnasium's next-step mode does: the step that ends an episode returns its final observation,
and the following step ignores its action and returns the first observation of a new episode.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from stampede.arrays import Array, Arrays
from stampede.envs.calls import EnvCall
from stampede.envs.generators import own_generators, seed_generators
from stampede.envs.info import SCORE, Measures, measures_at, measures_of
from stampede.envs.observed import Misfit, blank, flatten_batch, scalar, shaped, write_observation
from stampede.envs.proxy import Proxy
from stampede.envs.spec import Spec
from stampede.errors import BadInput
from stampede.seeds import derive_seed

Env = gym.Env[Any, Any]
NativeEnvs = gym.vector.VectorEnv[Any, Any, Any]
LIVES = "lives"


class TimeStep(NamedTuple):
    """New arrays, one row a lane, that share no memory with the environments."""

    observed: Arrays
    reward: Array
    terminated: Array
    truncated: Array
    lives: Array | None = None  # as the info has them, if it does
    score: Array | None = None  # the task's own reward, if a wrapper has scaled or clipped `reward`

    @classmethod
    def blank(cls, spec: Spec, lanes: int) -> "TimeStep":
        return cls(blank(spec, lanes), np.zeros(lanes), np.zeros(lanes, bool), np.zeros(lanes, bool))

    def with_scores(self, scores: Mapping[int, Any]) -> "TimeStep":
        """`scores` are by lane, for those whose score is not their reward."""
        if not scores:
            return self
        return self._replace(score=np.array([scores.get(lane, paid) for lane, paid in enumerate(self.reward)], float))


class Stepper(Protocol):
    absent: Array  # lanes whose next command will be ignored; need not include those that have just ended

    @property
    def first_env(self) -> Any:
        """As its maker gave it, or else the batch that holds it."""

    def reset(self, seed: int, first: int = 0) -> Arrays:
        """The environments play the seed's episodes from number `first` on."""

    def measures(self, env: int) -> Measures:
        """The numbers in the info of an environment's latest step; in a team, the means of the agents who took it."""

    def step(self, commands: Array) -> TimeStep: ...
    def call(self, call: EnvCall) -> None: ...
    def render(self) -> Any: ...
    def close(self) -> None: ...


def first_reset(env: Any, name: str) -> Any:
    try:
        return env.reset(seed=0)
    except TypeError as error:
        if not re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise
    raise BadInput(f"{name}: reset() must take `seed` and `options`, as in reset(self, *, seed=None, options=None).")


class Seeder:
    """Resets environments with a seed. If `seeds_all`, that also reaches the generators that they keep themselves."""

    def __init__(self, seeds_all: bool) -> None:
        self._seeds_all, self._begun = seeds_all, set[int]()

    def reset(self, env: Any, seed: int, episode: int) -> Any:
        own = derive_seed(seed, "env", episode)
        if self._seeds_all and own_generators(env):
            if id(env) not in self._begun:  # the first reset may draw what should be the same in all copies
                env.reset(seed=own)
            seed_generators(own_generators(env), derive_seed(seed, "own generators", episode))
        self._begun.add(id(env))
        if isinstance(env, gym.Env):
            _seed_generators(env, derive_seed(seed, "generators", episode))
        return env.reset(seed=own)


def with_own_generators_seeded(env: Any) -> Any:
    """For a single environment that a vector environment resets."""
    seeder = Seeder(True)

    def reset(*, seed: int | None = None, options: Any = None) -> Any:
        return env.reset(seed=seed, options=options) if seed is None else seeder.reset(env, seed, 0)

    return Proxy(env, reset=reset) if own_generators(env) else env


class NativeStepper:
    """Steps an environment's own vector class."""

    def __init__(self, envs: NativeEnvs, spec: Spec) -> None:
        self._envs, self._spec = envs, spec
        self.absent = np.zeros(envs.num_envs, bool)

    def reset(self, seed: int, first: int = 0) -> Arrays:
        return self._flatten(*self._envs.reset(seed=seed + first))

    def call(self, call: EnvCall) -> None:
        call.apply(self._envs)

    def step(self, commands: Array) -> TimeStep:
        observation, reward, terminated, truncated, info = self._envs.step(commands)
        self._info = info
        shape, terminated, truncated = (self._envs.num_envs,), np.array(terminated, bool), np.array(truncated, bool)
        return TimeStep(
            self._flatten(observation, info),
            np.array(shaped(reward, shape, "reward", 0), np.float64),
            terminated,
            truncated,
            np.array(info[LIVES]) if LIVES in info else None,
        )

    def measures(self, env: int) -> Measures:
        return measures_at(self._info, self._envs.num_envs, env)

    @property
    def first_env(self) -> Any:
        return self._envs

    def render(self) -> Any:
        return (self._envs.render() or [None])[0]

    def close(self) -> None:
        self._envs.close()

    def _flatten(self, observation: Any, info: Mapping[str, Any]) -> Arrays:
        return flatten_batch(self._spec, self._envs.num_envs, observation, info)


class LoopStepper:
    """Steps single environments in turn. Unlike `SyncVectorEnv` it merges no infos and knows who is at fault."""

    def __init__(self, envs: list[Env], spec: Spec, counts_lives: bool = False, seeds_all: bool = False) -> None:
        self._envs, self._spec, self._counts_lives = envs, spec, counts_lives
        self._seeder = Seeder(seeds_all)
        self._infos: list[Any] = [{}] * len(envs)
        self.absent = np.zeros(len(envs), bool)
        self.paused: Array = np.zeros(len(envs), bool)
        """Until the next `reset`, these only repeat their observations."""

    def reset(self, seed: int, first: int = 0) -> Arrays:
        observed = blank(self._spec, len(self._envs))
        for index, env in enumerate(self._envs):
            write_observation(self._spec, observed, index, *self._seeder.reset(env, seed, first + index))
        self.absent[:], self.paused, self._observed = False, np.zeros_like(self.paused), observed
        return observed

    def call(self, call: EnvCall) -> None:
        for env in self._envs:
            call.apply(env)

    def step(self, commands: Array) -> TimeStep:
        count = len(self._envs)
        out = TimeStep.blank(self._spec, count)
        lives, scores = np.zeros(count) if self._counts_lives else None, {}
        for index, env in enumerate(self._envs):
            if self.absent[index]:
                observation, info = env.reset()
            elif self.paused[index]:
                for key, values in out.observed.items():
                    values[index] = self._observed[key][index]
                continue
            else:
                result = env.step(commands[index])
                if len(result) != 5:
                    raise Misfit(index, "step() must return (observation, reward, terminated, truncated, info)")
                observation, reward, out.terminated[index], out.truncated[index], info = result
                out.reward[index], self._infos[index] = scalar(reward, index), info
                if SCORE in info:
                    scores[index] = scalar(info[SCORE], index)
            write_observation(self._spec, out.observed, index, observation, info)
            if lives is not None:
                lives[index] = info.get(LIVES, 0)
        self.absent, self._observed = out.terminated | out.truncated, out.observed
        return out._replace(lives=lives).with_scores(scores)

    def measures(self, env: int) -> Measures:
        return measures_of(self._infos[env])

    @property
    def first_env(self) -> Any:
        return self._envs[0]

    def render(self) -> Any:
        return self._envs[0].render()

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _seed_generators(env: Env, seed: int) -> None:
    """Those that `reset(seed=...)` leaves alone: the spaces', and `np_random` if the seed is not passed on."""
    inner = env.unwrapped
    if getattr(inner, "_np_random", None) is None:
        inner.np_random = np.random.default_rng(seed)
    for offset, name in enumerate(("observation_space", "action_space"), 1):
        if isinstance(space := getattr(inner, name, None), gym.Space):
            space.seed(seed + offset)
