"""Off-policy learning in lockstep."""

import dataclasses

from stampede.replay.chunks import Chunk
from stampede.replay.messages import EndOfRound, Message
from stampede.replay.queue import RolloutQueue
from stampede.replay.store import LearnerStatus, Store


class LockstepStore(Store):
    """Makes `store` independent of timing. In each round every actor plays one chunk with the same weights,
    the chunks enter in the actors' order, and the learner makes all the updates that they earn.
    """

    def __init__(self, store: Store, actors: int) -> None:
        self._store, self._queue, self.buffer = store, RolloutQueue(actors, max_lag=0), store.buffer
        self._learning = False  # or else the actors play

    def attach(self, status: LearnerStatus) -> None:
        self._store.attach(status)
        self.env_steps = self._store.env_steps
        self._learning = True  # first come the updates that are still owed
        self._queue.attach(dataclasses.replace(status, version=status.version + 1))

    def admits(self, actor: int, version: int, spent: bool) -> bool:
        return self._queue.admits(actor, version, spent)

    def insert(self, chunk: Chunk) -> None:
        self._queue.insert(chunk)

    def take(self) -> Message | None:
        if played := self._queue.take_chunks():
            self._learning = True
            for chunk in played:
                self._store.insert(chunk)
            self.env_steps = self._store.env_steps
        if not self._learning:
            return None
        if message := self._store.take():
            return message
        self._learning = False
        return EndOfRound(self.env_steps)

    def metrics(self) -> dict[str, float]:
        return self._store.metrics()
