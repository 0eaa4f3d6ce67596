"""Whether an environment depends on Python's hash seed, as the order of a set of strings does.

Python takes that seed only when it starts, so the environment is played in child processes. They start quickly, because
this module does not import torch.
"""

import contextlib
import copy
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from stampede.envs.single.generators import global_generators, own_generators, seed_generators
from stampede.envs.trials.children import in_children

# Under the first three hash seeds, a set of four strings keeps one order about once in 500 times. Under all seven, a
# set of two does once in 64 times. The other four are tried only if the first three were quick.
_HASH_SEEDS, _MORE_HASH_SEEDS, _QUICK_SECONDS = (0, 1, 2), (3, 4, 5, 6), 3.0
_MOST_STEPS, _MOST_SECONDS = 100, 1.0  # of play

Digests = dict[int, list[bytes]]
"""For each hash seed, a digest of each step that was played under it."""


class Recipe(NamedTuple):
    """What it takes to make the environment without Stampede's adapters."""

    make: Callable[..., Any]
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Any], Any]]
    names: list[tuple[str, str]]  # the module and the name of each class and function that it is made of


def depends_on_hash_seed(recipe: Recipe) -> bool:
    """False also where that cannot be told: if the environment cannot be sent to a child, or never repeats itself."""
    began, played = time.monotonic(), _play_under(recipe, _HASH_SEEDS)
    if not _differing(played) and time.monotonic() < began + _QUICK_SECONDS:
        played |= _play_under(recipe, _MORE_HASH_SEEDS)
    if not (found := _differing(played)):
        return False
    # An environment that draws without a seed may differ by chance, but will hardly differ in the same way again.
    pair, steps = found
    return all(again[:steps] == played[seed][:steps] for seed, again in _play_under(recipe, pair).items())


def _play_under(recipe: Recipe, hash_seeds: Sequence[int]) -> Digests:
    variables = [{"PYTHONHASHSEED": str(seed)} for seed in hash_seeds]
    played = in_children([functools.partial(_digests, recipe)] * len(hash_seeds), variables)
    return {seed: digests or [] for seed, digests in zip(hash_seeds, played, strict=True)}


def _digests(recipe: Recipe) -> list[bytes]:
    """One for each step, as far as the environment gets without an error."""
    digests = []
    with contextlib.suppress(Exception):
        for step in _play(recipe.make, recipe.kwargs, recipe.wrappers):
            digests.append(hashlib.sha256(_numbers(step)).digest())
    return digests


def _differing(played: Digests) -> tuple[tuple[int, int], int] | None:
    """Two hash seeds under which the play differs, and the number of steps that show it."""
    for pair in itertools.combinations(played, 2):
        for steps, (one, other) in enumerate(zip(played[pair[0]], played[pair[1]], strict=False), 1):
            if one != other:
                return pair, steps
    return None


def _play(make: Callable[..., Any], kwargs: Any, wrappers: Any) -> Iterator[Any]:
    """Yields the observations and rewards of random play by one agent, a team or a Gymnasium vector environment."""
    seed_generators(global_generators(), 0)
    env = make(**kwargs)
    for wrap in wrappers:
        env = wrap(env)
    with contextlib.closing(env):
        seed_generators(global_generators() + own_generators(env), 0)
        ended, deadline = True, time.monotonic() + _MOST_SECONDS
        for step in range(_MOST_STEPS):
            if ended:
                (observation, info), reward, ended = env.reset(seed=step), 0, False
            elif callable(env.action_space):  # of a team
                agents = sorted(env.agents, key=str)
                actions = {a: _random(env.action_space(a), step, observation[a], info.get(a)) for a in agents}
                observation, reward, _, _, info = env.step(actions)
                ended = not env.agents
            else:
                action = _random(env.action_space, step, observation, info, _mask_from_method(env))
                observation, reward, *ends, info = env.step(action)
                ended = bool(np.any(ends))
            yield observation, reward
            if time.monotonic() > deadline:
                return


def _mask_from_method(env: Any) -> dict[str, Any]:
    with contextlib.suppress(AttributeError, TypeError):
        return {"action_mask": env.get_wrapper_attr("action_masks")()}
    return {}


def _random(space: spaces.Space[Any], seed: int, *holders: Any) -> Any:
    """An allowed action. The `holders` are the observation and the infos, one of which may have an action mask."""
    masks = [each["action_mask"] for each in holders if isinstance(each, Mapping) and "action_mask" in each]
    (space := copy.deepcopy(space)).seed(seed)
    return space.sample(np.int8(np.not_equal(masks[0], 0)) if masks and isinstance(space, spaces.Discrete) else None)


def _numbers(value: Any) -> bytes:
    """The numbers in a nested value. The order of a dictionary's keys does not count, and nor does text."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        return b"".join(map(_numbers, value))
    array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    # float32 drops the last bits, which the mere order of a sum may change.
    return array.astype(np.float32).tobytes() if array.dtype.kind in "biuf" else b""
