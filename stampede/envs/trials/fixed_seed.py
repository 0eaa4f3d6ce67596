"""Whether an environment sets a fixed seed of its own, so that all its episodes have the same random numbers.

This module does not import torch, so that child processes which run it start quickly.
"""

import contextlib
import functools
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

import numpy as np

from stampede.envs.batch import EnvBatch
from stampede.envs.single.copies import Copies
from stampede.envs.single.generators import global_generators, own_generators, seed_generators, state_of
from stampede.envs.spec import Spec
from stampede.envs.trials.children import in_children
from stampede.envs.trials.random_play import digest_of, random_steps, seen_in
from stampede.seeds import own_random_state

if TYPE_CHECKING:
    from stampede.envs.source import Source

_MOST_STEPS, _MOST_SECONDS = 200, 0.5  # how long a suspect environment is watched for a random draw
_SLOW_RESET = 1.0  # seconds


class _Episode(NamedTuple):
    steps: list[bytes]  # a digest of each
    states: set[bytes]  # that any generator has had
    drawn: set[bytes]  # the states that came from a draw


class _Player(NamedTuple):
    make_batch: Callable[[], EnvBatch]
    spec: Spec
    modules: list[str]  # that hold the environment's code

    def play(self, seed: int, starts: Sequence[bool], steps: int = 0, seconds: float = np.inf) -> list[_Episode]:
        """An episode for each start, in a copy that is closed afterwards, since a simulator may allow one at a time."""
        with contextlib.closing(self.make_batch()) as batch:
            if steps:
                batch.reset(seed)  # a first reset may draw what should never change, such as a map
            modules = [sys.modules.get(name) for name in self.modules]
            return [_episode(batch, self.spec, modules, seed, seeded, steps, seconds) for seeded in starts]


def fixes_its_seed(source: "Source", spec: Spec, count: int) -> bool:
    """Whether batches of `count` with different seeds draw the same random numbers. A deterministic task draws none.

    Evaluation gives `reset` a seed, and training mostly does not, so both kinds of start are tried.
    """
    starts, modules = (True,) if source.batched else (True, False), [module for module, _ in source.code]
    player = _Player(functools.partial(source.make_batch, spec, count), spec, modules)
    # The actors will meet any fault of the environment too, and report it properly.
    with own_random_state(), contextlib.suppress(Exception):
        begun = _begin_in_children(source, player, starts) or [player.play(seed, starts) for seed in (1, 2)]
        for seeded, first, second in zip(starts, *begun, strict=True):
            if first.states & second.states and first.steps == second.steps:
                [first] = player.play(1, [seeded], _MOST_STEPS, _MOST_SECONDS)
                [second] = player.play(2, [seeded], len(first.steps) - 1)
                if first.drawn and first.drawn == second.drawn and first.steps == second.steps:
                    return True
    return False


def _begin_in_children(source: "Source", player: _Player, starts: Sequence[bool]) -> list[list[_Episode]] | None:
    """Makes slow resets side by side, for two seeds and each start. None if they are quick, or a child has failed."""
    if source.step_time.reset < _SLOW_RESET:
        return None
    player = player._replace(make_batch=source.small_batch_maker(player.spec))
    jobs = [functools.partial(player.play, seed, [seeded]) for seed in (1, 2) for seeded in starts]
    begun = [episode for episodes in in_children(jobs) for episode in episodes or ()]
    return [begun[: len(starts)], begun[len(starts) :]] if len(begun) == len(jobs) else None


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
    cuda = sys.modules.get("torch.cuda")
    on_gpu = [cuda.default_generators[cuda.current_device()]] if cuda and cuda.is_initialized() else []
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
