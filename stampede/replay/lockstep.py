"""Off-policy learning in lockstep."""

import dataclasses
from collections.abc import Iterator

from stampede.arrays import Arrays
from stampede.replay.chunks import DATASET, Chunk
from stampede.replay.messages import EndOfRound, Message
from stampede.replay.queue import RolloutQueue
from stampede.replay.store import LearnerStatus, Store


class LockstepStore(Store):
    """Makes `store` independent of timing. In each round every actor plays one chunk with the same weights,
    the chunks enter in the actors' order, and the learner makes all the updates that they earn.
    """

    def __init__(self, store: Store, actors: int) -> None:
        self._store, self._queue = store, RolloutQueue(actors, max_lag=0)
        self._learning = False  # or else the actors play

    @property
    def env_steps(self) -> int:
        return self._store.env_steps

    def attach(self, status: LearnerStatus) -> None:
        self._store.attach(status)
        self._learning = True  # first come the updates that are still owed
        self._queue.attach(dataclasses.replace(status, version=status.version + 1))

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return self._queue.admits(actor, version, spent)

    def insert(self, chunk: Chunk) -> None:
        (self._store if chunk.actor == DATASET else self._queue).insert(chunk)

    def take(self) -> Message | None:
        if played := self._queue.take():
            self._learning = True
            for chunk in played.chunks:
                self._store.insert(chunk)
        if not self._learning:
            return None
        if message := self._store.take():
            return message
        self._learning = False
        return EndOfRound(self.env_steps)

    def metrics(self) -> dict[str, float]:
        return self._store.metrics()

    def update_priorities(self, feedback: Arrays) -> None:
        self._store.update_priorities(feedback)

    def snapshot(self) -> Iterator[Arrays]:
        return self._store.snapshot()

    def restore(self, piece: Arrays | None) -> None:
        self._store.restore(piece)
