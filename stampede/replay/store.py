"""What the replay server needs from the thing that holds its steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from stampede.arrays import Arrays
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Message


@dataclass(frozen=True)
class LearnerStatus:
    """Where a learner is when it attaches to a store: at the start, or after either of them came back."""

    env_steps: int = 0
    updates: int = 0
    version: int = 0  # of the weights that it is about to publish
    mirrored: bool = False


class Store(ABC):
    @property
    @abstractmethod
    def env_steps(self) -> int:
        """Steps that have reached the learner, or could."""

    @property
    def steps_received(self) -> int:
        """Those, and the steps that wait for other actors' chunks."""
        return self.env_steps

    @abstractmethod
    def attach(self, status: LearnerStatus) -> None:
        """Begins to work for a learner, and forgets what was under way to any before it."""

    @abstractmethod
    def admits(self, actor: int, version: int, spent: bool) -> bool:
        """Whether `actor` may collect a chunk now, with weights of `version`.

        `spent` says that the chunks inserted and under way will use up the run's steps.
        """

    @abstractmethod
    def insert(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def take(self) -> Message | None:
        """The learner's next message, if there is one."""

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...

    def mark_dead(self, actor: int) -> None:  # noqa: B027
        """Hears that nobody should wait for `actor` until it next asks for a permit."""

    def update_priorities(self, feedback: Arrays) -> None:  # noqa: B027
        """Takes what the learner found out about the steps."""

    def snapshot(self) -> Iterator[Arrays]:
        """What a checkpoint should keep, in pieces."""
        return iter(())

    def restore(self, piece: Arrays | None) -> None:  # noqa: B027
        """Takes those pieces in order, before it serves. They count once None has followed the last."""
