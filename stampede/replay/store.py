"""The interface of a store, which takes chunks from actors and makes messages for the learner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from stampede.replay.buffer import ReplayBuffer
from stampede.replay.chunks import Chunk
from stampede.replay.messages import Message


@dataclass(frozen=True)
class LearnerStatus:
    """Where a learner is when it attaches to a store: at the start, or after either of them was replaced."""

    env_steps: int = 0
    updates: int = 0
    version: int = 0  # of the weights that it is about to publish
    mirrored: bool = False  # whether it keeps a copy of the replay buffer
    sharded_rows: int = 0  # that the shards hold, if there are any


class Store(ABC):
    """The replay actor holds the store. A learner that plays for itself holds the same store in its own process."""

    buffer: ReplayBuffer | None = None  # the rows that a checkpoint keeps
    env_steps = 0  # that have reached the learner, or could
    most_credit = 1  # the chunks that one actor may have under way on account of `room`

    @property
    def room(self) -> float:
        """The steps that could be inserted now before actors would have to wait."""
        return 0

    @property
    def steps_received(self) -> int:
        """`env_steps`, and the steps of chunks that wait for other actors' chunks."""
        return self.env_steps

    @abstractmethod
    def attach(self, status: LearnerStatus) -> None:
        """Begins to work for a learner, and forgets what was under way to an earlier one."""

    @abstractmethod
    def admits(self, actor: int, version: int, spent: bool) -> bool:
        """Whether `actor` may collect a chunk now, with weights of `version`.

        `spent` says that the chunks inserted and under way will use up the run's steps.
        """

    def admits_next(self, actor: int, version: int, spent: bool) -> bool:
        """The same for the chunk after the one that `actor` is playing, whatever `room` there is."""
        return False

    @abstractmethod
    def insert(self, chunk: Chunk) -> None: ...

    def add_steps(self, steps: int) -> None:
        """Counts the steps of a chunk that was inserted before its device had counted them."""
        self.env_steps += steps

    @abstractmethod
    def take(self) -> Message | None:
        """The learner's next message, if there is one."""

    @abstractmethod
    def metrics(self) -> dict[str, float]: ...

    def mark_dead(self, actor: int) -> None:  # noqa: B027
        """Nobody should wait for `actor` until it next asks to collect."""
