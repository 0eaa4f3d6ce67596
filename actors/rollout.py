"""The one loop in which a policy plays environments: for collecting, evaluating and recording alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stampede.arrays import Arrays
from stampede.envs.vector import Envs

Act = Callable[[Arrays, int], Callable[[], Arrays]]
"""Begins to decide for a group's observations. The result waits for the `command` and whatever else was decided."""


class Transition(NamedTuple):
    group: int
    obs: Arrays  # that was acted on
    decided: Arrays
    outcome: Arrays  # see `Envs.step`


def rollout(groups: Sequence[Envs], act: Act, steps: int) -> Iterator[Transition]:
    """Takes each group of environments through `steps` steps. While one group steps, a GPU decides for the next."""
    pending = [act(envs.obs, group) for group, envs in enumerate(groups)]
    for steps_left in reversed(range(steps)):
        for group, envs in enumerate(groups):
            obs, decided = envs.obs, pending[group]()
            outcome = envs.step(decided["command"])
            if steps_left:  # what comes after may have other weights
                pending[group] = act(envs.obs, group)
            yield Transition(group, obs, decided, outcome)
