"""Playing allowed actions at random, for the checks before a run."""

import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from stampede.arrays import Arrays, Batch, to_numpy
from stampede.envs.batch import EnvBatch
from stampede.envs.spaces.finding_sets import candidates
from stampede.envs.spec import Spec, is_policy_input


def seen_in(step: Batch) -> Arrays:
    """A copy of what is observed, on the host."""
    return {key: to_numpy(values).copy() for key, values in step.items() if is_policy_input(key)}


def digest_of(step: Arrays) -> bytes:
    """A hash by which the steps of a large batch can be compared without keeping them."""
    return hashlib.sha256(b"".join(values.tobytes() for values in step.values())).digest()


def random_steps(batch: EnvBatch, spec: Spec, observed: Arrays, steps: int) -> Iterator[Arrays]:
    """Goes on from `observed`, always with the same draws. Yields what is observed after each step, and the reward."""
    # The check of an environment's seeding takes whatever `default_rng` makes for one of the environment's generators.
    rng, lanes = np.random.Generator(np.random.PCG64(0)), len(observed[spec.parts[0].key])
    # Until the sets are known, no action is tried that might choose an absent row.
    careful = spec if spec.sets else dataclasses.replace(spec, sets=tuple(candidates(spec)))
    for _ in range(steps):
        commands = spec.action_tree.sample(lanes, rng, careful.allowed(observed))
        observed = seen_in(step := batch.step(commands))
        yield observed | {"reward": to_numpy(step["reward"]).copy()}


def take_one_step(batch: EnvBatch, spec: Spec) -> None:
    next(random_steps(batch, spec, seen_in(batch.reset(0)), 1))
