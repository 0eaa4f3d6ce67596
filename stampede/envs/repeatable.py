"""Whether the seed decides an environment's episodes: the same seed gives the same ones, and another gives others."""

import contextlib
import itertools
import random
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from stampede.arrays import Arrays
from stampede.envs.batch import EnvBatch
from stampede.envs.copies import Copies
from stampede.envs.generators import global_generators, own_generators, seed_generators, state_of
from stampede.envs.hash_order import depends_on_hash_seed
from stampede.envs.observed import Misfit
from stampede.envs.random_play import random_steps, seen_in
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.envs.uses_sets import ordered_by_set_in_script
from stampede.errors import BadInput
from stampede.seeds import hash_seed, own_random_state, seed_globals

_STEPS = 20  # in which two copies are compared
_MOST_STEPS, _MOST_SECONDS = 200, 0.5  # for which an environment that has set a seed is watched for a draw


def is_repeatable(source: Source, spec: Spec) -> bool:
    def play() -> list[Arrays]:
        seed_globals(0)
        with contextlib.closing(source.make_batch(spec, 1)) as batch:
            first = seen_in(batch.reset(0))
            return [first, *random_steps(batch, spec, first, _STEPS)]

    with own_random_state(), contextlib.suppress(Misfit):  # which is reported where the environment is played
        return _same(play(), play())
    return True


def why_not_repeatable(source: Source) -> str:
    return (
        f"two copies of {source.name} with one seed play differently. Draw its random numbers from self.np_random, or "
        "seed its generator in reset()."
    )


def check_seeding(source: Source, spec: Spec) -> None:
    recipe, remedy = source.recipe(), "If that is as intended, set env.check_seeding=false."
    if source.shows_generators and _fixes_its_seed(source, spec):
        raise BadInput(
            f"{source.name} sets a fixed seed of its own, so all its episodes have the same random numbers. A policy "
            "would learn those by heart, and its score would not show that. Pass reset()'s seed on, as in "
            "super().reset(seed=seed), and draw from self.np_random. Draw what should never change, such as one map, "
            f"in __init__. {remedy}"
        )
    if name := ordered_by_set_in_script(recipe.names):
        raise BadInput(
            f"{source.name} uses {name}, whose order comes from a set of strings. That order changes with each start "
            f"of Python and its hash seed, so a policy could fail in any other process. Use sorted(...). {remedy}"
        )
    if depends_on_hash_seed(recipe):
        raise BadInput(
            f"{source.name} plays differently under another PYTHONHASHSEED, so a policy could fail in any other "
            "process. It probably loops over a set of strings, whose order changes with each start of Python, or calls "
            f"hash(). Use sorted(...) or a list instead. {remedy}"
        )


def check_hash_seed_of_older_run(source: Source) -> None:
    """Its environment was never checked, and the command has trained it under one hash seed."""
    if source.config.legacy and not hash_seed() and depends_on_hash_seed(source.recipe()):
        raise BadInput(
            f"{source.name} plays differently under each PYTHONHASHSEED, as the order of a set of strings does, and "
            "this process has a random one. Use the stampede command, or start Python with PYTHONHASHSEED=0."
        )


class _Played(NamedTuple):
    steps: list[Arrays]
    states: set[bytes]  # that any generator has had
    drawn: set[bytes]  # those of them that came from a draw


def _fixes_its_seed(source: Source, spec: Spec) -> bool:
    """Whether two copies with different seeds draw the same random numbers. A deterministic task draws none."""
    starts = (True,) if source.batched else (True, False)
    modules = [sys.modules.get(module) for module, _ in source.recipe().names]

    def play(seed: int, starts: Sequence[bool], steps: int, seconds: float = np.inf) -> list[_Played]:
        """Each call has a copy of its own, and closes it, since a simulator may allow only one at a time."""
        with contextlib.closing(source.make_batch(spec, 1)) as batch:
            batch.reset(seed)  # which may build what never changes
            return [_play(spec, modules, batch, seed, seeded, steps, seconds) for seeded in starts]

    # The actors will meet any fault of the environment too, and report it properly.
    with own_random_state(), contextlib.suppress(Exception):
        for seeded, first, second in zip(starts, play(1, starts, 0), play(2, starts, 0), strict=True):
            if first.states & second.states and _same(first.steps, second.steps):
                [first] = play(1, [seeded], _MOST_STEPS, _MOST_SECONDS)
                [second] = play(2, [seeded], len(first.steps) - 1)
                if first.drawn and first.drawn == second.drawn and _same(first.steps, second.steps):
                    return True
    return False


def _play(
    spec: Spec, modules: list[Any], batch: EnvBatch, seed: int, seeded: bool, steps: int, seconds: float
) -> _Played:
    """Seeds every generator, and begins an episode: `seeded` as an evaluation does, or else as training does."""
    seed_generators(global_generators() + own_generators(batch), seed)
    played, deadline = _Played([], set(), set()), time.monotonic() + seconds
    with _new_generators(modules) as new:
        if seeded:
            first = seen_in(batch.reset(seed))
        else:
            assert isinstance(batch, Copies)
            batch.copies[0].over = True
            first = seen_in(batch.step(np.zeros(spec.agents)))
        for step in itertools.chain([first], random_steps(batch, spec, first, steps)):
            played.steps.append(step)
            for state, drawn in map(state_of, global_generators() + own_generators(batch) + new):
                played.states.add(state)
                played.drawn.update([state] * drawn)
            new.clear()
            if time.monotonic() > deadline:
                break
    return played


@contextlib.contextmanager
def _new_generators(modules: list[Any]) -> Iterator[list[Any]]:
    """Collects those that are made meanwhile, since an environment may keep one in a local variable only.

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


def _same(first: list[Arrays], second: list[Arrays]) -> bool:
    return all(np.array_equal(a[key], b[key], True) for a, b in zip(first, second, strict=True) for key in a)
