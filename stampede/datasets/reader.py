"""What the readers of all formats offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from stampede.arrays import Array, Arrays
from stampede.envs.spec import Spec

PIECE_BYTES = 8 << 20
"""About how much is read, converted and sent at a time."""


class Steps(NamedTuple):
    """Consecutive checked steps, with an entry for each. An episode may go on in the next `Steps`."""

    observed: Arrays
    following: Arrays  # the observation after each step; only read where an episode ends
    action: Array
    reward: Array
    terminated: Array
    ended: Array  # the episode's rows end here, for whatever reason
    finished: Array  # the episode is complete here, so its return counts
    blind: Array  # the episode ended here, and the data does not say which observation followed
    abandoned: bool  # the data leaves the episode of the last step unfinished
    for_estimates: Arrays | None = None  # a decision log's `log_probability`, and its policy's best `served_action`
    labels: Array | None = None  # [kind, step] uint32: hashes of the episode's name with the step's number or time


class DatasetReader(ABC):
    total_steps: int

    @abstractmethod
    def spec(self, frames: int) -> Spec:
        """The spaces, for a run without an environment."""

    @abstractmethod
    def steps(self, spec: Spec) -> Iterator[Steps]: ...

    def named(self, spec: Spec) -> Spec:
        """An environment's spaces, with any names that the data has for them."""
        return spec

    def describe(self) -> list[str]:
        """Lines that tell the user how the data was understood, once all its steps have been read."""
        return []
