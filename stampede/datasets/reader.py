"""What the readers of all formats offer."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from stampede.arrays import Array, Arrays
from stampede.envs.spec import Spec

PIECE_BYTES = 8 << 20
"""About how much is read, converted and sent at a time."""


class Steps(NamedTuple):
    """Consecutive checked steps. Episodes may run on from one `Steps` into the next."""

    observed: Arrays
    following: Arrays  # the observation after each step; only read where an episode ends
    action: Array
    reward: Array
    terminated: Array
    ended: Array  # in any way
    finished: Array  # ended in a way that completes an episode, and so a return
    blind: Array  # ended, and the data does not say which observation followed
    abandoned: bool  # the data leaves the episode of the last step unfinished


class Reader(Protocol):
    total_steps: int
    notices: list[str]  # what the user should know about how the data was understood

    def spec(self, frames: int) -> Spec:
        """The spaces, for a run without an environment."""

    def named(self, spec: Spec) -> Spec:
        """An environment's spaces, with any names that the data has for them."""
        return spec

    def steps(self, spec: Spec) -> Iterator[Steps]: ...
