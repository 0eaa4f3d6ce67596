"""Whether an environment does the same again from the same seed, as `run.lockstep` and comparisons need."""

import contextlib

import numpy as np

from stampede.envs.source import Source
from stampede.envs.spec import MASK, Spec
from stampede.envs.vector import Envs
from stampede.seeds import own_random_state, seed_globals
from stampede.tensors import Arrays

_STEPS = 20


def is_repeatable(source: Source, spec: Spec) -> bool:
    with own_random_state():
        pairs = zip(_play(source, spec), _play(source, spec), strict=True)
    return all(np.array_equal(first[key], second[key]) for first, second in pairs for key in first)


def why_not_repeatable(source: Source) -> str:
    return (
        f"two copies of {source.name} with one seed play differently. Draw its random numbers from self.np_random, or "
        "seed its generator in reset()."
    )


def _play(source: Source, spec: Spec) -> list[Arrays]:
    seed_globals(0)
    spec.actions.seed(0)
    with contextlib.closing(Envs(source, spec, 1, 0, "the check of its seeding")) as envs:
        seen = [envs.obs]
        for _ in range(_STEPS):
            commands = np.array([spec.actions.sample() for _ in range(envs.lanes)])
            if spec.masked:  # the first that is allowed
                masks = np.split(envs.obs[MASK], np.cumsum(spec.choices)[:-1], axis=1)
                allowed = np.stack([mask.argmax(axis=1) for mask in masks], axis=1)
                commands = allowed.reshape(commands.shape) + getattr(spec.actions, "start", 0)
            seen.append(envs.step(commands) | envs.obs)
    return seen
