"""Playing allowed actions at random, for the checks before a run."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from stampede.arrays import Arrays
from stampede.envs.spec import MASK, Spec, categories
from stampede.envs.steppers import Stepper


def random_steps(stepper: Stepper, spec: Spec, observed: Arrays, steps: int) -> Iterator[Arrays]:
    """Goes on from `observed`, always with the same draws. Yields what is observed after each step, and the reward."""
    actions, rng = copy.deepcopy(spec.actions), np.random.default_rng(0)
    actions.seed(0)
    for _ in range(steps):
        commands: Any = np.array([actions.sample() for _ in stepper.absent])
        if spec.masked:
            chances = np.split(rng.random(observed[MASK].shape) + observed[MASK], np.cumsum(spec.choices)[:-1], axis=1)
            allowed = np.stack([each.argmax(1) for each in chances], 1) + categories(actions)[0]
            commands = allowed.reshape(commands.shape).astype(actions.dtype)
        stepped = stepper.step(commands)
        observed = stepped.observed
        yield observed | {"reward": stepped.reward}


def take_one_step(stepper: Stepper, spec: Spec) -> None:
    next(random_steps(stepper, spec, stepper.reset(0), 1))
