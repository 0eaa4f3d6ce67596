"""Whether an environment sets a fixed seed of its own, so that all its episodes have the same random numbers."""

import contextlib
import functools
import itertools
import random
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from stampede.envs.batch import EnvBatch
from stampede.envs.batched.source import for_a_trial
from stampede.envs.children import in_children
from stampede.envs.copies import Copies
from stampede.envs.generators import global_generators, own_generators, seed_generators, state_of
from stampede.envs.random_play import digest_of, random_steps, seen_in
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.seeds import own_random_state

_MOST_STEPS, _MOST_SECONDS = 200, 0.5  # for which a suspect is watched for a draw
_SLOW_RESET = 1.0  # seconds


class _Episode(NamedTuple):
    steps: list[bytes]  # a digest of each
    states: set[bytes]  # that any generator has had
    drawn: set[bytes]  # the states that came from a draw


def fixes_its_seed(source: Source, spec: Spec) -> bool:
    """Whether episodes with different seeds draw the same random numbers. A deterministic task draws none.

    Evaluation gives `reset` a seed, and training mostly does not, so both kinds of start are tried.
    """
    starts = (True,) if source.batched else (True, False)
    # The actors will meet any fault of the environment too, and report it properly.
    with own_random_state(), contextlib.suppress(Exception):
        for seeded, first, second in zip(starts, *_first_observations(source, spec, starts), strict=True):
            if first.states & second.states and first.steps == second.steps:
                [first] = _play(source, spec, 1, [seeded], _MOST_STEPS, _MOST_SECONDS)
                [second] = _play(source, spec, 2, [seeded], len(first.steps) - 1)
                if first.drawn and first.drawn == second.drawn and first.steps == second.steps:
                    return True
    return False


def _first_observations(source: Source, spec: Spec, starts: Sequence[bool]) -> list[list[_Episode]]:
    """Episodes without steps, for two seeds and each start. Slow resets are made side by side if that works."""
    if source.step_time.reset > _SLOW_RESET:
        jobs = [functools.partial(_play, source, spec, seed, [seeded]) for seed in (1, 2) for seeded in starts]
        played = [episode for episodes in in_children(jobs) for episode in episodes or ()]
        if len(played) == len(jobs):
            return [played[: len(starts)], played[len(starts) :]]
    return [_play(source, spec, seed, starts) for seed in (1, 2)]


def _play(
    source: Source, spec: Spec, seed: int, starts: Sequence[bool], steps: int = 0, seconds: float = np.inf
) -> list[_Episode]:
    """An episode for each start, in a copy that is closed afterwards, since a simulator may allow one at a time."""
    modules = [sys.modules.get(module) for module, _ in source.recipe().names]
    source, count = for_a_trial(source, 1)
    with contextlib.closing(source.make_batch(spec, count)) as batch:
        if steps:
            batch.reset(seed)  # a first reset may draw what should never change, such as a map
        return [_episode(batch, spec, modules, seed, seeded, steps, seconds) for seeded in starts]


def _episode(
    batch: EnvBatch, spec: Spec, modules: list[Any], seed: int, seeded: bool, steps: int, seconds: float
) -> _Episode:
    """Seeds every generator, begins an episode with or without a seed, and watches the generators during it."""
    seed_generators(_generators(batch), seed)
    episode, deadline = _Episode([], set(), set()), time.monotonic() + seconds
    with _new_generators(modules) as new:
        if seeded:
            first = seen_in(batch.reset(seed))
        else:
            assert isinstance(batch, Copies)
            batch.copies[0].over = True
            first = seen_in(batch.step(np.zeros(spec.agents)))
        for step in itertools.chain([first], random_steps(batch, spec, first, steps)):
            episode.steps.append(digest_of(step))
            for state, drawn in map(state_of, _generators(batch) + new):
                episode.states.add(state)
                if drawn:
                    episode.drawn.add(state)
            new.clear()
            if time.monotonic() > deadline:
                break
    return episode


def _generators(batch: EnvBatch) -> list[Any]:
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return global_generators() + own_generators(batch) + on_gpu


@contextlib.contextmanager
def _new_generators(modules: list[Any]) -> Iterator[list[Any]]:
    """Collects the generators that are made meanwhile, since an environment may keep one in a local variable only.

    The environment's `modules` may have imported a generator's class by name.
    """
    made: list[Any] = []

    def default_rng(seed: Any = None, make: Any = np.random.default_rng) -> Any:
        made.append(make(seed))
        return made[-1]

    def collecting(kind: Any) -> type:
        def begin(self: Any, *args: Any, **kwargs: Any) -> None:
            kind.__init__(self, *args, **kwargs)
            made.append(self)

        return type(kind.__name__, (kind,), {"__init__": begin})

    replacements: dict[int, Any] = {id(np.random.default_rng): default_rng}
    replacements |= {id(kind): collecting(kind) for kind in (np.random.RandomState, random.Random)}
    with contextlib.ExitStack() as stack:
        for module in filter(None, (np.random, random, *modules)):
            for name, value in list(vars(module).items()):
                if id(value) in replacements:
                    stack.enter_context(mock.patch.object(module, name, replacements[id(value)]))
        yield made
