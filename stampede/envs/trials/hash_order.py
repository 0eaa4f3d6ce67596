"""Whether an environment depends on Python's hash seed, as the order of a set of strings does.

Python takes that seed only when it starts, so the environment is played in child processes. They start quickly, because
this module does not import torch.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

from stampede.envs.batch import EnvBatch
from stampede.envs.single.generators import global_generators, own_generators, seed_generators
from stampede.envs.spec import Spec
from stampede.envs.trials.children import in_children
from stampede.envs.trials.random_play import digest_of, random_steps, seen_in
from stampede.seeds import seed_globals

# Under the first three hash seeds, a set of four strings keeps one order about once in 500 times. Under all seven, a
# set of two does once in 64 times. The other four are tried only if the first three were quick.
_HASH_SEEDS, _MORE_HASH_SEEDS, _QUICK_SECONDS = (0, 1, 2), (3, 4, 5, 6), 3.0
_MOST_STEPS, _MOST_SECONDS = 100, 1.0  # of play

Digests = dict[int, list[bytes]]
"""For each hash seed, a digest of each step that was played under it."""


def depends_on_hash_seed(make_batch: Callable[[], EnvBatch], spec: Spec) -> bool:
    """False also where that cannot be told: if the environment cannot be sent to a child, or never repeats itself."""
    play = functools.partial(_digests, make_batch, spec)
    began, played = time.monotonic(), _play_under(play, _HASH_SEEDS)
    if not _differing(played) and time.monotonic() < began + _QUICK_SECONDS:
        played |= _play_under(play, _MORE_HASH_SEEDS)
    if not (found := _differing(played)):
        return False
    # An environment that draws without a seed may differ by chance, but will hardly differ in the same way again.
    pair, steps = found
    return all(again[:steps] == played[seed][:steps] for seed, again in _play_under(play, pair).items())


def _play_under(play: Callable[[], list[bytes]], hash_seeds: Sequence[int]) -> Digests:
    variables = [{"PYTHONHASHSEED": str(seed)} for seed in hash_seeds]
    played = in_children([play] * len(hash_seeds), variables)
    return {seed: digests or [] for seed, digests in zip(hash_seeds, played, strict=True)}


def _digests(make_batch: Callable[[], EnvBatch], spec: Spec) -> list[bytes]:
    """A digest of each step of random play, as far as the environment gets without an error."""
    digests = []
    seed_globals(0)
    with contextlib.suppress(Exception), contextlib.closing(make_batch()) as batch:
        seed_generators(global_generators() + own_generators(batch), 0)
        first, deadline = seen_in(batch.reset(0)), time.monotonic() + _MOST_SECONDS
        for step in itertools.chain([first], random_steps(batch, spec, first, _MOST_STEPS)):
            # float32 drops the last bits, which the mere order of a sum may change.
            digests.append(digest_of({key: values.astype(np.float32) for key, values in step.items()}))
            if time.monotonic() > deadline:
                break
    return digests


def _differing(played: Digests) -> tuple[tuple[int, int], int] | None:
    """Two hash seeds under which the play differs, and the number of steps that show it."""
    for pair in itertools.combinations(played, 2):
        for steps, (one, other) in enumerate(zip(played[pair[0]], played[pair[1]], strict=False), 1):
            if one != other:
                return pair, steps
    return None
