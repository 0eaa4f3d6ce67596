"""Whether the seed decides an environment's episodes: the same seed gives the same ones, and another gives others."""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stampede.arrays import Arrays
from stampede.envs.source import Source
from stampede.envs.spec import Spec
from stampede.envs.steps.observed import Misfit
from stampede.envs.trials.fixed_seed import fixes_its_seed
from stampede.envs.trials.hash_order import depends_on_hash_seed
from stampede.envs.trials.random_play import digest_of, random_steps, seen_in
from stampede.envs.trials.set_order import may_use_sets, ordered_by_set_in_script
from stampede.errors import BadInput
from stampede.seeds import hash_seed, own_random_state, seed_globals

Run = Callable[..., Any]
"""Calls a function with arguments, in the process that may make the environment."""

_STEPS = 20  # two episodes are compared over so many steps
_STARTS, _TRIAL_STEPS, _LANES = 16, 128, 8  # of a trial that looks for sets
_SLOW = 0.1  # seconds for a step, beyond which that trial is short


def is_repeatable(source: Source, spec: Spec) -> bool:
    source, count = source.for_a_trial(1)

    def play() -> list[bytes]:
        seed_globals(0)
        with contextlib.closing(source.make_batch(spec, count)) as batch:
            first = seen_in(batch.reset(0))
            return [digest_of(first), *map(digest_of, random_steps(batch, spec, first, _STEPS))]

    with own_random_state(), contextlib.suppress(Misfit):  # which is reported where the environment is played
        return play() == play()
    return True


def observe_random_play(source: Source, spec: Spec, seed: int) -> Arrays:
    """The observations of a few starts and some random steps, [step, ...]."""
    is_slow = max(source.step_time.seconds, source.step_time.reset / 10) > _SLOW
    starts, steps = (1, _TRIAL_STEPS // 8) if is_slow else (_STARTS, _TRIAL_STEPS)
    source, count = source.for_a_trial(1)
    unused = {key for each in spec.sequences for key in each.keys[:-1]}  # only their flags matter, and they are large
    with own_random_state(), contextlib.closing(source.make_batch(spec, count)) as batch:
        seed_globals(seed)
        try:
            seen = [seen_in(batch.reset(seed * starts + start)) for start in range(starts)]
            kept = [
                {key: values[:_LANES].copy() for key, values in step.items() if key not in unused}
                for step in itertools.chain(seen, random_steps(batch, spec, seen[-1], steps))
            ]
        except Misfit as misfit:
            raise BadInput(f"In random play of {source.name}, {misfit.problem}.") from None
    return {key: np.concatenate([step[key] for step in kept]) for key in kept[0] if key != "reward"}


def why_not_repeatable(source: Source) -> str:
    return (
        f"two copies of {source.name} with one seed play differently. Draw its random numbers from self.np_random, or "
        "seed its generator in reset()."
    )


def check_seeding(source: Source, spec: Spec, run: Run = operator.call) -> None:
    remedy = "If that is as intended, set env.check_seeding=false."
    if source.shows_generators and run(_has_fixed_seed, source, spec):
        raise BadInput(
            f"{source.name} sets a fixed seed of its own, so all its episodes have the same random numbers. A policy "
            "would learn those by heart, and its score would not show that. Pass reset()'s seed on, as in "
            "super().reset(seed=seed), and draw from self.np_random. Draw what should never change, such as one map, "
            f"in __init__. {remedy}"
        )
    if name := ordered_by_set_in_script(source.code):
        raise BadInput(
            f"{source.name} uses {name}, whose order comes from a set of strings. That order changes with each start "
            f"of Python and its hash seed, so a policy could fail in any other process. Use sorted(...). {remedy}"
        )
    if _follows_hash_seed(source, spec, run):
        raise BadInput(
            f"{source.name} plays differently under another PYTHONHASHSEED, so a policy could fail in any other "
            "process. It probably loops over a set of strings, whose order changes with each start of Python, or calls "
            f"hash(). Use sorted(...) or a list instead. {remedy}"
        )


def check_hash_seed_of_older_run(source: Source, spec: Spec, run: Run = operator.call) -> None:
    """The environment of such a run was never checked, and the command has trained it under one hash seed."""
    if source.config.legacy and not hash_seed() and _follows_hash_seed(source, spec, run):
        raise BadInput(
            f"{source.name} plays differently under each PYTHONHASHSEED, as the order of a set of strings does, and "
            "this process has a random one. Use the stampede command, or start Python with PYTHONHASHSEED=0."
        )


def _has_fixed_seed(source: Source, spec: Spec) -> bool:
    source, count = source.for_a_trial(1)
    return fixes_its_seed(source, spec, count)


def _follows_hash_seed(source: Source, spec: Spec, run: Run) -> bool:
    """Both processes look for sets: only the driver has the user's script, and only `run` has a factory's imports."""
    suspect = may_use_sets(source.code) or run(may_use_sets, source.code)
    return suspect and run(depends_on_hash_seed, source.small_batch_maker(spec), spec)
