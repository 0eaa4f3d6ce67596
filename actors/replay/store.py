"""What the replay actor needs from the thing that holds its steps."""

from dataclasses import dataclass, field
from typing import Protocol

from actors.chunks import Chunk
from actors.tensors import Arrays


@dataclass(frozen=True)
class Delivery:
    """One block of work for the learner."""

    env_steps: int
    updates: int = 0  # granted; a queue leaves the number to the learner
    chunks: list[Chunk] = field(default_factory=list)  # new steps, for a learner that keeps its own copy
    batches: Arrays = field(default_factory=dict)  # [updates, batch, ...], for one that does not
    offline: bool = False  # the updates are to draw from the dataset alone


class Store(Protocol):
    @property
    def env_steps(self) -> int:
        """Steps that have reached the learner, or could."""

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        """Whether `actor` may collect a chunk now, with weights of `version`.

        `spent` says that the chunks inserted and under way will use up the run's steps.
        """

    def insert(self, chunk: Chunk) -> None: ...

    def take(self) -> Delivery | None:
        """The learner's next block, if there is one."""

    def give_back(self, feedback: Arrays) -> None:
        """Takes what the learner found out about the steps."""

    def metrics(self) -> dict[str, float]: ...
