"""What a store sends to the learner: one kind of message for each purpose."""

from dataclasses import dataclass, field

from stampede.arrays import Array, Arrays
from stampede.replay.chunks import Chunk


@dataclass(frozen=True)
class Message:
    env_steps: int  # in the whole run so far
    episodes: tuple[Array, ...] = field(default=(), kw_only=True)  # of the chunks since the last message

    @property
    def steps_spent(self) -> int:
        """The steps by which schedules move before the learner acts on this message."""
        return self.env_steps


class Idle(Message):
    """There is nothing to learn from just now."""


class EndOfRound(Idle):
    """In lockstep: all updates are made, and the actors wait for the new weights."""


@dataclass(frozen=True)
class SnapshotPiece(Message):
    """A piece of a `Snapshot`, for a mirror that has yet to catch up."""

    piece: Arrays
    of_dataset: bool


@dataclass(frozen=True)
class NewSteps(Message):
    """For a learner that draws for itself: the chunks that its mirror lacks, and the updates that it may then make."""

    updates: int
    chunks: tuple[Chunk, ...] = ()
    offline: bool = False  # the updates are to draw from the dataset alone


@dataclass(frozen=True)
class Batches(Message):
    """For a learner without a mirror: one batch for each update.

    Each part has slices [n, ...] from one shard. Their `place` [n] counts through all the batches.
    """

    updates: int
    parts: tuple[Arrays, ...]


@dataclass(frozen=True)
class Iteration(Message):
    """As many chunks as there are actors, to be learnt from with the weights of `version`."""

    chunks: tuple[Chunk, ...]
    version: int

    @property
    def steps_spent(self) -> int:
        """The steps before this iteration. With its own steps, the last iteration would learn at a rate of 0."""
        return self.env_steps - sum(chunk.steps for chunk in self.chunks)
