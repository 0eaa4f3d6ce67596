"""Whether an environment depends on Python's hash seed, as the order of a set of strings does.

Python takes that seed only when it starts, so the environment is played in child processes, which run this module.
They start quickly, because it does not import torch, and they are started only if the user's own code uses sets.
"""

import contextlib
import copy
import functools
import hashlib
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import CloudpickleWrapper

from stampede.envs.generators import global_generators, own_generators, seed_generators
from stampede.envs.uses_sets import may_use_sets

# Under the first three, a set of four strings has one order about once in 500 times. Under all, a set of two does once
# in 64 times. The others are tried only if children are quick.
_HASH_SEEDS, _MORE_HASH_SEEDS, _QUICK_SECONDS = (0, 1, 2), (3, 4, 5, 6), 3.0
_MOST_STEPS, _MOST_SECONDS = 100, 1.0  # of play
_PATIENCE = 60  # seconds for a child


class Recipe(NamedTuple):
    make: Callable[..., Any]
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Any], Any]]
    names: list[tuple[str, str]]  # of the classes and functions that it is made of, each after its module


def depends_on_hash_seed(recipe: Recipe) -> bool:
    """False also where that cannot be told: if the environment cannot be sent to a child, or never repeats itself."""
    if not may_use_sets(recipe.names):
        return False
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        try:
            job: Any = functools.partial(_play, recipe.make, recipe.kwargs, recipe.wrappers)
            (file := Path(folder, "recipe")).write_bytes(pickle.dumps(CloudpickleWrapper(job)))
        except Exception:  # each object that cannot be pickled raises an error of its own choice
            return False
        began, play = time.monotonic(), functools.partial(_play_in_child, file)
        played = dict(zip(_HASH_SEEDS, pool.map(play, _HASH_SEEDS), strict=True))
        if not _differing(played) and time.monotonic() < began + _QUICK_SECONDS:
            played |= zip(_MORE_HASH_SEEDS, pool.map(play, _MORE_HASH_SEEDS), strict=True)
        if not (found := _differing(played)):
            return False
        # An environment that draws without a seed may differ by chance, but will hardly differ in the same way again.
        pair, steps = found
        again = pool.map(play, pair)
        return all(each[:steps] == played[seed][:steps] for seed, each in zip(pair, again, strict=True))


def _play_in_child(file: Path, hash_seed: int) -> list[str]:
    """A digest of each step, as far as the child came."""
    output = file.with_name(f"played-{hash_seed}")
    output.write_text("")
    variables = os.environ | {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with contextlib.suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-P", "-m", __name__, str(file), str(output)]
        subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    return output.read_text().split()


def _differing(played: dict[int, list[str]]) -> tuple[tuple[int, int], int] | None:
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
    """An action. One of the `holders` may have its mask."""
    masks = [each["action_mask"] for each in holders if isinstance(each, Mapping) and "action_mask" in each]
    (space := copy.deepcopy(space)).seed(seed)
    return space.sample(np.int8(np.not_equal(masks[0], 0)) if masks and isinstance(space, spaces.Discrete) else None)


def _numbers(value: Any) -> bytes:
    """The order of a dictionary's keys does not count, and nor does text."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        return b"".join(map(_numbers, value))
    array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    return array.astype(np.float32).tobytes() if array.dtype.kind in "biuf" else b""  # a sum's order changes last bits


if __name__ == "__main__":
    with Path(sys.argv[2]).open("w") as digests:
        for played in pickle.loads(Path(sys.argv[1]).read_bytes())():  # which the parent has just written
            print(hashlib.sha256(_numbers(played)).hexdigest(), file=digests, flush=True)
